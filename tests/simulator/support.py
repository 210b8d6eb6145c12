"""Lowering for hand-written kernels, and inputs for the two GEMMs."""

import ml_dtypes
import numpy as np
import tvm
from tvm import s_tir, tirx

from tirlower.simulator import simulate

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def lower(func, packed=True):
    """Only the passes that neither add synchronisation nor move memory."""
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}, host="llvm")
    passes = [
        tirx.transform.BindTarget(target),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
        tirx.transform.VectorizeLoop(True),
        tirx.transform.AnnotateEntryFunc(),
        tirx.transform.SplitHostDevice(),
    ]
    if packed:
        passes += [tirx.transform.MakePackedAPI(), tirx.transform.FP8StorageLegalize()]
        passes += [tirx.transform.BF16StorageLegalize()]
    return tvm.transform.Sequential(passes)(tvm.IRModule({"main": func}))


def dense_problem(m, n, k):
    """Arguments, and the expected output."""
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, k)).astype(BF16) for rows in (m, n))
    return [a, b, np.zeros((m, n), BF16)], a.astype("float32") @ b.astype("float32").T


def grouped_problem(tile_groups, groups, n, k):
    """`tile_groups` gives the group of each 128 rows, or -1 for padding."""
    rng = np.random.default_rng(0)
    index = np.repeat(np.array(tile_groups, "int32"), 128)
    a, b = rng.standard_normal((len(index), k)).astype(FP8), rng.standard_normal((groups, n, k)).astype(FP8)
    a_scales = rng.uniform(0.5, 1, (k // 128, len(index))).astype("float32")
    b_scales = rng.uniform(0.5, 1, (groups, n // 128, k // 128)).astype("float32")
    left = a.astype("float32") * a_scales.T.repeat(128, axis=1)
    right = b.astype("float32") * b_scales.repeat(128, axis=1).repeat(128, axis=2)
    expected = np.zeros((len(index), n), "float32")
    for group in range(groups):
        expected[index == group] = left[index == group] @ right[group].T
    return [a, a_scales, b, b_scales, np.zeros(expected.shape, BF16), index], expected


def assert_close(actual, expected):
    """Within the rounding of bfloat16."""
    np.testing.assert_allclose(actual.astype("float32"), expected, rtol=2**-7, atol=1e-3)


def run(func, *args, **options):
    simulate(lower(func), *args, **options)
