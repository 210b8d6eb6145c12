"""Call a compiled program with as little Python as possible on the way."""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import tvm_ffi

from tirlower.errors import ArgumentError, DeviceError, TirlowerError
from tirlower.runtime import scratch  # noqa: F401 (host code calls its functions by name)
from tirlower.runtime.arguments import check_arguments, check_sm_count, seen_as
from tirlower.runtime.call import CALL
from tirlower.runtime.device import why_no_gpu
from tirlower.runtime.program import Program
from tirlower.runtime.views import View, viewed

_MAX_GRID_YZ = 65_535


class Launcher:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._functions: dict[bool, Any] = {}  # by whether they heed `sm_count`
        # Once a call has succeeded, calls whose first tensor has the same type need nothing but the compiled code.
        self._direct_type: type | None = None

    def __call__(self, *arguments: Any, sm_count: int | None = None) -> None:
        """Launch, without waiting, on the current stream of torch or CuPy. `sm_count` caps a persistent grid."""
        if sm_count is not None:
            CALL.sm_count = check_sm_count(sm_count)
            self._run(functools.partial(self._launch, True), (), *arguments)
        elif arguments and type(arguments[0]) is self._direct_type:
            self._run(self._functions[False], (), *arguments)
        else:
            self._run(functools.partial(self._launch, False), (), *arguments)

    def _run(self, function: Callable[..., Any], views: Sequence[View | None], *arguments: Any) -> None:
        CALL.arguments = arguments
        try:
            function(*arguments)
        except TirlowerError:
            raise
        except Exception as error:  # compiled code, DLPack and the driver each fail in their own way
            seen = tuple(map(seen_as, arguments, views)) or arguments
            raise vars(CALL).pop("failure", None) or self._explain(seen, error) from None
        finally:
            CALL.arguments = ()
            if CALL.borrowed:
                CALL.give_back()

    def _launch(self, capped: bool, *arguments: Any) -> None:
        function = self._functions.get(capped) or self._load(capped, arguments)
        cupy = sys.modules.get("cupy")
        if cupy is not None and any(isinstance(value, cupy.ndarray) for value in arguments):
            _launch_for_cupy(cupy, function, arguments)
            return
        function(*arguments)
        if not capped and arguments and hasattr(arguments[0], "__dlpack__"):
            self._direct_type = type(arguments[0])

    def _load(self, capped: bool, arguments: tuple[Any, ...] | None) -> Any:
        if self.program.entry is None:
            raise TirlowerError("The module has several functions and none is `main`. Call kernel.module[name].")
        if reason := why_no_gpu():
            if self.program.signature is not None and arguments is not None:
                check_arguments(self.program.signature, arguments, on_gpu=False)
            raise DeviceError(
                f"The kernel cannot be launched: {reason}. Use an NVIDIA GPU with a driver for CUDA 13, or run on the "
                "CPU with kernel.simulate and NumPy arrays."
            )
        return self._functions.setdefault(capped, self.program.load(capped).get_function(self.program.entry))

    def _explain(self, arguments: tuple[Any, ...], error: Exception) -> TirlowerError:
        if self.program.signature is not None:
            try:
                check_arguments(self.program.signature, arguments, on_gpu=True)
            except ArgumentError as problem:
                return problem
            except (BufferError, RuntimeError, ValueError):  # a tensor that cannot even be described
                pass
        message = str(error).partition("// func_name=")[0].strip()  # TVM appends the whole CUDA source
        if "NO_BINARY_FOR_GPU" in message:
            return DeviceError(
                "This GPU cannot run the kernel, which is built for another architecture. Name the GPU's own in the "
                'target, as in "cuda -arch=sm_89". A tile schedule needs Hopper.'
            )
        if re.search("out.of.memory", message, re.IGNORECASE):
            return DeviceError(f"The GPU is out of memory, so the kernel could not be loaded or launched: {message}")
        if (grid := re.search(r"grid=\(\d+,(\d+),(\d+)\)", message)) and max(map(int, grid.groups())) > _MAX_GRID_YZ:
            return ArgumentError(
                f"These sizes need the {grid[0]}, and CUDA allows at most {_MAX_GRID_YZ} blocks along y and z. Use a "
                "persistent kernel, or bind the longest loop to blockIdx.x."
            )
        if "tensor map" in message or "global_strides" in message or "globalStrides" in message:
            return ArgumentError(
                f"TMA cannot read a tensor with these strides: each must be a multiple of 16 bytes. Pad the rows, or "
                f"pass a contiguous copy. TVM says: {message}"
            )
        if isinstance(error, TypeError | ValueError | BufferError | OverflowError) or "CUDA" not in message.upper():
            return ArgumentError(f"The kernel refused its arguments: {message}")
        return DeviceError(f"The launch failed, perhaps because of an earlier kernel's fault: {message}")


def viewing(kernel: Launcher, views: Sequence[View | None]) -> Callable[..., None]:
    """The kernel, as a function of tensors that it sees through `views`."""
    function = kernel._functions.get(False) or kernel._load(False, None)
    return functools.partial(kernel._run, viewed(function, views), views)


def _launch_for_cupy(cupy: ModuleType, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """tvm_ffi finds torch's current stream by itself, but not CuPy's."""
    device = next(value.device.id for value in arguments if isinstance(value, cupy.ndarray))
    # Asked for a tensor with no word on streams, CuPy would make the default stream wait for its own.
    converted = [
        tvm_ffi.from_dlpack(value.__dlpack__(stream=-1)) if isinstance(value, cupy.ndarray) else value
        for value in arguments
    ]
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", device), cupy.cuda.get_current_stream(device).ptr):
        function(*converted)
