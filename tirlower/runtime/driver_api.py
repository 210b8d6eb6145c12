"""Calls to the CUDA driver."""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import tvm_ffi

from tirlower.errors import DeviceError


@functools.cache
def bindings() -> ModuleType:
    from cuda.bindings import driver  # slow to import, and useless without a GPU

    return driver


def call(function: Any, *arguments: Any) -> Any:
    """Call one of the bindings' functions, and return its result or results, if it has any."""
    returned = function(*arguments)
    if not (status := returned[0]):
        return returned[1] if len(returned) == 2 else returned[1:] or None
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise DeviceError(f"The GPU is out of memory: {function.__name__} failed. Free some, or use smaller tensors.")
    raise DeviceError(f"{function.__name__} failed with {status.name}. It needs a GPU in working order.")


def current_stream(device: int) -> int:
    return int(tvm_ffi.get_raw_stream(_cuda_device(device)))


_cuda_device = functools.cache(functools.partial(tvm_ffi.device, "cuda"))


@contextlib.contextmanager
def despite_capture() -> Iterator[None]:
    """A first call may come while a graph is being captured, which otherwise forbids setting things up."""
    driver = bindings()
    mode = call(driver.cuThreadExchangeStreamCaptureMode, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call(driver.cuThreadExchangeStreamCaptureMode, mode)
