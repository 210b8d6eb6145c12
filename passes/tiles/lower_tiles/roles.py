"""Which warps run which role, and how the registers are divided among them."""

from dataclasses import dataclass

from tvm import tirx

from tirlower.analysis.tiles.gathers import needs_many_threads
from tirlower.errors import ScheduleError
from tirlower.hardware import WARPGROUP_THREADS, WARPGROUP_WARPS
from tirlower.ir import ops
from tirlower.ir.annotations import COMPUTE, ROLE, TEAMS
from tirlower.ir.limits import MAX_WARPGROUPS, Registers
from tirlower.ir.nodes import sequence, statements
from tirlower.ir.scalars import when
from tirlower.ir.tile_kernel import TileKernel
from tirlower.passes.tiles.lower_tiles.warps import Threads

_COMFORTABLE_SCALAR_REGISTERS = 64
_FEWEST_SCALAR_REGISTERS = 24


@dataclass(frozen=True, eq=False)
class Roles:
    prologue: list[tirx.Stmt]  # allocations
    producers: list[tuple[tirx.AttrStmt, Threads]]
    compute_body: tirx.Stmt
    compute: Threads

    @staticmethod
    def assign(kernel: TileKernel) -> "Roles":
        thread, warp = tirx.Var("threadIdx_x", "int32"), tirx.Var("warp", "int32")
        roles = [s for s in statements(kernel.body) if isinstance(s, tirx.AttrStmt) and s.attr_key == ROLE]
        loading = [role for role in roles if str(role.node) != COMPUTE]
        if kernel.warpgroups > MAX_WARPGROUPS:
            raise ScheduleError(f"{kernel.warpgroups} warpgroups are to share a tile. Ask for 1 to {MAX_WARPGROUPS}.")
        teams = kernel.requests.get(TEAMS, 1)
        warps = WARPGROUP_WARPS * kernel.warpgroups
        compute = Threads(thread, warp, WARPGROUP_WARPS if loading else 0, warps, teams)
        if not roles:
            return Roles([], [], kernel.body, compute)
        busy = [role for role in loading if needs_many_threads(role)]
        producers, first = [], 0
        for role in loading:
            count = (WARPGROUP_WARPS - len(loading)) // len(busy) + 1 if role in busy else 1
            producers.append((role, compute.select(first, count)))
            first += count
        return Roles([s for s in statements(kernel.body) if s not in roles], producers, roles[-1], compute)

    @property
    def thread_count(self) -> int:
        return (
            (self.compute.first_warp + self.compute.warps * self.compute.teams) * WARPGROUP_THREADS // WARPGROUP_WARPS
        )

    def dispatch(self, producers: list[tirx.Stmt], compute: tirx.Stmt, tile_registers: int) -> tirx.Stmt:
        """Send each warp to its role's lowered code."""
        computing = self.compute.warpgroups * self.compute.teams
        budget = Registers.divide(computing, bool(self.producers), any(t.warps > 1 for _, t in self.producers))
        if tile_registers + _FEWEST_SCALAR_REGISTERS > budget.for_compute:
            budget = Registers.divide(computing, bool(self.producers))
        at_launch, for_loads, for_compute = budget
        widest = max((op.columns for op in ops.Wgmma.find(compute)), default=0)
        if widest > budget.widest_mma:
            raise ScheduleError(
                f"With {self.thread_count} threads, an mma can have at most {budget.widest_mma} columns, "
                f"not {widest}. "
                "Use a narrower tile, or fewer warpgroups."
            )
        if tile_registers >= for_compute:
            raise ScheduleError(
                f"The local tiles need {tile_registers} registers a thread, and with {self.thread_count} threads there "
                f"are {for_compute} in all. Use a smaller tile, or share it among more warpgroups."
            )
        if not producers:
            return compute
        loads = [when(threads.are_running, code) for (_, threads), code in zip(self.producers, producers, strict=True)]
        if for_compute > at_launch and tile_registers + _COMFORTABLE_SCALAR_REGISTERS > at_launch:
            loads.insert(0, ops.SetRegisters(for_loads, False).stmt())
            compute = sequence([ops.SetRegisters(for_compute, True).stmt(), compute])
        return tirx.IfThenElse(self.compute.warp < self.compute.first_warp, sequence(loads), compute)
