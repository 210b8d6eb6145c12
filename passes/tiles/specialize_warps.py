"""Split the kernel into roles that run side by side: one for each channel's loads, and one for everything else.

    for k in range(K):                   with role("load A_shared"):            with role("compute"):
        acquire; fill                        for k in range(K):                     for k in range(K):
        wait; mma; release       ->              acquire; fill                          wait; mma; release

A role is a slice of the dependence graph: its own steps, and a private copy of the scalar code that they need. The pass
adds no synchronisation between producers and consumers, since the channels are already there.

With two teams, the compute role runs twice over, each team on alternate tiles, so one team's epilogue hides behind the
other's main loop. They take turns at each channel, as a team that ran ahead would mistake an old phase for its own.
"""

from dataclasses import replace

from tvm import ir, tirx

from tirlower.analysis.tiles.effects import Variables, effects_of
from tirlower.analysis.tiles.gathers import needs_many_threads
from tirlower.analysis.tiles.slicing import Dependences
from tirlower.errors import ScheduleError
from tirlower.hardware import WARPGROUP_WARPS
from tirlower.ir.annotations import COMPUTE, ROLE, SPECIALIZE, TEAMS, TILE, WARPGROUPS
from tirlower.ir.nodes import find, is_shared, pointee, renamed, rewrite, sequence, statements, variables
from tirlower.ir.ops import ChannelAcquire, ChannelWait
from tirlower.ir.rings import Ring, mbarriers
from tirlower.ir.scalars import assign, declare
from tirlower.ir.syncs import CHANNEL_WAIT, Sync
from tirlower.ir.tile_kernel import TileKernel
from tirlower.ir.tile_ops import (
    RingAdvance,
    SlotRelease,
    Team,
    is_fill,
    is_tile_op,
    leaves,
    loaded_tile,
    without_allocations,
    written_buffer,
)
from tirlower.passes.base import Fact
from tirlower.passes.tiles._base import Context, TilePass


class SpecializeWarps(TilePass):
    optional = True
    needs = frozenset({Fact.TILE_OPS, Fact.CHANNELS, Fact.ONE_ROLE})
    invalidates = frozenset({Fact.ONE_ROLE})

    def transform_kernel(self, kernel: TileKernel, context: Context) -> TileKernel:
        teams = kernel.requests.get(SPECIALIZE, 0)
        kernel = kernel.without(SPECIALIZE)
        if teams == 0:
            return kernel
        if teams > 2:
            raise ScheduleError(f"{SPECIALIZE} is {teams}. Use 1, or 2 for two teams on alternate tiles.")
        fills = [stmt for stmt in find(kernel.body, tirx.AttrStmt) if is_fill(stmt)]
        if not fills:
            context.decline("the warps were not specialised", "the kernel loads no shared tile", "Drop the request")
            return kernel

        shared = [allocation for allocation in find(kernel.body, tirx.AllocBuffer) if is_shared(allocation.buffer)]
        body = without_allocations(kernel.body, {allocation.buffer for allocation in shared})
        dependences = Dependences(body)
        by_channel: dict[Variables, list[tirx.Stmt]] = {}
        for step in (*filter(ChannelAcquire.match, leaves(body)), *fills):
            by_channel.setdefault(effects_of(step).writes, []).extend(leaves(step))
        channels, apart = list(by_channel.values()), WARPGROUP_WARPS - 1  # the last load warp takes all the rest
        if teams == 1 and needs_many_threads(kernel.body):
            apart = 0  # a gather is worth all four warps
        producers = list(filter(None, [*channels[:apart], [step for steps in channels[apart:] for step in steps]]))
        produced = {step for steps in producers for step in steps}
        compute = dependences.slice(step for step in leaves(body) if step not in produced and not _is_scalar(step))
        if teams == 2 and _can_alternate(kernel, context):
            compute = self._alternate_tiles(compute, shared)
            kernel = replace(kernel, requests={**kernel.requests, TEAMS: 2})
        roles = [_producer(steps, dependences) for steps in producers] + [tirx.AttrStmt(COMPUTE, ROLE, 0, compute)]
        return kernel.with_body(sequence([*shared, *map(renamed, roles)]))

    def _alternate_tiles(self, compute: tirx.Stmt, shared: list[tirx.Stmt]) -> tirx.Stmt:
        prologue: list[tirx.Stmt] = []
        count = declare("tiles_begun", 0, prologue)
        team = Team().expr()

        def alternate(tile: tirx.AttrStmt) -> tirx.Stmt:
            if tile.attr_key != TILE:
                return tile
            steps = statements(tile.body)
            for wait in {pointee(wait.full).source: wait for wait in ChannelWait.find(tile.body)}.values():
                steps = self._take_turn(
                    steps, wait, mbarriers(f"{pointee(wait.full).source.name}_turn", 2, shared), count
                )
            either = tirx.IfThenElse(count % 2 == team, renamed(sequence(steps)), _skip(tile.body))
            return tirx.AttrStmt(0, TILE, 0, sequence([either, assign(count, count + 1)]))

        return sequence([*prologue, rewrite(compute, tirx.AttrStmt, alternate)])

    def _take_turn(
        self, steps: list[tirx.Stmt], wait: ChannelWait, turn: tirx.Buffer, count: ir.Expr
    ) -> list[tirx.Stmt]:
        full, team = pointee(wait.full).source, Team().expr()
        waiting = [at for at, step in enumerate(steps) if full in variables([w.full for w in ChannelWait.find(step)])]
        first, end = waiting[0], waiting[-1] + 1
        names = ", ".join(pointee(tile).source.name for tile in wait.tiles)
        earlier, later = f"the other team's read of {names}", f"read of {names}"
        # Tile n waits for the hand-over after tile n - 1, which is phase (n - 1) // 2 of this team's barrier.
        take = ChannelWait(tirx.address_of(turn[team]), (count + 3) // 2 % 2, ())
        return [
            *steps[:first],
            Sync(CHANNEL_WAIT, f"{later} after {earlier}", self.name, earlier, later).around(take.stmt()),
            *steps[first:end],
            SlotRelease(tirx.address_of(turn[1 - team]), ()).stmt(),
            *steps[end:],
        ]


def _is_scalar(step: tirx.Stmt) -> bool:
    return isinstance(step, tirx.AllocBuffer | tirx.Bind | tirx.BufferStore) or Ring.match(step) is not None


def _producer(steps: list[tirx.Stmt], dependences: Dependences) -> tirx.Stmt:
    names = ", ".join(dict.fromkeys(tile.name for step in steps if (tile := loaded_tile(step)) is not None))
    for step in dependences.needed_by(steps) - set(steps):
        if is_tile_op(step) and (tile := written_buffer(step)) is not None:
            raise ScheduleError(
                f"The load of {names} depends on {tile.name}, which the compute warps write, and no channel carries it "
                "to the load warps. Compute the load's coordinates with scalars, or do not specialise the warps."
            )
    return tirx.AttrStmt(f"load {names}", ROLE, 0, dependences.slice(steps))


def _can_alternate(kernel: TileKernel, context: Context) -> bool:
    if not any(stmt.attr_key == TILE for stmt in find(kernel.body, tirx.AttrStmt)):
        why, remedy = "the kernel is not persistent, so a CTA has one tile", "Ask for persistence too"
    elif kernel.requests.get(WARPGROUPS, 1) != 1:
        why, remedy = "a team is one warpgroup, and more were asked for", "Ask for one warpgroup to a tile"
    else:
        return True
    context.decline("there is no second team on alternate tiles", why, remedy)
    return False


def _skip(tile: tirx.Stmt) -> tirx.Stmt:
    """What a team does for the other team's tile: it moves its cursors past the slots that the other will use."""
    moves = Dependences(tile).slice(step for step in leaves(tile) if Ring.match(step))

    def at_once(loop: tirx.For) -> tirx.Stmt:
        advance = RingAdvance.match(loop.body)
        if advance is None or loop.loop_var in variables(advance.steps):
            return loop
        return advance.replace(steps=advance.steps * tirx.max(loop.extent, 0)).stmt()

    return rewrite(moves, tirx.For, at_once)
