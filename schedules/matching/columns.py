"""Make a stage that combines a product's columns into one that reads only its own element.

    out[i, j] = silu(T[i, j]) * T[i, j + H]     two products with half of B each, which a kernel can hold side by side
    out[i, j] = T[i, (j + 64) % 128] * ...      a partner: the same accumulator, in another of the thread's registers

Which columns a load reads is found by evaluating its index, and the conditions round it, for every column.
"""

import dataclasses
import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, tirx
from tvm_ffi import structural_visit

from tirlower import hardware
from tirlower.ir.nodes import callee, constant, dtype_of, element_bytes, rewrite, variables
from tirlower.schedules.gemm.spec import Partner, as_expr, same
from tirlower.schedules.matching.matmul import Matmul
from tirlower.schedules.matching.packed import packed_load
from tirlower.schedules.matching.stages import Stage, new_stage
from tirlower.schedules.planner.problem import SCALE_BLOCK

_MOST_SLICES = 8
_MOST_COLUMNS = 1 << 20
_RUNS = (64, 32, 16)  # the widths in which an epilogue is stored
_OPERATORS: dict[Any, Any] = {
    **{tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul, tirx.Min: np.minimum},
    **{tirx.Max: np.maximum, tirx.FloorDiv: operator.floordiv, tirx.FloorMod: operator.mod, tirx.EQ: operator.eq},
    **{tirx.NE: operator.ne, tirx.LT: operator.lt, tirx.LE: operator.le, tirx.GT: operator.gt, tirx.GE: operator.ge},
    **{tirx.And: operator.and_, tirx.Or: operator.or_, tirx.BitwiseAnd: operator.and_, tirx.BitwiseXor: operator.xor},
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Paired(Stage):
    """A product's element at another column, where anything reads it."""

    partner: Partner


class _Read(NamedTuple):
    load: ir.TensorLoad
    var: tirx.Var  # the reader's axis that chooses the column
    columns: np.ndarray  # for each value of it
    happens: np.ndarray


def with_columns_apart(stages: list[Stage], results: Collection[tirx.Buffer]) -> list[Stage]:
    for product in [stage for stage in stages if isinstance(stage, Matmul) and stage.may_have_sections]:
        stages = stages if product.buffer in results else _sliced(stages, product)
    for product in [stage for stage in stages if isinstance(stage, Matmul) and stage.may_combine_columns]:
        stages = _paired(stages, product)
    return stages


def _sliced(stages: list[Stage], product: Matmul) -> list[Stage]:
    """If the readers take the product apart, a product for each part."""
    at, loads = _column_axis(product), {}
    reads = {stage: reads_of(stage, product.buffer, at) for stage in stages if product.buffer in variables(stage.value)}
    every = [read for found in reads.values() for read in found or ()]
    if not all(reads.values()):
        return stages
    slices = list(dict.fromkeys(filter(None, map(_as_slice, every))))
    count = sum(map(len, slices))
    is_whole = [len(part) for part in slices] == [constant(product.extents[product.column])]
    is_inside = all(part[0] >= 0 and part[-1] < (constant(product.extents[product.column]) or 0) for part in slices)
    if is_whole or not is_inside or not 0 < len(slices) <= _MOST_SLICES or len(set().union(*slices)) < count:
        return stages
    parts = {part: _part_of(product, part) for part in slices}
    for read in every:
        touched = read.columns[read.happens]
        part = _as_slice(read) or next((p for p in slices if p.step == 1 and np.isin(touched, p).all()), None)
        if part is None or (sliced := parts[part]) is None:
            return stages
        indices = list(read.load.indices)
        indices[at] = read.var if _as_slice(read) else indices[at] - part.start
        loads[read.load, read.var] = sliced.buffer[tuple(indices)]
    changed: list[Stage] = []
    for stage in stages:
        new = {read.load: loads[read.load, read.var] for read in reads.get(stage) or ()}
        changed += list(filter(None, parts.values())) if stage is product else [with_loads(stage, new)]
    return changed


def _part_of(product: Matmul, part: range) -> Matmul | None:
    """None if tiles of that part of B could not be loaded as they lie."""
    b, column = product.b, product.column
    sliced = product.with_terms({column: column * part.step + part.start})
    if sliced.decoding:
        is_loadable = packed_load(sliced.decoding.value, column, product.depth) is not None
    elif b.indices[-1].same_as(column):
        is_loadable = part.step == 1 and part.start * element_bytes(b) % hardware.TMA_ALIGNMENT == 0
    else:
        rows = constant(b.source.shape[-2])
        has_view = b.indices[-2].same_as(column) and not b.source.strides and rows and rows % part.step == 0
        is_loadable = part.step == 1 or bool(has_view)
    if not is_loadable:
        return None
    buffer = new_stage(product.name, product.extents | {column: as_expr(len(part))}, product.element).buffer
    crosses_blocks = product.block_scales is not None and (part.step > 1 or part.start % SCALE_BLOCK > 0)
    return dataclasses.replace(sliced, buffer=buffer, column_scales=product.column_scales or crosses_blocks)


def _paired(stages: list[Stage], product: Matmul) -> list[Stage]:
    at, count = _column_axis(product), constant(product.extents[product.column])
    partners: dict[Partner, Paired] = {}
    changed = []
    for stage in stages:
        is_reader = stage.reduction is None and product.buffer in variables(stage.value)
        reads = reads_of(stage, product.buffer, at) if is_reader else None
        others = [read for read in reads or () if not read.load.indices[at].same_as(read.var)]
        patterns = list(filter(None, (_pattern(read) for read in others if len(read.columns) == count)))
        new = {}
        for read, pattern in zip(others, patterns, strict=True) if len(patterns) == len(others) else ():
            own = tuple(read.var if axis == at else index for axis, index in enumerate(read.load.indices))
            stays = (read.columns == np.arange(len(read.columns)))[read.happens]
            if stays.all():
                new[read.load] = product.buffer[own]
                continue
            if pattern not in partners:
                buffer = new_stage(f"{product.name}_partner", product.extents, product.element).buffer
                partners[pattern] = Paired(buffer, product.indices, product.element, partner=pattern)
            new[read.load] = partners[pattern].buffer[own]
            if pattern.flipped and stays.any():  # as `j // 2 * 2` does
                is_own = tirx.EQ(read.load.indices[at], read.var)
                new[read.load] = tirx.Select(is_own, product.buffer[own], new[read.load])
        changed.append(with_loads(stage, new))
    after = changed.index(product) + 1
    return [*changed[:after], *partners.values(), *changed[after:]]


def _pattern(read: _Read) -> Partner | None:
    """Bits that are flipped, or else the longest runs of columns that are each at one distance from their partners."""
    own = np.flatnonzero(read.happens)
    flipped, *others = np.setdiff1d(read.columns[own] ^ own, [0]).tolist() or [0]
    if not others and 0 < flipped < hardware.MMA_MAX_COLUMNS and flipped % hardware.MMA_COLUMN_STEP <= 1:
        return Partner(flipped)
    distance = read.columns[own] - own
    for run in _RUNS if not (distance % hardware.MMA_COLUMN_STEP).any() else ():
        for count in range(1, hardware.MMA_MAX_COLUMNS // run + 1):
            distances, places = np.zeros(count, int), own // run % count
            distances[places] = distance
            starts = np.arange(count) * run + distances
            if (distances[places] == distance).all() and starts.min() >= 0 and starts.max() + run <= count * run:
                return Partner(run=run, distances=tuple(distances.tolist()))
    return None


def _as_slice(read: _Read) -> range | None:
    steps = np.unique(np.diff(read.columns))
    if not read.happens.all() or len(steps) != 1 or steps[0] < 1:
        return None
    return range(int(read.columns[0]), int(read.columns[-1]) + 1, int(steps[0]))


def reads_of(stage: Stage, source: tirx.Buffer, at: int) -> list[_Read] | None:
    """None unless index `at` of each load of `source` follows from one of the stage's axes, of a constant extent."""
    found: dict[ir.TensorLoad, Any] = {}  # and the columns for which it happens
    extents = stage.all_extents
    indices = [list(load.indices) for load in stage.loads if load.source.same_as(source)]
    used, is_nested = variables([each[at] for each in indices]), source in variables(indices)
    if isinstance(stage, Matmul) or is_nested or len(used) != 1:
        return None
    (var,) = used
    if not 0 < (constant(extents.get(var)) or 0) <= _MOST_COLUMNS:
        return None
    values = {var: np.arange(int(extents[var]))}
    reached = [np.ones(len(values[var]), bool)]

    def visit(node: Any, visitor: Any) -> None:
        if isinstance(node, ir.TensorLoad) and node.source.same_as(source):
            load = next((other for other in found if same(other, node)), node)
            found[load] = found.get(load, False) | reached[-1]
        arms = _arms(node)
        if not arms or (taken := _evaluated(arms[0], values)) is None:
            visitor.default_visit(node)
            return
        for arm, outcome in zip(arms[1:], (taken != 0, taken == 0), strict=True):
            reached.append(reached[-1] & outcome)
            visitor.visit(arm)
            reached.pop()

    structural_visit(stage.value, ((ir.TensorLoad, ir.Call, tirx.Select), visit))
    columns = [_evaluated(load.indices[at], values) for load in found]
    if any(each is None for each in columns):
        return None
    return [
        _Read(load, var, np.broadcast_to(each, happens.shape), happens)
        for (load, happens), each in zip(found.items(), columns, strict=True)
    ]


def _arms(node: Any) -> list[ir.Expr]:
    """The condition and the two values of a choice."""
    if isinstance(node, tirx.Select):
        return [node.condition, node.true_value, node.false_value]
    return list(node.args) if callee(node) == "prim.if_then_else" else []


def _evaluated(expr: ir.Expr, values: dict[tirx.Var, np.ndarray]) -> Any:
    """None if it is not integer arithmetic on these variables alone."""
    if dtype_of(expr) not in ("int32", "int64", "bool"):
        return None
    if isinstance(expr, tirx.IntImm | tirx.Var):
        return values.get(expr) if isinstance(expr, tirx.Var) else np.int64(expr.value)
    if isinstance(expr, tirx.Cast):
        return _evaluated(expr.value, values) if dtype_of(expr) != "bool" else None
    compute: Any = np.where
    operands = _arms(expr)
    if type(expr) in _OPERATORS:
        compute, operands = _OPERATORS[type(expr)], [expr.a, expr.b]
    elif isinstance(expr, tirx.Not):
        compute, operands = np.logical_not, [expr.a]
    arguments = [_evaluated(operand, values) for operand in operands]
    if not arguments or any(argument is None for argument in arguments):
        return None
    with np.errstate(all="ignore"):
        return compute(*(np.asarray(argument, np.int64) for argument in arguments))


def _column_axis(product: Matmul) -> int:
    return next(at for at, var in enumerate(product.indices) if var.same_as(product.column))


def with_loads(stage: Stage, new: dict[ir.TensorLoad, ir.Expr]) -> Stage:
    def replaced(load: ir.TensorLoad) -> ir.Expr:
        return next((value for old, value in new.items() if same(old, load)), load)

    return dataclasses.replace(stage, value=rewrite(stage.value, ir.TensorLoad, replaced)) if new else stage
