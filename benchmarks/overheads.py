"""What a kernel costs apart from its work on the GPU: a build, a cache hit, and the host's time for each call.

python -m benchmarks.overheads                # measure, and write the figures of docs/api.md
python -m benchmarks.overheads --save FILE    # or keep them, for --load FILE to write
"""

import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import tirlower
from benchmarks import pages
from tirlower import schedules

_PAGE = Path(__file__).parent.parent / "docs" / "api.md"
_PROCESSES, _ROUNDS, _CALLS = 3, 21, 100
_SIZE = 2048


def _first_build(cache: str) -> tuple[float, float]:
    os.environ.update(TIRLOWER_CACHE_DIR=cache, TIRLOWER_CACHE="1", TIRLOWER_DUMP_DIR="")
    start = time.perf_counter()
    sch = schedules.matmul(4096, 4096, 4096)
    scheduled = time.perf_counter()
    tirlower.build(sch)
    return scheduled - start, time.perf_counter() - scheduled


def build_seconds() -> dict[str, float]:
    """Each sample is the first build of a new process, after its imports."""
    samples = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for _ in range(_PROCESSES):
            with tempfile.TemporaryDirectory(prefix="tirlower-") as cache:
                samples.append([*pool.apply(_first_build, [cache]), pool.apply(_first_build, [cache])[1]])
    names = ("Scheduling a 4096³ matmul", "Building it", "The same from the disk cache")
    return dict(zip(names, map(statistics.median, zip(*samples, strict=True)), strict=True))


def host_seconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The median of each call over interleaved rounds, each too short to fill the launch queue."""
    import torch

    samples: dict[str, list[float]] = {name: [] for name in calls}
    with torch.no_grad():
        for _ in range(_ROUNDS):
            for name, call in calls.items():
                torch.cuda.synchronize()
                samples[name].append(timeit.timeit(call, number=_CALLS) / _CALLS)
    return {name: statistics.median(each) for name, each in samples.items()}


def kernel_calls() -> dict[str, Callable[[], object]]:
    import torch

    a, b, c = (torch.randn(_SIZE, _SIZE, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    kernel, transposed = tirlower.build(schedules.matmul(_SIZE, _SIZE, _SIZE)), b.T
    return {
        "Calling a 2048³ matmul": lambda: kernel(a, b, c),
        "The same with `sm_count`": lambda: kernel(a, b, c, sm_count=64),
        "`torch.mm` into a tensor": lambda: torch.mm(a, transposed, out=c),
    }


def measure() -> dict[str, float]:
    return build_seconds() | host_seconds(kernel_calls())


def markdown(seconds: dict[str, float]) -> str:
    rows = [[name, f"{each * 1e3:.0f} ms" if each > 1e-3 else f"{each * 1e6:.1f} µs"] for name, each in seconds.items()]
    return pages.table(["What", "The host's time"], rows)


if __name__ == "__main__":
    pages.main(__doc__, _PAGE, measure, markdown)
