"""The steps that follow a tile's last use of its accumulators, in pieces that can each run in one trip of a loop."""

from dataclasses import dataclass

from tvm import tirx

from tirlower.analysis.tiles.effects import effects_of
from tirlower.ir.annotations import TILE
from tirlower.ir.nodes import constant, element_bytes, find, is_shared, sequence, statements, substitute
from tirlower.ir.scalars import is_scalar
from tirlower.ir.tile_ops import TileMma, is_leaf, leaves, without_allocations, writes_tensor
from tirlower.passes.tiles.defer_stores.epilogue import Immovable

_MOST_TRIPS = 32  # of a loop that is written out; a longer one stays a single piece


@dataclass(frozen=True, eq=False)
class Remainder:
    steps: list[tirx.Stmt]
    pieces: list[tirx.Stmt]
    lasting: set[tirx.Var]  # the tiles that outlive a piece
    obstacle: Immovable | None


def find_remainder(body: tirx.Stmt, tail: list[tirx.Stmt]) -> Remainder | None:
    """If the tile rounds its accumulators into other registers, and makes all its stores from those."""
    accumulators = {mma.accumulator.source for mma in TileMma.find(body)}
    cut = max((at + 1 for at, step in enumerate(tail) if effects_of(step).touches & accumulators), default=0)
    steps = [step for step in tail[cut:] if not isinstance(step, tirx.AllocBuffer)]
    moved = set(leaves(sequence(steps)))
    in_tile = leaves(next(stmt for stmt in find(body, tirx.AttrStmt) if stmt.attr_key == TILE))
    staying = [step for step in in_tile if step not in moved and not isinstance(step, tirx.AllocBuffer)]
    allocated = {each.buffer for each in find(body, tirx.AllocBuffer) if not is_scalar(each.buffer)}
    tiles = effects_of(sequence(steps)).touches & allocated
    handed_over = tiles & effects_of(sequence(staying)).touches
    if not steps or writes_tensor(sequence(staying)) or not handed_over or not all(map(_is_cheap_to_hold, handed_over)):
        return None

    after_loop, obstacle = set(leaves(sequence(tail))), None
    if early := handed_over & effects_of(sequence(step for step in staying if step not in after_loop)).touches:
        names = ", ".join(sorted(tile.name for tile in early))
        obstacle = Immovable(f"the next tile would overwrite {names}", "Compute that after the main loop")
    if any(not tirx.is_buffer_var(var) or is_scalar(var) for var in effects_of(sequence(steps)).writes):
        obstacle = Immovable("a scalar is set among the stores", "Set it before the accumulator is copied")
    own = {each.buffer for each in find(steps, tirx.AllocBuffer) if not is_shared(each.buffer)}
    lasting = set(tiles - own)
    return Remainder(steps, [without_allocations(piece, lasting) for piece in _pieces(steps)], lasting, obstacle)


def _is_cheap_to_hold(tile: tirx.Buffer) -> bool:
    return not is_shared(tile) and (len(tile.shape) == 1 or element_bytes(tile) <= 2)


def _pieces(steps: list[tirx.Stmt]) -> list[tirx.Stmt]:
    """Each ends with a store, or with a trip of a loop that stores."""
    pieces: list[list[tirx.Stmt]] = [[]]
    for step in steps:
        for part in _trips(step) or [step]:
            pieces[-1] += statements(part)
            pieces += [[]] if writes_tensor(part) else []
    return [sequence(piece) for piece in pieces if piece]


def _trips(step: tirx.Stmt) -> list[tirx.Stmt]:
    if not isinstance(step, tirx.For) or is_leaf(step) or step.step is not None or not writes_tensor(step):
        return []
    trips = constant(step.extent) or 0
    return [substitute(step.body, {step.loop_var: step.min + n}) for n in range(trips) if trips <= _MOST_TRIPS]
