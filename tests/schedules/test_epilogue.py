import functools

import pytest

from tests.schedules.epilogue_cases import CASES, RESIDUAL, fused
from tirlower import schedules


@pytest.mark.parametrize("case", CASES, ids=str)
def test_right_and_clean_in_the_simulator(case):
    case.check(functools.partial(case.build().simulate, sm_count=2))  # many tiles for each CTA


def test_an_input_that_may_be_the_output_is_not_noalias():
    with_residual = schedules.auto(fused(64, 64, 64, [RESIDUAL], lambda x, r: x + r))
    without = schedules.auto(fused(64, 64, 64, [], lambda x: x))
    assert "tirx.noalias" not in with_residual.mod["main"].attrs
    assert "tirx.noalias" in without.mod["main"].attrs
