"""Compiled host and device code, and how it becomes a function that TVM's runtime can call."""

import functools
import re
import struct
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tirlower.runtime.device import ENTER_DEVICE, RESIDENT_CTAS
from tirlower.runtime.driver_api import bindings, call
from tirlower.runtime.shortcuts import shortcuts
from tirlower.runtime.signature import Signature


@dataclass(frozen=True)
class DeviceFunction:
    """A CUDA kernel. A launch passes its arguments, and then the values that its launch tags call for."""

    name: str
    argument_types: tuple[str, ...]  # each a dtype, "handle" or "tensormap"
    launch_tags: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    entry: str | None  # None if no one function stands out
    signature: Signature | None
    host_ir: str = field(repr=False)  # LLVM assembly: checks the arguments, encodes tensor maps and launches
    cubin: bytes = field(repr=False)
    functions: tuple[DeviceFunction, ...]
    sized_at_launch: tuple[str, ...] = ()  # the functions whose shared memory depends on the arguments

    def host_module(self, redirected: dict[str, str] | None = None) -> tvm.runtime.Module:
        """The host code finds its callees by name. `redirected` gives some of them other names."""
        text = self.host_ir
        for old, new in (redirected or {}).items():
            text = re.sub(rf'\[\d+ x i8\] c"{re.escape(old)}\\00"', rf'[{len(new) + 1} x i8] c"{new}\\00"', text)
        with tempfile.TemporaryDirectory(prefix="tirlower-") as folder:
            file = Path(folder) / "host.ll"
            file.write_text(text, encoding="utf-8")
            return tvm_ffi.load_module(str(file), keep_module_alive=False)

    def load(self, capped: bool = False) -> tvm.runtime.Module:
        """Needs TVM's CUDA runtime. Each GPU loads the cubin when it first launches a kernel.

        Only `capped` code heeds a call's `sm_count`, for which it must ask Python at each call.
        """
        if not self.functions:
            return self.host_module()
        serialized = serialize_cuda_module("cubin", self.functions, self.cubin)
        growing = {name: _register_growing(serialized, name) for name in self.sized_at_launch}
        # TVM's own way to set the device would replace the caller's context, and never put it back.
        services = shortcuts() | {"__tvm_set_device": shortcuts()[ENTER_DEVICE]}
        host = self.host_module(services | growing | ({RESIDENT_CTAS: RESIDENT_CTAS} if capped else {}))
        host.import_module(_cuda_module(serialized))
        return host


@functools.cache
def _register_growing(serialized: bytes, kernel: str) -> str:
    """The name of a launcher for a kernel whose shared memory, the last argument of its launch, may grow.

    TVM raises a kernel's limit only at the first launch through each handle, so a larger size gets a new handle.
    """
    module = _cuda_module(serialized)
    largest: dict[int, tuple[int, Any]] = {}

    def launch(*arguments: Any) -> None:
        device = int(call(bindings().cuCtxGetDevice))
        nbytes, handle = largest.get(device, (-1, None))
        if arguments[-1] > nbytes:
            nbytes, handle = arguments[-1], module.get_function(kernel)
        handle(*arguments)
        largest[device] = nbytes, handle

    name = f"tirlower.launch.{id(module)}.{kernel}"
    tvm_ffi.register_global_func(name, launch, override=True)
    return name


@functools.cache
def _cuda_module(serialized: bytes) -> tvm.runtime.Module:
    """Kept for good: a CUDA graph may outlive the Kernel that it captured, and unloading would break a capture."""
    return tvm_ffi.get_global_func("ffi.Module.load_from_bytes.cuda")(serialized)


def serialize_cuda_module(kind: str, functions: tuple[DeviceFunction, ...], code: bytes) -> bytes:
    """The bytes in which TVM saves a CUDA module. Without a driver, TVM itself will not put a cubin in one."""
    table = [_sized(function.name.encode()) + _serialize_function(function) for function in functions]
    return _sized(kind.encode()) + _counted(table) + _sized(code)


def _serialize_function(function: DeviceFunction) -> bytes:
    dtypes = [tvm_ffi.dtype("handle" if kind == "tensormap" else kind) for kind in function.argument_types]
    return (
        _sized(function.name.encode())
        + _counted([struct.pack("<BBH", dtype.type_code, dtype.bits, dtype.lanes) for dtype in dtypes])
        + _counted([_sized(tag.encode()) for tag in function.launch_tags])
        + _counted([struct.pack("<i", kind == "tensormap") for kind in function.argument_types])
    )


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _counted(items: list[bytes]) -> bytes:
    return struct.pack("<Q", len(items)) + b"".join(items)
