"""Lower the body of one role, step by step."""

from dataclasses import dataclass, field

from tvm import ir, tirx

from tirlower.analysis.prover import Facts
from tirlower.analysis.tiles.register_layouts import Frame
from tirlower.errors import ScheduleError
from tirlower.ir.annotations import REDUCE, TILE, UNROLL
from tirlower.ir.combine import TileCombine
from tirlower.ir.nodes import constant, is_shared, pointee, renamed, rewrite, sequence, substitute, variables
from tirlower.ir.operation import Operation
from tirlower.ir.ops import EndBasicBlock
from tirlower.ir.tile_ops import (
    Lane,
    Nest,
    PeerIndex,
    RingAdvance,
    SlotRelease,
    Team,
    TileMma,
    TileMmaWait,
    TileStore,
    Warpgroup,
    accesses,
    is_fill,
    is_leaf,
    leaves,
)
from tirlower.passes.tiles.lower_tiles import channels
from tirlower.passes.tiles.lower_tiles.column_masks import with_row_limits
from tirlower.passes.tiles.lower_tiles.combine import lower_combine
from tirlower.passes.tiles.lower_tiles.fragments import FragmentNest
from tirlower.passes.tiles.lower_tiles.gathers import with_early_index_reads
from tirlower.passes.tiles.lower_tiles.layouts import Layouts
from tirlower.passes.tiles.lower_tiles.mma import lower_mma, lower_mma_wait, pin
from tirlower.passes.tiles.lower_tiles.reductions import lower_shared_reduction
from tirlower.passes.tiles.lower_tiles.thread_loops import lower_nest
from tirlower.passes.tiles.lower_tiles.tma import TensorMaps, lower_store
from tirlower.passes.tiles.lower_tiles.warps import Threads


@dataclass
class StepLowering:
    layouts: Layouts
    releases: dict[tirx.Buffer, channels.Release]
    maps: TensorMaps
    rank: ir.Expr
    facts: Facts
    fill_arrivals: dict[tirx.Buffer, int] = field(default_factory=dict)

    def role(self, body: tirx.Stmt, threads: Threads) -> tirx.Stmt:
        def value(call: ir.Call) -> ir.Expr:
            match Operation.match(call):
                case PeerIndex(rank, stride, count):
                    return rank // stride % count
                case Lane():
                    return threads.lane
                case Warpgroup():
                    return threads.warpgroup
                case Team():
                    return threads.team
            return call

        lowered = with_early_index_reads(self._lower(body, threads))
        return rewrite(rewrite(lowered, ir.Call, value), tirx.For, _kept_rolled)

    def _lower(self, stmt: tirx.Stmt, threads: Threads) -> tirx.Stmt:
        if is_fill(stmt):
            fill, arrivals = channels.lower_fill(stmt, self.layouts, threads, self.rank, self.maps, self.facts)
            self.fill_arrivals[pointee(stmt.value).source] = arrivals
            return fill
        if is_leaf(stmt):
            return self._step(stmt, threads)
        if isinstance(stmt, tirx.SeqStmt):
            return self._sequence(list(stmt.seq), threads)
        if isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == TILE:
            return self._lower(stmt.body, threads)
        if isinstance(stmt, tirx.For) and self._must_write_out(stmt):
            first, trips = int(stmt.min), int(stmt.extent)
            bodies = (substitute(stmt.body, {stmt.loop_var: first + trip}) for trip in range(trips))
            return sequence(renamed(self._lower(body, threads)) for body in bodies)
        return self.facts.descend(stmt, lambda body: self._lower(body, threads))

    def _sequence(self, steps: list[tirx.Stmt], threads: Threads) -> tirx.Stmt:
        """A product that directly follows another shares its fence."""
        lowered, is_fenced = [], False
        for at, step in enumerate(steps):
            if EndBasicBlock.match(step):
                step = EndBasicBlock(self._results_of(steps[:at])).stmt()
            mma = TileMma.match(step)
            lowered.append(lower_mma(mma, self.layouts, threads, is_fenced) if mma else self._lower(step, threads))
            is_fenced = mma is not None
        return sequence(lowered)

    def _results_of(self, steps: list[tirx.Stmt]) -> tuple[ir.Expr, ...]:
        """The assembler would sink a reduction, and the work that feeds it, into the block that next reads it."""
        vectors = [nest.store.buffer for step in steps if (nest := Nest.match(step)) and nest.kind == REDUCE]
        held = [self.layouts.local[vector] for vector in dict.fromkeys(vectors) if vector in self.layouts.local]
        return tuple(each.storage[n] for each in held if each.is_partial for n in range(each.layout.registers))

    def _must_write_out(self, loop: tirx.For) -> bool:
        """Registers have no run-time index."""
        nests = [nest for step in leaves(loop.body) if (nest := Nest.match(step))]
        held = [access for nest in nests for access in accesses(nest) if access.source in self.layouts.local]
        if loop.loop_var not in variables([access.indices for access in held]):
            return False
        if constant(loop.min) is None or constant(loop.extent) is None:
            raise ScheduleError(
                f"Loop {loop.loop_var.name} indexes a local tile, which lives in registers, so its bounds must be "
                "constant. Pad the computation to whole tiles."
            )
        return True

    def _step(self, stmt: tirx.Stmt, threads: Threads) -> tirx.Stmt:
        layouts = self.layouts
        if isinstance(stmt, tirx.AllocBuffer):
            if is_shared(stmt.buffer):
                return sequence([])  # allocated once, for all roles
            return tirx.AllocBuffer(layouts.local[stmt.buffer].storage) if stmt.buffer in layouts.local else stmt
        if nest := Nest.match(stmt):
            frame = self._frame(nest, threads)
            *limits, nest = with_row_limits(nest, frame, layouts, threads) if frame else [nest]
            allocations = [tirx.AllocBuffer(layouts.local[limit.store.buffer].storage) for limit in limits]
            return sequence([*allocations, *(self._nest(each, threads) for each in (*limits, nest))])
        match op := Operation.match(stmt):
            case TileMma():
                return lower_mma(op, layouts, threads, is_fenced=False)
            case TileMmaWait():
                return lower_mma_wait(op, layouts)
            case TileStore():
                by_columns = op.tile.source in layouts.written_by_columns
                return lower_store(op, layouts.shared[op.tile.source], by_columns, threads, self.maps)
            case TileCombine():
                return lower_combine(op, [layouts.local[tile.source].storage for tile in op.sums], threads)
            case SlotRelease():
                plan = self.releases[pointee(op.empty).source]
                return channels.lower_release(
                    op.replace(tiles=tuple(map(layouts.resolve, op.tiles))), plan, threads, self.rank
                )
            case RingAdvance():
                return channels.lower_advance(op)
        return layouts.resolve(stmt)

    def _frame(self, nest: Nest, threads: Threads) -> Frame | None:
        return Frame.of(nest, {tile: held.layout for tile, held in self.layouts.local.items()}, threads.warpgroups)

    def _nest(self, nest: Nest, threads: Threads) -> tirx.Stmt:
        layouts, target = self.layouts, nest.store.buffer
        if frame := self._frame(nest, threads):
            lowered = FragmentNest(nest, frame, layouts, threads, self.facts).lower()
            return sequence([lowered, pin(layouts.local[target]) if target in layouts.accumulators else None])
        if nest.kind == REDUCE:
            return lower_shared_reduction(nest, layouts, threads)
        return lower_nest(nest, layouts, threads, self.facts)


def _kept_rolled(loop: tirx.For) -> tirx.For:
    """The CUDA compiler would unroll a short K loop, and hoist more addresses out of it than there are registers."""
    if loop.kind != tirx.ForKind.SERIAL or UNROLL in loop.annotations:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, loop.body, None, {"disable_unroll": True})
