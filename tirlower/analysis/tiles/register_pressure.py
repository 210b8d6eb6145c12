"""Which local tiles are live at each step, and so how many registers of a thread they take at once."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from math import prod

from tvm import tirx

from tirlower.analysis.tiles.effects import Variables, effects_of
from tirlower.hardware import WARPGROUP_THREADS
from tirlower.ir.annotations import ROLE, SPECIALIZE, TEAMS
from tirlower.ir.limits import Registers
from tirlower.ir.nodes import element_bytes, find, statements
from tirlower.ir.tile_kernel import TileKernel
from tirlower.ir.tile_ops import TileMmaWait, is_leaf

_FOR_SCALARS = 28  # addresses, counters, row vectors and the temporaries of an elementwise step


def fits_in_registers(body: tirx.Stmt, kernel: TileKernel) -> bool:
    return peak_registers(body, partial(_registers, kernel)) <= _for_tiles(kernel)


def can_replace(old: tirx.Stmt, new: tirx.Stmt, live: Variables, kernel: TileKernel) -> bool:
    """Whether `new` fits in registers beside what is `live` after it, or at least needs no more than `old`."""
    before, after = (peak_registers(body, partial(_registers, kernel), live) for body in (old, new))
    return after <= max(before, _for_tiles(kernel))


def fit_together(tiles: Iterable[tirx.Var], kernel: TileKernel, others: int) -> bool:
    return sum(_registers(kernel, tile) for tile in tiles) + others <= _for_tiles(kernel)


def _registers(kernel: TileKernel, tile: tirx.Var) -> int:
    if not tirx.is_buffer_var(tile) or tile.scope() != "local" or len(tile.shape) != 2:
        return 0
    return prod(map(int, tile.shape)) * element_bytes(tile) // (4 * WARPGROUP_THREADS * kernel.warpgroups)


def _for_tiles(kernel: TileKernel) -> int:
    """Before SpecializeWarps its request tells of the roles, and afterwards the body does."""
    asked = kernel.requests.get(SPECIALIZE, 0)
    has_load_warps = bool(asked) or any(stmt.attr_key == ROLE for stmt in find(kernel.body, tirx.AttrStmt))
    teams = kernel.requests.get(TEAMS, max(asked, 1))
    return Registers.divide(kernel.warpgroups * teams, has_load_warps).for_compute - _FOR_SCALARS


def peak_registers(body: tirx.Stmt, registers: Callable[[tirx.Var], int], live: Variables = frozenset()) -> int:
    """The most that is live between two steps. Within a step, a result can take the registers of a dying input."""
    points: list[tuple[tirx.Stmt, Variables]] = []
    _live_before(body, live, points)
    return max((sum(map(registers, tiles)) for _, tiles in points), default=0)


def live_after(body: tirx.Stmt) -> dict[tirx.Stmt, Variables]:
    """For each step, what later ones may still read, wherever it stands."""
    points: list[tuple[tirx.Stmt, Variables]] = []
    _live_before(body, Variables(), points)
    found: dict[tirx.Stmt, Variables] = {}
    for step, live in points:
        found[step] = found.get(step, live) | live
    return found


def _live_before(body: tirx.Stmt | None, live: Variables, found: list[tuple[tirx.Stmt, Variables]]) -> Variables:
    for step in reversed(statements(body)):
        found.append((step, live))
        if wait := TileMmaWait.match(step):
            live |= {tile.source for tile in wait.freed}
        elif is_leaf(step):
            live = (live - effects_of(step).overwrites) | effects_of(step).reads
        elif isinstance(step, tirx.IfThenElse):
            live = _live_before(step.then_case, live, found) | _live_before(step.else_case, live, found)
        elif isinstance(step, tirx.AttrStmt):
            live = _live_before(step.body, live, found)
        else:
            live |= _read_first(step.body)
            _live_before(step.body, live, found)
    return live


@lru_cache(maxsize=256)
def _read_first(body: tirx.Stmt) -> Variables:
    return _live_before(body, Variables(), [])
