"""Put a barrier between every two accesses to the same shared bytes by different threads, of which one writes.

    for k in range(n):                 for k in range(n):
        A[tx] = ...                        A[tx] = ...
        acc += A[127 - tx]    ->           barrier   # read of A after write of A
    C[tx] = acc                            acc += A[127 - tx]
                                           barrier   # write of C after read of A, arena bytes 0-511; ...
                                       C[tx] = acc

It runs after the merge, so it sees that C has taken the bytes of A. It places as few barriers as it can find, each over
the narrowest set of threads, counts those that are already there, and restructures any branch or loop that would keep
a participant away. Where it cannot prove that two accesses are apart, it synchronises.
"""

from typing import Any

from tvm import ir, tirx

from tirlower.analysis import effects
from tirlower.analysis.barrier_plan import Plan, plan_barriers
from tirlower.analysis.barrier_scopes import BarrierScopes
from tirlower.analysis.dataflow import Model
from tirlower.analysis.effects import Completion, Proxy
from tirlower.analysis.program import HAND_THREADED, Node, Program, needs_analysis
from tirlower.analysis.reasons import explain
from tirlower.analysis.threads import Scope
from tirlower.analysis.trace import Touch
from tirlower.errors import ScheduleError
from tirlower.hardware import NAMED_BARRIERS
from tirlower.ir import ops, syncs
from tirlower.ir.annotations import ROLE, TILED
from tirlower.ir.launches import is_kernel
from tirlower.ir.nodes import callee, find, map_bodies, sequence
from tirlower.ir.remarks import Remark, with_remarks
from tirlower.ir.syncs import Sync
from tirlower.passes.base import Fact, LoweringPass
from tirlower.passes.convergence import Meeting, converge
from tirlower.passes.jumps import without_jumps

WRITTEN_BY_USER = "source"  # the `inserted_by` of a barrier that the kernel came with
COPY_WAIT = "copy_wait"  # the kind of a wait for cp.async
_MAX_ROUNDS = 32


class ThreadSync(LoweringPass):
    needs = frozenset({Fact.SPLIT, Fact.MERGED, Fact.TYPED_OPS})
    gives = frozenset({Fact.SYNCHRONISED})
    invalidates = frozenset({Fact.FENCED})

    def transform_function(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        if not holds_one_kernel(func) or not needs_analysis(func.body):
            return func
        body = _prepare(without_jumps(func.body))
        for _ in range(_MAX_ROUNDS):
            program = Program(body)
            scopes = BarrierScopes(program)
            if scopes.handshakes:
                return _left_to_its_author(func, scopes.handshakes[0])
            if meetings := _divergent_written_barriers(scopes):
                body = converge(program, meetings)
                continue
            model = Model(program, scopes)
            if racing := _statements_that_race_with_themselves(model):
                body = program.rebuild({}, dict.fromkeys(racing, _load_then_store))
                continue
            plan = plan_barriers(model, prefer_named=TILED in func.attrs or _has_hopper_roles(program))
            if meetings := _divergent_planned_barriers(model, plan):
                body = converge(program, meetings)
                continue
            return func.with_body(_Writer(model, plan).body())
        raise ScheduleError(
            "ThreadSync found no form of this kernel in which every thread reaches each barrier. Move its shared "
            "accesses out of conditions that depend on the thread."
        )


def holds_one_kernel(func: tirx.PrimFunc) -> bool:
    """True of a kernel that has been split off, and of a bare function that launches its threads itself."""
    return is_kernel(func) or any(stmt.attr_key == "thread_extent" for stmt in find(func.body, tirx.AttrStmt))


def _prepare(stmt: tirx.Stmt, in_allreduce: bool = False) -> tirx.Stmt:
    """Read loop bounds from shared memory once, and drop the barriers of TVM's all-reduce, to plan them afresh."""
    if isinstance(stmt, tirx.AttrStmt):
        if stmt.attr_key == HAND_THREADED or Sync.match(stmt):
            return stmt
        in_allreduce |= stmt.attr_key == "reduce_scope"
    if in_allreduce and isinstance(stmt, tirx.Evaluate) and isinstance(effects.ordering(stmt), effects.Barrier):
        return tirx.Evaluate(0)
    stmt = map_bodies(stmt, lambda inner: _prepare(inner, in_allreduce))
    if not isinstance(stmt, tirx.For) or not effects.accesses(stmt):
        return stmt
    binds: list[tirx.Stmt] = []
    first, extent = (_read_early(bound, f"{stmt.loop_var.name}_bound", binds) for bound in (stmt.min, stmt.extent))
    loop = tirx.For(
        stmt.loop_var, first, extent, stmt.kind, stmt.body, stmt.thread_binding, stmt.annotations, stmt.step
    )
    return sequence([*binds, loop])


def _read_early(expr: ir.Expr, name: str, binds: list[tirx.Stmt]) -> ir.Expr:
    if not effects.accesses(expr):
        return expr
    var = tirx.Var(name, expr.ty)
    binds.append(tirx.Bind(var, expr))
    return var


def _statements_that_race_with_themselves(model: Model) -> list[Node]:
    """Stores such as `s[tx] += s[tx - 1]`: the lanes of a warp are not in lockstep."""
    racing: dict[Node, None] = {}
    reads: list[Touch] = []
    for touch in model.trace.touches:
        node = touch.node
        reads = [read for read in reads if read.node is node]
        if not isinstance(node.stmt, tirx.BufferStore) or node.hand_threaded:
            continue
        if touch.access is not node.accesses[-1]:
            reads.append(touch)
            continue
        is_store = touch.access.writes and not touch.access.reads and touch.access.buffer.same_as(node.stmt.buffer)
        if is_store and any(read.footprint.span(touch.footprint) for read in reads):
            racing[node] = None
        reads = []
    return list(racing)


def _load_then_store(node: Node) -> list[tirx.Stmt]:
    store: Any = node.stmt
    binds: list[tirx.Stmt] = []
    value = _read_early(store.value, f"{store.buffer.name}_value", binds)
    indices = [_read_early(index, f"{store.buffer.name}_index", binds) for index in store.indices]
    return [*binds, tirx.BufferStore(store.buffer, value, indices)]


def _divergent_written_barriers(scopes: BarrierScopes) -> dict[Node, Meeting]:
    return {
        node: Meeting(scope, "a barrier in the source", is_written=True)
        for node, scope in scopes.written.items()
        if not scope.is_together(node.control) and not node.hand_threaded
    }


def _divergent_planned_barriers(model: Model, plan: Plan) -> dict[Node, Meeting]:
    return {
        point: Meeting(scope, f"the {_reason(model, plan, point).reason}")
        for point, scope in plan.barriers.items()
        if not scope.is_together(point.control)
    }


def _reason(model: Model, plan: Plan, point: Node) -> Sync:
    if not plan.hazards[point]:
        return Sync(syncs.BARRIER, "hazard that the next or the previous barrier could also order", "ThreadSync")
    return explain(syncs.BARRIER, "ThreadSync", plan.hazards[point], model.trace.footprints)


def _has_hopper_roles(program: Program) -> bool:
    return any(
        node.is_attribute(ROLE) or any(access.proxy is Proxy.ASYNC for access in node.accesses)
        for node in program.nodes
    )


def _left_to_its_author(func: tirx.PrimFunc, handshake: str) -> tirx.PrimFunc:
    program = Program(func.body)
    labelled = func.with_body(program.rebuild({}, _labels(program)))
    if all(node.hand_threaded for node in program.nodes if node.accesses):
        return labelled
    remark = Remark(
        "ThreadSync",
        "no barriers were planned",
        f"the kernel synchronises by a protocol of its own ({handshake}), which another barrier could deadlock",
        f'Check it with Kernel.simulate, and put it under T.attr(0, "{HAND_THREADED}", 0) to say that this is meant',
    )
    return with_remarks(labelled, [remark])


def _labels(program: Program) -> dict[Node, Any]:
    """Give each barrier that the kernel came with a record too."""
    label = Sync(syncs.BARRIER, "written in the source", WRITTEN_BY_USER)

    def labelled(node: Node) -> list[tirx.Stmt]:
        # TVM prints nothing for its own warp-level tvm_storage_sync.
        return [label.around(ops.WarpBarrier().stmt() if _is_warp_storage_sync(node.stmt) else node.stmt)]

    return {
        node: labelled
        for node in program.nodes
        if isinstance(node.ordering, effects.Barrier) and isinstance(node.stmt, tirx.Evaluate)
    }


def _is_warp_storage_sync(stmt: Any) -> bool:
    return callee(stmt.value) == "tirx.tvm_storage_sync" and stmt.value.args[0] == "warp"


class _Writer:
    """Turns a plan into statements."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self._model, self._plan, self._block = model, plan, model.program.block
        self._first_ids: dict[tuple[int, int, int], int] = {}
        ids = [node.barrier_id for node in model.program.nodes if node.barrier_id is not None]
        self._taken = {0} | {
            int(value)
            for node in model.program.nodes
            if node.barrier_id is not None and node.barrier_id.is_known
            for thread, value in enumerate(node.barrier_id.value + 0 * self._block.ids)
            if node.threads >> thread & 1
        }
        if not all(term.is_known for term in ids):
            self._taken = set(range(NAMED_BARRIERS))

    def body(self) -> tirx.Stmt:
        model, plan = self._model, self._plan
        before: dict[Node, list[tirx.Stmt]] = {}
        for point, waits in plan.waits.items():
            for queue, hazard in waits.items():
                kind = syncs.STORE_WAIT if queue is Completion.STORE_WAIT else COPY_WAIT
                *commit, wait = _wait_for_all(queue)
                sync = explain(kind, "ThreadSync", [hazard], model.trace.footprints)
                before.setdefault(point, []).extend([*commit, sync.around(wait)])
        for point in sorted(plan.barriers, key=lambda node: node.order):
            barrier = self._barrier(point, plan.barriers[point])
            before.setdefault(point, []).append(_reason(model, plan, point).around(barrier))
        return model.program.rebuild(before, _labels(model.program))

    def _barrier(self, point: Node, scope: Scope) -> tirx.Stmt:
        if scope.size is None:
            return tirx.Evaluate(tirx.op.tvm_storage_sync("shared"))
        if scope == self._block.warp:
            return ops.WarpBarrier().stmt()
        first = (point.threads & -point.threads).bit_length() - 1
        groups = (point.threads.bit_length() - first) // scope.size
        barrier_id: Any = tirx.const(self._ids(first, scope.size, groups), "int32")
        if groups > 1:
            launches = [node.stmt.node.var for node in point.ancestors() if node.is_attribute("thread_extent")]  # type: ignore[union-attr]
            thread = self._block.linear_id([var for var in launches if var in self._block.axes])
            barrier_id = thread // scope.size + (int(barrier_id) - first // scope.size)
        return ops.NamedBarrier(barrier_id, scope.size).stmt()

    def _ids(self, first: int, size: int, groups: int) -> int:
        """The first of a run of barrier ids, one for each group, that nothing else uses."""
        key = (first, size, groups)
        if key not in self._first_ids:
            free = [at for at in range(NAMED_BARRIERS - groups + 1) if self._taken.isdisjoint(range(at, at + groups))]
            if not free:
                raise ScheduleError(
                    f"The kernel needs {groups} more named barriers, and its own may use all {NAMED_BARRIERS}. Give "
                    "the barriers that it names fewer ids, and ids that depend on the thread alone."
                )
            self._first_ids[key] = free[0]
            self._taken.update(range(free[0], free[0] + groups))
        return self._first_ids[key]


def _wait_for_all(queue: Completion) -> list[tirx.Stmt]:
    if queue is Completion.STORE_WAIT:
        return [ops.StoreCommit().stmt(), ops.StoreWait(0, False).stmt()]
    arguments = [ir.StringImm(token) for token in ("async", "wait_all", "")]
    return [tirx.Evaluate(ir.Call("tirx.ptx.cp_async_wait_all", arguments, ret_ty="void"))]
