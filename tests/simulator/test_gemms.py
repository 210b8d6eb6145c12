"""Two hand-written Hopper GEMMs are right and clean, and need each of their barriers, fences and waits."""

import numpy as np
import pytest

from tests.simulator.kernels import dense_bf16, grouped_fp8
from tests.simulator.support import assert_close, dense_problem, grouped_problem, lower
from tirlower.errors import RaceError, SimulationError
from tirlower.simulator import simulate
from tirlower.testing.mutation import synchronisations, without


@pytest.fixture(scope="module")
def dense():
    return lower(dense_bf16.make(256, 320, SMS=2))


@pytest.fixture(scope="module")
def grouped():
    return lower(grouped_fp8.make(2, 512, 640, SMS=2))


def unneeded(mod, arrays):
    kinds = []
    for number, sync in enumerate(synchronisations(mod)):
        try:
            simulate(without(mod, number), *arrays)
        except RaceError:
            continue
        kinds.append((number, sync.kind))
    return kinds


@pytest.mark.parametrize("rows", [1, 300])
def test_dense_is_right(dense, rows):
    arrays, expected = dense_problem(rows, 256, 320)
    simulate(dense, *arrays)
    assert_close(arrays[2], expected)


def test_dense_without_a_cluster_on_several_blocks():
    arrays, expected = dense_problem(200, 264, 72)
    simulate(lower(dense_bf16.make(264, 72, CL=1, SMS=3)), *arrays)
    assert_close(arrays[2], expected)


def test_grouped_is_right(grouped):
    arrays, expected = grouped_problem([0, -1, 1], 2, 512, 640)
    simulate(grouped, *arrays)
    assert_close(arrays[4], expected)


# Both kernels fence twice after initialising their mbarriers. The cluster barrier that follows is a release and an
# acquire, which publishes the initialisation by itself.
INITIAL_FENCES = [(0, "init_fence"), (1, "proxy_fence")]


def test_dense_needs_its_synchronisation(dense):
    assert len(synchronisations(dense)) == 14
    assert unneeded(dense, dense_problem(300, 256, 320)[0]) == INITIAL_FENCES


def test_grouped_needs_its_synchronisation(grouped):
    assert len(synchronisations(grouped)) == 21
    assert unneeded(grouped, grouped_problem([0, 1], 2, 512, 640)[0]) == INITIAL_FENCES


@pytest.mark.parametrize(
    ("kind", "which", "message"),
    [
        ("mma_wait", 0, r"(?s)wgmma read.*TMA load.*missing: a wgmma commit and wait"),  # Stage released too early.
        ("mma_wait", 1, r"accumulator acc\[\d+\] is touched"),
        ("mma_fence", 0, "wgmma.fence is missing"),
        ("store_wait", 0, r"(?s)TMA store.*stmatrix write.*wait_group.read"),
        ("barrier", 0, "a wait protects only the thread that runs it"),
        ("proxy_fence", 1, "fence.proxy.async in the writing thread"),
        ("store_wait", 1, "can exit with work in flight"),
        ("cluster_barrier", 0, "may not be initialised"),
        ("cluster_barrier", 1, "a peer still reaches the block"),
    ],
)
def test_reports_say_what_is_missing(dense, kind, which, message):
    number = [number for number, sync in enumerate(synchronisations(dense)) if sync.kind == kind][which]
    with pytest.raises(RaceError, match=message):
        simulate(without(dense, number), *dense_problem(1, 256, 320)[0])


def test_a_group_index_out_of_range_is_reported(grouped):
    arrays, _ = grouped_problem([0], 2, 512, 640)
    arrays[-1][:] = 2
    with pytest.raises(SimulationError, match="out of bounds: SBg"):
        simulate(grouped, *arrays)


def test_garbage_in_padding_tiles_stays_there(grouped):
    arrays, expected = grouped_problem([-1, 1], 2, 512, 640)
    arrays[0][:128], arrays[1][:, :128] = np.nan, np.nan
    simulate(grouped, *arrays)
    assert_close(arrays[4], expected)
