"""Write a matmul and its epilogue as plain TVM, and let `schedules.auto` make one Hopper kernel of them.

It runs in the simulator, so it needs no GPU. On a GPU, call `kernel(...)` with torch tensors in the same order.
"""

import math

import ml_dtypes
import numpy as np
from tvm import te, tirx

import tirlower
from tirlower import schedules

N, K = 256, 128


def layer() -> tirx.PrimFunc:
    """out = gelu(x @ weight.T + bias) + residual, for any number of tokens."""
    tokens = tirx.Var("tokens", "int32")
    x, weight = te.placeholder((tokens, K), "bfloat16", "x"), te.placeholder((N, K), "bfloat16", "weight")
    bias, residual = te.placeholder((N,), "float32", "bias"), te.placeholder((tokens, N), "bfloat16", "residual")
    k = te.reduce_axis((0, K), "k")
    total = te.compute(
        (tokens, N), lambda i, j: te.sum(x[i, k].astype("float32") * weight[j, k].astype("float32"), k), "total"
    )
    biased = te.compute((tokens, N), lambda i, j: total[i, j] + bias[j], "biased")
    gelu = te.compute((tokens, N), lambda i, j: biased[i, j] * (1 + te.erf(biased[i, j] * 0.5**0.5)) * 0.5, "gelu")
    out = te.compute((tokens, N), lambda i, j: (gelu[i, j] + residual[i, j]).astype("bfloat16"), "out")
    return te.create_prim_func([x, weight, bias, residual, out])


def main() -> None:
    sch = schedules.auto(layer(), expected_m=200)
    for _, plan in schedules.plans(sch):
        print(plan)
    kernel = tirlower.build(sch, strict=True)

    rng = np.random.default_rng(0)
    x, weight, stream = (rng.normal(0, 0.3, shape).astype(ml_dtypes.bfloat16) for shape in ((200, K), (N, K), (200, N)))
    bias = rng.normal(size=N).astype(np.float32)
    biased = x.astype(np.float32) @ weight.astype(np.float32).T + bias
    want = biased * (1 + np.vectorize(math.erf)(biased * 0.5**0.5)) * 0.5 + stream.astype(np.float32)

    kernel.simulate(x, weight, bias, stream, stream)  # the residual is updated in place
    np.testing.assert_allclose(stream.astype(np.float32), want, rtol=2**-7, atol=1e-3)
    print(f"Right, and free of races, with {len(kernel.syncs)} barriers, fences and waits.")


if __name__ == "__main__":
    main()
