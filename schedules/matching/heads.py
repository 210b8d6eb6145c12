"""Write the stages that see a product's columns as heads in terms of the columns themselves.

    squares[i, h] = sum(T[i, h * D + d] ** 2)                terms[i, j] = T[i, j] ** 2
                                                      ->     squares[i, h] = sum(terms[i, h * D + d])
    out[i, h, d] = T[i, h * D + d] / squares[i, h]           flat[i, j] = T[i, j] / squares[i, j // D]

A result that is flattened is stored through a view of its tensor.
"""

import dataclasses
import math
from dataclasses import dataclass

from tvm import ir, sym, tirx

from tirlower.hardware import MMA_COLUMN_STEP, MMA_MAX_COLUMNS
from tirlower.ir.nodes import constant, dtype_of, find, rewrite, substitute, variables
from tirlower.schedules.gemm.spec import as_expr, index_var, tensor
from tirlower.schedules.matching.columns import reads_of, with_loads
from tirlower.schedules.matching.matmul import Matmul
from tirlower.schedules.matching.stages import Stage, equal, new_stage

Buffers = dict[tirx.Buffer, tirx.Buffer]


@dataclass(frozen=True, eq=False, kw_only=True)
class OverHead(Stage):
    """A reduction of each `span` neighbouring columns of the stage that it reads."""

    head: tirx.Var
    span: int


def with_heads_flattened(stages: list[Stage], results: Buffers) -> tuple[list[Stage], Buffers, Buffers]:
    """Also returns the target of each result, and the tensor of each view among those."""
    read = variables([stage.value for stage in stages])
    operands = variables([stage.value for stage in stages if isinstance(stage, Matmul)])
    results, views, flats = dict(results), Buffers(), Buffers()
    leads: dict[tirx.Buffer, list[ir.Expr]] = {}  # of a product and what follows from it: the axes before the columns
    changed: list[Stage] = []
    for stage in stages:
        lead = next((leads[load.source] for load in stage.loads if load.source in leads), None)
        if isinstance(stage, Matmul):
            is_fit = stage.may_combine_columns and stage.indices[-1].same_as(stage.column)
            lead = list(stage.buffer.shape)[:-1] if is_fit else None
        if lead is not None:
            leads[stage.buffer] = lead
        if lead is not None and not isinstance(stage, Matmul):
            stage = dataclasses.replace(stage, value=_reading(stage.value, flats))
            stage = with_plain_indices(stage) if variables(stage.value) & set(flats.values()) else stage
        target = results.get(stage.buffer)
        is_fixed = stage.buffer in operands or (target is not None and (target in read or len(target.strides)))
        if lead is None or isinstance(stage, Matmul) or (flat := _flattened(stage, lead)) is None:
            changed.append(stage)
        elif stage.reduction:
            changed += _over_heads(stage, flat, len(lead))
        elif is_fixed:
            changed.append(stage)
        else:
            changed.append(flat)
            flats[stage.buffer] = flat.buffer
            if target is not None:
                del results[stage.buffer]
                results[flat.buffer] = tensor(target.name, list(flat.buffer.shape), dtype_of(target))
                views[results[flat.buffer]] = target
    for reduced in [stage for stage in changed if isinstance(stage, OverHead)]:
        changed = [_with_own_head(stage, reduced) for stage in changed]
    return changed, results, views


def _flattened(stage: Stage, lead: list[ir.Expr]) -> Stage | None:
    """The stage, or the terms of its reduction, with one axis for all that follow `lead`, if those are several."""
    axes = list(stage.all_extents.items())
    kept, merged = dict(axes[: len(lead)]), [(var, constant(size) or 0) for var, size in axes[len(lead) :]]
    if sum(size > 1 for _, size in merged) < 2 or not all(size for _, size in merged):
        return None
    if len(stage.indices) < len(lead) or not all(map(equal, kept.values(), lead)):
        return None
    column, stride, places = index_var("j"), 1, {}
    for var, size in reversed(merged):
        places[var], stride = column // stride % size, stride * size
    return with_plain_indices(new_stage(stage.name, kept | {column: as_expr(stride)}, substitute(stage.value, places)))


def with_plain_indices(stage: Stage) -> Stage:
    """A reshape goes through a flat index and back, which hides that it keeps each element's row."""
    analyzer, extents = sym.Analyzer(), stage.all_extents
    for var, extent in extents.items():
        analyzer.bind(var, ir.Range(0, extent))

    def plain(index: ir.Expr) -> ir.Expr:
        if not find(index, tirx.FloorMod):
            return index
        inner = analyzer.simplify(index.a) if isinstance(index, tirx.FloorMod) else None
        return inner if inner in extents and equal(extents[inner], index.b) else analyzer.simplify(index)

    value = rewrite(stage.value, ir.TensorLoad, lambda load: load.source[tuple(map(plain, load.indices))])
    return dataclasses.replace(stage, value=value)


def _over_heads(stage: Stage, terms: Stage, lead: int) -> list[Stage]:
    assert stage.reduction is not None
    heads = [var for var in stage.indices[lead:] if constant(stage.extents[var]) != 1]
    (within, extent), *others = stage.reduction.extents.items()
    if len(heads) != 1 or others or (span := int(extent)) % MMA_COLUMN_STEP or span > MMA_MAX_COLUMNS:
        return [stage]
    term = terms.buffer[(*stage.indices[:lead], heads[0] * span + within)]
    return [terms, OverHead(stage.buffer, stage.indices, term, stage.reduction, head=heads[0], span=span)]


def _reading(value: ir.Expr, flats: Buffers) -> ir.Expr:
    def moved(load: ir.TensorLoad) -> ir.Expr:
        if (flat := flats.get(load.source)) is None:
            return load
        lead = len(flat.shape) - 1
        indices, sizes = list(load.indices), [int(size) for size in list(load.source.shape)[lead:]]
        steps = (index * math.prod(sizes[at + 1 :]) for at, index in enumerate(indices[lead:]))
        return flat[(*indices[:lead], sum(steps))]

    return rewrite(value, ir.TensorLoad, moved) if variables(value) & flats.keys() else value


def _with_own_head(stage: Stage, reduced: OverHead) -> Stage:
    """`squares[i, (j + 64) // 128]` is `squares[i, j // 128]`, if it is read only where `j % 128 < 64`."""
    if reduced.buffer not in variables(stage.value):
        return stage
    at, new = next(n for n, var in enumerate(reduced.indices) if var.same_as(reduced.head)), {}
    for read in reads_of(stage, reduced.buffer, at) or ():
        (own,) = read.happens.nonzero()
        if len(read.columns) > int(reduced.buffer.shape[at]) and (read.columns[own] == own // reduced.span).all():
            indices = [read.var // reduced.span if n == at else index for n, index in enumerate(read.load.indices)]
            new[read.load] = reduced.buffer[tuple(indices)]
    return with_loads(stage, new)
