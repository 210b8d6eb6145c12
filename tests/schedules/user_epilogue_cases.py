"""Scales, 8-bit types and users' epilogues on `matmul` and `grouped_gemm`, for the simulator's tests and the GPU's.

Each epilogue is written twice: in TE, and in NumPy for one group's rows.
"""

from typing import Any, NamedTuple

import numpy as np
from tvm import te

from tests.schedules.grouped_cases import layout
from tests.schedules.matmul_cases import FP8_NOISE
from tests.schedules.trials import POISON, Case, Trial, f32, normal, numpy_type, poisoned
from tirlower import schedules
from tirlower.schedules import tiles

N, K, COUNTS, HEAD = 96, 144, [70, 0, 1, 9], 32
GROUPS = len(COUNTS)


class Epilogue(NamedTuple):
    function: Any
    inputs: dict  # "R" stands for the axes of the rows
    reference: Any
    columns: tuple[int, ...] = (N,)


def gated(product, bias, weights, group=0):
    *rows, n = product.shape
    biased = te.compute(product.shape, lambda *at: product[at] + bias[group, at[-1]])
    return te.compute(
        (*rows, n // 2), lambda *at: te.max(biased[at], 0) * biased[(*at[:-1], at[-1] + n // 2)] * weights[at[:-1]]
    )


def with_residual(product, residual, alpha):
    return te.compute(product.shape, lambda *at: alpha * product[at] + residual[at].astype("float32"))


def looked_up(product, table, ids):
    return te.compute(product.shape, lambda *at: product[at] + table[ids[at[:-1]], at[-1]])


def with_peaks(product):
    *rows, n = product.shape
    d = te.reduce_axis((0, HEAD), "d")
    peaks = te.compute((*rows, n // HEAD), lambda *at: te.max(product[(*at[:-1], at[-1] * HEAD + d)], d))
    return te.compute(product.shape, lambda *at: product[at] - peaks[(*at[:-1], at[-1] // HEAD)]), peaks


def _peaks(c, group):
    peaks = c.reshape(len(c), -1, HEAD).max(-1)
    return c - peaks.repeat(HEAD, 1), peaks


def _gated(c, group, bias, weights):
    gate, value = np.split(c + bias[group], 2, axis=1)
    return [np.maximum(gate, 0) * value * weights[:, None]]


PLAIN = Epilogue(None, {}, lambda c, group: [c])
GATED = Epilogue(gated, {"bias": ("float32", GROUPS, N), "weights": ("float32", "R")}, _gated, (N // 2,))
RESIDUAL = Epilogue(
    with_residual, {"residual": ("bfloat16", "R", N), "alpha": None}, lambda c, _, x, alpha: [alpha * c + f32(x)]
)
LOOKUP = Epilogue(looked_up, {"table": ("float32", 5, N), "ids": ("int32", "R")}, lambda c, _, t, ids: [c + t[ids]])
PEAKS = Epilogue(with_peaks, {}, _peaks, (N, N // HEAD))


def _operands(rng, rows, dtypes, scaling, lead):
    """The kernel's arguments, and the float32 operands that they stand for."""
    shapes, repeats = [(*rows, K), (*lead, N, K)], (1, 128)
    stored = [
        rng.integers(-3 * (dtype != "uint8"), 4, shape).astype(numpy_type(dtype))
        for shape, dtype in zip(shapes, dtypes)
    ]
    if scaling is None:
        return stored, list(map(f32, stored))
    sizes = {"tensor": [(1,), lead or (1,)], "rowwise": [rows, (*lead, N)], "block": [(*rows, 2), (*lead, 1, 2)]}
    scales = [f32(rng.uniform(0.05, 0.2, size)) for size in sizes[scaling]]
    spread = {
        "tensor": lambda s, _: s[:, None, None] if len(s) > 1 else s,
        "rowwise": lambda s, _: s[..., None],
        "block": lambda s, height: s.repeat(128, -1)[..., :K].repeat(N if height > 1 else 1, -2),
    }[scaling]
    real = [f32(x) * spread(s, height) for x, s, height in zip(stored, scales, repeats)]
    return [stored[0], scales[0], stored[1], scales[1]], real


def case(name, mode, dtypes, scaling, epilogue, **options):
    """`mode` is None for `matmul`. Rows of padding look up places that do not exist."""
    dtypes, row_axes = dtypes.split() * (2 // len(dtypes.split())), [GROUPS, "M"] if mode == "masked" else ["M"]
    out_dtype = "int32" if "int" in dtypes[0] and not scaling else "bfloat16"

    def shape(sides, rows):
        return [size for side in sides for size in (rows if side == "R" else [side])]

    def schedule():
        inputs = {
            name: tiles.tensor(shape(each[1:], row_axes), dtype=each[0]) if each else tiles.scalar()
            for name, each in epilogue.inputs.items()
        }
        asked = {
            "scaling": scaling,
            "epilogue": epilogue.function,
            "inputs": inputs or None,
            "expected_m": 64,
        } | options
        if mode is None:
            return schedules.matmul(None, N, K, dtypes, **asked)
        return schedules.grouped_gemm(GROUPS, N, K, dtypes, mode=mode, **asked)

    def trials(rng):
        index, groups = layout(mode, COUNTS, 3) if mode else (None, np.zeros(70, int))
        arguments, (a, b) = _operands(rng, groups.shape, dtypes, scaling, (GROUPS,) if mode else ())
        inputs = [
            normal(rng, shape(each[1:], groups.shape), each[0]) if each else 0.5 for each in epilogue.inputs.values()
        ]
        inputs = [np.where(groups < 0, 2**30, x % 5).astype(x.dtype) if _is_index(x) else x for x in inputs]
        outputs = [poisoned((*groups.shape, columns), out_dtype) for columns in epilogue.columns]
        wanted = [np.full(out.shape, POISON if mode == "offsets" else np.nan, np.float32) for out in outputs]
        for group in np.unique(groups[groups >= 0]):
            own = [
                x[groups == group] if each and "R" in each else x for x, each in zip(inputs, epilogue.inputs.values())
            ]
            results = epilogue.reference(a[groups == group] @ (b[group] if mode else b).T, group, *own)
            for want, result in zip(wanted, results):
                want[groups == group] = result
        yield Trial([*arguments, *[index] * bool(mode), *inputs, *outputs], list(zip(outputs, wanted)), FP8_NOISE)

    return Case(name, schedule, trials)


def _is_index(given):
    return isinstance(given, np.ndarray) and given.dtype == np.int32


E4M3, MODES = "float8_e4m3fn", (None, "contiguous", "masked", "offsets")
CASES = [
    case("dense-rowwise-mixed", None, f"float8_e5m2 {E4M3}", "rowwise", RESIDUAL),
    case("contiguous-block-gate", "contiguous", E4M3, "block", GATED),
    case("masked-int8-lookup", "masked", "uint8 int8", "rowwise", LOOKUP),
    case("offsets-peaks", "offsets", "bfloat16", None, PEAKS),
]
MORE_CASES = [
    *(
        case(f"{mode}-{name}", mode, *form)
        for mode in MODES
        for name, form in {
            "int8": ("int8", None, PLAIN),
            "rowwise": (E4M3, "rowwise", PLAIN),
            "gate": (E4M3, "rowwise", GATED),
            "block-residual": (E4M3, "block", RESIDUAL),
            "tensor-lookup": (E4M3, "tensor", LOOKUP),
            "block-peaks": (E4M3, "block", PEAKS),
        }.items()
    ),
    case("dense-strided-gate", None, "bfloat16", None, GATED, strided="aligned"),
    case("dense-split", None, E4M3, "rowwise", RESIDUAL, config="tile=64x32x64 split_k=2"),
    case("offsets-full-tile", "offsets", E4M3, "block", GATED, expected_m=4096, config="tile=128x256"),
]
