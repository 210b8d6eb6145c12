"""A trip of a product whose left operand is another product's result, which never leaves the registers.

for k_tile:                         `tile_k` columns of the inner product
    w2_shared = ...
    hidden = 0
    for inner_tile:                 pipelined
        hidden += x_shared @ w1_shared
    operand = <the inner epilogue>
    acc += operand @ w2_shared
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import tirx

from tirlower.ir.nodes import constant, element_bytes
from tirlower.ir.scalars import assign
from tirlower.schedules.dtypes import FLOAT32
from tirlower.schedules.gemm.epilogue import Epilogue
from tirlower.schedules.gemm.nests import NestWriter, Side
from tirlower.schedules.gemm.spec import Product, index_var
from tirlower.schedules.planner.operands import CHAINED_DEPTHS, INNER_DEPTH, Chained
from tirlower.schedules.planner.problem import Choice

_MOST_NAMED_TILES = 2  # alive at once, as a rule
_USUAL_COLUMNS = 256


def chained_trip(
    product: Product, choice: Choice, writer: NestWriter, accs: Sequence[tirx.Buffer], corner: Mapping[tirx.Var, Any]
) -> list[tirx.Stmt]:
    inner, inner_tile, (i, j, k) = product.inner, index_var("inner_tile"), map(index_var, "ijk")
    assert inner is not None
    rows, width, at = choice.tile_m, choice.tile_k, {**corner, inner.axes.depth: inner_tile * INNER_DEPTH}

    def multiplied(of: Product, sums: Sequence[tirx.Buffer], left: Any, depth: int) -> tuple[list[Any], list[Any]]:
        """The copy of each section's weights, and its product."""
        sides = Side(of.axes.column, j, int(sums[0].shape[1])), Side(of.axes.depth, k, depth)
        staged = [writer.operand(b.source.name, b, at, *sides, choice.evict_b) for b in of.operands[1:]]
        products = [writer.multiply(acc, left, b, i, j, k, depth) for acc, (_, b) in zip(sums, staged, strict=True)]
        return [copy for copy, _ in staged], products

    hidden = [writer.allocate("hidden", [rows, width], FLOAT32, "local") for _ in inner.operands[1:]]
    x_sides = Side(inner.axes.row, i, rows), Side(inner.axes.depth, k, INNER_DEPTH)
    load_x, x = writer.operand(inner.a.source.name, inner.a, at, *x_sides, choice.evict_a)
    inner_loads, inner_products = multiplied(inner, hidden, x, INNER_DEPTH)
    trips = tirx.ceildiv(inner.k, INNER_DEPTH)
    epilogue = Epilogue(inner, choice._replace(store_columns=width, store_slots=1), writer, hidden, at)
    operand = writer.allocate("operand", [rows, width], product.operand_type, "local")
    loads, products = multiplied(product, accs, operand[i, k], width)
    return [
        *loads,
        *epilogue.before_product(with_tables=False),
        *(writer.elementwise("clear", {i: rows, j: width}, assign(t[i, j], tirx.const(0, FLOAT32))) for t in hidden),
        writer.pipelined(inner_tile, trips, choice.stages, [load_x, *inner_loads, *inner_products]),
        *epilogue.into(operand),
        *products,
    ]


def for_planner(inner: Product) -> Chained:
    period, columns = math.lcm(*(partner.period for partner in inner.partners)), constant(inner.n)

    def suits(depth: int) -> bool:
        """The inner epilogue takes all of a trip's columns at once."""
        covers = (
            depth == inner.reduced_span if inner.reduced_span else not inner.reduces_rows or depth >= (columns or 0)
        )
        return covers and depth % period == 0

    sections = len(inner.operands) - 1
    return Chained(
        tuple(filter(suits, CHAINED_DEPTHS)),
        int(inner.k),
        sections,
        sections + min(sum(isinstance(value, tirx.Bind) for value in inner.values), _MOST_NAMED_TILES),
        sum(map(element_bytes, inner.vector_inputs(inner.axes.column))),
        int(inner.k) / (columns or _USUAL_COLUMNS),
    )
