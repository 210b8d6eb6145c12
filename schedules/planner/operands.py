"""What the planner knows of a left operand that is computed in registers: its depths, its memory and its time.

The fields of a choice may be arrays, as in the cost model.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tirlower.hardware import MMA_ROWS, SWIZZLE_SPANS

DECODED_DEPTHS = (64, 128, 256, 512, 1024)
CHAINED_DEPTHS = (16, 32, 64, 128, 192, 256)
CHAINED_SLOTS = 2  # for the second product's weights
OPERAND_BYTES = 2
INNER_DEPTH = SWIZZLE_SPANS[0] // OPERAND_BYTES  # of a step of the first product

_LEAST_PART, _MOST_PART = 64, 256
_SLACK_BYTES = 512  # a slot's barriers, and the alignment of its several tiles
_LEAST_MMA_CYCLES, _MMA_CYCLES_PER_COLUMN = 16.0, 0.5  # of one instruction with its left operand in registers
_DECODE_CYCLES = 2.9  # for one term of 64 rows
_OVERLAP, _OVERLAP_ALONE = 2.3, 1.8  # the p of the p-norm of decoding and multiplying, with and without two warpgroups
_TRIP_CYCLES = 200.0  # a trip ends with nothing in flight
_SHALLOW_PACE = 1.06
_MASKED_PACE = 1.5  # of decoding, by its count of instructions
_INNER_BYTES_PER_CYCLE = 60.0
_INNER_EPILOGUE_CYCLES = 4.0  # for one column of 64 rows


@dataclass(frozen=True)
class Decoded:
    """Packed weights."""

    swap: bool  # they are B
    packed_bytes: tuple[int, ...]  # what a stage holds for 64 rows at each of DECODED_DEPTHS, or 0 if none can
    promote: bool  # scales multiply the sums of its parts
    whole_depth: int  # a tile_k that does not divide this reaches past K, and so masks its terms
    sections: int  # such weights, each with sums of its own for the whole tile

    # Measured, neither gains anything, and a box of scales has too few rows to share out.
    by_default: ClassVar[dict[str, Any]] = {"cluster_m": 1, "cluster_n": 1, "ping_pong": False}

    @property
    def depths(self) -> list[int]:
        return [depth for depth, nbytes in zip(DECODED_DEPTHS, self.packed_bytes, strict=True) if nbytes]

    @property
    def share_in_memory(self) -> float:
        """The bytes that are read, against those of the operand."""
        return self.packed_bytes[-1] / (MMA_ROWS * DECODED_DEPTHS[-1] * OPERAND_BYTES)

    def held_columns(self, choice: Any) -> int:
        """Its registers, as columns of an accumulator."""
        other_sums = (self.sections - 1) * (1 + self.promote) * choice.mma_columns
        return int(min(choice.tile_k * self.sections // 2, decoded_part(choice)) + other_sums)

    def objection(self, choice: Any) -> str | None:
        is_split = self.sections > 1 and choice.batched_parts > 1
        return "two sums that an epilogue combines can be split only with stream_k" if is_split else None

    def stage_bytes(self, choice: Any) -> int:
        packed = self.packed_bytes[DECODED_DEPTHS.index(choice.tile_k)] * choice.mma_rows // MMA_ROWS
        return int(packed + choice.tile_k * choice.mma_columns * OPERAND_BYTES + _SLACK_BYTES)

    def other_bytes(self, choice: Any) -> int:
        return 0

    def step_cycles(self, choice: Any) -> Any:
        decoding = choice.mma_rows // MMA_ROWS * choice.tile_k * _DECODE_CYCLES
        decoding = decoding * np.where(self.whole_depth % choice.tile_k, _MASKED_PACE, 1.0)
        multiplying = _mma_cycles(choice, choice.mma_columns, choice.tile_k)
        p = np.where(choice.warpgroups > 1, _OVERLAP, _OVERLAP_ALONE)
        exposed = np.where(choice.warpgroups > 1, np.minimum(decoding / multiplying, 1) ** 2, 1) * _TRIP_CYCLES
        return (self.sections * (decoding**p + multiplying**p) ** (1 / p) + exposed) * _ring_pace(choice)


@dataclass(frozen=True)
class Chained:
    """The result of an inner product, of which each trip computes `tile_k` columns."""

    depths: tuple[int, ...]  # that suit the inner epilogue
    k: int
    sections: int
    tiles: int  # float32 tiles of that width which the inner product and its epilogue hold
    vector_bytes: int  # that the inner epilogue stages for each column
    share_in_memory: float

    swap: ClassVar[bool] = False
    promote: ClassVar[bool] = False
    by_default: ClassVar[dict[str, Any]] = {}

    def held_columns(self, choice: Any) -> int:
        return int(choice.tile_k * self.tiles + choice.tile_k // 2)

    def objection(self, choice: Any) -> str | None:
        is_plain = choice.split_k == 1 and not (choice.stream_k or choice.defer_stores or choice.ping_pong)
        return None if is_plain else "two products in one kernel rule out split_k, stream_k, defer_stores and ping_pong"

    def stage_bytes(self, choice: Any) -> int:
        return int((choice.tile_m + self.sections * choice.tile_k) * INNER_DEPTH * OPERAND_BYTES + _SLACK_BYTES)

    def other_bytes(self, choice: Any) -> int:
        per_term = choice.tile_n * OPERAND_BYTES + self.vector_bytes
        return int(CHAINED_SLOTS * (choice.tile_k * per_term + _SLACK_BYTES))

    def step_cycles(self, choice: Any) -> Any:
        loading = (choice.tile_m + self.sections * choice.tile_k) * self.k * OPERAND_BYTES / _INNER_BYTES_PER_CYCLE
        inner = np.maximum(self.sections * _mma_cycles(choice, choice.tile_k, self.k), loading)
        between = choice.tile_m // MMA_ROWS * choice.tile_k * _INNER_EPILOGUE_CYCLES + 2 * _TRIP_CYCLES
        return inner * _ring_pace(choice) + between + _mma_cycles(choice, choice.tile_n, choice.tile_k)


def decoded_part(choice: Any) -> Any:
    """So many terms are decoded at a time. Each part starts with a wait for shared memory, so long ones are best.

    But a promotion waits for its product, which only the next part can hide.
    """
    longest = np.where(choice.promote, _LEAST_PART, np.clip(choice.tile_k // 2, 2 * _LEAST_PART, _MOST_PART))
    return np.minimum(choice.tile_k, longest)


def computed_from_json(fields: dict[str, Any]) -> Decoded | Chained:
    kind: Any = Decoded if "packed_bytes" in fields else Chained
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})  # type: ignore[no-any-return]


def _ring_pace(choice: Any) -> Any:
    """A single slot is not filled while it is read."""
    return np.where(choice.stages < 2, 2.0, np.where(choice.stages < 3, _SHALLOW_PACE, 1.0))


def _mma_cycles(choice: Any, columns: Any, depth: Any) -> Any:
    instructions = choice.mma_rows // MMA_ROWS * depth / 16
    return instructions * np.maximum(columns * _MMA_CYCLES_PER_COLUMN, _LEAST_MMA_CYCLES)
