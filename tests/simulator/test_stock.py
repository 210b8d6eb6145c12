"""On TVM's own lowering, the simulator's verdicts are those of compute-sanitizer on an H100."""

import copy
import runpy
from pathlib import Path

import numpy as np
import pytest
import tvm

from tirlower.errors import DeadlockError, RaceError, SimulationError
from tirlower.simulator import check

CASES = Path(__file__).parents[1] / "cases"
RACY = [
    "abc_reuse_static_merged",
    "allreduce_100_threads",
    "block_2d_row_broadcast",
    "empty_group_zero_trip",
    "shared_to_shared_permute",
]
DIVERGENT = ["thread_dependent_trip_count"]
UNBUILDABLE = [
    "block_uniform_branch",
    "divergent_branch_write_then_read",
    "scalar_cell_in_dyn",
    "shared_flag_in_condition",
    "while_persistent",
]
CLEAN = sorted({path.stem for path in CASES.glob("hazards/*.py")} - {*RACY, *DIVERGENT, *UNBUILDABLE})


def check_case(name):
    case = runpy.run_path(str(next(CASES.glob(f"*/{name}.py"))))
    arguments = case["inputs"](np.random.default_rng(0))
    expected = case["reference"](*copy.deepcopy(arguments))
    with tvm.transform.PassContext(config=case.get("PASS_CONFIG", {})):
        check(case["make"](), *arguments)
    tolerance = case.get("TOLERANCE", 2e-3)
    for actual, wanted in zip(arguments[-len(expected) :], expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", [*CLEAN, "int4_linear", "paged_decode_attention", "ragged_prefill_attention"])
def test_clean_cases_are_right(name):
    check_case(name)


@pytest.mark.parametrize("name", [*RACY, "top_p_sampling"])
def test_races_are_found(name):
    with pytest.raises(RaceError, match="missing: a barrier"):
        check_case(name)


@pytest.mark.parametrize("name", DIVERGENT)
def test_divergent_barriers_are_found(name):
    with pytest.raises(DeadlockError, match="only some lanes"):
        check_case(name)


@pytest.mark.parametrize("name", UNBUILDABLE)
def test_what_tvm_cannot_lower_is_said_so(name):
    with pytest.raises(SimulationError, match="TVM's own pipeline cannot lower"):
        check_case(name)
