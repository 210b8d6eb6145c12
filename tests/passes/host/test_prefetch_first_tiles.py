import numpy as np
import pytest

import tirlower
from tests.passes.tiles.helpers import lowered
from tirlower import schedules
from tirlower.ir import ops
from tirlower.ir.launches import is_kernel
from tirlower.ir.operation import Operation

STREAMED = "tile=64x64x64 cluster=1x1 split_k=1 stages=2 persistent evict_a=normal evict_b=first"


def operations(sch, pipeline=None):
    (kernel,) = filter(is_kernel, lowered(sch, "PrefetchFirstTiles", pipeline).functions.values())
    return [type(op) for op in Operation.find(kernel.body)]


def test_streamed_tiles_are_asked_for_before_the_wait_and_loaded_after_it():
    sch = schedules.matmul(64, 128, 192, "float16", config=STREAMED)
    order = [kind for kind in operations(sch) if kind in (ops.PrefetchBox, ops.AwaitEarlierLaunch, ops.TmaLoad)]
    assert order == [ops.PrefetchBox, ops.AwaitEarlierLaunch, ops.TmaLoad, ops.TmaLoad]
    a, b, c = (
        np.random.default_rng(0).integers(-2, 3, shape).astype("f2") for shape in ((64, 192), (128, 192), (64, 128))
    )
    tirlower.build(sch).simulate(a, b, c)
    np.testing.assert_array_equal(c, a @ b.T)


@pytest.mark.parametrize(
    ("make", "config", "left_out"),
    [
        (schedules.matmul, STREAMED.replace("first", "normal"), ()),
        (schedules.grouped_gemm, STREAMED, ()),
        (schedules.matmul, STREAMED, ("OverlapLaunches",)),
    ],
    ids=["nothing is streamed", "memory picks the tile", "there is no wait"],
)
def test_nothing_is_prefetched_if(make, config, left_out):
    pipeline = tirlower.default_pipeline().without(*left_out)
    assert ops.PrefetchBox not in operations(make(64, 128, 192, config=config), pipeline)
