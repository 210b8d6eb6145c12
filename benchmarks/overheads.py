"""What a kernel costs apart from its work on the GPU: a build, a cache hit, and the host's time for each call.

python benchmarks/overheads.py
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable

import tirlower
from tirlower import schedules
from tirlower.runtime.device import why_no_gpu

_ROUNDS, _CALLS = 21, 100


def time_one_build() -> None:
    start = time.perf_counter()
    sch = schedules.matmul(4096, 4096, 4096)
    scheduled = time.perf_counter()
    tirlower.build(sch)
    print(scheduled - start, time.perf_counter() - scheduled)


def report_builds(repeats: int) -> None:
    """Each sample is the first build of a new process, after its imports."""

    def sample(cache: str) -> list[float]:
        environment = {**os.environ, "TIRLOWER_CACHE_DIR": cache, "TIRLOWER_CACHE": "1", "TIRLOWER_DUMP_DIR": ""}
        command = [sys.executable, __file__, "--child"]
        return list(map(float, subprocess.check_output(command, env=environment, text=True).split()))

    samples = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            samples.append([*sample(cache), sample(cache)[1]])
    schedule, build, hit = map(statistics.median, zip(*samples, strict=True))
    print(f"matmul(4096, 4096, 4096), median of {repeats} new processes")
    print(f"  schedule   {schedule * 1e3:7.0f} ms")
    print(f"  build      {build * 1e3:7.0f} ms")
    print(f"  cache hit  {hit * 1e3:7.0f} ms  ({build / hit:.0f}x faster)")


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


def report_calls() -> None:
    import torch

    size = 2048
    a, b, c = (torch.randn(size, size, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    static, dynamic = (tirlower.build(schedules.matmul(m, size, size)) for m in (size, None))
    module, transposed = static.module.main, b.T
    calls: dict[str, Callable[[], object]] = {
        "kernel": lambda: static(a, b, c),
        "kernel, dynamic M": lambda: dynamic(a, b, c),
        "kernel, sm_count=64": lambda: static(a, b, c, sm_count=64),
        "TVM's packed call alone": lambda: module(a, b, c),
        "torch.mm, into a tensor": lambda: torch.mm(a, transposed, out=c),
    }
    print(f"host time of a call, {torch.cuda.get_device_name()}")
    for name, seconds in host_seconds(calls).items():
        print(f"  {name:32}{seconds * 1e6:6.1f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="new processes for each build figure; 0 skips them")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return time_one_build()
    if options.repeats > 0:
        report_builds(options.repeats)
    if reason := why_no_gpu() or (importlib.util.find_spec("torch") is None and "torch is not installed"):
        print(f"Calls are not timed: {reason}.")
    else:
        report_calls()


if __name__ == "__main__":
    main()
