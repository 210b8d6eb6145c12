import numpy as np
import pytest

from tirlower import schedules
from tirlower.errors import ScheduleError
from tirlower.schedules import Config

WANTED = Config(tile_m=128, tile_n=256, tile_k=64, stages=4, cluster_m=2, cluster_n=1, ping_pong=False)


@pytest.mark.parametrize(
    "typed",
    [
        "tile=128x256x64 cluster=2x1 stages=4 ping_pong=false",
        "  TILE = 128 X 256 X 64,Stages:4;\ncluster=2x1, ping-pong=off ",
        "block_m=128 block_n=256 block_k=64 num_stages=4 cluster_m=2 cluster_n=1 pingpong=no band=auto",
        repr(WANTED),
        {"tile": (128, 256, 64), "cluster": "2x1", "stages": np.int64(4), "ping_pong": False},
    ],
)
def test_spellings(typed):
    assert Config.of(typed) == WANTED


def test_a_complete_config_survives_printing():
    ((_, plan),) = schedules.plans(schedules.matmul(512, 512, 512))
    assert None not in vars(plan.config).values()
    assert Config.parse(str(plan.config)) == plan.config


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("stagse=4", "Did you mean stages"),
        ("stages=four", "whole number"),
        ("stages=0", "whole number from 1"),
        ("stages", "whole number"),
        ("tile=128", "tile_m x tile_n"),
        ("stages=3 stages=4", "twice"),
        ("persistent=maybe", "neither true nor false"),
        ("evict_a=soon", "normal, first, last"),
        (7, "not a Config"),
    ],
)
def test_bad_text_names_its_cause(typed, cause):
    with pytest.raises(ScheduleError, match=cause):
        Config.of(typed)
