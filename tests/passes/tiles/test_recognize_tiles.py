import pytest

from tests.passes.tiles import programs as p
from tests.passes.tiles.helpers import assert_keeps_its_meaning, lowered, schedule, through
from tirlower.errors import ScheduleError
from tirlower.ir.tile_ops import Nest, TileLoad, TileMma, TileMmaWait, TileStore, leaves


def recognised(text):
    return through("RecognizeTiles", schedule(text))


def loaded_by_tma(kernel):
    return [load.tile.source.name for load in TileLoad.find(kernel.body)]


def test_copies_and_products_become_operations_and_elementwise_nests_stay():
    before, after, remarks = recognised(p.MATMUL)
    assert not TileMma.find(before.body)
    assert loaded_by_tma(after) == ["a", "b"]
    assert [len(op.find(after.body)) for op in (TileMma, TileMmaWait, TileStore)] == [1, 1, 1]
    assert [nest.store.buffer.name for step in leaves(after.body) if (nest := Nest.match(step))] == ["acc", "c"]
    assert remarks == ""


def test_an_operand_with_k_first_is_transposed():
    _, after, _ = recognised(p.RIGHT["back to back"])
    assert [(mma.a_transposed, mma.b_transposed) for mma in TileMma.find(after.body)] == [(False, False), (False, True)]


def test_a_row_stride_that_no_tensor_map_takes_goes_to_threads_with_a_remark():
    text = p.MATMUL.replace("A = float16(192, 192)", "A = float16(192, 195)")
    _, after, remarks = recognised(text)
    assert loaded_by_tma(after) == ["b"]
    assert "threads copy A" in remarks
    assert "multiples of 16 bytes" in remarks
    assert_keeps_its_meaning(schedule(text, specialize=1))


def test_a_store_that_may_start_before_its_tensor_is_left_for_threads_to_cut():
    _, after, remarks = recognised(p.RIGHT["a store that starts before the tensor"])
    assert not TileStore.find(after.body)
    assert remarks == ""


@pytest.mark.parametrize("name", ["rows gathered through a tile", "a box placed by a tile operation"])
def test_a_load_that_depends_on_a_tile_operation_stays_in_its_place(name):
    assert "the load of a does not run ahead" in recognised(p.RIGHT[name])[2]
    assert_keeps_its_meaning(schedule(p.RIGHT[name], **p.REQUESTS["specialised"]))


@pytest.mark.parametrize(
    "name", ["in place and transposed", "in place through the accumulator", "summed in the tensor"]
)
def test_a_tile_may_update_its_own_part_of_a_tensor(name):
    assert recognised(p.RIGHT[name])[2] == ""


def test_names_that_would_be_too_many_nodes_written_out_are_refused():
    names = [f"v{n + 1}: T.let = v{n} * v{n}" for n in range(60)]
    nest = p.under(
        "for i in T.serial(64, annotations={'tirlower.tile_op': 'elementwise'}):",
        "v0: T.let = R[y, i]",
        *names,
        "C[y, i] = v60",
    )
    with pytest.raises(ScheduleError, match="at loop i has more than"):
        recognised(p.program(p.LOAD_R, nest))


@pytest.mark.parametrize("name", p.REFUSED)
def test_what_would_lose_its_meaning_is_refused(name):
    text, cause = p.REFUSED[name]
    with pytest.raises(ScheduleError, match=cause):
        lowered(schedule(text), "LowerTiles")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("acc = local", "acc = shared", "local float32 tile"),
        ("* f32(b[j, l])", "+ f32(b[j, l])", "does not add one product"),
        ("f32(a[i, l])", "f32(a[i, 63 - l])", "three whole tiles"),
    ],
)
def test_an_mma_that_tensor_cores_cannot_do_is_refused(old, new, cause):
    with pytest.raises(ScheduleError, match=cause):
        recognised(p.MATMUL.replace(old, new))
