"""The order in which resident CTAs visit a grid's live tiles. PersistTiles and StreamK both start from this.

A band is a few rows of tiles, walked column by column and in alternate directions, so the tiles in flight at one time
share their operands in L2. A tile's position is its number in that order. A guard that does not depend on the column is
tested for a whole band at once, one row to a lane, and the dead rows have no position: otherwise the CTAs that drew
them would idle while others queue. Without such a guard the bands are evened out, because a last band of a row or two
would read the whole of the other operand for little work.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tvm import ir, tirx

from tirlower.analysis.linear import step_of
from tirlower.errors import ScheduleError
from tirlower.hardware import WARP_THREADS
from tirlower.ir.annotations import PERSISTENT, TILE
from tirlower.ir.limits import MAX_BAND
from tirlower.ir.nodes import constant, sequence, statements, substitute, variables
from tirlower.ir.ops import Ballot, NthSetBit, OnHost, ResidentCtas
from tirlower.ir.scalars import all_of, assign, conjuncts, declare, int32, repeat, when
from tirlower.ir.tile_kernel import Axis, TileKernel
from tirlower.ir.tile_ops import Lane, is_tile_op, leaves
from tirlower.passes.tiles._base import Context
from tirlower.passes.tiles._clusters import Groups, form_groups


@dataclass(frozen=True, eq=False)
class Route:
    """The tiles of one worker. Positions rise with the turn, and are past the last tile once the turns are over."""

    turns: ir.Expr
    position: Callable[[ir.Expr], ir.Expr]
    on_arrival: Callable[[ir.Expr], tirx.Stmt]  # runs before the tile of that turn


@dataclass(frozen=True, eq=False)
class Walk:
    """A worker is a CTA, or a group of them that will form a cluster."""

    groups: Groups
    outer: Axis
    rows: Axis  # the banded axis
    columns: Axis
    band: ir.Expr  # its height
    tiles: ir.Expr  # live or not
    live: ir.Expr | None  # of a row
    body: tirx.Stmt
    cta: tirx.Var
    workers: tirx.Var

    @staticmethod
    def of(kernel: TileKernel, context: Context) -> "Walk":
        bands = kernel.along(PERSISTENT)
        (tag, height), *others = bands.items()
        if others or tag == "blockIdx.z" or height > MAX_BAND:
            raise ScheduleError(
                f"Persistence asks for bands of {bands}. Ask along blockIdx.x or blockIdx.y alone, for a band of 1 to "
                f"{MAX_BAND} tiles."
            )
        groups = form_groups(kernel.without(PERSISTENT), context)
        outer, y, x = groups.kernel.grid
        rows, columns = (y, x) if tag == y.tag else (x, y)
        cta, workers = (tirx.Var(name, "int32") for name in ("blockIdx_x", "workers"))
        live, body = _split_guard(groups.kernel.body, {columns.var, groups.rank})
        body = substitute(tirx.AttrStmt(0, TILE, 0, body), {groups.rank: cta % groups.size})
        tiles = context.facts.simplify(outer.extent * rows.extent * columns.extent)
        band = int32(max(height // groups.sizes[tag], 1))
        if live is None and constant(band) != 1:
            band, groups = _evened(band, rows.extent, groups, context)
        return Walk(groups, outer, rows, columns, band, tiles, live, body, cta, workers)

    @property
    def worker(self) -> ir.Expr:
        return self.cta // self.groups.size

    @property
    def is_cut_short(self) -> bool:
        """Whether a count ends the rows, so that the grid says little of how many tiles are live."""
        return self.live is not None and _never_revives(self.live, self.rows.var)

    def launch(self, count: Callable[[ir.Expr], ir.Expr], body: tirx.Stmt) -> TileKernel:
        """`count` gives the number of workers, from the most that can run at once."""
        kernel, size, resident = self.groups.kernel, self.groups.size, tirx.Var("resident_ctas", "int32")
        host = (
            tirx.Bind(resident, ResidentCtas(size).expr()),
            tirx.Bind(self.workers, OnHost(count(resident // size)).expr()),
        )
        return replace(
            kernel, host=(*kernel.host, *host), grid=(Axis("blockIdx.x", self.cta, self.workers * size),), body=body
        )

    def follow(self, route: Route | None = None) -> tirx.Stmt:
        """One worker's loop. With no route, the workers take the tiles in rotation."""
        if constant(self.tiles) == 0:
            return sequence([])
        return self._follow_all(route) if self.live is None else self._follow_live(route)

    def count_live_tiles(self, into: list[tirx.Stmt]) -> ir.Expr:
        if self.live is None:
            return self.tiles
        count, rows = declare("live_tiles", 0, into), self.outer.extent * self.rows.extent

        def tally(trip: ir.Expr) -> tirx.Stmt:
            steps: list[tirx.Stmt] = []
            candidate = trip * WARP_THREADS + Lane().expr()
            mask = self._vote(candidate < rows, *divide(tirx.min(candidate, rows - 1), self.rows.extent), into=steps)
            return sequence([*steps, assign(count, count + int32(tirx.popcount(mask)) * self.columns.extent)])

        into.append(repeat("trip", tirx.ceildiv(rows, WARP_THREADS), tally, unroll=False))
        return count

    def _vote(self, exists: ir.Expr, outer: ir.Expr, row: ir.Expr, into: list[tirx.Stmt]) -> ir.Expr:
        """One bit for each lane whose row is live."""
        tested = substitute(self.live, {self.outer.var: outer, self.rows.var: row})
        vote = declare("vote", Ballot(tirx.all(exists, tested)).expr(), into, "uint32")
        # Every warp casts the same votes, which no analysis of threadIdx could tell.
        return declare("live_rows", tirx.op.tvm_thread_invariant(vote), into, "uint32")

    def _visit(self, outer: ir.Expr, row: ir.Expr, column: ir.Expr, band: ir.Expr) -> tirx.Stmt:
        steps: list[tirx.Stmt] = []
        column = tirx.Select(band % 2 == 0, column, self.columns.extent - 1 - column)
        places = {
            axis.var: 0 if constant(axis.extent) == 1 else declare(f"at_{axis.tag[-1]}", value, steps)
            for axis, value in ((self.outer, outer), (self.rows, row), (self.columns, column))
        }
        return sequence([*steps, substitute(self.body, places)])

    def _follow_all(self, route: Route | None) -> tirx.Stmt:
        rows, columns = self.rows.extent, self.columns.extent

        def step(turn: ir.Expr) -> tirx.Stmt:
            steps = [route.on_arrival(turn)] if route else []
            position = declare("position", route.position(turn) if route else self.worker + turn * self.workers, steps)
            outer = int32(0)
            if constant(self.outer.extent) != 1:
                outer, position = divide(position, rows * columns)
            band = declare("band", divide(position, self.band * columns)[0], steps)
            within = declare("within_band", position - band * (self.band * columns), steps)
            is_whole = constant(rows) is not None and constant(rows % self.band) == 0
            height = self.band if is_whole else tirx.min(rows - band * self.band, self.band)
            column, row = divide(within, height)
            return sequence([*steps, self._visit(outer, band * self.band + row, column, band)])

        turns = route.turns if route else divide(self.tiles - self.worker + self.workers - 1, self.workers)[0]
        return repeat("turn", turns, step, unroll=False)

    def _follow_live(self, route: Route | None) -> tirx.Stmt:
        start: list[tirx.Stmt] = []
        # Among the live tiles of this band and the later ones.
        position = declare("position", route.position(int32(0)) if route else self.worker, start)
        outer, band = declare("outer", 0, start), declare("band", 0, start)
        rows, columns = self.rows.extent, self.columns.extent

        scan: list[tirx.Stmt] = []
        lane = Lane().expr()
        candidate = band * self.band + lane
        mask = self._vote(tirx.all(lane < self.band, candidate < rows), outer, tirx.min(candidate, rows - 1), scan)
        height = declare("live_count", int32(tirx.popcount(mask)), scan)

        visit: list[tirx.Stmt] = []
        move_on = [assign(position, position + self.workers)]
        if route:
            turn = declare("turn", 0, start)
            visit.append(route.on_arrival(turn))
            move_on = [
                assign(position, position + route.position(turn + 1) - route.position(turn)),
                assign(turn, turn + 1),
            ]
        column, nth = divide(position, height)
        row = declare("live_row", NthSetBit(mask, nth).expr(), visit)
        visit.append(self._visit(outer, band * self.band + row, column, band))
        tiles = tirx.While(position < height * columns, sequence([*visit, *move_on]))

        finished = (band + 1) * self.band >= rows
        if self.is_cut_short:
            finished = tirx.any(finished, height < self.band)
        advance = tirx.IfThenElse(
            finished, sequence([assign(outer, outer + 1), assign(band, 0)]), assign(band, band + 1)
        )
        each_band = sequence([*scan, tiles, assign(position, position - height * columns), advance])
        return sequence([*start, tirx.While(outer < self.outer.extent, each_band)])


def _evened(band: ir.Expr, rows: ir.Expr, groups: Groups, context: Context) -> tuple[ir.Expr, Groups]:
    """The height, near to `band`, that leaves no short band at the end. The host works it out, if it must wait."""
    height = context.facts.simplify(tirx.max(tirx.ceildiv(rows, tirx.max((rows + band // 2) // band, 1)), 1))
    if constant(height) is not None:
        return height, groups
    var = tirx.Var("band_height", "int32")
    host = (*groups.kernel.host, tirx.Bind(var, OnHost(height).expr()))
    return var, replace(groups, kernel=replace(groups.kernel, host=host))


def _split_guard(body: tirx.Stmt, varying: set[tirx.Var]) -> tuple[ir.Expr | None, tirx.Stmt]:
    """The part of the guard round the whole tile that holds for a row of tiles, and the body without it."""
    *prologue, last = statements(body) or [body]
    if not isinstance(last, tirx.IfThenElse) or last.else_case is not None or _has_tile_op(sequence(prologue)):
        return None, body
    private = {stmt.buffer for stmt in prologue if isinstance(stmt, tirx.AllocBuffer)}
    hoisted, kept = [], []
    for part in conjuncts(last.condition):
        inlined = part
        for stmt in reversed(prologue):
            if isinstance(stmt, tirx.Bind):
                inlined = substitute(inlined, {stmt.var: stmt.value})
        if variables(inlined) & (varying | private):
            kept.append(part)
        else:
            hoisted.append(inlined)
    return all_of(hoisted), sequence([*prologue, when(all_of(kept), last.then_case)])


def _has_tile_op(stmt: tirx.Stmt) -> bool:
    return any(map(is_tile_op, leaves(stmt)))


def _never_revives(live: ir.Expr, row: tirx.Var) -> bool:
    """Whether every row after a dead one is dead too, as with `row * 128 < count`."""

    def only_tightens(part: ir.Expr) -> bool:
        if row not in variables(part):
            return True
        if not isinstance(part, tirx.LT | tirx.LE):
            return False
        return (step_of(part.a - part.b, row) or 0) > 0

    return all(map(only_tightens, conjuncts(live)))


def divide(numerator: ir.Expr, denominator: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """Both are known to be positive. Unsigned division needs no fix-up for signs."""
    if constant(denominator) == 1:
        return numerator, int32(0)
    top, bottom = numerator.astype("uint32"), denominator.astype("uint32")
    return int32(tirx.truncdiv(top, bottom)), int32(tirx.truncmod(top, bottom))
