"""Schedule the user's own function."""

import contextlib
import functools

import tvm
from tvm import s_tir, tirx

from tirlower.errors import ScheduleError
from tirlower.ir.nodes import find, variables
from tirlower.ir.remarks import with_remarks
from tirlower.ir.size_limits import check_limits
from tirlower.schedules.config import Config, ConfigLike, whole_number
from tirlower.schedules.gemm.dispatch import schedule_product
from tirlower.schedules.matching.assembly import Assembly
from tirlower.schedules.matching.fallback import by_dlight, by_dlight_or_refuse, dlight_remark, is_bound
from tirlower.schedules.matching.matmul import Matmul
from tirlower.schedules.matching.partition import Partition, partition
from tirlower.schedules.matching.signature import Declined, Signature
from tirlower.schedules.matching.stages import Graph, Opaque, read_function


def auto(
    func: tirx.PrimFunc | tvm.IRModule, *, expected_m: int | None = None, config: ConfigLike = None
) -> s_tir.Schedule:
    """Schedule an unscheduled function, with its matrix products on the tensor cores. It keeps its arguments.

    A product and its epilogue are computed in float32; a value is rounded where the function casts it, and when it is
    stored. What cannot join a product's kernel gets one of its own, with a remark that says why: `build` then warns,
    or refuses under `strict=True`. `expected_m` and `config` are as for `matmul`, and apply to every product.
    """
    func, config = _only_function(func), Config.of(config)
    expected_m = None if expected_m is None else whole_number(expected_m, "expected_m")
    check_limits(func)
    if is_bound(func):
        raise ScheduleError("The function's loops are already bound to threads. Give it to tirlower.build as it is.")
    try:
        if not isinstance(func.body, s_tir.SBlockRealize):
            raise Declined("its body is not made of blocks")
        signature = Signature(func)
        read = read_function(func, signature)
    except Declined as why:
        return _remarked(by_dlight_or_refuse(func, str(why)), str(why))
    parts = [partition(part) if isinstance(part, Graph) else part for part in read]
    partitions = [part for part in parts if isinstance(part, Partition)]
    groups = [group for part in partitions for group in part.groups]
    if not any(isinstance(group.root, Matmul) for group in groups) and _may_inline_freely(func, partitions):
        reasons = [part.why for part in parts if isinstance(part, Opaque)]
        reasons += [group.why for group in groups if group.root.reduction]
        with contextlib.suppress(Declined):  # it may yet take the stages one by one
            return _remarked(by_dlight(func), next(iter(reasons), "it holds no sum of products"))
    tiler = functools.partial(schedule_product, expected_m=expected_m)
    return Assembly(signature, dict(func.attrs.items()), config, tiler).with_most_fused(read, expected_m)


def _only_function(source: tirx.PrimFunc | tvm.IRModule) -> tirx.PrimFunc:
    functions = list(source.functions.values()) if isinstance(source, tvm.IRModule) else [source]
    if len(functions) != 1 or not isinstance(functions[0], tirx.PrimFunc):
        found = ", ".join(type(function).__name__ for function in functions) or "an empty module"
        raise ScheduleError(f"auto takes one PrimFunc, and was given {found}. Pass it as module['name'].")
    return functions[0]


def _may_inline_freely(func: tirx.PrimFunc, partitions: list[Partition]) -> bool:
    """dlight inlines every block that it can: past a store to the block's input, and however large it grows."""
    blocks = find(func.body.block.body, s_tir.SBlock)
    last_writer = {store.buffer: at for at, block in enumerate(blocks) for store in find(block, tirx.BufferStore)}
    is_stale = any(last_writer.get(var, at) > at for at, block in enumerate(blocks) for var in variables(block))
    return not is_stale and not any(part.holds_long_stages for part in partitions)


def _remarked(scheduled: tirx.PrimFunc, why: str) -> s_tir.Schedule:
    return s_tir.Schedule(with_remarks(scheduled, [dlight_remark("this function", why)]))
