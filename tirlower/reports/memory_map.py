"""Lay an arena out as boxes: steps across, bytes down."""

import itertools
from dataclasses import dataclass

from tirlower.ir.arena import SharedBuffer, SharedMemory

_HEIGHT = 150  # in pixels, before small buffers are stretched
_LEAST_BAND = 19  # room for a line of text


@dataclass(frozen=True)
class Box:
    buffer: SharedBuffer
    overlays: tuple[str, ...]  # the other buffers that use some of its bytes
    left: float  # these two in per cent
    width: float
    top: int  # these two in pixels
    height: int


@dataclass(frozen=True)
class MemoryMap:
    boxes: list[Box]
    ticks: dict[int, int]  # from a byte offset to its distance from the top
    steps: int


def memory_map(memory: SharedMemory) -> MemoryMap:
    """To scale, except that every span between two boundaries is tall enough to read: an mbarrier has eight bytes."""
    edges = sorted({0, *(edge for buffer in memory.buffers for edge in (buffer.offset, buffer.end))})
    ticks = {0: 0}
    for start, end in itertools.pairwise(edges):
        ticks[end] = ticks[start] + max(round(_HEIGHT * (end - start) / edges[-1]), _LEAST_BAND)
    steps = max((buffer.lifetime[1] + 1 for buffer in memory.buffers), default=1)
    boxes = [
        Box(
            buffer,
            overlays_of(buffer, memory),
            round(100 * buffer.lifetime[0] / steps, 2),
            round(100 * (buffer.lifetime[1] + 1 - buffer.lifetime[0]) / steps, 2),
            ticks[buffer.offset],
            ticks[buffer.end] - ticks[buffer.offset],
        )
        for buffer in memory.buffers
    ]
    return MemoryMap(boxes, ticks, steps)


def overlays_of(buffer: SharedBuffer, memory: SharedMemory) -> tuple[str, ...]:
    return tuple(other.name for other in memory.buffers if other is not buffer and other.overlaps(buffer))
