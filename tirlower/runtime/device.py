"""Find the GPU, make it current for a call, and tell host code how many CTAs it can keep resident."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tirlower.runtime import toolkit
from tirlower.runtime.call import CALL
from tirlower.runtime.driver_api import bindings, call

# The global functions that host code calls.
ENTER_DEVICE = "tirlower.enter_device"
RESIDENT_CTAS = "tirlower.resident_ctas"

PROBE_PTX = ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n"
_CUDA_13 = 13_000  # as cuDriverGetVersion writes it

_resident: dict[tuple[int, int, int], int] = {}


def load_cuda_runtime() -> str | None:
    """Load TVM's CUDA runtime, if importing TVM did not. Returns the reason if that cannot be done.

    TVM looks for libcudart only where the system's loader does, and so misses the one that pip installed.
    """
    if tvm_ffi.get_global_func("device_api.cuda", allow_missing=True) is not None:
        return None
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no GPU driver (libcuda.so.1 was not found)"
    try:
        ctypes.CDLL(str(toolkit.library("cudart", "nvidia-cuda-runtime")))
        ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))
    except OSError as error:
        return f"TVM's CUDA runtime does not load ({error})"
    return None


def why_no_gpu() -> str | None:
    """None if there is a GPU to launch on."""
    if reason := load_cuda_runtime():
        return reason
    driver = bindings()
    if (version := call(driver.cuDriverGetVersion)) < _CUDA_13:
        return (
            f"the NVIDIA driver is too old: it supports CUDA {version // 1000}.{version % 1000 // 10}, and CUDA 13 "
            "needs release 580 or later"
        )
    (status,) = driver.cuInit(0)
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        return "the NVIDIA driver shows no GPU to this process"
    return f"the NVIDIA driver fails to start, with {status.name}" if status else None


@tvm_ffi.register_global_func(ENTER_DEVICE, override=True)
def enter_device(_device_type: int, device: int) -> None:
    """Make the device current until the call ends. If a context of it already is, a green one say, that one stays."""
    driver = bindings()
    no_context, current = driver.cuCtxGetDevice()
    if no_context or int(current) != device:
        call(driver.cuCtxPushCurrent, _primary_context(device))
        CALL.borrowed[object()] = driver.cuCtxPopCurrent


@functools.cache
def _primary_context(device: int) -> Any:
    return call(bindings().cuDevicePrimaryCtxRetain, call(bindings().cuDeviceGet, device))


@tvm_ffi.register_global_func(RESIDENT_CTAS, override=True)
def capped_ctas(device: int, cluster: int) -> int:
    return min(resident_ctas(device, cluster), max(CALL.sm_count // cluster, 1) * cluster)


def resident_ctas(device: int, cluster: int) -> int:
    """How many CTAs, one to an SM, run at once in clusters of this size: whole clusters, and at least one."""
    key = (int(bindings().cuCtxGetCurrent()[1]), device, cluster)  # a green context has only some of the SMs
    if key not in _resident:
        _resident[key] = max(_resident_clusters(device, cluster), 1) * cluster
    return _resident[key]


def _resident_clusters(device: int, cluster: int) -> int:
    """A cluster lies within one GPC, and GPCs differ in size, so only the driver knows. The device must be current."""
    driver = bindings()
    if cluster == 1:
        sms = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        return int(call(driver.cuCtxGetDevResource, call(driver.cuCtxGetCurrent), sms).sm.smCount)
    # An empty kernel that asks for all of an SM's shared memory stands for any kernel with one CTA to an SM.
    most = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    nbytes = call(driver.cuDeviceGetAttribute, most, call(driver.cuDeviceGet, device))
    # The module is never unloaded: that would synchronise the device, which a graph capture forbids.
    probe = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, PROBE_PTX.encode() + b"\0"), b"probe")
    allowed = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call(driver.cuFuncSetAttribute, probe, allowed, nbytes)

    shape = driver.CUlaunchAttribute()
    shape.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape.value.clusterDim.x, shape.value.clusterDim.y, shape.value.clusterDim.z = cluster, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = cluster, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 128, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = nbytes, [shape], 1
    return int(call(driver.cuOccupancyMaxActiveClusters, probe, config))


# So that tvm.cuda() works for the user's own tensors too.
load_cuda_runtime()
