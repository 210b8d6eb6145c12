"""Put two products in one kernel, where the second's left operand is all that the first is needed for.

h = relu(x @ W1)             for each tile of rows, and each few columns of h:
y = h @ W2           ->          y += relu(x @ W1[:, columns]) @ W2[columns, :]
"""

import math
from collections.abc import Collection

from tvm import ir, tirx

from tirlower.hardware import MMA_MAX_COLUMNS, MMA_ROWS, SM_COUNT
from tirlower.ir.nodes import constant, dtype_of
from tirlower.schedules.dtypes import HALF_TYPES
from tirlower.schedules.gemm.spec import tma_condition
from tirlower.schedules.matching.columns import Paired
from tirlower.schedules.matching.groups import Group
from tirlower.schedules.matching.matmul import Matmul

_SHORT_DEPTH = 256  # a first product of no more terms and columns is cheap to compute again for each tile
_FEW_WEIGHTS = 1 << 19  # one SM reads so many in about the time that a second kernel costs
_ENOUGH_ROWS = MMA_ROWS * SM_COUNT // 4  # to keep DRAM busy, however many weights each CTA reads


def chained(groups: list[Group], results: Collection[tirx.Buffer], expected_m: int | None) -> list[Group]:
    """A first product that stays apart says why."""
    groups = list(groups)
    for second in [group for group in groups if isinstance(group.root, Matmul)]:
        operand = second.products[0].a.source
        first = next((g for g in groups if g.products and any(s.buffer.same_as(operand) for s in g.stages)), None)
        if first is None:
            continue
        others = [stage for group in groups if group is not first for stage in group.every_stage]
        own = {stage.buffer for stage in first.stages}
        reads = [(stage, load) for stage in others for load in stage.loads if load.source in own]
        is_private = len(reads) == len(second.products) and not own & set(results)
        first.why = _obstacle(first, second, expected_m) if is_private else "it is needed elsewhere too"
        if not first.why:
            second.inner, first.stored = first, [operand]
            groups.remove(first)
    return groups


def axes_of_inner(first: Group, second: Matmul) -> dict[tirx.Var, ir.Expr]:
    """What each of the first product's axes is in the second."""
    result = next(stage for stage in first.stages if stage.buffer.same_as(second.a.source))
    return dict(zip(result.indices, second.a.indices, strict=True))


def _obstacle(first: Group, second: Group, expected_m: int | None) -> str:
    inner, outer = first.products[0], second.products[0]
    if first.inner:
        return "this one shares a kernel with the product before it"
    is_plain = not any(each.block_scales or each.decoding for each in (inner, outer))
    if not is_plain or not {dtype_of(inner.a), dtype_of(outer.a)} <= set(HALF_TYPES):
        return "only two products of 16-bit operands, with no scales in their sums, share a kernel"
    axes = axes_of_inner(first, outer)
    along = [axes.get(var) for var in (inner.row, inner.column)]
    is_direct = all(isinstance(index, tirx.Var | tirx.IntImm) for index in axes.values())
    if not is_direct or not all(its.same_as(mine) for mine, its in zip(along, (outer.row, outer.depth), strict=True)):
        return "the sum of that one does not run along this one's rows"
    if any(tma_condition(load.source) is None for each in first.products for load in (each.a, each.b)):
        return "TMA cannot address this one's operands"
    if any(isinstance(stage, Paired) and not stage.partner.flipped for stage in first.stages):
        return "this one's columns are paired at a distance that is no power of two"
    k, hidden, columns = (
        constant(each.all_extents[var]) or 0
        for each, var in ((inner, inner.depth), (inner, inner.column), (outer, outer.column))
    )
    if not k or not hidden or not columns:
        return "their weights' sizes are not constants"
    sharers = [size for var, size in outer.extents.items() if var not in {*axes.values(), outer.column}]
    columns *= len(second.products) * math.prod(constant(size) or MMA_MAX_COLUMNS for size in sharers)
    if columns > MMA_MAX_COLUMNS and max(k, hidden) > _SHORT_DEPTH:
        return f"that one has more than {MMA_MAX_COLUMNS} columns, so each of its tiles would compute it again"
    sizes = [constant(size) for var, size in outer.extents.items() if not var.same_as(outer.column)]
    rows = math.prod(size or 1 for size in sizes) * (expected_m or 1 if None in sizes else 1)
    if rows < _ENOUGH_ROWS and hidden * (k * len(first.products) + min(columns, MMA_MAX_COLUMNS)) > _FEW_WEIGHTS:
        return f"with fewer than {_ENOUGH_ROWS} rows expected, too few SMs would share the weights"
    return ""
