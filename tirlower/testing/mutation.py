"""Delete a lowered module's barriers, fences and waits one at a time, to show that each is needed.

They are found by their instructions, not by their records, so TVM's own output and hand-written kernels serve too.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import tvm
from tvm import tirx

from tirlower.ir.launches import is_kernel
from tirlower.ir.nodes import callee, map_bodies, statements
from tirlower.ir.syncs import Sync

_CALLS = {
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
    "ptx.griddepcontrol": "launch_wait",
}
KINDS = tuple(dict.fromkeys(_CALLS.values()))
BARRIERS = tuple(kind for kind in KINDS if kind.endswith("barrier"))


@dataclass(frozen=True)
class Synchronisation:
    kind: str
    stmt: tirx.Stmt
    reason: str | None  # given if a pass inserted it

    def __str__(self) -> str:
        return f"{self.kind}: {self.reason or str(self.stmt).splitlines()[-1]}"


def synchronisations(mod: tvm.IRModule) -> list[Synchronisation]:
    """Every barrier, fence and wait in `mod`, in program order."""
    found: list[Synchronisation] = []

    def keep(sync: Synchronisation) -> bool:
        found.append(sync)
        return True

    _filter(mod, keep)
    return found


def without(mod: tvm.IRModule, *numbers: int) -> tvm.IRModule:
    """`mod` less the entries of `synchronisations(mod)` that have these numbers."""
    counter = itertools.count()
    return _filter(mod, lambda _: next(counter) not in numbers)


def _kind(stmt: tirx.Evaluate) -> str | None:
    name = (callee(stmt.value) or "").removeprefix("tirx.")
    if name == "tvm_storage_sync" and stmt.value.args[0].value == "warp":
        return None  # it becomes no instruction
    if name == "ptx.griddepcontrol" and "wait" not in list(stmt.value.args):
        return None  # launch_dependents orders no memory
    return next((kind for prefix, kind in _CALLS.items() if name.startswith(prefix)), None)


def _filter(mod: tvm.IRModule, keep: Callable[[Synchronisation], bool]) -> tvm.IRModule:
    def visit(stmt: tirx.Stmt, record: Sync | None) -> tirx.Stmt:
        if isinstance(stmt, tirx.Evaluate) and (kind := _kind(stmt)):
            if record and record.kind not in KINDS:
                return stmt  # it is there for speed, and orders no memory
            return stmt if keep(Synchronisation(kind, stmt, record.reason if record else None)) else tirx.Evaluate(0)
        if sync := Sync.match(stmt):
            body = visit(stmt.body, sync)
            return sync.around(body) if statements(body) else body  # a record goes with what it explains
        return map_bodies(stmt, lambda inner: visit(inner, record))

    functions = sorted(mod.functions.items(), key=lambda item: item[0].name_hint)
    return tvm.IRModule(
        {var: func.with_body(visit(func.body, None)) if is_kernel(func) else func for var, func in functions},
        attrs=mod.attrs,
    )
