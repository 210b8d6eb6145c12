import functools

import numpy as np
import pytest

import tirlower
from tests.passes.tiles.helpers import lowered, same, through
from tirlower import schedules
from tirlower.analysis.tiles.register_layouts import nests_in
from tirlower.simulator import simulate


def test_a_wide_accumulator_is_rescaled_under_a_guard_and_keeps_its_bits():
    sch = schedules.attention(1, 256, "float16", tile=(64, 64))
    guarded = [nest for nest in nests_in(through("SkipUnitScales", sch)[1].body) if nest.guard is not None]
    assert {nest.store.buffer.name for nest in guarded} == {"acc"}

    q, k, v = (np.random.default_rng(n).normal(size=(1, n, 1, 256)).astype("float16") for n in (60, 250, 250))
    q[0, 7, 0, 0], outputs = np.nan, []
    for pipeline in (None, tirlower.default_pipeline().without("SkipUnitScales")):
        simulate(lowered(sch, pipeline=pipeline), q, k, v, out := np.empty_like(q))
        outputs.append(out)
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize(
    "make",
    [functools.partial(schedules.attention, 1, 128), functools.partial(schedules.matmul, 256, 256, 256)],
    ids=["narrow", "no running maximum"],
)
def test_other_kernels_are_left_alone(make):
    assert same(*through("SkipUnitScales", make())[:2])
