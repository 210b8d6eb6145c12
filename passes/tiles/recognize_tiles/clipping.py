"""Keep TMA for a load whose guard cuts its box short of the tensor's own edge, as an end read from memory does.

    v_shared[i, j] = v[k + i, j] if k + i < end else 0      ->      tile_load(v_shared, v[k : k + 128, :])
                                                                    if not k + 127 < end:
                                                                        v_shared[i, j] = ... if k + i < end else 0

Only a box that the guard does cut costs more than a plain load.
"""

from tvm import tirx

from tirlower.analysis.prover import Facts
from tirlower.analysis.tiles.copies import Copy, CutBox
from tirlower.analysis.tiles.early_reads import with_safe_reads
from tirlower.analysis.tiles.effects import effects_of
from tirlower.ir.annotations import ELEMENTWISE
from tirlower.ir.nodes import dtype_of, sequence
from tirlower.ir.scalars import assign, when
from tirlower.ir.tile_ops import Nest, TileLoad, whole


def load_then_clip(copy: Copy, cut: CutBox, evict: str, facts: Facts) -> tirx.Stmt:
    clear = assign(copy.tile, tirx.const(0, dtype_of(copy.tile)))
    clip = Nest(ELEMENTWISE, copy.nest.axes, tirx.Not(cut.inside), clear)
    load = TileLoad(whole(copy.tile.source), with_safe_reads(cut.box, facts), evict, 1, 1)
    return sequence([load.stmt(), when(tirx.Not(cut.is_whole), clip.stmt())])


def with_late_clipping(steps: list[tirx.Stmt]) -> list[tirx.Stmt]:
    """Clipping has to wait for the load, so it moves down to the next step that it bears on."""
    steps = list(steps)
    for at in reversed(range(1, len(steps))):
        load, effects = TileLoad.match(steps[at - 1]), effects_of(steps[at])
        if load and isinstance(steps[at], tirx.IfThenElse) and effects.writes == {load.tile.source}:
            while at + 1 < len(steps) and not effects.conflicts_with(effects_of(steps[at + 1])):
                steps[at : at + 2] = steps[at + 1], steps[at]
                at += 1
    return steps
