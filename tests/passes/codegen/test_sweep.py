import itertools

import numpy as np
import pytest
import tvm
from tvm import tirx

import tirlower
from tests.passes.codegen.sweep import TYPES, WIDTHS, Case, Sweep, cases, compositions, scalar_arguments
from tirlower.passes.codegen.on_cpu import compile_for_cpu


@pytest.mark.filterwarnings("ignore:ptxas")  # unoptimised code spills
@pytest.mark.parametrize("dtype", TYPES)
def test_every_operation_compiles_at_every_width_and_is_right_in_the_simulator(dtype):
    sweep = Sweep(dtype, [*itertools.product(cases(dtype), WIDTHS), *compositions(dtype, 20)])
    kernel = tirlower.build(sweep.function(), nvrtc_options=["--Ofast-compile=max"])
    kernel.simulate(*(arrays := sweep.arrays()))
    assert not sweep.mistakes(arrays)


@pytest.mark.parametrize("dtype", TYPES)
def test_the_cpu_gives_every_operation_the_same_meaning(dtype):
    sweep = Sweep(dtype, [(case, 1) for case in cases(dtype)])
    tensors = [tvm.runtime.tensor(array) for array in sweep.arrays()]
    compile_for_cpu(tvm.IRModule({"main": sweep.function(on_gpu=False)}))["main"](*tensors)
    assert not sweep.mistakes([tensor.numpy() for tensor in tensors])


def test_a_scalar_argument_may_have_any_type():
    function, values, expected = scalar_arguments()
    tirlower.build(function).simulate(out := np.zeros(len(values)), *values)
    assert out.tolist() == expected


def test_the_condition_of_a_select_wraps_and_divides_by_zero_in_the_cuda_too():
    case = Case("select", lambda a, b: tirx.Select(tirx.LT(tirx.Div(a + b, b), a), a, b), None)
    source = tirlower.build(Sweep("int32", [(case, 1)]).function()).source
    (condition,) = [line for line in source.splitlines() if " / " in line and "A_ptr" in line]
    assert "(uint)" in condition and "== 0" in condition
