"""The box of a tensor that one tile reads, where its indices are not just the tile's own.

    cos[row, column % 128]             64 columns of a tile read 64 of the table, from `first % 128` on
    words[column, depth // 8]          256 terms read 32 words
    scales[depth // 128, column]       256 terms read 2 rows, and TMA moves 8

A box is widened to what TMA can move: rows in eights, and columns in aligned pieces of 16 bytes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import ir, sym, tirx

from tirlower.hardware import SWIZZLE_ROWS, TMA_ALIGNMENT
from tirlower.ir.limits import tile_bytes
from tirlower.ir.nodes import constant, dtype_of, element_bytes, find, substitute, variables


class _Side(NamedTuple):
    axis: int  # of the tensor
    var: tirx.Var
    length: int
    unit: int  # the box starts on a multiple of this
    step: ir.Expr  # how far the index has moved, `var` elements into a tile


@dataclass(frozen=True, eq=False)
class Window:
    load: ir.TensorLoad
    sides: list[_Side]

    @staticmethod
    def of(load: ir.TensorLoad, spans: Mapping[tirx.Var, int]) -> "Window | None":
        """For tiles that start on multiples of their spans. None unless all read a box of one shape, alike."""
        indices = list(load.indices)
        walked = [(at, list(used)) for at, index in enumerate(indices) if (used := variables(index) & set(spans))]
        if [len(used) for _, used in walked] != [1, 1] or walked[-1][0] != len(indices) - 1:
            return None
        sides = [_side(load, at, var, spans[var]) for at, (var,) in walked]
        found = [side for side in sides if side is not None]
        return Window(load, found) if len(found) == 2 and not found[0].var.same_as(found[1].var) else None

    @property
    def shape(self) -> list[int]:
        return [side.length for side in self.sides]

    @property
    def nbytes(self) -> int:
        return tile_bytes(self.shape, element_bytes(self.load))

    def repeats(self, spans: Mapping[tirx.Var, int]) -> bool:
        """Whether its last axis is read from the same start again, within each tile of these spans."""
        last = self.sides[-1]
        start = substitute(self.load.indices[last.axis], {last.var: last.var * spans[last.var]})
        return last.length < spans[last.var] and last.var not in variables(sym.Analyzer().simplify(start))

    def element(self, first: Mapping[tirx.Var, Any], offsets: Sequence[tirx.Var]) -> ir.Expr:
        """Of the box of the tile that starts at `first`. It is zero outside the tensor."""
        tensor, indices, claims = self.load.source, list(substitute(list(self.load.indices), first)), []
        for side, offset in zip(self.sides, offsets, strict=True):
            indices[side.axis] = indices[side.axis] // side.unit * side.unit + offset
            claims += [indices[side.axis] >= 0, indices[side.axis] < tensor.shape[side.axis]]
        return tirx.if_then_else(tirx.all(*claims), tensor[tuple(indices)], tirx.const(0, dtype_of(tensor)))

    def place(self, first: Mapping[tirx.Var, Any], offsets: Mapping[tirx.Var, Any]) -> list[ir.Expr]:
        """Where in the box the element is that lies so far into the tile."""
        starts = substitute(list(self.load.indices), first)
        return [starts[side.axis] % side.unit + substitute(side.step, offsets) for side in self.sides]


def _side(load: ir.TensorLoad, axis: int, var: tirx.Var, span: int) -> _Side | None:
    index, analyzer = load.indices[axis], sym.Analyzer()
    if find(index, ir.TensorLoad):
        return None
    tile, offset = tirx.Var("tile", "int32"), tirx.Var("offset", "int32")
    analyzer.bind(tile, ir.Range(0, (1 << 30) // span))
    analyzer.bind(offset, ir.Range(0, span))
    start = analyzer.simplify(substitute(index, {var: tile * span}))
    step = analyzer.simplify(analyzer.simplify(substitute(index, {var: tile * span + offset}), 4) - start, 4)
    reach = analyzer.const_int_bound(step)
    if not variables(step) <= {offset} or reach.min_value < 0:
        return None
    is_last = axis == len(load.indices) - 1
    piece = TMA_ALIGNMENT // element_bytes(load) if is_last else SWIZZLE_ROWS
    # How far before its start a box may have to begin.
    slack = int(analyzer.const_int_bound(analyzer.simplify(start % piece)).max_value) if is_last else 0
    length = -(-(slack + int(reach.max_value) + 1) // piece) * piece
    is_movable = length <= span + piece and constant(load.source.shape[axis]) != 1
    return _Side(axis, var, length, piece if slack else 1, substitute(step, {offset: var})) if is_movable else None
