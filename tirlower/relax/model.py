"""A Relax module whose kernels have been built: link it for the GPU, or run it on the CPU."""

import ctypes
import functools
import math
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of bfloat16 and FP8)
import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tirlower.driver.kernel import Kernel
from tirlower.errors import ArgumentError, TirlowerError, message_of


@dataclass(frozen=True, eq=False)
class Model:
    """What `tirlower.relax.build` returns."""

    graph: tvm.IRModule  # ready for the virtual machine's code generator; its GPU functions are still unscheduled
    kernels: Mapping[str, Kernel]  # by the name of the function that each stands for

    def linked(self) -> tvm.IRModule:
        """The graph, calling the compiled kernels: what `tvm.compile` expects of a Relax pipeline."""
        libraries = [*self.graph.attrs.get("external_mods", []), *(kernel.module for kernel in self.kernels.values())]
        return self._calling(prefix="").with_attr("external_mods", libraries)

    def simulate(self, *arguments: Any, entry: str = "main", **options: Any) -> Any:
        """Run a function on NumPy arrays, with each kernel in the simulator, and return its result.

        It raises on a race or a deadlock. `options` are those of `Kernel.simulate`.
        """
        entries = sorted(
            var.name_hint for var, func in self.graph.functions_items() if isinstance(func, relax.Function)
        )
        if entry not in entries:
            raise ArgumentError(f"The module has no Relax function {entry!r}. Pass entry= one of {entries}.")
        prefix = f"tirlower.simulated.{uuid.uuid4().hex}."
        for name, kernel in self.kernels.items():
            tvm_ffi.register_global_func(prefix + name, functools.partial(_simulate, kernel, options))
        try:
            machine = relax.VirtualMachine(relax.build(self._calling(prefix), "llvm", relax_pipeline=None), tvm.cpu())
            return _result_of(machine[entry], entry, arguments)
        finally:
            for name in self.kernels:
                tvm_ffi.remove_global_func(prefix + name)

    def _calling(self, prefix: str) -> tvm.IRModule:
        mod = self.graph.clone()
        for name in self.kernels:
            mod.update_func(mod.get_global_var(name), relax.ExternFunc(prefix + name))
        return mod


def _result_of(function: Callable[..., Any], name: str, arguments: tuple[Any, ...]) -> Any:
    try:
        return _to_numpy(function(*(tvm.runtime.tensor(x) if isinstance(x, np.ndarray) else x for x in arguments)))
    except TirlowerError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} refused its arguments: {message_of(error)}") from error


def _simulate(kernel: Kernel, options: dict[str, Any], *arguments: Any) -> None:
    arrays = [_view(value) if isinstance(value, tvm_ffi.Tensor) else value for value in arguments]
    kernel.simulate(*arrays, **options)


def _view(tensor: tvm_ffi.Tensor) -> np.ndarray:
    """The same bytes, so that tensors which overlap still do. NumPy's DLPack knows neither bfloat16 nor FP8."""
    dtype, shape = np.dtype(str(tensor.dtype)), tuple(tensor.shape)
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(tensor.data_ptr())
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def _to_numpy(result: Any) -> Any:
    if isinstance(result, tvm_ffi.Tensor):
        return _view(result).copy()
    return tuple(map(_to_numpy, result)) if isinstance(result, tvm_ffi.Array) else result
