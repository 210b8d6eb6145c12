"""Hand-written tile schedules keep their sequential meaning, and race nowhere, whatever they ask for."""

import pytest
from tvm import tirx

import tirlower
from tests.passes.tiles.helpers import assert_keeps_its_meaning, schedule
from tests.passes.tiles.programs import DYNAMIC, PRODUCT, REQUESTS, RIGHT, STORE, each, program
from tirlower.ir.nodes import find

# Each program with the requests that it is hardest for. The tests of single passes run the others.
PAIRS = {
    "plain": [
        "elementwise only",
        "a vectorised k loop",
        "two kernels",
        "two halves stored apart",
        "a row vector",
        "a load that nothing reads",
        "a zeroed operand",
        "a row's maximum, stored",
        "a sum of few, ragged rows",
        "a tile times itself",
        "in place and transposed",
        "a bias that TMA loads",
        "indices that exist only under a guard",
        "columns that exist only under a guard",
        "a mask with a name in it",
        "an operand decoded by a difference that wraps",
    ],
    "specialised": [
        "batched",
        "an 8-bit tile taken both ways round",
        "a row's sum over the trips",
        "a row's sum of a shared tile",
        "back to back",
        "guard with an else",
        "in place by tma",
        "k from the column",
        "gathered rows",
        "gathered rows and a residual",
        "an uneven loop before the last",
    ],
    "deferred": [
        "k from data",
        "rows gathered along the depth",
        "a scalar walks k",
        "other rows and columns through shared",
        "in place through the accumulator",
        "operands edited in place",
        "a scalar carried between tiles",
        "transposed through shared",
    ],
    "ping-pong": [
        "copy only in a loop",
        "a column's minimum",
        "two mmas into one accumulator",
        "a while loop",
        "guard on the column",
        "nested k loops",
        "elementwise through tiles",
        "guard on the product alone",
    ],
    "one role": [
        "zero k",
        "transpose only",
        "loads at two depths",
        "summed in the tensor",
        "k does not start at zero",
        "a store that starts before the tensor",
    ],
}


@pytest.mark.parametrize(("name", "requests"), [(name, key) for key, names in PAIRS.items() for name in names])
def test_program(name, requests):
    assert_keeps_its_meaning(schedule(RIGHT[name], **REQUESTS[requests]))


def test_sizes_may_be_int64():
    assert_keeps_its_meaning(schedule(DYNAMIC, index="int64", **REQUESTS["specialised"]), M=70)


@pytest.mark.filterwarnings("ignore:.*in place of TMA")
def test_an_int64_size_must_leave_room_for_rounding_in_32_bits():
    lowered = tirlower.lower(schedule(DYNAMIC, index="int64"), stop_after="RecognizeTiles")
    checks = find(lowered["main"].body, tirx.AssertStmt)
    assert {int(check.condition.b) for check in checks} == {2**31 - 2**20}


def test_an_accumulator_may_be_rounded_in_the_middle_of_an_expression():
    staging = each("c[i, j] = f16(acc[i, j] * T.float32(37) - f32(f16(acc[i, j])) * T.float32(36))")
    grow = each("acc[i, j] = acc[i, j] * T.float32(67)")  # so that the rounding loses bits
    assert_keeps_its_meaning(schedule(program(PRODUCT, grow, staging, STORE)))
