"""The main loop of a product whose weights are decoded in registers, from the user's own expression.

    for k_tile:
        words_shared, scales_shared = ...       the box of each tensor that the expression reads
        for each part of its terms:             written out, so that one is decoded while another is multiplied
            x_shared = ...
            decoded = f(words_shared, scales_shared)
            acc += decoded @ x_shared

Only the left operand can come from registers, so the weights lie along the accumulator's rows. A tensor of which a tile
reads no box, such as a table of levels, is read straight from global memory. Scales that the user applies in float32
multiply the sum of each run of terms that shares them.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import ir, tirx

from tirlower.hardware import MMA_ROWS
from tirlower.ir.nodes import constant, dtype_of, rewrite, substitute
from tirlower.ir.scalars import assign
from tirlower.schedules.dtypes import FLOAT32
from tirlower.schedules.gemm.nests import NestWriter, Side
from tirlower.schedules.gemm.spec import Decoding, Product, index_var, same
from tirlower.schedules.gemm.windows import Window
from tirlower.schedules.planner.operands import DECODED_DEPTHS, Decoded, decoded_part
from tirlower.schedules.planner.problem import Choice


class DecodingTrip:
    """For the tile whose first element is `corner`. Each section has one of `accs`, and all share the other operand."""

    def __init__(
        self,
        product: Product,
        choice: Choice,
        writer: NestWriter,
        accs: Sequence[tirx.Buffer],
        corner: Mapping[tirx.Var, Any],
    ) -> None:
        self._product, self._choice, self._writer, self._accs, self._corner = product, choice, writer, accs, corner
        self._i, self._j, self._k = map(index_var, "ijk")
        self._sums = {self._i: choice.mma_rows, self._j: choice.mma_columns}
        self._staged: list[tuple[Window, tirx.Buffer]] = []

    def steps(self) -> list[tirx.Stmt]:
        product, choice, writer, i, j, k = self._product, self._choice, self._writer, self._i, self._j, self._k
        plain, evict = (product.a, choice.evict_a) if choice.swap else (product.b, choice.evict_b)
        run = min(choice.tile_k, product.scale_depth) if choice.promote else choice.tile_k
        part, across = min(run, int(decoded_part(choice))), Side(product.decoded_axes[1], j, choice.mma_columns)
        count = min(2, choice.tile_k // part * len(self._accs))
        held = [
            writer.allocate("decoded", [choice.mma_rows, part], product.operand_type, "local") for _ in range(count)
        ]
        targets = [
            writer.allocate("partial", acc.shape, FLOAT32, "local") if choice.promote else acc for acc in self._accs
        ]
        sections, turns = list(zip(product.decodings, self._accs, targets, strict=True)), itertools.cycle(held)

        loads, nests = self._stage_windows(), list[tirx.Stmt]()
        whole_k = constant(product.decodings[0].is_term.b)  # `product.k` may be one CTA's part
        starts = range(0, min(choice.tile_k, whole_k or choice.tile_k), part)
        for start in starts:
            depth = Side(product.axes.depth, k, part, start)
            copy, element = writer.operand(plain.source.name, plain, self._corner, across, depth, evict)
            loads.append(copy)
            for (decoding, acc, target), tile in zip(sections, turns, strict=False):
                decode = assign(tile[i, k], self._at(decoding, decoding.value, start + k))
                nests.append(writer.elementwise("decode", {i: choice.mma_rows, k: part}, decode))
                if choice.promote and start % run == 0:
                    nests += [self._promote(decoding, acc, target, start - run)] if start else []
                    nests.append(writer.elementwise("clear", self._sums, assign(target[i, j], tirx.const(0, FLOAT32))))
                nests.append(writer.multiply(target, tile[i, k], element, i, j, k, part))
        return [*loads, *nests, *(self._promote(*each, starts[-1] // run * run) for each in sections if choice.promote)]

    def _stage_windows(self) -> list[tirx.Stmt]:
        product, choice, copies = self._product, self._choice, []
        for window in product.decoded_windows(choice.mma_rows, choice.tile_k):
            evict = choice.evict_b if choice.swap else choice.evict_a
            tile, copy = self._writer.stage(window, self._corner, evict if product.is_packed(window.load) else "normal")
            self._staged.append((window, tile))
            copies.append(copy)
        return copies

    def _promote(self, decoding: Decoding, acc: tirx.Buffer, partial: tirx.Buffer, start: int) -> tirx.Stmt:
        i, j, scale = self._i, self._j, decoding.scale
        addend = partial[i, j] if scale is None else partial[i, j] * self._at(decoding, scale, start)
        return self._writer.elementwise("promote", self._sums, assign(acc[i, j], acc[i, j] + addend))

    def _at(self, decoding: Decoding, value: ir.Expr, term: Any) -> ir.Expr:
        """For the accumulator's row `i`, so many terms into the trip. Past K it is zero, whatever it would compute."""
        corner, offsets = self._corner, {self._product.decoded_axes[0]: self._i, self._product.axes.depth: term}

        def source(load: ir.TensorLoad) -> ir.Expr:
            for window, tile in self._staged:
                if same(load, window.load):
                    return tile[tuple(window.place(corner, offsets))]
            sides = zip(load.indices, load.source.shape, strict=True)
            return load.source[tuple(tirx.max(tirx.min(index, size - 1), 0) for index, size in sides)]

        masked = tirx.Select(decoding.is_term, rewrite(value, ir.TensorLoad, source), tirx.const(0, dtype_of(value)))
        return substitute(masked, {**corner, **{axis: corner[axis] + offset for axis, offset in offsets.items()}})


def for_planner(product: Product) -> Decoded | None:
    if (decoding := product.decoding) is None:
        return None

    def staged_bytes(depth: int) -> int:
        windows = product.decoded_windows(MMA_ROWS, depth)
        are_staged = sum(product.is_packed(window.load) for window in windows) >= len(product.decodings)
        return are_staged * sum(window.nbytes for window in windows)

    sizes = tuple(map(staged_bytes, DECODED_DEPTHS))
    return Decoded(decoding.of_b, sizes, decoding.scale is not None, constant(product.k) or 1, len(product.decodings))
