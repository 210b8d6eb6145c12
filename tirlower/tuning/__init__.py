"""Choosing a configuration by measurement."""

from tirlower.tuning.record import Measurement
from tirlower.tuning.search import Tuning, tune

__all__ = ["Measurement", "Tuning", "tune"]
