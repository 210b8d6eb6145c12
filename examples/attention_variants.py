"""Causal attention, and two variants that are a line or two away from it: a soft cap, and ALiBi.

Nothing in the compiler knows of attention, so a variant gets the same treatment as the plain kernel. It runs in the
simulator, so it needs no GPU.
"""

import math

import numpy as np
from tvm import s_tir

import tirlower
from tirlower.schedules import tiles

CAP = 30.0


@tiles.kernel
def attention(q, k, v, out, cap=None, slopes=None):
    """Tensors are [batch, length, heads, width], with as many queries as keys."""
    batch, length, heads, width = q.shape
    b, h, m = tiles.grid(batch, heads, tiles.cdiv(length, 128))
    rows = tiles.block(m, 128)
    queries, acc = q[b, rows, h], tiles.zeros(128, width)
    top, total = tiles.full(128, -math.inf), tiles.zeros(128)
    for n in tiles.range(m + 1, reverse=True):
        keys = tiles.block(n, 128)
        s = queries @ k[b, keys, h].T * width**-0.5
        if cap is not None:
            s = tiles.tanh(s * (1 / cap)) * cap
        if slopes is not None:
            # Measured from each row, it would differ by a constant. The first term is the same in every trip.
            s += slopes[h] * tiles.block(0, 128) + slopes[h] * ((n - m) * 128)
        s = tiles.where(s.valid(1) & (keys <= rows[:, None]), s, -math.inf)
        new_top = tiles.maximum(top, s.max(1))
        p, shrink = tiles.exp(s - new_top[:, None]), tiles.exp(top - new_top)
        top, total = new_top, total * shrink + p.sum(1)
        acc = acc * shrink[:, None] + p.astype(q.dtype) @ v[b, keys, h]
    out[b, rows, h] = acc * (1 / total)[:, None]


def schedule(variant: str, heads: int, width: int, dtype: str) -> s_tir.Schedule:
    tensor = tiles.tensor("batch", "length", heads, width, dtype=dtype)
    options = {"plain": {}, "soft cap": {"cap": CAP}, "ALiBi": {"slopes": tiles.tensor(heads, dtype="float32")}}
    return attention(tensor, tensor, tensor, tensor, **options[variant])


def main() -> None:
    length, heads, width = 200, 2, 64
    q, k, v = np.random.default_rng(0).normal(0, 2, (3, 1, length, heads, width)).astype(np.float16)
    slopes = np.float32([0.25, 0.0625])
    plain = np.einsum("bqhd,bkhd->bhqk", q, k, dtype=np.float32) * width**-0.5
    ahead = np.arange(length) - np.arange(length)[:, None]
    scores = {"plain": plain, "soft cap": np.tanh(plain / CAP) * CAP, "ALiBi": plain + slopes[:, None, None] * ahead}
    for variant, s in scores.items():
        out = np.empty_like(q)
        kernel = tirlower.build(schedule(variant, heads, width, "float16"), strict=True)
        kernel.simulate(q, k, v, out, *([slopes] if variant == "ALiBi" else []))
        p = np.exp(np.where(ahead <= 0, s - s.max(-1, keepdims=True, where=ahead <= 0, initial=-np.inf), -np.inf))
        np.testing.assert_allclose(out, np.einsum("bhqk,bkhd->bqhd", p / p.sum(-1, keepdims=True), v), atol=1e-2)
        print(f"{variant}: right, and free of races.")


if __name__ == "__main__":
    main()
