"""Infer the layout of each local tile, and find the accesses that no layout serves.

A product seeds its accumulator and its register operand, and every other 2-D tile is laid out alike. A vector takes
the layout of the axis that it is reduced onto or read along, and an elementwise step equates its vectors. A short
vector that is read in any other way is held whole by every thread.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import networkx as nx
from tvm import ir, tirx

from tirlower.analysis.linear import offset_from
from tirlower.analysis.prover import Facts
from tirlower.hardware import MMA_COLUMN_STEP, MMA_ROWS
from tirlower.ir.annotations import REDUCE
from tirlower.ir.layouts import Digit, Layout
from tirlower.ir.nodes import constant, element_bytes, find, rewrite, substitute, variables
from tirlower.ir.scalars import is_scalar
from tirlower.ir.tile_ops import Nest, TileMma, accesses, leaves, row_and_column

Layouts = Mapping[tirx.Buffer, Layout]
_MOST_HELD_WHOLE = 32


class Fit(NamedTuple):
    """An index walks the frame's `axis`, with the bits `flipped`, and then with its first digit shifted."""

    axis: int
    shift: ir.Expr
    flipped: int

    def moved(self, digits: tuple[Any, ...]) -> tuple[Any, ...]:
        """From the iteration's digits that count registers, to the element's."""
        if self.flipped:
            digits = digits[0] ^ self.flipped // MMA_COLUMN_STEP, digits[1] ^ self.flipped % 2
        return (digits[0] + self.shift, *digits[1:])


@dataclass(frozen=True, eq=False)
class Frame:
    """The layout of a nest's iterations: each thread runs those whose elements it holds."""

    axes: tuple[tuple[tirx.Var, int], ...]
    layout: Layout

    @staticmethod
    def of(nest: Nest, layouts: Layouts, warpgroups: int) -> "Frame | None":
        """None if no local tile ties the iterations to threads."""
        target = nest.store.buffer
        if target.scope() == "local" and (is_scalar(target) or (target in layouts and layouts[target].is_whole)):
            return Frame(nest.axes, Layout.whole([extent for _, extent in nest.axes], warpgroups))
        spread = [layouts[a.source] for a in accesses(nest) if a.source in layouts and not layouts[a.source].is_whole]
        if not spread or (nest.kind == REDUCE and target not in layouts):
            return None
        if len(nest.axes) == 2:
            return Frame.of_rows_and_columns(nest, warpgroups)
        vectors = [layout for layout in spread if len(layout.axes) == 1]
        if len(nest.axes) != 1 or not vectors:
            return None
        layout = _vector(nest.axes[0][1], vectors[0].has_lane_replicas_only, warpgroups)
        return None if layout is None else Frame(nest.axes, layout)

    @staticmethod
    def of_rows_and_columns(nest: Nest, warpgroups: int) -> "Frame | None":
        row, column = row_and_column(nest)
        layout = Layout.accumulator(row[1], column[1], warpgroups)
        return None if layout is None else Frame((row, column), layout)

    def fit(self, access: ir.TensorLoad, layout: Layout) -> list[Fit] | None:
        """How each index follows the frame. None for other threads' elements."""
        loops, found, indices, flipped = {var for var, _ in self.axes}, [], list(access.indices), 0
        if len(indices) == len(self.axes) == 2 and element_bytes(access) > 2:  # a narrower pair shares a register
            indices[1], flipped = _unflipped(indices[1], self.axes[1][0])
        for index, digits in zip(indices, layout.axes, strict=True):
            offsets = {at: offset_from(var, index, loops) for at, (var, _) in enumerate(self.axes)}
            shifts = {at: _shift(self.layout.axes[at], digits, by) for at, by in offsets.items() if by is not None}
            fitting = [Fit(at, shift, flipped * at) for at, shift in shifts.items() if shift is not None]
            if not fitting:
                return None
            found += fitting
        return found


def _unflipped(index: ir.Expr, column: tirx.Var) -> tuple[ir.Expr, int]:
    """The index with `column` for `column ^ bits`, and the bits, if none of them chooses a lane."""
    flips = [each for each in find(index, tirx.BitwiseXor) if each.a.same_as(column)]
    bits = constant(flips[0].b) if len(flips) == 1 else None
    if not bits or bits < 0 or bits % MMA_COLUMN_STEP > 1:
        return index, 0
    stand_in = tirx.Var(column.name, "int32")
    plain = rewrite(index, tirx.BitwiseXor, lambda each: stand_in if each.a.same_as(column) else each)
    return (index, 0) if column in variables(plain) else (substitute(plain, {stand_in: column}), bits)


def _shift(walked: tuple[Digit, ...], held: tuple[Digit, ...], offset: ir.Expr) -> ir.Expr | None:
    """A thread's elements stay its own if only the first digit moves, and that counts registers."""
    mine, theirs = ([replace(d, stride=0) if d.counts_registers else d for d in digits] for digits in (walked, held))
    if mine == theirs and constant(offset) == 0:
        return offset
    period, facts = prod(digit.extent for digit in held[1:]), Facts()
    may_move = mine[1:] == theirs[1:] and mine[0].counts_registers and theirs[0].counts_registers
    return facts.simplify(offset // period) if may_move and facts.divides(period, offset) else None


def _vector(length: int, by_rows: bool, warpgroups: int) -> Layout | None:
    shape = (length, MMA_COLUMN_STEP) if by_rows else (MMA_ROWS * warpgroups, length)
    layout = Layout.accumulator(*shape, warpgroups)
    return None if layout is None else layout.along(0 if by_rows else 1)


def nests_in(body: tirx.Stmt) -> list[Nest]:
    return [nest for step in leaves(body) if (nest := Nest.match(step))]


def local_tiles(body: tirx.Stmt) -> list[tirx.AllocBuffer]:
    """Not the scalars and cursors that every thread keeps for itself."""
    written = {nest.store.buffer for nest in nests_in(body)} | {mma.accumulator.source for mma in TileMma.find(body)}
    allocations = [each for each in find(body, tirx.AllocBuffer) if each.buffer in written]
    return [each for each in allocations if each.buffer.scope() == "local" and not is_scalar(each.buffer)]


def infer_layouts(body: tirx.Stmt, warpgroups: int) -> dict[tirx.Buffer, Layout]:
    """A layout that an allocation states already is kept. A tile that can have none is left out."""
    allocations, nests = local_tiles(body), nests_in(body)
    vectors = {each.buffer for each in allocations if len(each.buffer.shape) == 1}
    by_rows = _orientations(vectors, nests, warpgroups)
    reduced = {nest.store.buffer for nest in nests if nest.kind == REDUCE}
    layouts = {}
    for allocation in allocations:
        tile, shape = allocation.buffer, [int(side) for side in allocation.buffer.shape]
        if len(shape) == 2:
            inferred = Layout.accumulator(shape[0], shape[1], warpgroups)
        elif by_rows.get(tile) is None and shape[0] <= _MOST_HELD_WHOLE:
            inferred = Layout.whole(shape, warpgroups)
        else:
            inferred = _vector(shape[0], by_rows.get(tile) is not False, warpgroups)
        layout = Layout.of(allocation) or inferred
        if layout and (tile not in reduced or layout.has_lane_replicas_only):
            layouts[tile] = layout
    return layouts


def _orientations(vectors: set[tirx.Buffer], nests: list[Nest], warpgroups: int) -> dict[tirx.Buffer, bool | None]:
    """True for a vector that goes with rows, False for columns, and None for neither."""
    alike = nx.Graph()
    alike.add_nodes_from(vectors)
    wishes: list[tuple[tirx.Buffer, bool | None]] = []
    for nest in sorted(nests, key=lambda nest: nest.kind != REDUCE):
        loops = {var for var, _ in nest.axes}
        frame = Frame.of_rows_and_columns(nest, warpgroups) if len(nest.axes) == 2 else None
        walked = []
        for access in (access for access in accesses(nest) if access.source in vectors):
            walks = [offset_from(var, access.indices[0], loops) is not None for var, _ in (frame or nest).axes]
            if walks == [True]:
                walked.append(access.source)
            else:
                wishes.append((access.source, walks[0] if frame and any(walks) else None))
        nx.add_path(alike, walked)

    orientations: dict[tirx.Buffer, bool | None] = {}
    for component in nx.connected_components(alike):
        theirs = [wish for vector, wish in wishes if vector in component]
        are_short = all(int(vector.shape[0]) <= _MOST_HELD_WHOLE for vector in component)
        chosen = None if are_short and None in theirs else next((wish for wish in theirs if wish is not None), None)
        orientations |= dict.fromkeys(component, chosen)
    return orientations


def misfits(nest: Nest, layouts: Layouts, warpgroups: int) -> Iterator[ir.TensorLoad]:
    """The nest's accesses to elements that the running thread does not hold. Its store comes first."""
    frame = Frame.of(nest, layouts, warpgroups)
    for access in accesses(nest):
        layout = layouts.get(access.source)
        if layout and not layout.is_whole and (frame is None or frame.fit(access, layout) is None):
            yield access
