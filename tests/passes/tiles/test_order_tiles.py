import collections

import pytest
from tvm import ir, sym, tirx

from tests.passes.tiles import programs as p
from tests.passes.tiles.helpers import assert_keeps_its_meaning, same, schedule, through
from tirlower.ir.nodes import rewrite, statements, substitute
from tirlower.ir.ops import OnHost
from tirlower.passes.tiles import order_tiles


def with_trips(trips):
    return p.program(p.CLEAR, p.k_loop(p.LOAD_A, p.LOAD_B, p.MMA, trips=trips), p.ROUND, p.STORE)


def scalars_in_order(kernel, ctas=None):
    """The value of each scalar, by name, at each place of the grid."""
    simplify, known = sym.Analyzer().simplify, {}
    for step in kernel.host:
        on_host = OnHost.match(step.value)
        known[step.var] = simplify(substitute(on_host.value, known)) if on_host else tirx.const(ctas, "int32")
    for place in range(int(kernel.grid[0].extent)):
        scalars = {}
        for step in (step for step in statements(kernel.body) if isinstance(step, tirx.BufferStore)):
            value = rewrite(step.value, ir.TensorLoad, lambda load, scalars=scalars: scalars[load.source.name])
            value = rewrite(value, tirx.Mod, lambda mod: mod.a - tirx.Div(mod.a, mod.b) * mod.b)  # which TVM folds
            scalars[step.buffer.name] = simplify(substitute(value, known | {kernel.grid[0].var: place}))
        yield {name: int(value) for name, value in scalars.items()}


def along(axis, text):
    return [each[f"tile_{axis}"] for each in scalars_in_order(through("OrderTiles", schedule(text))[1])]


def test_the_longest_tiles_come_first():
    assert along("x", with_trips("x + 1")) == [2] * 3 + [1] * 3 + [0] * 3
    assert along("y", with_trips("3 - y")) == [0] * 3 + [1] * 3 + [2] * 3


def test_every_main_loop_counts():
    first = p.MAIN.replace(" k", " m").replace("a[", "r[").replace("b[", "d[")
    text = p.program(p.CLEAR, first, p.k_loop(p.LOAD_A, p.LOAD_B, p.MMA, trips="x + 1"), p.ROUND, p.STORE)
    assert along("x", text) == [2] * 3 + [1] * 3 + [0] * 3


def test_sections_fit_in_l2(monkeypatch):
    monkeypatch.setattr(order_tiles, "_SECTION_BYTES", 2 * 3 * 16384)
    assert along("x", with_trips("x + 1")) == [2, 2, 1, 1, 0, 0, 2, 1, 0]
    assert_keeps_its_meaning(schedule(with_trips("x + 1"), specialize=1))


@pytest.mark.parametrize(("columns", "rows"), [(1, 2), (3, 4), (7, 5), (2, 7)])
def test_resident_ctas_visit_each_tile_once_and_share_the_work_evenly(columns, rows):
    text = with_trips("x + 1").replace("y in blocks(3)", f"y in blocks({columns})").replace("192", "448")
    kernel = through("OrderTiles", schedule(text.replace("x in blocks(3)", f"x in blocks({rows})"), persist={"y": 1}))[
        1
    ]
    for ctas in (1, 2, 3, 5, 9):
        visited, work = [], collections.Counter()
        for place, each in enumerate(scalars_in_order(kernel, ctas)):
            if each["rank"] < rows:
                visited.append((each["tile_y"], each["tile_x"]))
                work[min(place % (2 * ctas), ~place % (2 * ctas))] += each["tile_x"] + 1
        assert sorted(visited) == [(y, x) for y in range(columns) for x in range(rows)]
        assert max(work.values()) <= max(rows, work.total() / ctas + rows / 2)


@pytest.mark.parametrize("ctas", [2, 4])
def test_pairs_keep_the_meaning(ctas):
    assert_keeps_its_meaning(schedule(with_trips("x + 1"), persist={"y": 1}, specialize=1), sm_count=ctas)


@pytest.mark.parametrize("trips", ["3", "I[y]", "T.min(x + 1, 3 - x)"])
def test_other_grids_are_left_alone(trips):
    assert same(*through("OrderTiles", schedule(with_trips(trips)))[:2])
