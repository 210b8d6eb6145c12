import pytest

from tests.passes.tiles import programs as p
from tests.passes.tiles.helpers import schedule, through
from tirlower import schedules
from tirlower.ir.ops import EndBasicBlock


def anchors(sch):
    return len(EndBasicBlock.find(through("AnchorWaits", sch)[1].body))


@pytest.mark.parametrize(("rows", "want"), [(128, 2), (192, 0)])
def test_the_wait_after_a_softmax_is_anchored_in_the_masked_and_the_clear_loop(rows, want):
    assert anchors(schedules.attention(1, 64, tile=(rows, 128))) == want


def test_clearing_the_end_of_a_cut_tile_leaves_the_softmax_in_the_shadow():
    assert anchors(schedules.attention(1, 128, key_ranges=True)) == 2


@pytest.mark.parametrize("text", [p.MATMUL, p.PROMOTED], ids=["matmul", "promoted"])
def test_a_wait_with_nothing_in_its_shadow_is_left_alone(text):
    assert anchors(schedule(text, pipeline={"k": 2}, specialize=1)) == 0
