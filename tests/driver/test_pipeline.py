import pytest
import tvm
from tvm import s_tir

import tirlower
from tests.driver import kernels
from tirlower import PassOrderError, Pipeline, TirlowerWarning, default_pipeline

MERGE = "MergeSharedMemoryAllocations"
OPTIMISING = ["PersistTiles", "MulticastLoads", "AliasEpilogueInput", "PipelineLoads", "SpecializeWarps"]


def counting_pass(calls):
    @tvm.transform.module_pass(opt_level=0, name="Count")
    def count(mod, _context):
        calls.append(mod)
        return mod

    return count


def test_the_default_splits_then_merges_then_synchronises():
    order = ["SplitHostDevice", MERGE, "PipelineTmaStores", "ThreadSync", "InjectProxyFences", "LowerToPtx"]
    assert [name for name in default_pipeline().names if name in order] == order


def test_changes_make_new_pipelines():
    default, step = default_pipeline(), counting_pass([])
    names, at = default.names, default.index("LoopPartition")
    assert default.without("loop_partition").names == names[:at] + names[at + 1 :]
    assert default.replace("s_tir.LoopPartition", step).names == [*names[:at], "Count", *names[at + 1 :]]
    assert default.insert_after("LoopPartition", step).insert_before("Count", step).names[at:][:3] == [
        "LoopPartition",
        "Count",
        "Count#2",
    ]
    assert default.names == names


def test_any_tvm_pass_runs_on_every_build():
    calls = []
    pipeline = default_pipeline().insert_after("ThreadSync", counting_pass(calls))
    for _ in range(2):
        tirlower.build(kernels.reverse(), pipeline=pipeline)
    assert len(calls) == 2


def test_merging_after_synchronising_is_refused():
    steps = list(default_pipeline())
    merge = steps.pop(default_pipeline().index(MERGE))
    steps.insert(default_pipeline().index("ThreadSync"), merge)
    with pytest.raises(PassOrderError, match=f"final places in the arena, but {MERGE}, .* comes later"):
        Pipeline(steps)


@pytest.mark.parametrize(
    "merge",
    [
        default_pipeline()[MERGE],
        s_tir.transform.MergeSharedMemoryAllocations(),
        tvm.transform.Sequential([tvm.tirx.transform.StorageRewrite()], name=MERGE),
    ],
    ids=["ours", "stock", "nested"],
)
def test_moving_bytes_again_after_synchronising_is_refused(merge):
    with pytest.raises(PassOrderError, match=f"Put {MERGE}#2 before"):
        default_pipeline().insert_after("ThreadSync", merge)


@pytest.mark.parametrize("name", [MERGE, "SplitHostDevice", "LowerTiles"])
def test_a_needed_pass_cannot_be_left_out(name):
    with pytest.raises(PassOrderError, match="needs that"):
        default_pipeline().without(name)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*OPTIMISING, "PipelineMmas", "PipelineTmaStores"])
def test_an_optimising_pass_can_be_left_out_quietly(name):
    assert name not in default_pipeline().without(name).names


@pytest.mark.parametrize(("name", "lost"), [("ThreadSync", "barriers"), ("InjectProxyFences", "proxy fences")])
def test_leaving_out_a_synchronising_pass_warns_the_caller(name, lost):
    with pytest.warns(TirlowerWarning, match=f"that {lost} have been planned.*may race") as warned:
        default_pipeline().without(name)
    assert warned[0].filename == __file__


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(tirlower.TirlowerError, match="Did you mean ThreadSync"):
        default_pipeline().without("TreadSync")


def test_what_is_not_a_pass_is_refused():
    with pytest.raises(tirlower.TirlowerError, match="instance"):
        default_pipeline().insert_after("ThreadSync", tirlower.passes.ThreadSync)
