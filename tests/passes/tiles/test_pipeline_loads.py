import pytest
from tvm import tirx

from tests.passes.tiles import programs as p
from tests.passes.tiles.helpers import assert_keeps_its_meaning, lowered, remarks, same, schedule, through
from tirlower.errors import ScheduleError
from tirlower.ir.nodes import find
from tirlower.ir.rings import slots_of


def slots(kernel):
    return {each.buffer.name: slots_of(each) for each in find(kernel.body, tirx.AllocBuffer) if slots_of(each)}


@pytest.mark.parametrize("name", ["residual", "nested k loops", "loads at two depths", "skipped k tiles"])
def test_the_loads_under_an_annotated_loop_get_its_stages_and_no_others_do(name):
    _, after, said = through("PipelineLoads", schedule(p.RIGHT[name], pipeline={"k": 3}))
    assert (slots(after), said) == ({"a": 3, "b": 3}, "")


def test_a_copy_may_ask_for_stages_of_its_own():
    sch = schedule(p.MATMUL.replace(p.LOAD_B, p.LOAD_B.replace("copy", "copy*4")), pipeline={"k": 2}, specialize=1)
    assert slots(through("PipelineLoads", sch)[1]) == {"a": 2, "b": 4}
    assert_keeps_its_meaning(sch)


def test_a_scratch_tile_gets_no_stages():
    _, after, _ = through("PipelineLoads", schedule(p.RIGHT["back to back in the loop"], pipeline={"k": 2}))
    assert slots(after) == {"a": 2, "b": 2, "d": 2}


def test_staging_tiles_in_one_loop_count_as_live_together():
    stores = [
        line
        for tile, tensor in zip("cr", "CR")
        for line in (
            p.each(f"{tile}[i, j] = f16(acc[i, j])"),
            p.copy(f"{tensor}[y * 64 + i, k * 64 + j] = {tile}[i, j]"),
        )
    ]
    text = p.program(p.CLEAR, p.k_loop(p.LOAD_A, p.LOAD_B, p.MMA, *stores)).replace("x in blocks(3)", "x in blocks(1)")
    sch = schedule(text, pipeline={"k": 9})
    assert "loop k got 7 of 9 stages" in through("PipelineLoads", sch)[2]
    assert_keeps_its_meaning(sch)


def test_successive_staging_tiles_of_a_persistent_kernel_count_as_live_together():
    names = zip("cdr", "CRC", (0, 0, 192))
    stores = [
        f"{p.ROUND}\n{p.STORE}".replace(" c[", f" {tile}[").replace("C[", f"{tensor}[{row} + ")
        for tile, tensor, row in names
    ]
    text = p.program(p.PRODUCT, *stores).replace("C = float16(192,", "C = float16(384,")
    sch = schedule(text, pipeline={"k": 13}, persist={"y": 2})
    assert "loop k got 12 of 13 stages" in remarks(lowered(sch, "MergeSharedMemoryAllocations"))


def test_nothing_changes_without_the_annotation():
    assert same(*through("PipelineLoads", schedule(p.MATMUL))[:2])


def test_a_loop_that_fills_no_tile_is_remarked_on():
    text = p.program(p.CLEAR, p.k_loop(p.each(f"acc[i, j] += f32(A{p.HERE})")), p.ROUND, p.STORE)
    assert "loop k did not get 2 stages" in through("PipelineLoads", schedule(text, pipeline={"k": 2}))[2]


def test_stages_that_do_not_fit_are_given_up_with_a_remark():
    # 13 stages of 16 KiB and the staging tile fit in 227 KiB, and 14 do not.
    assert through("PipelineLoads", schedule(p.MATMUL, pipeline={"k": 13}))[2] == ""
    sch = schedule(p.MATMUL, pipeline={"k": 20}, specialize=1)
    _, after, said = through("PipelineLoads", sch)
    assert slots(after) == {"a": 13, "b": 13}
    assert "loop k got 13 of 20 stages" in said
    assert_keeps_its_meaning(sch)


def test_a_tile_that_does_not_fit_with_one_stage_is_refused():
    text = """
        A = float16(512, 256)
        C = float16(512, 256)
        c = shared.float16(512, 256)
        for x in blocks(1):
            copy i, j in 512, 256: c[i, j] = A[i, j]
            copy i, j in 512, 256: C[i, j] = c[i, j]
    """
    with pytest.raises(ScheduleError, match=r"232,?448"):
        lowered(schedule(text))
