"""The layout of every tile of one kernel."""

from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from tirlower.analysis.tiles.register_layouts import infer_layouts, local_tiles, misfits, nests_in
from tirlower.analysis.tiles.register_pressure import peak_registers
from tirlower.errors import ScheduleError
from tirlower.ir.annotations import PARTIAL
from tirlower.ir.nodes import find, is_shared, pointee, rewrite, variables
from tirlower.ir.ops import ChannelWait
from tirlower.ir.rings import slots_of
from tirlower.ir.scalars import assign
from tirlower.ir.tile_ops import TileLoad, TileMma, is_tile_op, leaves, row_and_column
from tirlower.passes.tiles.lower_tiles.registers import HeldTile
from tirlower.passes.tiles.lower_tiles.shared_layouts import SharedLayout
from tirlower.passes.tiles.lower_tiles.warps import Threads


@dataclass(frozen=True, eq=False)
class Layouts:
    shared: dict[tirx.Buffer, SharedLayout]
    local: dict[tirx.Buffer, HeldTile]
    operands: set[tirx.Buffer]  # the tiles that wgmma reads
    accumulators: set[tirx.Buffer]
    written_by_columns: set[tirx.Buffer]  # the shared tiles that take a local tile transposed

    @staticmethod
    def choose(body: tirx.Stmt, compute: Threads) -> "Layouts":
        steps = [step for step in leaves(body) if is_tile_op(step)]
        used, mmas = variables(steps), TileMma.find(body)
        operands = {region.source for mma in mmas for region in (mma.a, mma.b)}
        in_channels = {pointee(tile).source for wait in ChannelWait.find(body) for tile in wait.tiles}
        allocations = [allocation for allocation in find(body, tirx.AllocBuffer) if allocation.buffer in used]
        nests = nests_in(body)
        ranks = {a.buffer: len(a.buffer.shape) - (slots_of(a) is not None) for a in allocations if is_shared(a.buffer)}
        transposed = {
            nest.store.buffer
            for nest in nests
            if len(nest.axes) == ranks.get(nest.store.buffer) == 2
            and not row_and_column(nest)[0][0].same_as(nest.axes[0][0])
        }

        shared = {
            allocation.buffer: SharedLayout.choose(
                allocation,
                allocation.buffer in operands,
                allocation.buffer in {load.tile.source for load in TileLoad.find(steps)},
                1 if allocation.buffer in in_channels else compute.teams,
                compute.team,
                compute.warpgroups if allocation.buffer in transposed else 1,
            )
            for allocation in allocations
            if is_shared(allocation.buffer)
        }
        inferred = infer_layouts(body, compute.warpgroups)
        strays = [access.source for nest in nests for access in misfits(nest, inferred, compute.warpgroups)]
        for tile in (*strays, *(each.buffer for each in local_tiles(body) if each.buffer not in inferred)):
            raise ScheduleError(f"No layout in registers serves every use of {tile.name}. InferLayouts mends that.")
        partly_written = {nest.store.buffer for nest in nests if nest.guard is not None}
        local = {
            each.buffer: HeldTile.create(
                each.buffer, inferred[each.buffer], each.buffer not in partly_written, PARTIAL in each.annotations
            )
            for each in local_tiles(body)
        }
        return Layouts(shared, local, operands, {mma.accumulator.source for mma in mmas}, transposed)

    def resolve(self, root: Any) -> Any:
        """Point accesses to shared tiles and to vectors that are held whole at their storage."""

        def element(buffer: tirx.Buffer, indices: list[ir.Expr]) -> ir.TensorLoad:
            if buffer in self.shared:
                return self.shared[buffer].element(indices)
            is_whole = buffer in self.local and self.local[buffer].layout.is_whole
            return (self.local[buffer].storage if is_whole else buffer)[tuple(indices)]

        def move(node: ir.TensorLoad | tirx.BufferStore) -> Any:
            if isinstance(node, tirx.BufferStore):
                return assign(element(node.buffer, list(node.indices)), node.value)
            return element(node.source, list(node.indices))

        return rewrite(root, (ir.TensorLoad, tirx.BufferStore), move)

    def peak_registers(self, body: tirx.Stmt) -> int:
        return peak_registers(body, lambda tile: int(self.local[tile].storage.shape[0]) if tile in self.local else 0)
