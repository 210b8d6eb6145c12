import numpy as np
import pytest
from tvm.script import tirx as T

import tirlower
from tests.cases.hazards import abc_reuse_static, private_slots_no_barrier
from tests.simulator.support import dense_problem
from tirlower import schedules, testing
from tirlower.simulator.api import lower_with_tvm
from tirlower.testing.mutation import synchronisations, without


@pytest.fixture(scope="module")
def reuse():
    return tirlower.lower(abc_reuse_static.make())


@pytest.fixture(scope="module")
def gemm():
    return tirlower.lower(schedules.matmul(256, 128, 192, config="tile=128x128 stages=2 cluster=1x1"))


def inputs(case=abc_reuse_static):
    return case.inputs(np.random.default_rng(0))


@T.prim_func(s_tir=True)
def one_barrier_too_many(x: T.handle, Y: T.Buffer((64,), "float32")):
    X = T.match_buffer(x, (64,), "float32", strides=(2,))
    tx = T.launch_thread("threadIdx.x", 64)
    tile = T.alloc_buffer((64,), "float32", scope="shared")
    tile[tx] = X[tx]
    T.tvm_storage_sync("shared")
    Y[tx] = tile[63 - tx]
    T.tvm_storage_sync("shared")


@pytest.mark.parametrize("form", [lambda sch: sch, tirlower.lower, tirlower.build], ids=["source", "module", "kernel"])
def test_race_free_leaves_the_result_in_the_arrays(form):
    a, b, c = inputs()
    testing.assert_race_free(form(abc_reuse_static.make()), a, b, c)
    np.testing.assert_allclose(c, a @ b, atol=1e-4)


def test_race_fails_with_the_simulators_report(reuse):
    with pytest.raises(AssertionError, match="Race in main_kernel"):
        testing.assert_race_free(without(reuse, 0), *inputs())


def test_wrong_arguments_are_not_taken_for_a_verdict(reuse):
    for assertion in (testing.assert_race_free, testing.assert_every_barrier_needed):
        with pytest.raises(tirlower.TirlowerError):
            assertion(reuse, *inputs()[:2])


@pytest.mark.parametrize(
    ("earlier", "later"),
    [("write of A_shared", "read of A_shared"), (" Write  of B_shared", "READ of B_shared"), ("A_shared", "C_shared")],
)
def test_barrier_is_found_by_any_pair_that_it_orders(reuse, earlier, later):
    assert testing.assert_barrier_between(reuse, earlier, later).inserted_by == "ThreadSync"


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("write of C_shared", "read of A_shared"),
        ("write of A_shared", "read of B_shared"),
        ("A", "A"),
        ("arena", "A_shared"),
    ],
)
def test_missing_barrier_fails_and_lists_those_there_are(reuse, earlier, later):
    with pytest.raises(AssertionError, match=r"No barrier orders[\s\S]*read of A_shared after write of A_shared"):
        testing.assert_barrier_between(reuse, earlier, later)


def test_deleted_barrier_is_not_vouched_for_by_its_record(reuse):
    number = next(n for n, sync in enumerate(synchronisations(reuse)) if sync.reason.startswith("read of C_shared"))
    testing.assert_barrier_between(reuse, "write of C_shared", "read of C_shared")
    with pytest.raises(AssertionError):
        testing.assert_barrier_between(without(reuse, number), "write of C_shared", "read of C_shared")


def test_fences_and_waits_are_told_apart_by_kind(gemm):
    assert testing.assert_sync_between(gemm, "load of B_shared", "read of B_shared").kind == "channel_wait"
    testing.assert_sync_between(gemm, "write of C_shared", "read of C_shared", kind="Proxy fence")
    with pytest.raises(AssertionError, match="No barrier"):
        testing.assert_barrier_between(gemm, "load of B_shared", "read of B_shared")
    with pytest.raises(tirlower.TirlowerError, match="proxy_fence"):
        testing.assert_sync_between(gemm, "C_shared", "C_shared", kind="fence")


def test_overlay_assertions_disagree_on_every_pair(reuse):
    testing.assert_overlaid(reuse, "A_shared", "C_shared")
    testing.assert_not_overlaid(reuse, "A_shared", "B_shared")
    with pytest.raises(AssertionError, match="no byte in common"):
        testing.assert_overlaid(reuse, "A_shared", "B_shared")
    with pytest.raises(AssertionError, match="have bytes in common"):
        testing.assert_not_overlaid(reuse, "A_shared", "C_shared")


def test_misspelt_buffer_cannot_pass(reuse):
    with pytest.raises(tirlower.TirlowerError, match=r"shared buffers are: .*A_shared"):
        testing.assert_not_overlaid(reuse, "A_shraed", "C_shared")


def test_needed_barriers_are_counted_and_the_arguments_kept(reuse):
    arrays = inputs()
    assert testing.assert_every_barrier_needed(reuse, *arrays) == len(synchronisations(reuse)) > 0
    assert not arrays[-1].any()
    assert testing.assert_every_barrier_needed(private_slots_no_barrier.make(), *inputs(private_slots_no_barrier)) == 0


def test_idle_barrier_is_named_even_in_tvms_own_output():
    every_other = np.arange(128, dtype="float32")[::2]
    with pytest.raises(AssertionError, match=r"1 of 2 can be deleted[\s\S]*#1 barrier"):
        testing.assert_every_barrier_needed(lower_with_tvm(one_barrier_too_many), every_other, np.zeros(64, "float32"))


def test_kernel_that_already_races_does_not_need_its_other_barriers(reuse):
    with pytest.raises(AssertionError, match="Race in"):
        testing.assert_every_barrier_needed(without(reuse, 0), *inputs())


def test_kinds_narrow_what_is_deleted(gemm):
    fences = [sync for sync in synchronisations(gemm) if sync.kind == "proxy_fence"]
    arrays, _ = dense_problem(256, 128, 192)
    assert testing.assert_every_sync_needed(gemm, *arrays, kinds="proxy_fence", sm_count=1) == len(fences) > 0
