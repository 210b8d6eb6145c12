"""Counters in global memory that are zero when a kernel starts, because the kernel before left them so.

Kernels that cannot run at once may share a set: those of one stream, or those that one stream records into one CUDA
graph. A graph needs its own, as it may be replayed on any stream. A set takes 1 KB, and is never given back.
"""

import threading

import tvm_ffi

from tirlower.runtime.driver_api import bindings, call, current_stream, despite_capture

COUNTERS = "tirlower.counters"  # the global function that host code calls

_SLAB_BYTES = 1 << 20

_sets: dict[tuple[int, ...], int] = {}
_unused: dict[tuple[int, int], list[int]] = {}
_lock = threading.Lock()


@tvm_ffi.register_global_func(COUNTERS, override=True)
def counters(device: int, nbytes: int) -> int:
    driver, stream = bindings(), current_stream(device)
    if call(driver.cuStreamIsCapturing, stream):
        key: tuple[int, ...] = (device, nbytes, stream, int(call(driver.cuStreamGetCaptureInfo, stream)[1]))
    else:  # A handle may stand for a stream of each thread, or outlive its stream. An id does neither.
        key = (device, nbytes, int(call(driver.cuStreamGetId, stream)))
    return _sets.get(key) or _new_set(key, device, nbytes)


def _new_set(key: tuple[int, ...], device: int, nbytes: int) -> int:
    with _lock:
        if key not in _sets:
            if not _unused.get((device, nbytes)):
                start = _zeroed_slab()
                _unused[device, nbytes] = list(range(start, start + _SLAB_BYTES - nbytes + 1, nbytes))
            _sets[key] = _unused[device, nbytes].pop()
        return _sets[key]


def _zeroed_slab() -> int:
    """Zeroed on a stream of its own, so that a graph being captured gets no node for it."""
    driver = bindings()
    with despite_capture():
        address = call(driver.cuMemAlloc, _SLAB_BYTES)
        stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        call(driver.cuMemsetD8Async, address, 0, _SLAB_BYTES, stream)
        call(driver.cuStreamSynchronize, stream)
        call(driver.cuStreamDestroy, stream)
    return int(address)
