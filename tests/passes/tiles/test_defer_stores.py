import re

import pytest
from tvm import te, tirx

import tirlower
from tests.passes.tiles import programs as p
from tests.passes.tiles.helpers import assert_keeps_its_meaning, same, schedule, through
from tirlower import schedules
from tirlower.ir.nodes import find
from tirlower.ir.ops import ChannelWait
from tirlower.ir.tile_ops import TileStore

ASKED = {"persist": {"y": 2}, "specialize": 1, "defer_stores": True}


def main_loop(kernel):
    return next(loop for loop in find(kernel.body, tirx.For) if loop.loop_var.name == "k")


def test_the_store_and_the_input_move_into_the_main_loop_and_a_last_store_follows_the_walk():
    before, after, remarks = through("DeferStores", schedule(p.RESIDUAL, **ASKED))
    assert [len(op.find(main_loop(before))) for op in (TileStore, ChannelWait)] == [0, 1]
    assert [len(op.find(main_loop(after))) for op in (TileStore, ChannelWait)] == [1, 2]
    assert (len(TileStore.find(after.body)), remarks) == (2, "")


@pytest.mark.parametrize(
    ("name", "changes", "why"),
    [
        ("matmul", {"defer_stores": False}, None),
        ("matmul", {"persist": {}}, "not persistent"),
        ("matmul", {"specialize": 2}, "two teams"),
        ("two halves stored apart", {}, "exactly one store"),
        ("transposed from registers", {}, "not staged"),
        ("chunks placed by data", {}, "from chunk to chunk"),
        ("other rows and columns through shared", {}, "not computed from a local tile"),
    ],
)
def test_nothing_moves_unless_it_is_asked_for_and_can(name, changes, why):
    before, after, remarks = through("DeferStores", schedule(p.RIGHT[name], **ASKED | changes))
    assert same(before, after)
    assert why in remarks if why else remarks == ""


@pytest.mark.parametrize("name", ["a scalar changes before the residual", "guard on the store alone"])
def test_a_deferred_store_sees_the_scalars_and_guards_of_its_own_tile(name):
    assert_keeps_its_meaning(schedule(p.RIGHT[name], **ASKED))


@pytest.mark.parametrize("name", ["matmul", "residual"])
def test_a_tile_whose_main_loop_has_no_trips_stores_what_is_held(name):
    sch = schedule(p.RIGHT[name].replace("for k in range(3)", "for k in range(I[y + x])"), **ASKED)
    assert through("DeferStores", sch)[2] == ""
    assert_keeps_its_meaning(sch)


KEEP = p.each("p[i, j] = f16(acc[i, j])")
AFTER_ROUNDING = [
    p.FIRST_ROW,
    p.under(
        "for half in range(2):",
        "copy i, j in 64, 32: r[i, j] = R[y * 64 + i, x * 64 + half * 32 + j]",
        "reduce i, j in 64, 32: row[i] = row[i] + f32(p[i, half * 32 + j]) * f32(r[i, j])",
        "each i, j in 64, 32: c[i, j] = p[i, half * 32 + j] - r[i, j]",
        "copy i, j in 64, 32: C[y * 64 + i, x * 64 + half * 32 + j] = c[i, j]",
    ),
    "each i in 64: C[192 + y * 64 + i, x] = f16(row[i])",
]


def rounded_first(*lines, trips="3"):
    text = re.sub(r"([cr] = shared.float16\(64), 64", r"\1, 32", p.program(*lines))
    return schedule(text.replace("C = float16(192", "C = float16(384").replace("range(3)", f"range({trips})"), **ASKED)


@pytest.mark.parametrize("trips", ["3", "I[y + x]"])
def test_all_that_follows_the_schedule_s_own_rounding_moves(trips):
    sch = rounded_first(p.PRODUCT, KEEP, *AFTER_ROUNDING, trips=trips)
    _, after, remarks = through("DeferStores", sch)
    assert ([len(op.find(main_loop(after))) for op in (TileStore, ChannelWait)], remarks) == ([2, 3], "")
    assert_keeps_its_meaning(sch)


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        ([p.FIRST_ROW, p.PRODUCT, KEEP, *AFTER_ROUNDING[1:]], "the next tile would overwrite row"),
        (
            [p.PRODUCT, KEEP, "n[0] = I[x]", *(line.replace(", x]", ", x + 3 * n[0]]") for line in AFTER_ROUNDING)],
            "scalar",
        ),
    ],
)
def test_it_stays_if_the_next_tile_would_change_what_it_reads(lines, why):
    before, after, remarks = through("DeferStores", rounded_first(*lines))
    assert same(before, after) and why in remarks


def test_a_product_that_is_rounded_before_its_residual_leaves_the_wgmmas_overlapped():
    M, k = tirx.Var("M", "int64"), te.reduce_axis((0, 4096), "k")
    A, B, R = (te.placeholder((rows, 4096), "float16", name) for rows, name in ((M, "A"), (4096, "B"), (M, "R")))
    total = te.compute((M, 4096), lambda i, j: te.sum(A[i, k].astype("float32") * B[j, k].astype("float32"), k), "sum")
    C = te.compute((M, 4096), lambda i, j: R[i, j] + total[i, j].astype("float16"), "C")
    config = "tile=128x256x64 cluster=1x1 band=16 band_axis=m store_columns=64 store_slots=1 defer_stores"
    assert not tirlower.build(schedules.auto(te.create_prim_func([A, B, R, C]), config=config), strict=True).remarks
