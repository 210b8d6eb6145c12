import functools
import re

import numpy as np
import pytest
from tvm_ffi import structural_equal

import tirlower
from tests.schedules.matmul_cases import CASES, matmul_trial, random_case
from tirlower import schedules
from tirlower.errors import ScheduleError, TirlowerError

FEW_SMS = 8  # so that each CTA walks several tiles


@pytest.mark.parametrize("case", CASES, ids=str)
def test_right_and_clean_in_the_simulator(case):
    case.check(functools.partial(case.build().simulate, sm_count=FEW_SMS))


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_layout_type_and_config(seed):
    case = random_case(seed)
    case.check(functools.partial(case.build().simulate, sm_count=FEW_SMS))


def test_aligned_strides_need_no_slow_kernel_and_others_are_refused():
    kernel = tirlower.build(schedules.matmul(70, 40, 35, strided="aligned"), strict=True)
    aligned, unaligned = (matmul_trial(np.random.default_rng(0), 70, 40, 35, pad=pad) for pad in (8, 1))
    kernel.simulate(*aligned.arguments)
    aligned.check()
    with pytest.raises(TirlowerError, match="multiple of 16 bytes"):
        kernel.simulate(*unaligned.arguments)


def test_the_schedule_is_sequential():
    text = schedules.matmul(4096, 4096, 4096).mod.script()
    assert not re.search(r"threadIdx|sync|barrier|ptx|role", text)


def test_other_spellings_give_the_same_schedule():
    plain = schedules.matmul(64, 64, 64, "float16", "TN", out_dtype="float32")
    assert structural_equal(schedules.matmul(np.int64(64), 64, 64, " FP16", "tn", out_dtype=np.float32).mod, plain.mod)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"M": -1}, "M=-1"),
        ({"N": 2.5}, "N=2.5"),
        ({"K": None}, "K=None"),
        ({"K": 2**31}, "2\\*\\*31"),
        ({"M": 2**31 - 1}, "2\\*\\*20"),
        ({"config": "split_k=100000"}, "at most 132"),
        ({"dtype": "float32"}, "bfloat16, float16"),
        ({"out_dtype": "int8"}, "out_dtype"),
        ({"layout": "NX"}, "NN, NT, TN, TT"),
        ({"scaling": "block"}, "for FP8"),
        ({"dtype": "fp8", "scaling": "row"}, "tensor, rowwise, block"),
        ({"dtype": "int8", "scaling": "block"}, "for FP8"),
        ({"dtype": ("fp8", "int8")}, "cannot multiply float8_e4m3fn by int8"),
    ],
)
def test_bad_arguments_name_their_cause(options, cause):
    with pytest.raises(ScheduleError, match=cause):
        schedules.matmul(**{"M": 64, "N": 64, "K": 64} | options)


@pytest.mark.parametrize("cluster", ["2x1", "2x2"])
def test_fp8_keeps_its_cluster_and_warp_roles(cluster):
    sch = schedules.matmul(1024, 1024, 1024, "e4m3", scaling="block", config=f"tile=128x128 cluster={cluster}")
    source = tirlower.build(sch, strict=True).source
    assert "multicast" in source and "setmaxnreg" in source
