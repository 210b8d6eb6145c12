"""The simulator and the GPU give the same outputs. Hand-written kernels pin its layouts to the hardware's."""

import copy
import runpy
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm.tirx.build import split_host_device_mods, tir_to_runtime

import tirlower
from tests.simulator.kernels import tiles
from tests.simulator.support import dense_problem, lower
from tirlower import schedules
from tirlower.simulator import simulate

pytestmark = pytest.mark.gpu

TARGET = {"kind": "cuda", "arch": "sm_90a"}
HAND_WRITTEN = {
    **{
        f"wgmma-{'MN' if transposed else 'K'}-major-{span}": (
            tiles.one_product,
            128,
            "bfloat16",
            span,
            [transposed] * 2,
        )
        for span in tiles.SPANS
        for transposed in (False, True)
    },
    "wgmma-e4m3": (tiles.one_product, 24, "float8_e4m3fn"),
    "tma-rank-5": (tiles.copy_box, [12, 3, 3, 2, 2], [8, 2, 2, 1, 2], [8, 2, 0, 1, 1]),
    "tma-store-past-the-edge": (tiles.copy_box, [12, 2], [12, 2], [0, 0], 0, 5),
    "tma-swizzle-64": (tiles.copy_box, [16, 8], [16, 8], [0, 0], 64),
    "ldmatrix-transposed": (tiles.move_matrices, 4, True, False),
    "stmatrix-transposed": (tiles.move_matrices, 2, False, True),
    "mma": (tiles.warp_product,),
    "warp-operations": (tiles.warp_operations,),
}


def compile_as_written(func):
    """TVM's code generator alone, so that nothing but the hardware is compared with the simulator."""
    host, devices = split_host_device_mods(lower(func))
    host = tvm.tirx.transform.LowerIntrin()(tvm.tirx.transform.LowerTVMBuiltin()(host))
    devices = {target: tvm.tirx.transform.LowerIntrin()(mod) for target, mod in devices.items()}
    with tvm.target.Target(TARGET, host="llvm"):
        return tir_to_runtime(host, devices, tvm.target.Target("llvm"))


def on_gpu(kernel, arguments):
    tensors = [tvm.runtime.tensor(a, tvm.cuda()) if isinstance(a, np.ndarray) else a for a in arguments]
    kernel(*tensors)
    tvm.cuda().sync()
    return [tensor.numpy() if hasattr(tensor, "numpy") else tensor for tensor in tensors]


@pytest.mark.parametrize("name", HAND_WRITTEN)
def test_hand_written_kernels_agree_exactly(name):
    make, *options = HAND_WRITTEN[name]
    func, arrays, *_ = make(*options)
    results = on_gpu(compile_as_written(func)["main"], arrays)
    simulate(lower(func), *arrays)
    for result, simulated in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(result.view("uint8"), simulated.view("uint8"))


def assert_agree(kernel, arguments, tolerance):
    results = on_gpu(kernel, copy.deepcopy(arguments))
    kernel.simulate(*arguments)
    assert np.any(arguments[-1].astype("float32"))
    for result, simulated in zip(results, arguments, strict=True):
        np.testing.assert_allclose(np.float32(result), np.float32(simulated), rtol=tolerance, atol=tolerance)


def test_a_ragged_matmul_agrees():
    assert_agree(tirlower.build(schedules.matmul(200, 264, 328)), dense_problem(200, 264, 328)[0], 2**-7)


@pytest.mark.parametrize("path", ["hazards/dlight_softmax", "hazards/wmma_matmul_reuse", "library/top_p_sampling"])
def test_ordinary_kernels_agree(path):
    case = runpy.run_path(str(Path(__file__).parents[1] / "cases" / f"{path}.py"))
    assert_agree(tirlower.build(case["make"]()), case["inputs"](np.random.default_rng(0)), 1e-3)
