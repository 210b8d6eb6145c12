"""The bytes of the arena that each statement hands to a TMA store, and those that it makes unsafe for one in flight.

Staging tiles are swizzled with xor, which defeats interval arithmetic, but their indices range over only a CTA's
threads and a few short loops. So they are evaluated outright. An index that depends on anything else counts as the
whole buffer.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, tirx

from tirlower.analysis import effects
from tirlower.analysis.pointers import pointer_aliases
from tirlower.hardware import SHARED_MEMORY_BYTES, WARP_THREADS
from tirlower.ir import ops
from tirlower.ir.arena import placements
from tirlower.ir.nodes import constant, dtype_of, element_bytes
from tirlower.ir.scalars import conjuncts

_UNIT = 16  # bytes to a bit; TMA addresses nothing finer
_EVERYTHING = (1 << SHARED_MEMORY_BYTES // _UNIT) - 1
_MOST_POINTS = 1 << 20

_OPERATORS: dict[Any, Any] = {
    tirx.Add: np.add,
    tirx.Sub: np.subtract,
    tirx.Mul: np.multiply,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.BitwiseAnd: np.bitwise_and,
    tirx.BitwiseOr: np.bitwise_or,
    tirx.BitwiseXor: np.bitwise_xor,
    tirx.LShift: np.left_shift,
    tirx.RShift: np.right_shift,
}


@dataclass(frozen=True)
class Bytes:
    """A set of arena bytes, over all threads and iterations, and the access that reaches them."""

    bits: int
    access: str  # "write of C_shared"
    buffer: tirx.Buffer | None = None

    def meets(self, other: "Bytes") -> bool:
        return bool(self.bits & other.bits)

    def common_span(self, other: "Bytes") -> str:
        both = self.bits & other.bits
        return f"{((both & -both).bit_length() - 1) * _UNIT}-{both.bit_length() * _UNIT - 1}"


class StagedBytes:
    """`stored[stmt]` is what a TmaStore reads. `reused[stmt]` is what any statement writes or gives to a producer."""

    def __init__(self, kernel: tirx.PrimFunc) -> None:
        self.stored: dict[tirx.Stmt, set[Bytes]] = defaultdict(set)
        self.reused: dict[tirx.Stmt, set[Bytes]] = defaultdict(set)
        self._offsets = placements(kernel)
        self._aliases = pointer_aliases(kernel.body)
        self._values: dict[tirx.Var, np.ndarray | None] = {}
        self._axes = 0
        self._visit(kernel.body, np.ones((), bool))

    def _visit(self, stmt: tirx.Stmt | None, running: np.ndarray) -> set[Bytes]:
        if stmt is None:
            return set()
        found, axes = self._own(stmt, running), self._axes
        if isinstance(stmt, tirx.SeqStmt):
            found = found.union(*(self._visit(child, running) for child in stmt.seq))
        elif isinstance(stmt, tirx.IfThenElse):
            known = [value for part in conjuncts(stmt.condition) if (value := self._value(part)) is not None]
            taken = math.prod(known, start=np.ones((), bool)).astype(bool)
            found |= self._visit(stmt.then_case, running & taken)
            is_exact = len(known) == len(conjuncts(stmt.condition))
            found |= self._visit(stmt.else_case, running & ~taken if is_exact else running)
        elif isinstance(stmt, tirx.For | tirx.While | tirx.AttrStmt):
            if isinstance(stmt, tirx.For):
                self._values[stmt.loop_var] = self._range(constant(stmt.min), constant(stmt.extent))
            elif isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == "thread_extent":
                is_thread = stmt.node.thread_tag.startswith("threadIdx")
                self._values[stmt.node.var] = self._range(0, constant(stmt.value)) if is_thread else None
            found |= self._visit(stmt.body, running)
        elif isinstance(stmt, tirx.Bind):
            self._values[stmt.var] = self._value(stmt.value)
        if not isinstance(stmt, tirx.Bind):  # a bound RingSlot keeps its axis
            self._axes = axes
        self.reused[stmt] |= found
        return found

    def _own(self, stmt: tirx.Stmt, running: np.ndarray) -> set[Bytes]:
        if isinstance(stmt, tirx.Break | tirx.Continue | tirx.Return):
            return {Bytes(_EVERYTHING, "a jump")}
        if release := ops.ChannelRelease.match(stmt):
            return {Bytes(self._whole(tile), f"release of {tile.name}") for tile in effects.channel_tiles(release)}
        found = set()
        for access in effects.accesses(stmt, self._aliases):
            if access.completion is effects.Completion.STORE_WAIT:
                self.stored[stmt].add(
                    Bytes(self._bits(access, running), f"TMA store of {access.buffer.name}", access.buffer)
                )
            elif access.writes and access.completion is not effects.Completion.CHANNEL:
                found.add(Bytes(self._bits(access, running), str(access)))
        return found

    def _whole(self, buffer: tirx.Buffer) -> int:
        extents = [constant(extent) for extent in buffer.shape]
        if buffer not in self._offsets or None in extents:
            return _EVERYTHING
        size = math.prod(extent or 0 for extent in extents) * element_bytes(buffer)
        return _covering(np.array([self._offsets[buffer]]), size)

    def _bits(self, access: effects.Access, running: np.ndarray) -> int:
        if access.offset is None or access.rows is not None or access.buffer not in self._offsets:
            return self._whole(access.buffer)
        axes, starts = self._axes, np.array(self._offsets[access.buffer])
        terms = [(self._value(index), scale) for index, scale in access.offset]
        self._axes = axes
        for value, scale in terms:
            if value is None:
                return self._whole(access.buffer)
            starts = starts + value * scale
        starts, running = np.broadcast_arrays(starts, running)
        return _covering(starts[running], access.nbytes)

    def _range(self, start: int | None, count: int | None) -> np.ndarray | None:
        """The values of a new variable, along an axis of their own."""
        if start is None or count is None or count > 1024:
            return None
        self._axes += 1
        return np.arange(start, start + count).reshape(-1, *[1] * (self._axes - 1))

    def _value(self, expr: ir.Expr) -> np.ndarray | None:
        if isinstance(expr, tirx.IntImm):
            return np.array(int(expr.value))
        if isinstance(expr, tirx.Var):
            return self._values.get(expr)
        if slot := ops.RingSlot.match(expr):
            return self._range(0, slot.slots)
        if warp := ops.WarpId.match(expr):
            return self._value(warp.thread // WARP_THREADS)
        if isinstance(expr, tirx.Broadcast):
            return self._value(expr.value)
        if isinstance(expr, tirx.Ramp):
            parts = [self._value(expr.base), self._value(expr.stride), self._range(0, constant(expr.lanes))]
            return _apply(lambda base, stride, lane: base + stride * lane, parts)
        if isinstance(expr, tirx.Cast) and dtype_of(expr) in ("int32", "int64") and "int" in dtype_of(expr.value):
            return self._value(expr.value)
        function = _OPERATORS.get(type(expr))
        return function and _apply(function, [self._value(expr.a), self._value(expr.b)])


def _apply(function: Any, operands: list[np.ndarray | None]) -> np.ndarray | None:
    known = [operand for operand in operands if operand is not None]
    if len(known) < len(operands) or math.prod(np.broadcast_shapes(*(part.shape for part in known))) > _MOST_POINTS:
        return None
    with np.errstate(divide="ignore"):
        return np.asarray(function(*known))


def _covering(starts: np.ndarray, nbytes: int) -> int:
    units = SHARED_MEMORY_BYTES // _UNIT
    edges = np.bincount(np.clip(starts // _UNIT, 0, units), minlength=units + 1)
    edges -= np.bincount(np.clip(-(-(starts + nbytes) // _UNIT), 0, units), minlength=units + 1)
    return int.from_bytes(np.packbits(edges.cumsum() > 0, bitorder="little").tobytes(), "little")
