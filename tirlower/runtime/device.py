"""Find the GPU, and tell host code how many CTAs it can keep resident."""

import ctypes
import threading
from pathlib import Path

import tvm
import tvm_ffi
from cuda import pathfinder

from tirlower.runtime.driver_api import bindings, call

RESIDENT_CTAS = "tirlower.resident_ctas"  # the global function that host code calls
PROBE_PTX = ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n"


class _Limits(threading.local):
    sm_count: int | None = None  # of the call that this thread is making


LIMITS = _Limits()
_resident: dict[tuple[int, int], int] = {}


def load_cuda_runtime() -> str | None:
    """Load TVM's CUDA runtime, if importing TVM did not. Returns the reason if that cannot be done.

    TVM looks for libcudart only where the system's loader does, and so misses the one that pip installed.
    """
    if tvm_ffi.get_global_func("device_api.cuda", allow_missing=True) is not None:
        return None
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed (libcuda.so.1 was not found)"
    try:
        pathfinder.load_nvidia_dynamic_lib("cudart")
        ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))
    except (OSError, RuntimeError) as error:
        return f"TVM's CUDA runtime does not load ({error})"
    return None


def why_no_gpu() -> str | None:
    """None if there is a GPU to launch on."""
    return load_cuda_runtime() or (None if tvm.cuda().exist else "the NVIDIA driver shows no GPU to this process")


@tvm_ffi.register_global_func(RESIDENT_CTAS, override=True)
def resident_ctas(device: int, cluster: int) -> int:
    """How many CTAs, one to an SM, run at once in clusters of this size: whole clusters, and at least one."""
    ctas = _resident.get((device, cluster))
    if ctas is None:
        ctas = _resident[device, cluster] = max(_resident_clusters(device, cluster), 1) * cluster
    limit = LIMITS.sm_count
    return ctas if limit is None else min(ctas, max(limit // cluster, 1) * cluster)


def _resident_clusters(device: int, cluster: int) -> int:
    """A cluster lies within one GPC, and GPCs differ in size, so only the driver knows. The device must be current."""
    if cluster == 1:
        return int(tvm.cuda(device).multi_processor_count)
    driver = bindings()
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
