"""Write a group of stages as a kernel: a tiled product, a reduction for dlight, or a thread for each element."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from tvm import ir, s_tir, sym, tirx
from tvm_ffi import structural_mutate

from tirlower.ir.nodes import constant, dtype_of, find, sequence, substitute, variables
from tirlower.ir.scalars import Register
from tirlower.schedules.gemm.nests import each_element, loop, point_region
from tirlower.schedules.gemm.spec import (
    HEAD,
    Axes,
    Decoding,
    Product,
    Routing,
    RowReduction,
    Section,
    as_expr,
    index_var,
    same,
    tensor,
)
from tirlower.schedules.matching.chains import axes_of_inner
from tirlower.schedules.matching.columns import Paired
from tirlower.schedules.matching.groups import Group
from tirlower.schedules.matching.heads import OverHead
from tirlower.schedules.matching.inline import inlined
from tirlower.schedules.matching.matmul import Matmul
from tirlower.schedules.matching.precision import in_float32, wide_type
from tirlower.schedules.matching.stages import Stage

Places = Mapping[tirx.Buffer, tirx.Buffer]

_SHORT_ROW = 4096  # elements; shorter rows are joined, so that a block of threads is full


def as_product(group: Group, places: Places, attrs: dict[str, Any]) -> Product:
    matmul = group.products[0]
    axes, extents = Axes(total=tirx.Var("total", wide_type(dtype_of(matmul.buffer)))), matmul.extents
    coordinates = {matmul.row: axes.row, matmul.column: axes.column, matmul.depth: axes.depth}
    batches = as_expr(1)
    for var in reversed([var for var in extents if var not in coordinates]):
        coordinates[var] = as_expr(0) if constant(extents[var]) == 1 else axes.batch // batches % extents[var]
        batches = batches * extents[var]
    if len(walked := [var for var, value in coordinates.items() if axes.batch in variables(value)]) == 1:
        coordinates[walked[0]] = axes.batch

    scalars: list[tuple[tirx.Var, ir.Expr]] = []
    product, alignment = _product(group, places, axes, coordinates, batches, scalars), matmul.group_rows
    if first := group.inner:
        own, inner_axes = first.products[0], Axes(axes.batch, axes.row, axes.depth)
        known = {var: substitute(index, coordinates) for var, index in axes_of_inner(first, matmul).items()}
        known = dict.fromkeys(own.indices, as_expr(0)) | known | {own.depth: inner_axes.depth}
        inner = _product(first, {**places, matmul.a.source: matmul.a.source}, inner_axes, known, batches, scalars)
        product, alignment = dataclasses.replace(product, a=inner.a, inner=inner), math.gcd(alignment, own.group_rows)
    routing = Routing(scalars, tirx.const(True), row_alignment=alignment) if scalars else None
    return dataclasses.replace(product, routing=routing, attrs=_attrs(attrs, group))


def _product(
    group: Group,
    places: Places,
    axes: Axes,
    coordinates: Mapping[tirx.Var, ir.Expr],
    batches: ir.Expr,
    scalars: list[tuple[tirx.Var, ir.Expr]],
) -> Product:
    """An operand's index that is looked up, or that picks B by the row, is added to the tile's `scalars`."""

    def for_a_tile(is_b: bool, load: ir.TensorLoad, mutator: Any) -> ir.TensorLoad:
        indices = []
        for index in load.indices:
            is_chosen = find(index, ir.TensorLoad) or (is_b and axes.row in variables(index))
            if not is_chosen or variables(index) & {axes.depth, axes.column if is_b else axes.row}:
                indices.append(mutator.mutate(index))
                continue
            if not any(same(index, known) for _, known in scalars):
                scalars.append((index_var("group"), index))
            indices.append(next(var for var, known in scalars if same(index, known)))
        return load.source[tuple(indices)]

    def operand(value: ir.Expr, is_b: bool = True) -> Any:
        placed = substitute(value, {**places, **coordinates})
        return structural_mutate(placed, [(ir.TensorLoad, functools.partial(for_a_tile, is_b))])

    def decoded(of: Matmul) -> Decoding | None:
        return of.decoding and of.decoding.changed(functools.partial(operand, is_b=of.decoding.of_b))

    def section(of: Matmul) -> Section:
        return Section(totals[of.buffer], operand(of.b), of.block_scales and operand(of.block_scales[1]), decoded(of))

    (matmul, *siblings), paired = group.products, [stage for stage in group.stages if isinstance(stage, Paired)]
    totals = {stage.buffer: tirx.Var("total", dtype_of(axes.total)) for stage in (*siblings, *paired)}
    values, outputs = _steps(group, places, {matmul.buffer: axes.total, **totals})
    m, n, k = (matmul.all_extents[var] for var in (matmul.row, matmul.column, matmul.depth))
    scales = matmul.block_scales
    product = Product(
        [],
        axes,
        batches,
        m,
        n,
        k,
        a=operand(matmul.a, is_b=False),
        b=operand(matmul.b),
        outputs=outputs,
        block_scales=scales and (operand(scales[0], is_b=False), operand(scales[1])),
        values=values,
        sections=list(map(section, siblings)),
        partners={stage.partner: totals[stage.buffer] for stage in paired},
        scale_depth=matmul.scale_depth,
        column_scales=any(each.column_scales for each in group.products),
        reduced_span=next((stage.span for stage in group.stages if isinstance(stage, OverHead)), 0),
        decoding=decoded(matmul),
    )
    return product.substituted({**places, **coordinates})


def in_views(product: Product, views: dict[tirx.Buffer, tirx.Buffer]) -> Product:
    """TMA cannot skip rows, so `B[2 * j + 1, k]` becomes `view[j, 1, k]`. `views` takes the tensor of each."""
    made: dict[tuple[tirx.Buffer, int], tirx.Buffer] = {}

    def viewed(b: ir.TensorLoad) -> ir.TensorLoad:
        *outer, rows, depth = b.indices
        step, first = sym.detect_linear_equation(rows, [product.axes.column]) or (0, 0)
        if (step := constant(step) or 0) < 2 or product.decoding:
            return b
        *batch, count, length = b.source.shape
        view = made.setdefault(
            (b.source, step), tensor(b.source.name, [*batch, count // step, step, length], dtype_of(b))
        )
        views[view] = b.source
        return view[(*outer, product.axes.column + int(first) // step, int(first) % step, depth)]

    sections = [dataclasses.replace(section, b=viewed(section.b)) for section in product.sections]
    inner = product.inner and in_views(product.inner, views)
    return dataclasses.replace(product, b=viewed(product.b), sections=sections, inner=inner)


def elementwise_kernel(group: Group, places: Places) -> tirx.Stmt:
    values, outputs = _steps(group, places, {})
    results = [(tirx.Var("result", dtype_of(output.buffer)), output) for output in outputs]
    values += [tirx.Bind(var, output.value) for var, output in results]
    # Registers, because the simplifier would write an integer out at each of its uses.
    registers = {named.var: Register(named.var.name, dtype_of(named.var)) for named in values}
    steps = [
        step for named in values for step in (registers[named.var].allocate(), registers[named.var].store(named.value))
    ]
    steps += [tirx.BufferStore(output.buffer, var, output.indices) for var, output in results]
    body = substitute(sequence(steps), {**places, **{var: register.load() for var, register in registers.items()}})

    outer, row, length = list(group.root.extents.items()), [], 1
    while outer and length < _SHORT_ROW and 0 < (constant(outer[-1][1]) or 0) * length < _SHORT_ROW**2:
        row.append((outer[-1][0], length, int(outer[-1][1])))
        length *= int(outer.pop()[1])
    if outer and length < _SHORT_ROW:  # the symbolic axis before them, such as the tokens
        row.append((outer[-1][0], length, outer[-1][1]))
        length = outer.pop()[1] * length

    def element(at: list[ir.Expr]) -> tirx.Stmt:
        within = {var: at[-1] // stride % extent for var, stride, extent in row}
        return substitute(body, {var: index for (var, _), index in zip(outer, at, strict=False)} | within)

    return each_element([*(extent for _, extent in outer), as_expr(length)], element)


def reduction_nest(stage: Stage, places: Places) -> tirx.Stmt:
    """The stage as an unscheduled block under its loops."""
    assert stage.reduction is not None
    extents = stage.all_extents
    loops, axes = ({var: index_var(f"{prefix}{var.name}") for var in extents} for prefix in ("", "v"))
    element, term = substitute([stage.element, stage.value], {**places, **axes})
    kinds = dict.fromkeys(extents, tirx.IterVar.CommReduce) | dict.fromkeys(stage.indices, tirx.IterVar.DataPar)
    block = s_tir.SBlock(
        [tirx.IterVar(ir.Range(0, extent), axes[var], kinds[var]) for var, extent in extents.items()],
        [point_region(load.source, load.indices) for load in dict.fromkeys(find(term, ir.TensorLoad))],
        [point_region(element.source, element.indices)],
        stage.name,
        tirx.BufferStore(element.source, stage.reduction.combine(element, term), element.indices),
        tirx.BufferStore(element.source, stage.reduction.start, element.indices),
    )
    nest = s_tir.SBlockRealize(list(loops.values()), True, block)
    for var, extent in reversed(extents.items()):
        nest = loop(loops[var], extent, nest)
    return nest


def _steps(
    group: Group, places: Places, computed: Mapping[tirx.Buffer, ir.Expr]
) -> tuple[list[Any], list[tirx.BufferStore]]:
    """The values that an element names, and its stores."""
    held, overwritten = dict(computed), {places[buffer] for buffer in group.stored}
    units = {var: 0 for stage in group.stages for var in stage.indices if var not in {*group.root.indices, HEAD}}

    def may_inline(stage: Stage) -> bool:
        """What is about to be overwritten is read in one place, so that the store surely comes after."""
        return stage.buffer not in held and not variables(stage.value) & overwritten

    stages = inlined(group.stages, group.stored, may_inline)
    read = {load.source for stage in stages for load in stage.loads}
    values: list[Any] = []
    outputs = []
    for stage in stages:
        value, dtype = substitute(stage.value, units), wide_type(dtype_of(stage.buffer))
        if stage.buffer not in held and (stage.buffer in read or stage.reduction):
            var, wide = tirx.Var(stage.name, dtype), in_float32(value.astype(dtype), held)
            how = stage.reduction
            values.append(
                RowReduction(var, wide, how.combine, how.start.astype(dtype)) if how else tirx.Bind(var, wide)
            )
            held[stage.buffer] = var
        if stage.buffer in set(group.stored):
            value = in_float32(stage.element if stage.buffer in held else value, held)
            outputs.append(tirx.BufferStore(places[stage.buffer], value, list(substitute(stage.indices, units))))
    return values, outputs


def _attrs(attrs: dict[str, Any], group: Group) -> dict[str, Any]:
    kinds = {(dtype_of(buffer), len(buffer.shape)) for buffer in group.stored}
    members = {stage.buffer for stage in group.stages}
    loads = [load for stage in group.stages[1:] if not isinstance(stage, Matmul) for load in stage.loads]
    if any((dtype_of(load), len(load.indices)) in kinds for load in loads if load.source not in members):
        # A caller may pass the output as that input, to update it in place.
        return {key: value for key, value in attrs.items() if key != "tirx.noalias"}
    return attrs
