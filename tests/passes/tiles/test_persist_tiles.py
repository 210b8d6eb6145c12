import pytest
from tvm import sym

from tests.passes.tiles import programs as p
from tests.passes.tiles.helpers import assert_keeps_its_meaning, same, schedule, through
from tirlower import schedules
from tirlower.errors import ScheduleError
from tirlower.ir.nodes import constant, substitute, variables
from tirlower.ir.ops import Ballot, OnHost, ResidentCtas
from tirlower.ir.scalars import int32


def test_the_grid_becomes_resident_ctas_and_only_on_request():
    before, after, _ = through("PersistTiles", schedule(p.MATMUL, persist={"y": 2}))
    assert [[axis.tag for axis in kernel.grid] for kernel in (before, after)] == [
        ["blockIdx.y", "blockIdx.x"],
        ["blockIdx.x"],
    ]
    assert ResidentCtas.find(list(after.host))
    assert same(*through("PersistTiles", schedule(p.MATMUL))[:2])


@pytest.mark.parametrize(
    ("name", "votes"), [("guard on data", 1), ("guard on the column", 0), ("guard with an else", 0)]
)
def test_only_a_guard_that_holds_for_a_whole_row_is_put_to_a_vote(name, votes):
    _, after, _ = through("PersistTiles", schedule(p.RIGHT[name], persist={"y": 2}))
    assert len(Ballot.find(after.body)) == votes


@pytest.mark.parametrize("axis", "xy")
def test_every_live_tile_is_visited_and_the_ring_runs_on_between_them(axis):
    # Three K tiles on two stages: each tile starts in another slot or lap than the one before.
    assert_keeps_its_meaning(schedule(p.RIGHT["guard on data"], persist={axis: 2}, pipeline={"k": 2}, specialize=1))


def on_the_host(sch, rows):
    """The values that a launch works out, on 132 SMs."""
    _, after, _ = through("PersistTiles", sch)
    values = {bind.var.name: op.value for bind in after.host if (op := OnHost.match(bind.value))}
    known = {var: int32({"M": rows, "resident_ctas": 132}[var.name]) for var in variables(list(values.values()))}
    return {name: constant(sym.Analyzer().simplify(substitute(value, known))) for name, value in values.items()}


def test_bands_and_waves_are_evened_out_at_each_call():
    sch = schedules.matmul(None, 1024, 64, config="tile=64x128 cluster=1x1 persistent band=8 band_axis=m")
    assert on_the_host(sch, 17 * 64) == {"band_height": 9, "workers": 68}


def test_every_sm_works_if_a_count_decides_how_many_tiles_are_live():
    sch = schedules.grouped_gemm(1, 1024, 64, mode="masked", config="tile=64x128 cluster=1x1")
    assert on_the_host(sch, 17 * 64) == {"workers": 132}


@pytest.mark.parametrize("bands", [{"z": 2}, {"x": 2, "y": 2}])
def test_bands_go_along_x_or_y_alone(bands):
    with pytest.raises(ScheduleError, match=r"blockIdx\.x or blockIdx\.y alone"):
        through("PersistTiles", schedule(p.BATCHED, persist=bands))
