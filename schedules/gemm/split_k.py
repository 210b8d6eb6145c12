"""Share a long K among several CTAs, for products with too few tiles to fill the GPU.

    for part, m_tile, n_tile:  sums[part] = product over that part of K        the tiled kernel, with a longer batch
    for element:               output = epilogue(sums[0] + sums[1] + ...)      a second, plain kernel

The parts are added in a fixed order, so the result has the same bits in every run. `sums` is allocated in stream order.
"""

import dataclasses
import functools
import operator

from tvm import ir, tirx

from tirlower import hardware
from tirlower.ir.nodes import constant, dtype_of, element_bytes, renamed, sequence, substitute
from tirlower.schedules.gemm.nests import each_element
from tirlower.schedules.gemm.spec import Product, as_expr
from tirlower.schedules.planner.problem import Choice


class SplitProduct:
    """`parts` is the product that the tiled kernel computes."""

    def __init__(self, product: Product, choice: Choice) -> None:
        self._product, self._count = product, choice.split_k
        axes, step = product.axes, hardware.TMA_ALIGNMENT // element_bytes(product.axes.total)
        depth = -(-int(product.k) // (choice.split_k * choice.tile_k)) * choice.tile_k
        shape = [product.batches * choice.split_k, product.m, tirx.ceildiv(product.n, step) * step]
        self._sums = tirx.decl_buffer(
            shape, dtype_of(axes.total), "partial_sums", data_alignment=hardware.TMA_ALIGNMENT
        )
        is_batched = constant(product.batches) != 1
        in_whole = {
            axes.batch: axes.batch // choice.split_k if is_batched else as_expr(0),
            axes.depth: axes.batch % choice.split_k * depth + axes.depth,
        }
        self.parts = dataclasses.replace(
            product.substituted(in_whole),
            batches=shape[0],
            k=as_expr(depth),
            outputs=[tirx.BufferStore(self._sums, axes.total, [axes.batch, axes.row, axes.column])],
            values=[],
        )

    def around(self, tiled: tirx.Stmt) -> tirx.Stmt:
        product = self._product
        finish = each_element([product.batches, product.m, product.n], self._finish)
        return sequence([tirx.AllocBuffer(self._sums), tiled, finish])

    def _finish(self, at: list[ir.Expr]) -> tirx.Stmt:
        product, axes, (batch, row, column) = self._product, self._product.axes, at
        total = functools.reduce(
            operator.add, (self._sums[batch * self._count + n, row, column] for n in range(self._count))
        )
        # Every value is computed before the first is stored, because an output may be one of the inputs.
        values = [(tirx.Var("value", dtype_of(output.buffer)), output) for output in product.outputs]
        steps = [*product.values, *(tirx.Bind(value, output.value) for value, output in values)]
        steps += [tirx.BufferStore(output.buffer, value, output.indices) for value, output in values]
        element = {axes.batch: batch, axes.row: row, axes.column: column, axes.total: total}
        return substitute(renamed(sequence(steps)), element)
