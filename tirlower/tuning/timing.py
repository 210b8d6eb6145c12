"""Time GPU calls against each other."""

import random
import statistics
from collections.abc import Callable, Mapping
from typing import Any

SAMPLES = 33
_PAUSE_CYCLES = 6_000_000
_FLUSH_BYTES = 256 << 20


def measure(calls: Mapping[Any, Callable[[], Any]], samples: int = SAMPLES) -> dict[Any, float]:
    """The median seconds of each call, taken in shuffled round-robin with a cold L2.

    The pause runs on the GPU: it lets the card cool, and lets the host queue the sample before it starts, so that no
    launch cost gets between the two events.
    """
    import torch

    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    for call in calls.values():
        call()
    torch.cuda.synchronize()
    order, shuffler = list(calls), random.Random(0)
    events: dict[Any, list[Any]] = {name: [] for name in calls}
    for _ in range(samples):
        shuffler.shuffle(order)
        for name in order:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(_PAUSE_CYCLES)
            flush.zero_()
            start.record()
            calls[name]()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in pairs) / 1e3 for name, pairs in events.items()}
