"""Keep a product's left operand in registers, if a loop uses the same one on every trip.

    tile_load(q_shared, q[...])                    tile_load(q_shared, q[...]);  q_held = q_shared
    for n in range(N):                  ->         for n in range(N):
        tile_mma(s, q_shared, k_shared)                tile_mma(s, q_held, k_shared)

wgmma reads a shared operand again for each product, and that can be a third of the loop's traffic in shared memory. The
slot is also free at once, for the next tile's load. It is done only if all the tiles of the loop's products then fit in
registers together, which leaves the pipeliner free to overlap them.
"""

from tvm import ir, tirx

from tirlower.analysis.tiles.effects import effects_of
from tirlower.analysis.tiles.register_layouts import nests_in
from tirlower.analysis.tiles.register_pressure import fit_together, fits_in_registers
from tirlower.ir.nodes import (
    constant,
    dtype_of,
    element_bytes,
    find,
    is_shared,
    map_bodies,
    sequence,
    statements,
    variables,
)
from tirlower.ir.tile_kernel import TileKernel
from tirlower.ir.tile_ops import TileMma, is_leaf, map_leaves, scopes, tile_copy, whole
from tirlower.passes.base import Fact
from tirlower.passes.tiles._base import Context, TilePass

_THREADS_IN_A_ROW = 4  # of an accumulator


class HoldOperands(TilePass):
    optional = True
    needs = frozenset({Fact.TILE_OPS, Fact.SINGLE_SLOTS, Fact.SYNCHRONOUS_LOADS})

    def transform_kernel(self, kernel: TileKernel, context: Context) -> TileKernel:
        for tile in dict.fromkeys(mma.a.source for mma in TileMma.find(kernel.body) if _could_be_held(mma)):
            held = tirx.decl_buffer(tile.shape, dtype_of(tile), f"{tile.name}_held", scope="local")
            body = _holding(kernel.body, tile, held)
            loops = [step for steps in scopes(body) for step in steps if _reuses(step, held)]
            has_room = all(fit_together(_tiles(loop), kernel, _for_columns(loop)) for loop in loops)
            if loops and has_room and fits_in_registers(body, kernel):
                kernel = kernel.with_body(body)
        return kernel


def _could_be_held(mma: TileMma) -> bool:
    return is_shared(mma.a.source) and element_bytes(mma.a.source) == 2 and not mma.a_transposed


def _takes(mma: TileMma, tile: tirx.Buffer) -> bool:
    return mma.a.source.same_as(tile) and not mma.a_transposed


def _reuses(step: tirx.Stmt, tile: tirx.Buffer) -> bool:
    if is_leaf(step) or not isinstance(step, tirx.For | tirx.While) or tile in effects_of(step).writes:
        return False
    is_short = isinstance(step, tirx.For) and constant(step.extent) in (0, 1)
    return not is_short and any(_takes(mma, tile) for mma in TileMma.find(step))


def _holding(body: tirx.Stmt, tile: tirx.Buffer, held: tirx.Buffer) -> tirx.Stmt:
    """With a copy before the first outermost loop that reuses the tile."""
    loop = next((step for steps in scopes(body) for step in steps if _reuses(step, tile)), None)

    def from_registers(step: tirx.Stmt) -> tirx.Stmt:
        mma = TileMma.match(step)
        return mma.replace(a=whole(held)).stmt() if mma and _takes(mma, tile) else step

    def hold(stmt: tirx.Stmt) -> tirx.Stmt:
        if loop is not None and stmt.same_as(loop):
            return sequence([tirx.AllocBuffer(held), tile_copy(held, tile), map_leaves(loop, from_registers)])
        return stmt if is_leaf(stmt) else map_bodies(stmt, lambda inner: sequence(map(hold, statements(inner))))

    return sequence(map(hold, statements(body)))


def _tiles(loop: tirx.Stmt) -> set[tirx.Buffer]:
    return {region.source for mma in TileMma.find(loop) for region in (mma.accumulator, mma.a)}


def _for_columns(loop: tirx.Stmt) -> int:
    """A number for each column, such as a bias, serves both of a thread's rows, and so stays in a register."""
    most = 0
    for nest in nests_in(loop):
        if len(nest.axes) == 2:
            (row, _), (column, columns) = nest.axes
            numbers = map(variables, find(nest.store.value, (tirx.Cast, ir.TensorLoad)))
            if any(column in used and row not in used for used in numbers):
                most = max(most, columns // _THREADS_IN_A_ROW)
    return most
