"""Schedules, and the primitives that they are written with."""

from tirlower.schedules import hopper
from tirlower.schedules.config import Config
from tirlower.schedules.dense import matmul
from tirlower.schedules.dispatch import candidates, plans
from tirlower.schedules.grouped import grouped_gemm

__all__ = ["Config", "candidates", "grouped_gemm", "hopper", "matmul", "plans"]
