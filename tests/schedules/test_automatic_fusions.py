import warnings

import pytest
from tvm import ir, te, tirx

import tirlower
from tests.schedules.fusion_cases import (
    F32,
    FUSED,
    MORE_FUSED,
    ROWS,
    SPLIT,
    assert_right,
    four_bits,
    function,
    log_sum_exp,
    residual_and_rms_norm,
    two_layers,
)
from tirlower import schedules
from tirlower.driver.build import remarks_in
from tirlower.ir.nodes import callee, find
from tirlower.ir.remarks import remarks_of
from tirlower.simulator import simulate


def lowered_and_checked(func, rows=ROWS, **options):
    sch = schedules.auto(func, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tirlower.TirlowerWarning)
        lowered = tirlower.lower(sch)
    assert_right(func, lambda *arrays: simulate(lowered, *arrays, sm_count=2), rows)
    assert any("wgmma" in (callee(call) or "") for call in find(lowered, ir.Call))
    return lowered


@pytest.mark.parametrize("write", FUSED)
def test_fused_with_no_remark(write):
    assert not remarks_in(lowered_and_checked(function(write), expected_m=4096))


@pytest.mark.parametrize("write", MORE_FUSED)
def test_planned_with_no_remark(write):
    assert not remarks_of(schedules.auto(function(write), expected_m=ROWS).mod["main"])


@pytest.mark.parametrize("write", SPLIT)
def test_split_with_a_remark_that_says_why(write):
    remarks = remarks_in(lowered_and_checked(function(write), 70, expected_m=ROWS))
    assert any(SPLIT[write] in remark.why for remark in remarks)


def test_an_input_that_a_reduction_reads_too_is_not_counted_on_to_hold_the_output():
    tirlower.lower(schedules.auto(function(residual_and_rms_norm), expected_m=ROWS), strict=True)


def test_a_product_of_bytes_still_wraps():
    def write(it):
        x, w = (it.tensor(rows, 32, dtype="int8") for rows in (it.m, 16))
        return [
            it.sum(16, 32, lambda i, j, k: x[i, k].astype("int32") * (w[j, k] * tirx.const(3, "int8")).astype("int32"))
        ]

    lowered_and_checked(function(write), 8, expected_m=8)


def test_a_maximum_that_does_not_start_from_the_identity():
    X, r = te.placeholder((8, 256), F32), te.reduce_axis((0, 256))
    at_least_one = te.comm_reducer(lambda a, b: te.max(a, b), lambda dtype: tirx.const(1, dtype))
    func = te.create_prim_func([X, te.compute((8,), lambda i: at_least_one(X[i, r], r))])
    with pytest.warns(tirlower.TirlowerWarning, match="dlight"):
        assert_right(func, tirlower.build(schedules.auto(func)).simulate)


@pytest.mark.parametrize(("write", "config"), [(four_bits, "swap=false"), (two_layers, "split_k=2")])
def test_a_config_that_rules_a_computed_operand_out_has_it_stored(write, config):
    remarks = remarks_of(schedules.auto(function(write), config=config).mod["main"])
    assert any(remark.what == "no operand is computed in registers" for remark in remarks)


def test_a_config_that_rules_a_fusion_out_splits_it():
    remarks = remarks_in(lowered_and_checked(function(log_sum_exp), config="tile=64x32"))
    assert any("cover all 100 columns" in remark.why for remark in remarks)
