"""Fused epilogues, shared by the simulator's tests and the GPU's."""

import math

import numpy as np
from tvm import te, tirx

from tests.schedules.trials import Case, Trial, f32, normal, poisoned
from tirlower import schedules

BF16, F32 = "bfloat16", "float32"


def fused(M, N, K, inputs, epilogue, out_dtype=BF16):
    """C = epilogue(A @ B.T, *inputs). An input is (name, the axes that it has, dtype), with axes out of "ij"."""
    M = tirx.Var("M", "int32") if M is None else M
    A, B = te.placeholder((M, K), BF16, "A"), te.placeholder((N, K), BF16, "B")
    extra = [te.placeholder(_shape(axes, M, N), dtype, name) for name, axes, dtype in inputs]
    k = te.reduce_axis((0, K), "k")
    total = te.compute((M, N), lambda i, j: te.sum(A[i, k].astype(F32) * B[j, k].astype(F32), k), "total")

    def element(i, j):
        indices = [tuple({"i": i, "j": j}[axis] for axis in axes) or (0,) for _, axes, _ in inputs]
        return epilogue(total[i, j], *(x[at].astype(F32) for x, at in zip(extra, indices))).astype(out_dtype)

    return te.create_prim_func([A, B, *extra, te.compute((M, N), element, "C")])


def _shape(axes, M, N):
    return tuple({"i": M, "j": N}[axis] for axis in axes) or (1,)


def case(
    name,
    shape,
    inputs,
    epilogue,
    reference=None,
    *,
    out_dtype=BF16,
    config=None,
    in_place=False,
    rows=None,
    remarks=False,
):
    M, N, K = shape

    def trials(rng):
        for m in rows or [M]:
            a, b = normal(rng, (m, K), BF16), normal(rng, (N, K), BF16, max(K, 1) ** -0.5)
            extra = [normal(rng, _shape(axes, m, N), dtype) for _, axes, dtype in inputs]
            spread = [
                {"i": f32(x)[:, None], "ji": f32(x).T}.get(axes, f32(x)) for x, (_, axes, _) in zip(extra, inputs)
            ]
            want = (reference or epilogue)(f32(a) @ f32(b).T, *spread)
            c = extra[-1] if in_place else poisoned((m, N), out_dtype)
            yield Trial([a, b, *extra, c], [(c, want)], noise=2e-4)

    return Case(
        name,
        lambda: schedules.auto(fused(M, N, K, inputs, epilogue, out_dtype), config=config),
        trials,
        remarks=remarks,
    )


def gelu(x, erf=te.erf):
    return x * 0.5 * (1 + erf(x * 0.5**0.5))


BIAS, RESIDUAL = ("bias", "j", F32), ("residual", "ij", BF16)
RAGGED, ONE_K_TILE = (200, 264, 136), (200, 264, 64)
SHORT_TILES = "tile=64x64 stages=2 cluster=1x1"

CASES = [
    case("bias-relu", RAGGED, [BIAS], lambda x, bias: te.max(x + bias, 0), lambda x, bias: np.maximum(x + bias, 0)),
    case(
        "bias-gelu",
        ONE_K_TILE,
        [("bias", "j", BF16)],
        lambda x, bias: gelu(x + bias),
        lambda x, bias: gelu(x + bias, np.vectorize(math.erf)),
        config="tile=128x256",
    ),
    case(
        "silu", RAGGED, [], lambda x: x * te.sigmoid(x), lambda x: x / (1 + np.exp(-x)), config="tile=64x128 ping_pong"
    ),
    case("scaling", RAGGED, [("alpha", "", F32), ("rows", "i", F32), BIAS], lambda x, alpha, r, c: x * alpha * r * c),
    case("residual", RAGGED, [RESIDUAL], lambda x, r: x + r, config="tile=128x256 cluster=2x1"),
    case("residual-whole-tile", ONE_K_TILE, [RESIDUAL], lambda x, r: x + r, config="tile=128x128 store_columns=128"),
    case(
        "residual-in-place",
        (None, 264, 64),
        [RESIDUAL],
        lambda x, r: x + r,
        config="tile=64x192 ping_pong=false store_columns=64 store_slots=2",
        in_place=True,
        rows=[1, 330],
    ),
    case("residual-ping-pong", (330, 136, 64), [RESIDUAL], lambda x, r: x + r, config="tile=64x64 ping_pong"),
    case(
        "residual-deferred",
        (330, 520, 136),
        [BIAS, RESIDUAL],
        lambda x, bias, r: x + bias + r,
        config="tile=128x256 cluster=2x1 defer_stores store_columns=64 store_slots=1",
        in_place=True,
    ),
    case(
        "residual-deferred-whole",
        (330, 136, 64),
        [RESIDUAL],
        lambda x, r: x + r,
        config="tile=64x64 defer_stores store_columns=64 store_slots=1",
    ),
    case(
        "swapped-vectors",
        (200, 392, 136),
        [("rows", "i", F32), BIAS],
        lambda x, r, c: x * r + c,
        config="tile=96x128 swap defer_stores store_columns=32",
    ),
    case(
        "split-k",
        (70, 136, 520),
        [BIAS, RESIDUAL],
        lambda x, bias, r: x + bias + r,
        config="tile=64x64 split_k=4",
        in_place=True,
    ),
    case("two-tiles", RAGGED, [("gate", "ij", BF16), RESIDUAL], lambda x, g, r: x * g + r, config="tile=128x128"),
    case("to-float32", RAGGED, [BIAS, RESIDUAL], lambda x, bias, r: x + bias + r, out_dtype=F32, config=SHORT_TILES),
    case("float32-in-place", RAGGED, [("sum", "ij", F32)], lambda x, r: x + r, out_dtype=F32, in_place=True),
    case("transposed-input", (70, 72, 64), [("other", "ji", BF16)], lambda x, r: x - r),
    case("odd-sizes", (70, 131, 35), [RESIDUAL], lambda x, r: x + r, config="tile=128x72", in_place=True, remarks=True),
    case("no-terms", (70, 72, 0), [BIAS, RESIDUAL], lambda x, bias, r: x + bias + r),
]

# More tiles than a GPU has SMs, each with one short K tile, which is what exposes a missing store wait.
MANY_TILES = [
    case("many-tiles", (4100, 2056, 64), [BIAS], lambda x, bias: x + bias, config="tile=128x128 store_columns=64"),
    case("many-tiles-in-place", (4100, 2056, 64), [RESIDUAL], lambda x, r: x + r, in_place=True),
]
