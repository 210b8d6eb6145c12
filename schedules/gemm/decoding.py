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

from collections.abc import Mapping
from typing import Any

from tvm import ir, tirx

from tirlower.hardware import MMA_ROWS
from tirlower.ir.nodes import dtype_of, rewrite, substitute
from tirlower.ir.scalars import assign
from tirlower.schedules.dtypes import FLOAT32
from tirlower.schedules.gemm.nests import NestWriter, Side
from tirlower.schedules.gemm.spec import Product, index_var, same
from tirlower.schedules.gemm.windows import Window
from tirlower.schedules.planner.operands import DECODED_DEPTHS, Decoded, decoded_part
from tirlower.schedules.planner.problem import Choice


class DecodingTrip:
    """`steps` are those of one trip, for the tile whose first element is `corner`."""

    def __init__(
        self, product: Product, choice: Choice, writer: NestWriter, acc: tirx.Buffer, corner: Mapping[tirx.Var, Any]
    ) -> None:
        assert product.decoding is not None
        self._product, self._choice, self._writer, self._corner = product, choice, writer, corner
        self._decoding, (self._i, self._j, self._k) = product.decoding, map(index_var, "ijk")
        self._own, other = product.decoded_axes
        evict, other_evict = (choice.evict_b, choice.evict_a) if choice.swap else (choice.evict_a, choice.evict_b)
        self._staged: list[tuple[Window, tirx.Buffer]] = []
        loads: list[tirx.Stmt] = []
        for window in product.decoded_windows(choice.mma_rows, choice.tile_k):
            tile, copy = writer.stage(window, corner, evict if same(window.load, product.packed) else "normal")
            self._staged.append((window, tile))
            loads.append(copy)

        i, j, k, rows = self._i, self._j, self._k, choice.mma_rows
        run = min(choice.tile_k, product.scale_depth) if choice.promote else choice.tile_k
        part, sums = min(run, decoded_part(choice.promote)), {i: rows, j: choice.mma_columns}
        target = writer.allocate("partial", list(sums.values()), FLOAT32, "local") if choice.promote else acc
        count = min(2, choice.tile_k // part)
        held = [writer.allocate("decoded", [rows, part], product.operand_type, "local") for _ in range(count)]
        plain, across = product.a if choice.swap else product.b, Side(other, j, choice.mma_columns)
        nests: list[tirx.Stmt] = []
        for at, start in enumerate(range(0, choice.tile_k, part)):
            decoded, depth = held[at % count][i, k], Side(product.axes.depth, k, part, start)
            copy, element = writer.operand(plain.source.name, plain, corner, across, depth, other_evict)
            loads.append(copy)
            value = self._at(self._decoding.value, start + k)
            nests.append(writer.elementwise("decode", {i: rows, k: part}, assign(decoded, value)))
            if choice.promote and start % run == 0:
                nests += [self._promote(acc, target, start - run)] if start else []
                nests.append(writer.elementwise("clear_partial", sums, assign(target[i, j], tirx.const(0, FLOAT32))))
            nests.append(writer.multiply(target, decoded, element, i, j, k, part))
        self.steps = [*loads, *nests, *([self._promote(acc, target, choice.tile_k - run)] if choice.promote else [])]

    def _promote(self, acc: tirx.Buffer, partial: tirx.Buffer, start: int) -> tirx.Stmt:
        i, j, scale = self._i, self._j, self._decoding.scale
        addend = partial[i, j] if scale is None else partial[i, j] * self._at(scale, start)
        extents = {i: self._choice.mma_rows, j: self._choice.mma_columns}
        return self._writer.elementwise("promote", extents, assign(acc[i, j], acc[i, j] + addend))

    def _at(self, value: ir.Expr, term: Any) -> ir.Expr:
        """For the accumulator's row `i`, so many terms into the trip. Past K it is zero, whatever it would compute."""
        corner, depth = self._corner, self._product.axes.depth
        offsets = {self._own: self._i, depth: term}

        def source(load: ir.TensorLoad) -> ir.Expr:
            for window, tile in self._staged:
                if same(load, window.load):
                    return tile[tuple(window.place(corner, offsets))]
            sides = zip(load.indices, load.source.shape, strict=True)
            return load.source[tuple(tirx.max(tirx.min(index, size - 1), 0) for index, size in sides)]

        masked = tirx.Select(
            self._decoding.is_term, rewrite(value, ir.TensorLoad, source), tirx.const(0, dtype_of(value))
        )
        return substitute(masked, {**corner, **{axis: corner[axis] + offset for axis, offset in offsets.items()}})


def for_planner(product: Product) -> Decoded | None:
    if (decoding := product.decoding) is None:
        return None

    def staged_bytes(depth: int) -> int:
        windows = product.decoded_windows(MMA_ROWS, depth)
        is_staged = any(same(window.load, product.packed) for window in windows)
        return is_staged * sum(window.nbytes for window in windows)

    return Decoded(decoding.of_b, tuple(map(staged_bytes, DECODED_DEPTHS)), decoding.scale is not None)
