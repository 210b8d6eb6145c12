"""Visit tiles of unequal cost so that every SM gets the same work, and the operands stay in L2.

    for h in blockIdx.y(heads):              for place in blockIdx.x(heads * rows):
        for m in blockIdx.x(rows):    ->         h, m = the next section of heads; in it, the last row of each first
            for n in range(m + 1): ...           for n in range(m + 1): ...

It applies where the main loops' lengths only grow, or only shrink, along one axis of the grid: its *rows*. The other
axes make the *columns*, and a tile's *rank* in its column counts from the longest.

A plain launch hands tiles to SMs as they fall idle, so it goes longest first, in sections of columns that fit in L2.
Resident CTAs take their tiles in rotation. Each then takes pairs, the first rank with the last and so on inwards, which
all cost the same. The pairs go column by column, but those that do not fill a wave are sorted longest first.
"""

from dataclasses import replace
from math import prod
from typing import Any

from tvm import ir, tirx

from tirlower.analysis.tiles.effects import effects_of
from tirlower.ir.annotations import CLUSTER, PERSISTENT, STREAM_K, UNEQUAL
from tirlower.ir.nodes import constant, element_bytes, find, sequence, statements, substitute, variables
from tirlower.ir.ops import OnHost, ResidentCtas
from tirlower.ir.scalars import declare, int32, when
from tirlower.ir.tile_kernel import Axis, TileKernel, about
from tirlower.ir.tile_ops import TileMma, is_leaf, leaves, loaded_tile
from tirlower.passes.base import Fact
from tirlower.passes.tiles._base import Context, TilePass
from tirlower.passes.tiles._walks import divide

_SECTION_BYTES = 32 << 20  # of an H100's 50 MB of L2
_FULL_WAVE_PERCENT = 85  # an emptier last wave is sorted together with the one before, whose short tiles fill it up


class OrderTiles(TilePass):
    optional = True
    needs = frozenset({Fact.TILE_OPS, Fact.INDEPENDENT_CTAS, Fact.SINGLE_SLOTS, Fact.SYNCHRONOUS_LOADS})

    def transform_kernel(self, kernel: TileKernel, context: Context) -> TileKernel:
        trips = _trips_of_main_loops(kernel)
        total = sum(trips.values(), int32(0))
        sloping = [(axis, slope) for axis in kernel.grid if (slope := _slope(total, axis.var))]
        if len(sloping) != 1 or variables(total) & effects_of(kernel.body).writes:
            return kernel
        if kernel.along(CLUSTER) or STREAM_K in kernel.requests:
            return kernel
        ((rows, slope),) = sloping
        order = _Order(kernel, rows, grows=slope > 0)
        if kernel.along(PERSISTENT):
            return order.in_pairs()
        dearest = {axis.var: 0 for axis in order.others} | {rows.var: rows.extent - 1 if slope > 0 else 0}
        kilobytes = int32(0)
        for loop, count in trips.items():
            # What is read from memory may differ from one section to the next, so then the axis' length stands in.
            longest = rows.extent if find(count, ir.TensorLoad) else context.facts.simplify(substitute(count, dearest))
            kilobytes += tirx.max(longest, 0) * -(-_loaded_bytes(loop) // 1024)
        return order.in_sections(divide(int32(_SECTION_BYTES // 1024), tirx.max(kilobytes, 1))[0])


def _trips_of_main_loops(kernel: TileKernel) -> dict[tirx.For, ir.Expr]:
    trips = {}
    for loop in statements(kernel.body):
        if isinstance(loop, tirx.For) and not is_leaf(loop) and TileMma.find(loop):
            trips[loop] = loop.extent
            for binding in reversed([step for step in statements(kernel.body) if isinstance(step, tirx.Bind)]):
                trips[loop] = substitute(trips[loop], {binding.var: binding.value})
    return trips


def _loaded_bytes(loop: tirx.For) -> int:
    tiles = [tile for tile in map(loaded_tile, leaves(loop)) if tile is not None]
    return sum(prod(map(int, tile.shape)) * element_bytes(tile) for tile in tiles)


class _Order:
    """Replaces the grid with one axis, and works a tile's column and rank out from its place along that."""

    def __init__(self, kernel: TileKernel, rows: Axis, grows: bool) -> None:
        self.kernel, self.rows, self.grows = kernel, rows, grows
        self.others = [axis for axis in kernel.grid if axis is not rows]
        self.columns = int32(prod(axis.extent for axis in self.others))
        self.place = tirx.Var("blockIdx_x", "int32")
        self.host: list[tirx.Stmt] = list(kernel.host)
        self.steps: list[tirx.Stmt] = []

    def in_sections(self, fitting_columns: ir.Expr) -> TileKernel:
        sections = self._named("sections", divide(self.columns - 1, tirx.max(fitting_columns, 1))[0] + 1)
        usual = self._named("section_width", divide(self.columns - 1, sections)[0] + 1)
        first = self._named("first_column", divide(self.place, usual * self.rows.extent)[0] * usual)
        width = self._named("width", tirx.min(usual, self.columns - first))
        rank, column = divide(self.place - first * self.rows.extent, width)
        return self._with(self._tile(first + column, rank), self.columns * self.rows.extent)

    def in_pairs(self) -> TileKernel:
        """Two waves hold a pair for each CTA. PersistTiles walks the second backwards, so the partners are mirrored."""
        self.host.append(tirx.Bind(workers := tirx.Var("resident_ctas", "int32"), ResidentCtas(1).expr()))
        pairs = self.columns * ((self.rows.extent + 1) // 2)
        in_column = self._on_host("pairs_in_column", tirx.max((self.rows.extent + 1) // 2, 1))
        is_ragged = tirx.all(pairs % workers > 0, pairs % workers * 100 < workers * _FULL_WAVE_PERCENT)
        unsorted = self._on_host("unsorted_pairs", tirx.max(pairs // workers - int32(is_ragged), 0) * workers)
        # The sorted pairs are those of the last whole columns, and the late ranks of the column before them.
        whole = self._on_host("sorted_columns", (pairs - unsorted) // in_column)
        early = self._on_host("early_ranks", in_column - (pairs - unsorted) % in_column)

        is_sorted = self.place >= 2 * unsorted
        wave = self._named("wave", divide(tirx.min(self.place, 2 * unsorted), 2 * workers)[0])
        within = self._named("within", self.place - wave * (2 * workers))
        width = self._named("width", tirx.Select(is_sorted, pairs - unsorted, workers))
        pair = self._named("pair", tirx.min(within, 2 * width - 1 - within))
        # One division serves both orders: by ranks in a column, or by columns in a rank.
        is_late = pair >= early * whole
        number = tirx.Select(is_sorted, pair + tirx.Select(is_late, early, 0), wave * workers + pair)
        divisor = tirx.Select(is_sorted, whole + int32(is_late), in_column)
        quotient, remainder = divide(self._named("number", number), self._named("divisor", divisor))
        quotient, remainder = self._named("quotient", quotient), self._named("remainder", remainder)
        longer = tirx.Select(is_sorted, quotient, remainder)
        rank = self._named("rank", tirx.Select(within < width, longer, 2 * in_column - 1 - longer))
        tile = self._tile(tirx.Select(is_sorted, self.columns - 1 - remainder, quotient), rank)

        requests = {**self.kernel.without(PERSISTENT).requests, about(PERSISTENT, "blockIdx.x"): 1, UNEQUAL: 1}
        return replace(self._with(when(rank < self.rows.extent, tile), 2 * pairs), requests=requests)

    def _tile(self, column: ir.Expr, rank: ir.Expr) -> tirx.Stmt:
        places = {self.rows: self.rows.extent - 1 - rank if self.grows else rank}
        for axis in reversed(self.others):
            column, places[axis] = (column, column) if axis is self.others[0] else divide(column, axis.extent)
        named = {axis.var: self._named(f"tile_{axis.tag[-1]}", at) for axis, at in places.items()}
        return substitute(self.kernel.body, named)

    def _with(self, tile: tirx.Stmt, places: ir.Expr) -> TileKernel:
        grid = (Axis("blockIdx.x", self.place, places),)
        return replace(self.kernel, host=tuple(self.host), grid=grid, body=sequence([*self.steps, tile]))

    def _named(self, name: str, value: ir.Expr) -> ir.Expr:
        return declare(name, value, self.steps)

    def _on_host(self, name: str, value: ir.Expr) -> ir.Expr:
        self.host.append(tirx.Bind(var := tirx.Var(name, "int32"), OnHost(value).expr()))
        return var


def _slope(value: Any, var: tirx.Var) -> int | None:
    """1 if `value` never falls as `var` rises, -1 if it never rises, 0 if it is constant, and None if unknown."""
    if var not in variables(value):
        return 0
    if isinstance(value, tirx.Var):
        return 1
    if isinstance(value, tirx.Add | tirx.Sub | tirx.Min | tirx.Max):
        left, right = _slope(value.a, var), _slope(value.b, var)
        if left is None or right is None:
            return None
        right = -right if isinstance(value, tirx.Sub) else right
        return None if left * right < 0 else left or right
    if isinstance(value, tirx.Mul | tirx.FloorDiv | tirx.Div) and (factor := constant(value.b)):
        slope = _slope(value.a, var)
        return slope and (slope if factor > 0 else -slope)
    return None
