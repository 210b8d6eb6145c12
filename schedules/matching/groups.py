"""Gather stages into kernels.

A kernel starts from one stage, and takes in each elementwise stage that reads it only at the same element. A product
also takes in a second one with the same A, and reductions along rows or heads that fit a tile.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import ir, tirx

from tirlower import hardware
from tirlower.ir.nodes import constant, dtype_of, variables
from tirlower.schedules.dtypes import OUTPUT_TYPES
from tirlower.schedules.gemm.spec import HEAD, index_var, same
from tirlower.schedules.matching.columns import Paired
from tirlower.schedules.matching.heads import OverHead
from tirlower.schedules.matching.matmul import Matmul
from tirlower.schedules.matching.stages import Stage, equal, new_stage


@dataclass(eq=False)
class Group:
    """The stages of one kernel, all written in the variables of the first."""

    stages: list[Stage]
    why: str = ""  # that it is not part of a product's kernel, or of the next one's
    stored: list[tirx.Buffer] = field(default_factory=list)
    inner: "Group | None" = None  # the product that makes this one's left operand, in the same kernel

    @property
    def root(self) -> Stage:
        return self.stages[0]

    @property
    def products(self) -> list[Matmul]:
        return [stage for stage in self.stages if isinstance(stage, Matmul)]

    @property
    def every_stage(self) -> list[Stage]:
        return [*(self.inner.stages if self.inner else ()), *self.stages]

    def reads(self, buffer: tirx.Buffer) -> list[tuple[Stage, ir.TensorLoad]]:
        return [(stage, load) for stage in self.every_stage for load in stage.loads if load.source.same_as(buffer)]


def grouped(stages: list[Stage], reasons: Mapping[tirx.Buffer, str], combines_columns: bool) -> list[Group]:
    """Products start as late as they can, so that the other inputs of their epilogues are ready."""
    by_buffer = {stage.buffer: stage for stage in stages}
    needs = {stage: {load.source for load in stage.loads} & by_buffer.keys() for stage in stages}
    groups: list[Group] = []
    done: set[tirx.Buffer] = set()
    while waiting := [stage for stage in stages if stage.buffer not in done]:
        root = next((s for s in waiting if needs[s] <= done and not isinstance(s, Matmul)), waiting[0])
        members = {root.buffer: root}
        may_combine = combines_columns and isinstance(root, Matmul) and root.may_combine_columns
        if isinstance(root, Matmul) and combines_columns and root.may_have_sections:
            ready = [stage for stage in waiting if isinstance(stage, Matmul) and needs[stage] <= done]
            members |= _sibling(root, [stage for stage in ready if stage.may_have_sections], waiting)
        done |= members.keys()
        for stage in waiting if root.reduction is None or isinstance(root, Matmul) else ():
            if stage.buffer not in done and needs[stage] <= done and (member := _joined(stage, members, may_combine)):
                members[stage.buffer] = member
                done.add(stage.buffer)
        why = _why_apart(root, [by_buffer[buffer] for buffer in needs[root]], reasons.get(root.buffer))
        groups.append(Group(list(members.values()), "" if isinstance(root, Matmul) else why))
    return groups


def _why_apart(stage: Stage, inputs: list[Stage], reason: str | None) -> str:
    names = " and ".join(sorted({other.name for other in inputs}))
    if stage.reduction and inputs and reason:
        return (
            f"{reason}, and it does not reduce a product's rows or heads of at most {hardware.MMA_MAX_COLUMNS} columns"
        )
    if not inputs:
        return reason or f"{stage.name} does not depend on a product"
    return reason or f"{stage.name} is not an elementwise function of what one tile holds: it reads {names}"


def _sibling(root: Matmul, ready: list[Matmul], waiting: list[Stage]) -> Mapping[tirx.Buffer, Stage]:
    """Another product of the same A and shape, in the variables of `root`, if some stage combines the two."""
    paired = {load.source for stage in waiting if isinstance(stage, Paired) for load in stage.loads}
    for other in ready:
        mine, theirs = root.all_extents, other.all_extents
        if other is root or {root.buffer, other.buffer} & paired or len(mine) != len(theirs):
            continue
        names = dict(zip(theirs, mine, strict=True))
        lies_alike = names[other.row].same_as(root.row) and names[other.column].same_as(root.column)
        if not lies_alike or not all(map(equal, mine.values(), theirs.values())):
            continue
        moved = replace(other.with_terms(names), indices=root.indices, reduction=root.reduction)
        pair = {root.buffer: root, other.buffer: replace(moved, row=root.row, column=root.column)}
        is_combined = any(pair.keys() <= variables(stage.value) and in_axes(stage, pair) for stage in waiting)
        if is_combined and _may_share_a_loop(root, moved):
            return pair
    return {}


def _may_share_a_loop(one: Matmul, other: Matmul) -> bool:
    """Both are written in the variables of `one`."""

    def form(each: Matmul) -> tuple[Any, ...]:
        is_transposed, decoding = one.column in variables(each.b.indices[-1]), each.decoding
        return dtype_of(each.b), is_transposed, each.group_rows, each.scale_depth, decoding and decoding.scale is None

    lefts = [[each.a, *(each.block_scales or ())[:1]] for each in (one, other)]
    return same(*lefts) and form(one) == form(other) and not (one.decoding and same(one.b, other.b))


def _joined(stage: Stage, members: Mapping[tirx.Buffer, Stage], may_reduce: bool) -> Stage | None:
    """The stage as one more of `members`, if it can be."""
    root = next(iter(members.values()))
    if not isinstance(root, Matmul):
        return in_axes(stage, members)
    if stage.reduction is None:
        member = in_axes(stage, members)
        if member is None or root.row not in member.extents:
            return None
        read = [members[load.source] for load in member.loads if load.source in members]
        return member if root.column in member.extents or all(root.column not in s.extents for s in read) else None
    span = stage.span if isinstance(stage, OverHead) else 0
    columns = span or constant(root.extents[root.column]) or 0
    columns *= sum(isinstance(each, Matmul) for each in members.values())
    is_plain = stage.reduction.combine is not tirx.Mul and dtype_of(stage.buffer) in OUTPUT_TYPES
    if not (may_reduce and is_plain and 1 < columns <= hardware.MMA_MAX_COLUMNS) or isinstance(stage, Matmul):
        return None
    reductions = [each for each in members.values() if each.reduction and not isinstance(each, Matmul)]
    if any(span != (each.span if isinstance(each, OverHead) else 0) for each in reductions):
        return None
    if isinstance(stage, OverHead):
        return _over_heads(stage, root, members)
    terms = in_axes(new_stage(stage.name, stage.all_extents, stage.value), members)
    if terms is None or len(terms.indices) != len(stage.indices) + 1:
        return None
    *indices, along = terms.indices
    if not along.same_as(root.column) or root.row not in set(indices):
        return None
    return Stage(stage.buffer, indices, terms.value, replace(stage.reduction, extents={along: terms.extents[along]}))


def _over_heads(stage: OverHead, root: Matmul, members: Mapping[tirx.Buffer, Stage]) -> Stage | None:
    assert stage.reduction is not None
    terms = members.get(stage.value.source)
    if terms is None or not terms.indices[-1].same_as(root.column):
        return None
    *lead, column = terms.indices
    indices = [*lead, *(HEAD if var.same_as(stage.head) else index_var("unit") for var in stage.indices[len(lead) :])]
    reduction = replace(stage.reduction, extents={column: terms.extents[column]})
    return replace(stage, indices=indices, value=terms.element, reduction=reduction, head=HEAD)


def in_axes(stage: Stage, members: Mapping[tirx.Buffer, Stage]) -> Stage | None:
    """The same stage in the variables of `members`, if it reads them, and only at its own element.

    Axes of extent 1 are paired where they can be, and otherwise get variables of their own.
    """
    reads = [load for load in stage.loads if load.source in members]
    if stage.reduction is not None or not reads:
        return None

    def width(load: ir.TensorLoad) -> tuple[int, bool]:
        return sum(constant(extent) != 1 for extent in load.source.shape), HEAD not in members[load.source].extents

    widest = max(reads, key=width)
    free, renamed = stage.extents, {}
    units = [var for var, extent in free.items() if constant(extent) == 1]
    axes = list(zip(members[widest.source].extents.items(), widest.indices, strict=True))
    for (var, extent), index in sorted(reversed(axes), key=lambda axis: axis[1] not in free):
        if constant(extent) == 1 and index not in free:  # broadcasting reads a unit axis at 0
            index = next((unit for unit in reversed(units) if unit in free), None)
        if index is None:
            continue
        if index not in free or not equal(free.pop(index), extent):
            return None
        renamed[index] = var
    if any(constant(extent) != 1 for extent in free.values()):
        return None
    indices = [renamed[var] if var in renamed else index_var("unit") for var in stage.indices]
    member = replace(stage, indices=indices, value=stage.at(indices))
    heads = [
        next(iter(each.reduction.extents)) // each.span
        for each in members.values()
        if isinstance(each, OverHead) and each.reduction
    ]

    def is_held(load: ir.TensorLoad) -> bool:
        held = members[load.source]
        pairs = zip(held.indices, load.indices, strict=True)
        return is_element_of(held, [HEAD if var.same_as(HEAD) and equal(at, heads[0]) else at for var, at in pairs])

    return member if all(is_held(load) for load in member.loads if load.source in members) else None


def is_element_of(stage: Stage, indices: Sequence[ir.Expr]) -> bool:
    pairs = zip(stage.extents.items(), indices, strict=True)
    return all(constant(extent) == 1 or equal(var, index) for (var, extent), index in pairs)
