import runpy
from pathlib import Path

import pytest

import tirlower
from tests.passes.tiles import programs as p
from tests.passes.tiles.helpers import assert_keeps_its_meaning, same, schedule, through
from tirlower import schedules
from tirlower.ir.tile_ops import TileMma

LOAD_ONCE = p.LOAD_A.replace("k * 64 + j", "j")


def program(*loop, trips=3):
    return p.program(p.CLEAR, LOAD_ONCE, p.k_loop(p.LOAD_B, *loop, trips=trips), p.ROUND, p.STORE)


@pytest.mark.parametrize("requests", [{}, {"pipeline": {"k": 2}, "specialize": 1, "persist": {"y": 1}}], ids=str)
@pytest.mark.parametrize("trips", [3, "I[y]"])
def test_an_operand_that_every_trip_uses_is_held(requests, trips):
    sch = schedule(program(p.MMA, trips=trips), **requests)
    assert [mma.a.source.scope() for mma in TileMma.find(through("HoldOperands", sch)[1].body)] == ["local"]
    assert_keeps_its_meaning(sch)


@pytest.mark.parametrize(
    "text",
    [
        p.MATMUL,
        program(p.MMA, trips=1),
        program(p.MMA.replace("a[i, l]", "a[l, i]")),
        program(p.MMA, p.each("a[i, j] = T.max(a[i, j], T.float16(0))")),
    ],
    ids=["loaded in the loop", "one trip", "transposed", "changed in the loop"],
)
def test_other_operands_stay_in_shared_memory(text):
    assert same(*through("HoldOperands", schedule(text))[:2])


def test_an_operand_that_would_crowd_the_registers_is_not_held():
    assert same(*through("HoldOperands", schedules.attention(1, 256))[:2])


@pytest.mark.parametrize(("variant", "is_held"), [("soft cap", True), ("ALiBi", False)])
def test_a_number_for_each_column_counts_among_the_registers(variant, is_held):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "attention_variants.py"))
    sch = example["schedule"](variant, 1, 128, "bfloat16")
    assert same(*through("HoldOperands", sch)[:2]) != is_held
    assert not tirlower.build(sch).remarks
