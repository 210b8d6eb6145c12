"""Say what is wrong with a call's arguments. Compiled code does the checking; this runs only after it has objected."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm_ffi

from tirlower.errors import ArgumentError
from tirlower.runtime.signature import Extent, Parameter, Signature
from tirlower.runtime.views import View


@dataclass(frozen=True)
class _Tensor:
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: str
    address: int


def seen_as(value: Any, view: View | None) -> Any:
    """What to give `check_arguments` for a tensor that the kernel saw through a view."""
    tensor = _describe(value, "")
    return value if view is None or tensor is None else replace(tensor, shape=view.shape, strides=view.strides)


def check_arguments(signature: Signature, arguments: Sequence[Any], on_gpu: bool) -> None:
    """Raise ArgumentError for the first argument that does not fit. `on_gpu` adds devices and alignment."""
    if len(arguments) != len(signature.parameters):
        raise ArgumentError(
            f"{signature} takes {len(signature.parameters)} arguments, but got {len(arguments)}. "
            "Pass every tensor, the outputs too."
        )
    symbols: dict[str, tuple[int, str]] = {}
    devices: list[tuple[str, str]] = []
    for at, (parameter, value) in enumerate(zip(signature.parameters, arguments, strict=True)):
        if parameter.shape is None:
            problem = _scalar_problem(parameter, value)
        elif (tensor := _describe(value, parameter.dtype)) is None:
            problem = f"is a {type(value).__name__}, but must be a tensor. Pass a torch, CuPy or TVM tensor"
            problem += "." if on_gpu else " to launch, or a NumPy array to simulate."
        else:
            devices.append((tensor.device, parameter.name))
            problem = _layout_problem(parameter, parameter.shape, tensor, symbols)
            if on_gpu and problem is None:
                problem = _placement_problem(parameter, tensor, *devices[0])
        if problem is not None:
            raise ArgumentError(f"Argument {at} ({parameter.name}) {problem} The kernel is {signature}.")


def check_sm_count(sm_count: Any) -> int:
    if isinstance(sm_count, bool) or not isinstance(sm_count, (int, np.integer)) or sm_count < 1:
        raise ArgumentError(f"sm_count is {sm_count!r}, but must be a positive integer. Leave it out to use every SM.")
    return int(sm_count)


def _scalar_problem(parameter: Parameter, value: Any) -> str | None:
    if "int" in parameter.dtype:
        if not isinstance(value, numbers.Integral):
            return f"is a {type(value).__name__}, but must be an integer."
        limits = np.iinfo(parameter.dtype)
        if not limits.min <= int(value) <= limits.max:
            return f"is {value}, which does not fit {parameter.dtype}. Declare it with a wider type."
    elif "float" in parameter.dtype and not isinstance(value, numbers.Real):
        return f"is a {type(value).__name__}, but must be a number."
    return None


def _layout_problem(
    parameter: Parameter, shape: tuple[Extent, ...], tensor: _Tensor, symbols: dict[str, tuple[int, str]]
) -> str | None:
    if tensor.dtype != parameter.dtype:
        return f"has dtype {tensor.dtype}, but must have {parameter.dtype}. Convert it, or build for that dtype."
    remedy = "Pass a tensor of that shape, or build for this one."
    if len(tensor.shape) != len(shape):
        return f"has shape {tensor.shape}, but must have {len(shape)} dimensions. {remedy}"
    for axis, (wanted, size) in enumerate(zip(shape, tensor.shape, strict=True)):
        if needed := _mismatch(wanted, size, parameter.name, symbols):
            return f"has shape {tensor.shape}, but dimension {axis} must be {needed}. {remedy}"
    if 0 in tensor.shape:
        return None
    strides = parameter.strides or View.contiguous(*tensor.shape).strides
    for axis, (wanted, stride) in enumerate(zip(strides, tensor.strides, strict=True)):
        if tensor.shape[axis] > 1 and (needed := _mismatch(wanted, stride, parameter.name, symbols)):
            return (
                f"has strides {tensor.strides}, but stride {axis} must be {needed}. Pass a contiguous copy, or build "
                "for this layout."
            )
    return None


def _placement_problem(parameter: Parameter, tensor: _Tensor, first_device: str, first_name: str) -> str | None:
    if not tensor.device.startswith("cuda"):
        return f"is on the device {tensor.device}, but must be on a CUDA GPU. Move it there, or use kernel.simulate."
    if tensor.device != first_device:
        return f"is on the device {tensor.device}, but {first_name} is on {first_device}. Move them to one GPU."
    if 0 not in tensor.shape and tensor.address % parameter.alignment:
        return (
            f"starts at address {tensor.address:#x}, but needs an alignment of {parameter.alignment} bytes. "
            "Pass a fresh copy, or slice it at an aligned offset."
        )
    return None


def _mismatch(wanted: Extent, actual: int, owner: str, symbols: dict[str, tuple[int, str]]) -> str | None:
    """What `actual` should have been. A symbol takes its value from the first tensor that has it."""
    if isinstance(wanted, int):
        return None if wanted == actual else str(wanted)
    value, source = symbols.setdefault(wanted, (actual, owner))
    return None if value == actual else f"{wanted} = {value}, as in {source}"


def _describe(value: Any, wanted: str) -> _Tensor | None:
    if isinstance(value, _Tensor):
        return value
    if isinstance(value, np.ndarray):
        if value.ndim and wanted == f"{value.dtype}x{value.shape[-1]}":  # as Tensor.numpy() gives vectors
            strides = tuple(stride // (value.itemsize * value.shape[-1]) for stride in value.strides[:-1])
            return _Tensor(wanted, value.shape[:-1], strides, "cpu", value.ctypes.data)
        strides = tuple(stride // value.itemsize for stride in value.strides)
        return _Tensor(str(value.dtype), value.shape, strides, "cpu", value.ctypes.data)
    if hasattr(value, "data_ptr") and hasattr(value, "stride"):  # torch, which will not export some tensors
        dtype = str(value.dtype).removeprefix("torch.")
        return _Tensor(dtype, tuple(value.shape), tuple(value.stride()), str(value.device), value.data_ptr())
    if not hasattr(value, "__dlpack__"):
        return None
    tensor = value if isinstance(value, tvm_ffi.Tensor) else tvm_ffi.from_dlpack(value)
    return _Tensor(str(tensor.dtype), tuple(tensor.shape), tuple(tensor.strides), str(tensor.device), tensor.data_ptr())
