"""Have L2 fetch a kernel's first tiles while the launch before it drains, when DRAM would otherwise idle.

                                             if warp == the last:
                                                 for k in range(2): prefetch(B[n, k])
    await_earlier_launch()            ->     await_earlier_launch()
    with role("load"):                       with role("load"):
        for m, n in tiles:                       for m, n in tiles:
            for k in range(K):                       for k in range(K):
                tma_load(A); tma_load(B)                 tma_load(A); tma_load(B)

A prefetch needs no promise that a tensor is constant. It brings nothing into the SM, and whatever the earlier launch
writes afterwards goes to the same lines of L2. Its coordinates must follow from the kernel's arguments alone.

Only loads marked evict-first are prefetched: those are of an operand that is streamed from DRAM. Where many CTAs ask
for the same tile, their prefetches queue at one slice of L2 and hold the real loads up by microseconds.
"""

from tvm import ir, sym, tirx

from tirlower.analysis.tiles.slicing import Dependences
from tirlower.hardware import WARP_THREADS
from tirlower.ir import ops
from tirlower.ir.annotations import COMPUTE, ROLE
from tirlower.ir.nodes import find, map_bodies, renamed, rewrite, sequence, statements
from tirlower.ir.scalars import when
from tirlower.ir.syncs import LAUNCH_WAIT, Sync
from tirlower.ir.tile_kernel import Axis
from tirlower.passes.base import Fact, LoweringPass


class PrefetchFirstTiles(LoweringPass):
    """Each CTA asks for about `nbytes`."""

    nbytes: int = 64 << 10

    optional = True
    needs = frozenset({Fact.SPLIT, Fact.TYPED_OPS})

    def transform_function(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        attributes = find(func.body, tirx.AttrStmt)
        roles = [role for role in attributes if role.attr_key == ROLE and str(role.node) != COMPUTE]
        prefetches = sequence(self._first_loads(role.body) for role in roles)
        if not statements(prefetches):
            return func
        (warp,) = (bind.var for bind in find(func.body, tirx.Bind) if ops.WarpId.match(bind.value))
        (threads,) = (axis.extent for axis in map(Axis.match, attributes) if axis and axis.tag == "threadIdx.x")
        # A computing warp has nothing to do until the first tiles arrive.
        early = when(tirx.EQ(warp, int(threads) // WARP_THREADS - 1), prefetches)

        def before_the_wait(stmt: tirx.AttrStmt) -> tirx.Stmt:
            sync = Sync.match(stmt)
            return sequence([early, stmt]) if sync and sync.kind == LAUNCH_WAIT else stmt

        return func.with_body(rewrite(func.body, tirx.AttrStmt, before_the_wait))

    def _first_loads(self, role: tirx.Stmt) -> tirx.Stmt | None:
        """Of a role that fills a ring in a loop: the loop's first trips, for the CTA's first tile."""

        def as_prefetch(step: tirx.Evaluate) -> tirx.Stmt:
            load = ops.TmaLoad.match(step)
            is_streamed = load is not None and load.evict == "first"
            return (
                ops.PrefetchBox(load.evict, load.tensor_map, load.coordinates).stmt() if load and is_streamed else step
            )

        slots, role = ops.ChannelExpect.find(role), rewrite(role, tirx.Evaluate, as_prefetch)
        if not slots or not ops.PrefetchBox.find(role):
            return None
        needed = Dependences(role).slice(step for step in find(role, tirx.Evaluate) if ops.PrefetchBox.match(step))
        if find(needed, tirx.While) or any(load.source.scope() != "local" for load in find(needed, ir.TensorLoad)):
            return None
        trips = max(self.nbytes // sum(sym.Analyzer().const_int_bound(slot.nbytes).max_value for slot in slots), 1)

        def shorten(stmt: tirx.Stmt) -> tirx.Stmt:
            stmt = map_bodies(stmt, shorten)
            if not isinstance(stmt, tirx.For) or stmt.kind != tirx.ForKind.SERIAL:
                return stmt
            is_outer = any(inner.kind == tirx.ForKind.SERIAL for inner in find(stmt.body, tirx.For))
            extent = tirx.min(stmt.extent, 1 if is_outer else trips)
            return tirx.For(stmt.loop_var, stmt.min, extent, stmt.kind, stmt.body, None, stmt.annotations)

        return renamed(shorten(needed))
