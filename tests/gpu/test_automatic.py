"""What `auto` fuses and splits is right on a GPU."""

import warnings

import pytest

import tirlower
from tests.schedules.fusion_cases import FUSED, MORE_FUSED, SPLIT, assert_right, function
from tests.schedules.trials import on_gpu
from tirlower import schedules

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


@pytest.mark.parametrize("expected_m", [150, 4096])
@pytest.mark.parametrize("write", [*FUSED, *MORE_FUSED, *SPLIT])
def test_against_the_function_itself(write, expected_m):
    func = function(write)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tirlower.TirlowerWarning)
        kernel = tirlower.build(schedules.auto(func, expected_m=expected_m), strict=write not in SPLIT)
    for rows in (1, 150, 1100):
        assert_right(func, on_gpu(kernel, torch), rows)
