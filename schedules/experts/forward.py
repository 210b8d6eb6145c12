"""The two products of the forward pass, and the FP8 quantisation before each."""

import math
from collections.abc import Callable
from typing import Any

from tirlower.schedules import tiles
from tirlower.schedules.data.quantize import LARGEST, SMALLEST_SCALE
from tirlower.schedules.dtypes import BFLOAT16, FP8
from tirlower.schedules.experts.tiling import Tiling
from tirlower.schedules.planner.problem import SCALE_BLOCK

Gate = Callable[[tiles.Tile, tiles.Tile], tiles.Tile]

_CHUNK = 64  # columns that go through the gate at a time, so that its intermediate values have registers


def expert_tile(owners: Any, extent: int, tiling: Tiling) -> tuple[Any, ...]:
    """A grid over the rows and `extent` columns: this tile's expert, its rows, and its place in the grid."""
    counts = owners.shape[0], tiles.cdiv(extent, tiling.width)
    m, n = tiles.grid(*counts, band=tiling.band, defer_stores=tiling.defer_stores)
    expert = owners[m]
    tiles.only_if(expert >= 0)
    return expert, tiles.block(m, tiling.height), m, n


def _zeros(tiling: Tiling, boxes: int = 1) -> tiles.Tile:
    shape = (tiling.height, boxes * tiling.width)
    return tiles.zeros(shape[::-1] if tiling.is_swapped else shape)


def _times(rows: tiles.Tile, weights: tiles.Tile, tiling: Tiling) -> tiles.Tile:
    return weights @ rows.T if tiling.is_swapped else rows @ weights.T


@tiles.kernel
def expand(
    x: Any, gate_up: Any, sources: Any, owners: Any, gated: Any, saved: Any, top_k: int, gate: Gate, tiling: Tiling
) -> None:
    """gated[row] = gate(x[token] @ gate_up[expert, 0].T, x[token] @ gate_up[expert, 1].T). `saved` takes the two.

    Both halves are one wide product. Swapped, that would leave them in different warpgroups, so there they are two.
    """
    expert, rows, _, n = expert_tile(owners, gated.shape[1], tiling)
    tokens, columns, width = sources[rows] // top_k, tiles.block(n, tiling.width), tiling.width
    halves: list[Any] = [0, 1] if tiling.is_swapped else [slice(None)]
    sums = [_zeros(tiling, 2 // len(halves)) for _ in halves]
    for k in tiles.range(tiles.cdiv(x.shape[1], tiling.depth), stages=tiling.stages):
        depth = tiles.block(k, tiling.depth)
        inputs, matrices = x[tokens, depth], [gate_up[expert, half, columns, depth] for half in halves]
        sums = [total + _times(inputs, each, tiling) for total, each in zip(sums, matrices, strict=True)]
    if tiling.is_swapped:
        gated[rows, columns] = gate(*sums).T
        return
    both = sums[0].astype(gated.dtype) if tiling.defer_stores else sums[0]  # which defers the gate too
    length = math.gcd(width, _CHUNK if saved is None else _CHUNK // 2)  # two outputs share the room of one
    if saved is not None:
        for chunk in tiles.range(2 * width // length):
            part = tiles.span(n * width + chunk * length % width, length)
            saved[rows, chunk * length // width, part] = both[:, tiles.block(chunk, length)]
    for chunk in tiles.range(width // length):
        part = tiles.block(chunk, length)
        gated[rows, n * width + part] = gate(both[:, part], both[:, width + part])


@tiles.kernel
def contract(rows_in: Any, weights: Any, owners: Any, out: Any, tiling: Tiling, transposed: bool = True) -> None:
    """out[row] = rows_in[row] @ weights[expert].T, or for a gradient, without the transposition."""
    expert, rows, _, n = expert_tile(owners, out.shape[1], tiling)
    columns, total = tiles.block(n, tiling.width), _zeros(tiling)
    for k in tiles.range(tiles.cdiv(rows_in.shape[1], tiling.depth), stages=tiling.stages):
        depth = tiles.block(k, tiling.depth)
        inputs = rows_in[rows, depth]
        total += _times(
            inputs, weights[expert, columns, depth] if transposed else weights[expert, depth, columns].T, tiling
        )
    out[rows, columns] = total.T if tiling.is_swapped else total


def _quantized(block: tiles.Tile) -> tuple[tiles.Tile, tiles.Tile]:
    scale = tiles.maximum(abs(block).max(1) * (1 / LARGEST), SMALLEST_SCALE)
    return (block * (1 / scale)[:, None]).astype(FP8), scale


@tiles.kernel
def quantize(x: Any, values: Any, scales: Any) -> None:
    """As `quantize_rows`."""
    m, n = tiles.grid(tiles.cdiv(x.shape[0], 64), tiles.cdiv(x.shape[1], SCALE_BLOCK))
    rows, columns = tiles.block(m, 64), tiles.block(n, SCALE_BLOCK)
    values[rows, columns], scales[rows, n] = _quantized(x[rows, columns])


@tiles.kernel
def expand_fp8(
    x: Any,
    x_scales: Any,
    gate_up: Any,
    weight_scales: Any,
    sources: Any,
    owners: Any,
    gated: Any,
    gated_scales: Any,
    top_k: int,
    gate: Gate,
    height: int,
) -> None:
    """`gated_scales` is [tiles, blocks, height], which TMA can load. Rounding the gate to 16 bits lets it be fast."""
    expert, rows, m, n = expert_tile(owners, gated.shape[1], Tiling(height, SCALE_BLOCK))
    tokens, columns = sources[rows] // top_k, tiles.block(n, SCALE_BLOCK)
    sums = [tiles.zeros(height, SCALE_BLOCK), tiles.zeros(height, SCALE_BLOCK)]
    for k in tiles.range(tiles.cdiv(x.shape[1], SCALE_BLOCK), behind=[]):  # no registers for two partial sums
        depth = tiles.block(k, SCALE_BLOCK)
        inputs, weights = x[tokens, depth], [gate_up[expert, half, columns, depth] for half in (0, 1)]
        of_rows, of_weights = x_scales[tokens, k], [weight_scales[expert, half, n, k] for half in (0, 1)]
        for half in (0, 1):
            sums[half] += inputs @ weights[half].T * (of_rows * of_weights[half])[:, None]
    gated[rows, columns], gated_scales[m, n, :] = _quantized(gate(*sums).astype(BFLOAT16))


@tiles.kernel
def contract_fp8(
    rows_in: Any, row_scales: Any, weights: Any, weight_scales: Any, owners: Any, out: Any, height: int
) -> None:
    expert, rows, m, n = expert_tile(owners, out.shape[1], Tiling(height, SCALE_BLOCK))
    columns, total = tiles.block(n, SCALE_BLOCK), tiles.zeros(height, SCALE_BLOCK)
    for k in tiles.range(tiles.cdiv(rows_in.shape[1], SCALE_BLOCK)):
        depth = tiles.block(k, SCALE_BLOCK)
        scale = row_scales[m, k, :] * weight_scales[expert, n, k]
        total += rows_in[rows, depth] @ weights[expert, columns, depth].T * scale[:, None]
    out[rows, columns] = total
