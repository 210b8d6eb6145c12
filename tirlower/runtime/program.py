"""Compiled host and device code, and how it becomes a function that TVM's runtime can call."""

import functools
import struct
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import tvm
import tvm_ffi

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

    def host_module(self) -> tvm.runtime.Module:
        with tempfile.TemporaryDirectory(prefix="tirlower-") as folder:
            file = Path(folder) / "host.ll"
            file.write_text(self.host_ir, encoding="utf-8")
            return tvm_ffi.load_module(str(file), keep_module_alive=False)

    def load(self) -> tvm.runtime.Module:
        """Needs TVM's CUDA runtime. Each GPU loads the cubin when it first launches a kernel."""
        host = self.host_module()
        if self.functions:
            host.import_module(_cuda_module(serialize_cuda_module("cubin", self.functions, self.cubin)))
        return host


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
