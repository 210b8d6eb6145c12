"""The benchmarks are timed exactly as `tirlower bench` and `tirlower.tune` time."""

from tirlower.tuning.timing import SAMPLES, measure

__all__ = ["SAMPLES", "measure"]
