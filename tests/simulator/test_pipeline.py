"""The compiler's own matmul, with and without each of its passes."""

import warnings

import pytest

import tirlower
from tests.simulator.support import assert_close, dense_problem
from tirlower import schedules
from tirlower.errors import RaceError, TirlowerWarning
from tirlower.simulator import simulate

M, N, K = 600, 256, 320
CONFIG = "tile=128x128x64 stages=3 cluster=2x1"
OPTIMISING = [
    "PersistTiles",
    "MulticastLoads",
    "AliasEpilogueInput",
    "PipelineLoads",
    "PipelineMmas",
    "SpecializeWarps",
    "PipelineTmaStores",
]


def simulate_without(name):
    with warnings.catch_warnings(action="ignore", category=TirlowerWarning):
        pipeline = tirlower.default_pipeline()
        pipeline = pipeline.without(name) if name else pipeline
        mod = tirlower.lower(schedules.matmul(M, N, K, config=CONFIG), "cuda -arch=sm_90a", pipeline=pipeline)
    arrays, expected = dense_problem(M, N, K)
    simulate(mod, *arrays, sm_count=4)
    assert_close(arrays[2], expected)


@pytest.mark.parametrize("name", [None, *OPTIMISING])
def test_the_matmul_is_right_without_any_one_optimisation(name):
    simulate_without(name)


@pytest.mark.parametrize(("name", "missing"), [("ThreadSync", "a barrier"), ("InjectProxyFences", "fence.proxy.async")])
def test_the_matmul_races_without_its_synchronisation(name, missing):
    with pytest.raises(RaceError, match=missing):
        simulate_without(name)
