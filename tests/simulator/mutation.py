"""Delete a module's barriers, fences and waits one at a time, to show that each is needed.

for number, sync in enumerate(synchronisations(mod)):
    with pytest.raises(SimulationError):
        simulate(without(mod, number), *arrays)
"""

from dataclasses import dataclass

import tvm
from tvm import ir, tirx

_KINDS = {
    "tvm_storage_sync": "barrier",
    "cuda.cta_sync": "barrier",
    "cuda.warpgroup_sync": "barrier",
    "ptx.bar_sync": "barrier",
    "ptx.barrier_sync": "barrier",
    "ptx.bar_warp_sync": "warp_barrier",
    "cuda.warp_sync": "warp_barrier",
    "ptx.barrier_cluster_wait": "cluster_barrier",
    "cuda.cluster_sync": "cluster_barrier",
    "ptx.fence_proxy": "proxy_fence",
    "ptx.fence_mbarrier_init": "init_fence",
    "ptx.wgmma_fence": "mma_fence",
    "ptx.wgmma_wait_group": "mma_wait",
    "cuda.mbarrier_wait": "channel_wait",
    "ptx.cp_async_bulk_wait_group": "store_wait",
    "ptx.cp_async_wait": "copy_wait",
}


@dataclass(frozen=True)
class Synchronisation:
    kind: str
    stmt: tirx.Stmt
    reason: str | None  # Given if a pass inserted it.

    def __str__(self):
        return f"{self.kind}: {self.reason or str(self.stmt).splitlines()[-1]}"


def synchronisations(mod):
    """Every barrier, fence and wait in `mod`, in program order."""
    found = []
    _filter(mod, lambda sync: found.append(sync) or True)
    return found


def without(mod, *numbers):
    """`mod` less the entries of `synchronisations(mod)` that have these numbers."""
    seen = []
    return _filter(mod, lambda sync: seen.append(sync) or len(seen) - 1 not in numbers)


def _kind(stmt):
    call = stmt.value
    if not (isinstance(call, ir.Call) and isinstance(call.op, ir.Op)):
        return None
    name = call.op.name.removeprefix("tirx.")
    if name == "tvm_storage_sync" and call.args[0].value == "warp":
        return None  # It becomes no instruction.
    return next((kind for prefix, kind in _KINDS.items() if name.startswith(prefix)), None)


def _filter(mod, keep):
    def visit(stmt, reason):
        if isinstance(stmt, tirx.Evaluate):
            kind = _kind(stmt)
            return tirx.Evaluate(0) if kind and not keep(Synchronisation(kind, stmt, reason)) else stmt
        if isinstance(stmt, tirx.SeqStmt):
            return tirx.SeqStmt([visit(child, reason) for child in stmt.seq])
        if isinstance(stmt, tirx.IfThenElse):
            then = visit(stmt.then_case, reason)
            return tirx.IfThenElse(stmt.condition, then, stmt.else_case and visit(stmt.else_case, reason))
        if isinstance(stmt, tirx.While):
            return tirx.While(stmt.condition, visit(stmt.body, reason))
        if isinstance(stmt, tirx.For):
            head = stmt.loop_var, stmt.min, stmt.extent, stmt.kind
            return tirx.For(*head, visit(stmt.body, reason), stmt.thread_binding, stmt.annotations, stmt.step)
        if isinstance(stmt, tirx.AttrStmt):
            reason = str(stmt.node[1]) if stmt.attr_key == "tirlower.sync" else reason
            return tirx.AttrStmt(stmt.node, stmt.attr_key, stmt.value, visit(stmt.body, reason))
        return stmt

    functions = sorted(mod.functions.items(), key=lambda item: item[0].name_hint)
    return tvm.IRModule(
        {var: func.with_body(visit(func.body, None)) if _is_kernel(func) else func for var, func in functions},
        attrs=mod.attrs,
    )


def _is_kernel(func):
    return "tirx.kernel_launch_params" in func.attrs
