"""Turn a grid of tiles into resident CTAs that walk the live tiles in bands.

    for m, n in blockIdx.y, blockIdx.x:            for worker in blockIdx.x(min(resident, tiles)):
        if live(m):                         ->         for each `resident`-th live tile (m, n), from `worker` on:
            body(m, n)                                     body(m, n)

`_walks.py` has the order.
"""

from tvm import ir, tirx

from tirlower.ir.annotations import PERSISTENT, UNEQUAL
from tirlower.ir.nodes import sequence
from tirlower.ir.scalars import int32
from tirlower.ir.tile_kernel import TileKernel
from tirlower.passes.base import Fact
from tirlower.passes.tiles._base import Context, TilePass
from tirlower.passes.tiles._walks import Route, Walk, divide


class PersistTiles(TilePass):
    optional = True
    needs = frozenset({Fact.TILE_OPS, Fact.INDEPENDENT_CTAS, Fact.SINGLE_SLOTS, Fact.SYNCHRONOUS_LOADS})

    def transform_kernel(self, kernel: TileKernel, context: Context) -> TileKernel:
        if not kernel.along(PERSISTENT):
            return kernel
        walk = Walk.of(kernel, context)
        if UNEQUAL in kernel.requests:
            return walk.launch(lambda most: tirx.min(walk.tiles, most), walk.follow(_back_and_forth(walk)))
        if walk.is_cut_short:
            return walk.launch(lambda most: tirx.min(walk.tiles, most), walk.follow())
        return walk.launch(lambda most: _fewest_workers(walk.tiles, most), walk.follow())


def _back_and_forth(walk: Walk) -> Route:
    """The worker that had a wave's dearest tile gets the cheapest of the next."""

    def position(turn: ir.Expr) -> ir.Expr:
        return turn * walk.workers + tirx.Select(turn % 2 == 0, walk.worker, walk.workers - 1 - walk.worker)

    waves = divide(walk.tiles, walk.workers)[0]
    return Route(waves + int32(position(waves) < walk.tiles), position, lambda _: sequence([]))


def _fewest_workers(tiles: ir.Expr, most: ir.Expr) -> ir.Expr:
    """As few as take no more waves. The card's power is shared, so SMs left idle throughout speed the others up."""
    return tirx.ceildiv(tiles, tirx.max(tirx.ceildiv(tiles, most), 1))
