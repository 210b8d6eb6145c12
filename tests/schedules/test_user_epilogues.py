import functools

import pytest
from tvm import te

from tests.schedules.user_epilogue_cases import CASES, GROUPS, MORE_CASES, K, N
from tirlower import schedules
from tirlower.errors import ScheduleError
from tirlower.ir.remarks import remarks_of
from tirlower.schedules import tiles


@pytest.mark.parametrize("case", CASES, ids=str)
def test_right_and_clean_in_the_simulator(case):
    case.check(functools.partial(case.build().simulate, sm_count=2))


@pytest.mark.parametrize("case", MORE_CASES[::4], ids=str)
def test_planned_as_one_kernel(case):
    sch = case.schedule()
    assert schedules.candidates(sch) and not remarks_of(sch.mod["main"])


def flipped(product):
    return te.compute(product.shape, lambda i, j: product[product.shape[0] - 1 - i, j])


def test_what_cannot_fuse_is_split_off_a_dense_product_and_refused_on_a_grouped_one():
    (remark,) = remarks_of(schedules.matmul(70, N, K, epilogue=flipped).mod["main"])
    assert "not an elementwise function" in remark.why
    with pytest.raises(ScheduleError, match=r"must fit in its kernel.*not an elementwise function"):
        schedules.grouped_gemm(GROUPS, N, K, epilogue=flipped)


@pytest.mark.parametrize(
    ("epilogue", "inputs", "cause"),
    [
        ("relu", None, "must be a function"),
        (None, {"bias": tiles.tensor(N)}, "must be a function"),
        (lambda c, bias: c, [tiles.tensor(N)], "maps the epilogue's parameters"),
        (lambda c, bias: c, {"bias": 3}, r"inputs\['bias'\] is 3"),
        (lambda c, bias: c, None, "missing a required argument: 'bias'"),
        (lambda c: c[0, 0], None, "returns one te.Tensor or several"),
        (lambda c, bias: bias, {"bias": tiles.tensor(N)}, "No result .* depends on the product"),
        (lambda c: [c, te.placeholder((N,), name="stray")], None, "reads stray"),
    ],
)
def test_a_bad_epilogue_names_its_cause(epilogue, inputs, cause):
    with pytest.raises(ScheduleError, match=cause):
        schedules.matmul(70, N, K, epilogue=epilogue, inputs=inputs)
