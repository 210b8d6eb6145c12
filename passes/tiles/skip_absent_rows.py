"""Load only the rows that a ragged tile has, once every slot of its ring holds zeros in the others.

    for k in range(K):                              for k in range(K):
        tile_load(A_shared[slot], A[m, k])    ->        tile_load(A_shared[slot], A[m, k])      # if k < slots
        slot = next slot                                ... or just the rows of A from m on     # otherwise
                                                        slot = next slot

TMA takes several times as long to fill a row past the tensor's edge with zeros as to load a real one, and holds up the
other SMs' loads too. The zeros of a loop's first trips stay where they are, so each slot holds what it always did.

A multicast load is left alone: a peer that had no row to send could run a whole ring ahead of the others.
"""

from tvm import tirx

from tirlower.analysis.prover import Facts
from tirlower.analysis.tiles.effects import effects_of
from tirlower.hardware import TMA_MAX_BOX_SIDE
from tirlower.ir.nodes import constant, find, rewrite, statements, variables, with_body
from tirlower.ir.tile_kernel import TileKernel
from tirlower.ir.tile_ops import RingAdvance, TileLoad, TileRefill, is_fill, leaves, written_buffer
from tirlower.passes.base import Fact
from tirlower.passes.tiles._base import Context, TilePass


class SkipAbsentRows(TilePass):
    optional = True
    needs = frozenset({Fact.TILE_OPS, Fact.CHANNELS})

    def transform_kernel(self, kernel: TileKernel, context: Context) -> TileKernel:
        written = [written_buffer(step) for step in leaves(kernel.body)]

        def in_loop(loop: tirx.For) -> tirx.Stmt:
            steps = statements(loop.body)
            loads = [step for fill in steps if is_fill(fill) for step in statements(fill.body) if TileLoad.match(step)]

            def refill(step: tirx.Evaluate) -> tirx.Stmt:
                load = TileLoad.match(step) if step in loads else None
                if load is None or sum(load.tile.source.same_as(tile) for tile in written) > 1:
                    return step
                slots = _trips_round_the_ring(load, loop)
                if slots is None or not _has_absent_rows(load, loop, context.facts):
                    return step
                return TileRefill(**vars(load) | {"has_zeros": loop.loop_var >= loop.min + slots}).stmt()

            return with_body(loop, rewrite(loop.body, tirx.Evaluate, refill)) if loads else loop

        return kernel.with_body(rewrite(kernel.body, tirx.For, in_loop))


def _trips_round_the_ring(load: TileLoad, loop: tirx.For) -> int | None:
    """If each trip moves one slot on, and the loop may outlast a round."""
    advances = [each for each in RingAdvance.find(loop) if each.cursor.source in variables(load.tile)]
    each_trip = [each for step in statements(loop.body) if (each := RingAdvance.match(step))]
    if len(advances) != 1 or constant(advances[0].steps) != 1 or loop.step is not None:
        return None
    cursor, slots = advances[0].cursor.source, advances[0].slots
    is_unconditional = any(cursor.same_as(each.cursor.source) for each in each_trip)
    return slots if is_unconditional and (constant(loop.extent) or slots + 1) > slots else None


def _has_absent_rows(load: TileLoad, loop: tirx.For, facts: Facts) -> bool:
    """Whether the tile may cross its tensor's last row, and does so at the same place in every trip."""
    sides = [at for at, axis in enumerate(load.tensor.region) if int(axis.extent) > 1]
    if len(sides) != 2 or load.peers > 1:
        return False
    rows, extent = load.tensor.region[sides[0]], load.tensor.source.shape[sides[0]]
    height = int(rows.extent)
    varying = effects_of(loop).writes | {inner.loop_var for inner in find(loop, tirx.For)}
    is_fixed = not variables(rows.min) & varying and facts.divides(height, rows.min)
    return is_fixed and height <= TMA_MAX_BOX_SIDE and not facts.divides(height, extent)
