"""Attention for one query a sequence, where reading the keys sets the pace.

The query heads that share a key head take the place of a tile's queries, so each key is read once. Where that leaves
too few tiles for the SMs, several CTAs share a sequence's keys, and a second kernel merges their results.
"""

from typing import Any

from tvm import s_tir, tirx
from tvm.script import tirx as T

from tirlower.schedules import tiles
from tirlower.schedules.attention import flash_attention
from tirlower.schedules.dtypes import FLOAT32
from tirlower.schedules.planner.attention import MOST_PARTS, plan_attention


def attend(
    kv_heads: int, group: int, head_dim: int, dtype: Any, out_dtype: Any, scale: float, key_ranges: bool
) -> s_tir.Schedule:
    """Takes (q, k, v, out, lse[, key_ranges], parts). q is [batch, group, kv_heads, head_dim]."""
    keys = tiles.tensor("batch", "keys", kv_heads, head_dim, dtype=dtype, strided=True)
    return flash_attention(
        tiles.tensor("batch", group, kv_heads, head_dim, dtype=dtype, strided=True),
        keys,
        keys,
        tiles.tensor("results", group, kv_heads, head_dim, dtype=out_dtype, strided=True),
        tiles.tensor("results", kv_heads, group, dtype=FLOAT32),
        tiles.tensor("batch", 2, dtype="int32") if key_ranges else None,
        first_keys=None,
        scale=scale,
        left=None,
        right=None,
        tile=plan_attention(head_dim, False, None, 1),
        parts=tiles.scalar("int32"),
    )


def merge(heads: int, head_dim: int, dtype: str) -> tirx.PrimFunc:
    """Takes (partial, partial_lse, out, lse), and weights each part by its share of the sum of exponentials."""

    @T.prim_func(s_tir=True)
    def main(partial_: T.handle, partial_lse_: T.handle, out_: T.handle, lse_: T.handle) -> None:
        batch, parts = T.int32(), T.int32()
        partial = T.match_buffer(partial_, (batch, parts, heads, head_dim), FLOAT32, align=16)
        partial_lse = T.match_buffer(partial_lse_, (batch, parts, heads), FLOAT32, align=16)
        out = T.match_buffer(out_, (batch, 1, heads, head_dim), dtype, align=16)
        lse = T.match_buffer(lse_, (batch, heads, 1), FLOAT32, align=16)
        for block in T.thread_binding(batch * heads, "blockIdx.x"):
            for column in T.thread_binding(head_dim, "threadIdx.x"):
                logs = T.alloc_buffer((MOST_PARTS,), FLOAT32, scope="local")
                values = T.alloc_buffer((MOST_PARTS,), FLOAT32, scope="local")
                top = T.alloc_buffer((1,), FLOAT32, scope="local")
                sums = T.alloc_buffer((2,), FLOAT32, scope="local")
                b: T.let = block // heads
                h: T.let = block % heads
                for n in T.unroll(MOST_PARTS):  # all loads are in flight together
                    logs[n] = T.if_then_else(n < parts, partial_lse[b, n, h], T.float32("-inf"))
                    values[n] = T.if_then_else(n < parts, partial[b, n, h, column], T.float32(0))
                top[0] = T.float32(-3e38)  # finite, so that a sequence with no key makes no NaN
                sums[0] = T.float32(0)
                sums[1] = T.float32(0)
                for n in T.unroll(MOST_PARTS):
                    top[0] = T.max(top[0], logs[n])
                for n in T.unroll(MOST_PARTS):
                    weight: T.let = T.exp(logs[n] - top[0])
                    sums[0] += weight
                    sums[1] += weight * values[n]
                out[b, 0, h, column] = T.Cast(dtype, sums[1] / T.max(sums[0], T.float32(1)))
                if column == 0:
                    lse[b, h, 0] = top[0] + T.log(sums[0])

    return main
