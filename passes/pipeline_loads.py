"""Give the shared tiles of an annotated loop several slots, so that one can fill while another is read.

    for k in range(K) {stages: 4}:                 A_shared = alloc(4, 128, 64)
        A_shared = alloc(128, 64)           ->     for k in range(K):
        tile_load(A_shared, ...)                       tile_load(A_shared[slot], ...)
        tile_mma(acc, A_shared, ...)                   tile_mma(acc, A_shared[slot], ...)
                                                       slot = next slot

The slot is a cursor and not `k % 4`, so the ring runs on into the next tile whatever K is. A loop that only stages its
output gets `k % stages`: LowerTiles writes such a loop out, so PipelineTmaStores sees which store owns which bytes.
"""

from tvm import ir, tirx

from tirlower.errors import ScheduleError
from tirlower.ir.annotations import SLOTS, SPECIALIZE, STAGES
from tirlower.ir.nodes import constant, dtype_of, find, is_shared, rewrite, sequence
from tirlower.ir.rings import Ring
from tirlower.ir.tile_kernel import TileKernel
from tirlower.ir.tile_ops import loaded_tile, map_scopes, move_tile, without_allocations
from tirlower.passes.base import Fact
from tirlower.passes.tile_pass import Context, TilePass


class PipelineLoads(TilePass):
    needs = frozenset({Fact.TILE_OPS, Fact.SINGLE_SLOTS, Fact.SYNCHRONOUS_LOADS})
    invalidates = frozenset({Fact.SINGLE_SLOTS})

    def transform_kernel(self, kernel: TileKernel, context: Context) -> TileKernel:
        teams = kernel.requests.get(SPECIALIZE) or 1  # each team should find its epilogue's input waiting
        prologue: list[tirx.Stmt] = []
        replaced: set[tirx.Buffer] = set()

        def add_slots(steps: list[tirx.Stmt], owner: tirx.Stmt | None) -> list[tirx.Stmt]:
            loaded = [tile for step in steps if (tile := loaded_tile(step)) is not None]
            asked = _stages(owner)
            slots = asked or (teams if loaded else 1)
            if slots == 1:
                return steps
            allocated = [s.buffer for s in find(steps, tirx.AllocBuffer) if is_shared(s.buffer)] if asked else []
            staged = [tile for tile in allocated if tile not in replaced and tile not in set(loaded)]
            if not loaded and not staged and owner is not None:
                if not _touches_shared(steps):
                    context.decline(
                        f"loop {owner.loop_var.name} did not get {slots} stages",
                        "it uses no shared tile",
                        "Put the annotation on the loop that the loads are computed at",
                    )
                return steps
            places = {tile: owner.loop_var % slots for tile in staged if owner is not None}
            if loaded:
                ring = Ring.create(loaded[0].name, slots)
                prologue.extend(ring.start())
                places |= dict.fromkeys(loaded, ring.slot)
                steps = [*steps, ring.advance()]
            body = sequence(steps)
            for tile, slot in places.items():
                body = _with_slots(body, tile, slots, slot, prologue)
                replaced.add(tile)
            return [body]

        body = rewrite(without_allocations(map_scopes(kernel.body, add_slots), replaced), tirx.For, _without_stages)
        return kernel.with_body(sequence([*prologue, body]))


def _touches_shared(steps: list[tirx.Stmt]) -> bool:
    """An output that has been aliased onto an input has slots enough already."""
    return any(is_shared(store.buffer) for store in find(steps, tirx.BufferStore))


def _stages(owner: tirx.Stmt | None) -> int | None:
    if not isinstance(owner, tirx.For) or STAGES not in owner.annotations:
        return None
    stages = constant(owner.annotations[STAGES])
    if stages is None or stages < 1:
        raise ScheduleError(
            f"Loop {owner.loop_var.name} asks for {owner.annotations[STAGES]} stages. Ask for 1 or more."
        )
    return stages


def _with_slots(body: tirx.Stmt, tile: tirx.Buffer, slots: int, slot: ir.Expr, prologue: list[tirx.Stmt]) -> tirx.Stmt:
    ring = tirx.decl_buffer((slots, *tile.shape), dtype_of(tile), tile.name, scope="shared")
    prologue.append(tirx.AllocBuffer(ring, {SLOTS: slots}))
    return move_tile(body, tile, ring, lambda indices: [slot, *indices])


def _without_stages(loop: tirx.For) -> tirx.For:
    kept = {key: value for key, value in loop.annotations.items() if key != STAGES}
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, loop.body, None, kept, loop.step)
