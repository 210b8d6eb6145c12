"""Global memory that a call needs between its kernels. It is allocated in stream order.

TVM's own workspace is free again as soon as the host returns, so a call on another stream, or the replay of a CUDA
graph, may find it in use. A call with torch's tensors takes it from torch's allocator, which may be holding all the
free memory, and which adds no node to a graph.
"""

import functools
import sys
from typing import Any

import tvm_ffi

from tirlower.runtime.call import CALL
from tirlower.runtime.driver_api import bindings, call, current_stream, despite_capture

# The global functions that host code calls.
ALLOCATE = "tirlower.allocate"
RELEASE = "tirlower.release"


@tvm_ffi.register_global_func(ALLOCATE, override=True)
def allocate(device: int, nbytes: int) -> int:
    nbytes = max(nbytes, 1)
    torch: Any = sys.modules.get("torch")
    for value in CALL.arguments if torch else ():
        if isinstance(value, torch.Tensor):
            return _from_torch(torch, device, nbytes)
    driver, stream = bindings(), current_stream(device)
    address = int(call(driver.cuMemAllocFromPoolAsync, nbytes, _pool(device), stream))
    CALL.borrowed[address] = functools.partial(call, driver.cuMemFreeAsync, address, stream)
    return address


def _from_torch(torch: Any, device: int, nbytes: int) -> int:
    """As `torch.cuda.caching_allocator_alloc` does once it has set the device, which here is already current."""
    try:
        address: int = torch._C._cuda_cudaCachingAllocator_raw_alloc(nbytes, current_stream(device))
    except torch.OutOfMemoryError as error:
        CALL.failure = error
        raise
    CALL.borrowed[address] = functools.partial(torch._C._cuda_cudaCachingAllocator_raw_delete, address)
    return address


@tvm_ffi.register_global_func(RELEASE, override=True)
def release(_device: int, address: int) -> None:
    CALL.borrowed.pop(address)()


@functools.cache
def _pool(device: int) -> Any:
    """A pool of our own, because the default one gives its memory up at each synchronisation."""
    driver = bindings()
    where = driver.CUmemPoolProps()
    where.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    where.location.type, where.location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device
    with despite_capture():
        pool = call(driver.cuMemPoolCreate, where)
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call(driver.cuMemPoolSetAttribute, pool, threshold, driver.cuuint64_t(2**64 - 1))
    return pool
