"""Turn a Product into a Schedule: plan it, and write one kernel for each case that only the call can tell apart.

    if every size is positive:
        if K == 0:                          the epilogue alone
        elif a stride that TMA cannot serve:  one kernel, whose threads move those tiles
        elif plan(M) == 1: ...              the planner's kernels for a dynamic M, each with its ranges
        else: ...

Each test appears only when the size or stride is symbolic.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable

from tvm import ir, s_tir, tirx

from tirlower import hardware
from tirlower.errors import ScheduleError
from tirlower.ir.nodes import constant, dtype_of, element_bytes, find, requirement, sequence
from tirlower.ir.remarks import Remark, with_remarks
from tirlower.ir.scalars import declare
from tirlower.schedules import planner
from tirlower.schedules.config import Config, ConfigLike, whole_number
from tirlower.schedules.dtypes import itemsize
from tirlower.schedules.gemm import chaining, decoding, repack
from tirlower.schedules.gemm.nests import guarded
from tirlower.schedules.gemm.spec import (
    Product,
    as_expr,
    distinct,
    is_threaded,
    realigned,
    rows_contiguous,
    tma_condition,
)
from tirlower.schedules.gemm.split_k import SplitProduct
from tirlower.schedules.gemm.tiling import TiledKernel
from tirlower.schedules.planner.problem import Problem
from tirlower.schedules.planner.rows import BUILT_TOGETHER, choose, row_ranges

_PLANS = "tirlower.plans"  # a PrimFunc attribute: the problem and Config of each kernel, as JSON
_TASK = "tirlower.task"  # another: a digest of the product and of the Config that was asked for

# What the planner assumes of sizes that it cannot see.
_USUAL_SIDE = 4096
_USUAL_GROUP_ROWS = 1024
_USUAL_BATCHES = 8

_UNALIGNED = "A stride is no positive multiple of 16 bytes. Pad the rows, or build with strided=True."

_CALL_OPERATIONS = 8  # exp, erf and the like, in multiply-adds


def schedule_product(
    product: Product, config: ConfigLike, expected_m: int | None, groups: int | None = None, *, any_stride: bool = True
) -> s_tir.Schedule:
    """Without `any_stride`, a call with strides that TMA cannot serve is refused."""
    config = Config.of(config)
    task = hashlib.sha256(f"{product}\n{config}".encode()).hexdigest()[:16]
    rows = None if expected_m is None else whole_number(expected_m, "expected_m")
    problem = _problem(product, rows, groups)
    before: list[tirx.Stmt] = []
    remarks: list[Remark] = []
    if problem.threaded and constant(product.k) != 0 and (_repays(problem) if config.repack is None else config.repack):
        product, before, remarks = repack.repacked(product)
        problem = dataclasses.replace(_problem(product, rows, groups), repacked=True)
    is_empty = any(constant(size) == 0 for size in (product.batches, product.n, product.k))
    if constant(product.m) is None and rows is None and groups is None and config == Config() and not is_empty:
        # Block scales take two kernels for each plan.
        plans = row_ranges(
            problem, BUILT_TOGETHER._replace(kernels=math.ceil(BUILT_TOGETHER.kernels / (1 + problem.block_scaled)))
        )
    else:
        plans = [(None, planner.rank(problem, config)[0])]

    product = _aligned_for_tma(product)
    kernels: list[TiledKernel] = []

    def kernel(variant: Product, plan: planner.Plan) -> tirx.Stmt:
        # The two are written alike. Under the test, the passes can prove that TMA serves the scales.
        if plan.choice.warpgroups > 1 and constant(variant.k) and (claims := rows_contiguous(variant)):
            return tirx.IfThenElse(tirx.all(*claims), single(variant, plan), single(variant, plan))
        return single(variant, plan)

    def single(variant: Product, plan: planner.Plan) -> tirx.Stmt:
        split = SplitProduct(variant, plan.choice) if plan.choice.batched_parts > 1 else None
        kernels.append(
            TiledKernel(split.parts if split else variant, plan.choice, f"_{len(kernels)}" if kernels else "")
        )
        remarks.extend(plan.remarks)
        return split.around(kernels[-1].body) if split else kernels[-1].body

    sizes = [product.batches, product.m, product.n]
    if any(constant(size) == 0 for size in sizes):
        body = tirx.Evaluate(0)
    else:
        body = _by_rows(product.m, plans, lambda plan: kernel(product, plan))
        if claims := distinct(claim for tensor in _moved(product) for claim in tma_condition(tensor) or []):
            refusal = requirement(tirx.const(False), _UNALIGNED)
            otherwise = kernel(product, _modest(plans[-1][1], config)) if any_stride else refusal
            body = tirx.IfThenElse(tirx.all(*claims), body, otherwise)
        if constant(product.k) is None:
            no_terms = dataclasses.replace(product, k=as_expr(0))
            body = tirx.IfThenElse(product.k > 0, body, kernel(no_terms, _modest(plans[-1][1], config)))
        body = guarded([size > 0 for size in distinct(sizes) if constant(size) is None], sequence([*before, body]))

    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    record = [[most, dataclasses.asdict(plan.problem), str(plan.config), str(config)] for most, plan in plans]
    attrs = {**product.attrs, "s_tir": True, _PLANS: json.dumps(record), _TASK: task}
    func = tirx.PrimFunc(product.params, root).with_attrs(attrs)
    sch = s_tir.Schedule(with_remarks(func, remarks))
    for each in kernels:
        each.mark(sch)
    return sch


def _by_rows(
    rows: ir.Expr, ranges: list[tuple[int | None, planner.Plan]], kernel: Callable[[planner.Plan], tirx.Stmt]
) -> tirx.Stmt:
    """One kernel for each plan, however many ranges of M it serves."""
    last, *others = dict.fromkeys(plan for _, plan in reversed(ranges))
    if not others:
        return kernel(last)

    def search(part: list[tuple[int | None, planner.Plan]]) -> ir.Expr:
        if (half := len(part) // 2) == 0:
            return as_expr([last, *others].index(part[0][1]))
        return tirx.Select(rows <= part[half - 1][0], search(part[:half]), search(part[half:]))

    steps: list[tirx.Stmt] = []
    number, body = declare("plan", search(ranges), steps), kernel(last)
    for at, plan in enumerate(others, start=1):
        body = tirx.IfThenElse(tirx.EQ(number, at), kernel(plan), body)
    return sequence([*steps, body])


def plans(sch: s_tir.Schedule) -> list[tuple[int | None, planner.Plan]]:
    """What the planner chose for a built-in schedule: each Plan, after the largest M that it serves (None: any)."""
    return [(most, planner.rank(problem, chosen)[0]) for most, problem, chosen, _ in _recorded(sch)]


def candidates(sch: s_tir.Schedule) -> list[planner.Plan]:
    """The planner's ranking for a built-in schedule, fastest first, within the config that it was given."""
    (_, problem, _, asked), *others = _recorded(sch)
    if others:
        raise ScheduleError("This schedule holds a kernel for each range of M. Give expected_m to rank for one M.")
    return list(planner.rank(problem, asked))


def config_for(sch: s_tir.Schedule, rows: int) -> Config:
    """The complete Config with which to build a dynamic-M schedule again, for a call whose `a` has so many rows.

    All Ms together get a few dozen at most, so each can be built when it is first met.
    """
    _, problem, _, asked = _recorded(sch)[-1]
    rows = max(whole_number(rows, "rows"), 1)
    if problem.threaded and asked.repack is None and _repays(problem.with_rows(rows)):
        problem = problem.after_repacking()
    return choose(dataclasses.replace(problem, m=1), asked, rows).config()


def task_of(sch: s_tir.Schedule) -> str:
    """Names what the planner was asked for, whatever it then chose."""
    return str(sch.mod["main"].attrs[_TASK])


def asked_of(sch: s_tir.Schedule) -> Config:
    return _recorded(sch)[0][3]


def _recorded(sch: s_tir.Schedule) -> list[tuple[int | None, Problem, Config, Config]]:
    if not isinstance(sch, s_tir.Schedule):
        raise ScheduleError(f"Plans are read from a Schedule, not a {type(sch).__name__}. Pass what matmul returned.")
    attrs = sch.mod["main"].attrs
    if _PLANS not in attrs:
        raise ScheduleError("The planner did not make this schedule. Use matmul, grouped_gemm or auto on a product.")
    return [
        (
            most,
            Problem.from_json(fields),
            Config.parse(chosen),
            Config.parse(asked),
        )
        for most, fields, chosen, asked in json.loads(str(attrs[_PLANS]))
    ]


def _repays(problem: Problem) -> bool:
    return repack.repays(problem.batches * problem.m * problem.n * problem.k) and not problem.grouped


def _modest(plan: planner.Plan, config: Config) -> planner.Plan:
    """A plan for a rare case. It counts on nothing that needs TMA: neither multicast nor aliasing."""
    single = config.replace(cluster_m=1, cluster_n=1, split_k=1, stream_k=False, defer_stores=False)
    single = single.replace(ping_pong=bool(config.ping_pong), stages=None if plan.problem.aliased else config.stages)
    return planner.rank(dataclasses.replace(plan.problem, aliased=(), static_depth=False), single)[0]


def _moved(product: Product) -> list[tirx.Buffer]:
    """The tensors whose tiles are copied: without terms to sum, the operands are never read."""
    operands = {load.source for load in product.main_loop_loads()} if constant(product.k) == 0 else set()
    return [tensor for tensor in product.tiled_tensors() if tensor not in operands]


def _aligned_for_tma(product: Product) -> Product:
    tensors = [each for each in _moved(product) if each in set(product.params) and tma_condition(each) is not None]
    if product.block_scales and rows_contiguous(product):
        tensors.append(product.block_scales[0].source)
    return realigned(product, tensors, hardware.TMA_ALIGNMENT)


def _problem(product: Product, expected_m: int | None, groups: int | None) -> Problem:
    def size(extent: ir.Expr, otherwise: int) -> int:
        known = constant(extent)
        return max(otherwise if known is None else known, 1)

    def by_tma(tensor: tirx.Buffer) -> bool:
        return tma_condition(tensor) is not None

    def leaves_by_tma(output: tirx.Buffer) -> bool:
        """A TMA store clips a row only to whole 16 bytes, so it would write the padding after any other width."""
        width = (constant(output.shape[-1]) or 1) * element_bytes(output)
        return by_tma(output) and (not len(output.strides) or width % hardware.TMA_ALIGNMENT == 0)

    def pitch(tensor: tirx.Buffer) -> int:
        elements = constant(tensor.strides[-2] if len(tensor.strides) > 1 else tensor.shape[-1])
        return math.gcd((elements or 0) * element_bytes(tensor), hardware.CACHE_LINE_BYTES)

    axes = product.axes
    # An input can host the output only if the step that computes the output is its one reader.
    named = find([step.value for step in product.values], ir.TensorLoad)
    unshared = [load for load in product.tile_inputs() if not any(load.source.same_as(each.source) for each in named)]
    hosts = [dtype_of(load) for load in unshared if by_tma(load.source)]
    staged = [out.buffer for out in product.outputs if product.is_staged(out.buffer, out.indices)]
    aliased = [
        element_bytes(out) for out in staged if len(staged) == 1 and leaves_by_tma(out) and dtype_of(out) in hosts
    ]
    values = [step.value for step in (*product.values, *product.outputs)]
    arithmetic = find(values, (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, tirx.Select, tirx.Cast))
    usual_rows = _USUAL_GROUP_ROWS if groups else _USUAL_SIDE
    return Problem(
        m=size(product.m, usual_rows if expected_m is None else expected_m),
        n=size(product.n, _USUAL_SIDE) * product.sums_in_a_tile,
        k=size(product.k, _USUAL_SIDE),
        batches=groups or size(product.batches, _USUAL_BATCHES),
        operand_bytes=itemsize(product.operand_type),
        a_transposed=product.is_transposed(product.a),
        b_transposed=product.is_transposed(product.b),
        block_scaled=product.block_scales is not None,
        scale_depth=product.scale_depth,
        column_scales=product.column_scales,
        outputs=tuple(map(element_bytes, staged)),
        inputs=tuple(map(element_bytes, [*product.tile_inputs(), *product.table_inputs()])),
        aliased=tuple(aliased),
        vectors=tuple(element_bytes(load) for axis in (axes.row, axes.column) for load in product.vector_inputs(axis)),
        a_pitch=pitch(product.a.source),
        b_pitch=pitch(product.b.source),
        static_depth=bool(constant(product.k)),
        static_tiles=all(constant(side) is not None for side in (product.batches, product.m, product.n)),
        static_columns=constant(product.batches) is not None and constant(product.n) is not None,
        shares_rows=product.routing is not None and len(product.a.indices) == 2,
        epilogue_operations=len(arithmetic) + _CALL_OPERATIONS * len(find(values, (ir.Call, tirx.Div))),
        grouped=product.routing is not None,
        row_alignment=product.routing.row_alignment if product.routing else 0,
        threaded=is_threaded(product, product.a) or is_threaded(product, product.b),
        exact_sums="int" in dtype_of(axes.total),
        sections=product.sums_in_a_tile,
        column_period=math.lcm(*(partner.period for partner in product.partners)),
        column_run=math.gcd(*(partner.run for partner in product.partners)),
        whole_rows=product.reduces_rows,
        table_bytes=sum(window.nbytes for window in product.repeating_tables()),
        reduced_span=product.reduced_span,
        computed=chaining.for_planner(product.inner) if product.inner else decoding.for_planner(product),
    )
