"""The products of the backward pass. That for the tokens' gradient is `forward.contract`.

With a = gate(g, u) and a pair's weight s, its term of the result is s * (a @ down.T). So from d = gradient @ down:

    of s       the sum of d * a              of g and u     s * d * the gate's slopes
    of down    gradient.T @ (s * a)          of gate_up     (those two).T @ x

Only g and u are kept from the forward pass.
"""

from collections.abc import Callable
from typing import Any

from tirlower.hardware import MMA_ROWS
from tirlower.schedules import tiles
from tirlower.schedules.experts.forward import expert_tile
from tirlower.schedules.experts.tiling import Tiling

# The gate's value, and its derivatives by its two arguments.
GateWithSlopes = Callable[[tiles.Tile, tiles.Tile], tuple[Any, Any, Any]]

_CHUNK = 32  # columns at a time: the epilogue has two inputs and three outputs
_STORED_ROWS = 64  # of a transposed result at a time, which leaves shared memory for another stage


@tiles.kernel
def through_gate(
    gradient: Any,
    down: Any,
    saved: Any,
    weights: Any,
    sources: Any,
    owners: Any,
    of_saved: Any,
    weighted: Any,
    of_weights: Any,
    top_k: int,
    gate: GateWithSlopes,
    tiling: Tiling,
) -> None:
    """`weighted`, if given, takes s * a, and `of_weights` [rows, column tiles] each tile's part of the sum."""
    expert, rows, _, n = expert_tile(owners, down.shape[2], tiling)
    pairs, of_gated = sources[rows], tiles.zeros(tiling.height, tiling.width)
    tokens, share = pairs // top_k, weights[pairs].astype("float32")
    for k in tiles.range(tiles.cdiv(gradient.shape[1], tiling.depth), stages=tiling.stages):
        depth = tiles.block(k, tiling.depth)
        of_gated += gradient[tokens, depth] @ down[expert, depth, tiles.block(n, tiling.width)]

    def shared(tile: tiles.Tile) -> tiles.Tile:
        """The padding is summed into the weights' gradients, so it must be zero whatever the gate makes of zeros."""
        return tiles.where((pairs >= 0)[:, None], tile * share[:, None], 0)

    of_share = tiles.zeros(tiling.height)
    length = _CHUNK if tiling.height <= 2 * MMA_ROWS else _CHUNK // 2  # three warpgroups have fewer registers each
    for chunk in tiles.range(tiling.width // length, stages=2):
        part = tiles.block(chunk, length)
        columns = n * tiling.width + part
        gated, *slopes = gate(*[saved[rows, half, columns].astype("float32") for half in (0, 1)])
        gated = gated.astype(saved.dtype).copy()  # as the forward pass rounded it, which lets the gate be fast
        of_share += (of_gated[:, part] * gated).sum(1)
        for half in (0, 1):
            of_saved[rows, half, columns] = shared(of_gated[:, part] * slopes[half])
        if weighted is not None:
            weighted[rows, columns] = shared(gated)
    of_weights[rows, n] = of_share


@tiles.kernel
def sum_over_rows(
    by_token: Any, by_row: Any, sources: Any, spans: Any, out: Any, top_k: int, tiling: Tiling, transposed: bool
) -> None:
    """out[expert] = the sum of outer(by_token[token], by_row[row]) over its rows, or that transposed.

    Without `sources`, `by_token` has been copied to the rows already.
    """
    counts = tiles.cdiv(by_token.shape[1], tiling.height), tiles.cdiv(by_row.shape[1], tiling.width)
    expert, m, n = tiles.grid(out.shape[0], *counts, band=tiling.band, defer_stores=tiling.defer_stores)
    left, right, first = tiles.block(m, tiling.height), tiles.block(n, tiling.width), spans[expert, 0]
    total = tiles.zeros(tiling.height, tiling.width)
    for k in tiles.range(tiles.cdiv(spans[expert, 1], tiling.depth), stages=tiling.stages):
        rows = tiles.span(first + k * tiling.depth, tiling.depth)
        total += by_token[rows if sources is None else sources[rows] // top_k, left].T @ by_row[rows, right]
    if transposed:
        for chunk in tiles.range(tiling.width // _STORED_ROWS):
            part = tiles.block(chunk, _STORED_ROWS)
            out[expert, n * tiling.width + part, left] = total[:, part].T
    else:
        out[expert, left, right] = total
