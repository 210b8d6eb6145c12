"""A linear layer with 4-bit weights and a scale for each 128 of them, decoded in registers.

The format is the function's own business: the compiler knows none, and works from the expression. Any order of the
weights will do, and one that follows the tensor cores' layout takes fewer instructions. It runs in the simulator, so it
needs no GPU.
"""

from typing import Any

import ml_dtypes
import numpy as np
from tvm import te, tirx

import tirlower
from tirlower import schedules

GROUP = 128


def in_order(k: Any) -> tuple[Any, Any]:
    """The word of a row that holds its k-th weight, and the weight's first bit."""
    return k // 8, k % 8 * 4


def in_pairs(k: Any) -> tuple[Any, Any]:
    """A word holds the eight of each 32 weights that one thread multiplies, with neighbours 16 bits apart."""
    return k // 32 * 4 + k % 8 // 2, k // 8 % 4 * 4 + k % 2 * 16


def linear(n: int, depth: int, place: Any = in_pairs) -> tirx.PrimFunc:
    """(x[M, K], words[N, K / 8], scales[K / 128, N], out[M, N])"""
    m, k = tirx.Var("M", "int32"), te.reduce_axis((0, depth), "k")
    x, words = te.placeholder((m, depth), "bfloat16", "x"), te.placeholder((n, depth // 8), "int32", "words")
    scales = te.placeholder((depth // GROUP, n), "bfloat16", "scales")

    def weight(j: Any, at: Any) -> Any:
        word, shift = place(at)
        return ((words[j, word] >> shift & 15) - 8).astype("bfloat16") * scales[at // GROUP, j]

    sums = te.compute((m, n), lambda i, j: te.sum(x[i, k].astype("float32") * weight(j, k).astype("float32"), k))
    out = te.compute((m, n), lambda i, j: sums[i, j].astype("bfloat16"), "out")
    return te.create_prim_func([x, words, scales, out])


def pack(levels: np.ndarray, place: Any = in_pairs) -> np.ndarray:
    """From [N, K] values of 0 to 15."""
    word, shift = place(np.arange(levels.shape[1], dtype=np.uint32))
    fields = (levels.astype(np.uint32) << shift).take(np.argsort(word), axis=1)
    return fields.reshape(len(levels), -1, 8).sum(2, dtype=np.uint32).view(np.int32)


def main() -> None:
    rng, (m, n, k) = np.random.default_rng(0), (10, 56, 256)
    levels, x = rng.integers(0, 16, (n, k)), rng.normal(size=(m, k)).astype(ml_dtypes.bfloat16)
    scales, out = rng.uniform(0.01, 0.02, (k // GROUP, n)).astype(x.dtype), np.empty((m, n), x.dtype)
    tirlower.build(schedules.auto(linear(n, k), expected_m=m), strict=True).simulate(x, pack(levels), scales, out)
    weights = ((levels - 8) * scales.astype(np.float32).T.repeat(GROUP, 1)).astype(np.float32).astype(x.dtype)
    np.testing.assert_allclose(out.astype(float), x.astype(float) @ weights.astype(float).T, rtol=2**-8, atol=1e-4)
    print("Right, and free of races.")


if __name__ == "__main__":
    main()
