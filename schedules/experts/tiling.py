"""The tiles of each product of the layer, from the number of pairs that an expert can expect."""

import math
from typing import NamedTuple

from tirlower.hardware import MMA_ROWS

HEIGHTS = (16, 32, 64, 128, 192)
TRAINING_HEIGHTS = (64, 128, 192)  # an epilogue that reduces its rows cannot be swapped
FP8_HEIGHTS = (64, 128)  # and three warpgroups have no registers for partial sums
WORTH_A_COPY = 8192  # a weight gradient this wide reads each token so often that a copy and TMA beat a gather


class Tiling(NamedTuple):
    height: int  # rows of pairs
    width: int
    depth: int = 64
    stages: int | None = None
    band: int = 8
    defer_stores: bool = False

    @property
    def is_swapped(self) -> bool:
        """So few rows can only be a product's columns."""
        return self.height % MMA_ROWS != 0


def height_for(pairs: int, experts: int, heights: tuple[int, ...]) -> int:
    """The lowest tile that holds nearly every expert's rows, so that its weights are read once."""
    mean = pairs / experts
    return next((height for height in heights if mean + 2 * math.sqrt(mean) <= height), 128)


def for_expanding(height: int) -> Tiling:
    """The width is that of the gate, and of the up projection beside it."""
    if height < MMA_ROWS:
        return Tiling(height, 64, 128, 5)
    if height == 128:  # three warpgroups have no registers for a deferred tile
        return Tiling(height, 128, band=16, defer_stores=True)
    return Tiling(height, 128 if height < 128 else 96)


def for_contracting(height: int, width: int) -> Tiling:
    if height < MMA_ROWS:
        return Tiling(height, 64, 256, 4)
    return Tiling(height, 128 if height > 128 else _least_wasteful(width), band=16, defer_stores=True)


def _least_wasteful(extent: int) -> int:
    """A narrower tile is a little slower for each column."""
    return min((256, 192, 128), key=lambda width: -(-extent // width) * (width + 32))


def for_gate_gradient(height: int, width: int) -> Tiling:
    return Tiling(height, _least_wasteful(width), band=16) if height == 128 else Tiling(height, 128)


def for_weight_gradient(width: int) -> Tiling:
    """The height is along the tensor that is gathered, and the depth along the rows."""
    return Tiling(128, _least_wasteful(width), MMA_ROWS, defer_stores=True)
