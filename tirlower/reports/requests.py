"""What a tile schedule's annotations asked for, beside what the IR holds once the tile passes have run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx
from tvm_ffi import structural_equal

from tirlower.driver.trace import Step, Trace
from tirlower.hardware import WARPGROUP_THREADS
from tirlower.ir import annotations as keys
from tirlower.ir.nodes import constant, find, is_shared
from tirlower.ir.tile_kernel import Axis, TileKernel


@dataclass(frozen=True)
class Request:
    what: str
    asked: str
    obtained: str
    met: bool


def requests(trace: Trace) -> list[list[Request]]:
    """For each tile kernel, in program order. It is empty unless the trace goes past the tile passes."""
    tiled = [step for step in trace.steps if step.changed and _tile_kernels(step)]
    lowered = next((step for step in trace.steps if tiled and step.number > tiled[-1].number and step.changed), None)
    if lowered is None:
        return []
    asked, obtained = _tile_kernels(tiled[0]), _tile_kernels(tiled[-1])
    deferring = next((step for step in tiled if step.name == "DeferStores" and step.previous), None)
    deferred = [False] * len(asked)
    if deferring and deferring.previous:
        pairs = zip(_tile_kernels(deferring.previous), _tile_kernels(deferring), strict=False)
        deferred = [not structural_equal(before.body, after.body, map_free_vars=True) for before, after in pairs]
    threads = [_extent(axis) for axis in _axes(lowered) if axis.tag == "threadIdx.x"]
    return [
        [*_stages(wish, got), *_about_the_grid(wish, got, count, defers)]
        for wish, got, count, defers in zip(asked, obtained, threads, deferred, strict=False)
    ]


def _attributes(step: Step) -> list[tirx.AttrStmt]:
    functions = sorted(step.module.functions.items(), key=lambda item: item[0].name_hint)
    return [stmt for _, func in functions for stmt in find(func.body, tirx.AttrStmt)]


def _tile_kernels(step: Step) -> list[TileKernel]:
    return [kernel for stmt in _attributes(step) if (kernel := TileKernel.match(stmt))]


def _axes(step: Step) -> list[Axis]:
    return [axis for stmt in _attributes(step) if (axis := Axis.match(stmt))]


def _extent(axis: Axis) -> int:
    return constant(axis.extent) or 1


def _stages(asked: TileKernel, obtained: TileKernel) -> Iterator[Request]:
    allocations = find(obtained.body, tirx.AllocBuffer)
    slots = {stmt.buffer.name: int(stmt.annotations.get(keys.SLOTS, 1)) for stmt in allocations}
    for loop in find(asked.body, tirx.For):
        if keys.STAGES not in loop.annotations:
            continue
        stages = int(loop.annotations[keys.STAGES])
        stored = dict.fromkeys(s.buffer.name for s in find(loop.body, tirx.BufferStore) if is_shared(s.buffer))
        # An output that overwrites an input's tile is gone.
        tiles = [name for name in stored if name in slots]
        fewest = min((slots[name] for name in tiles), default=1)
        yield Request(f"slots of {', '.join(tiles) or loop.loop_var.name}", str(stages), str(fewest), fewest >= stages)


def _about_the_grid(asked: TileKernel, obtained: TileKernel, threads: int, deferred: bool) -> Iterator[Request]:
    def values(key: str) -> list[int]:
        return [value for name, value in asked.requests.items() if name.startswith(key)]

    def yes_or_no(what: str, met: bool) -> Request:
        return Request(what, "yes", "yes" if met else "no", met)

    attributes = find(obtained.stmt(), tirx.AttrStmt)
    if values(keys.PERSISTENT):
        yield yes_or_no("persistent CTAs", any(stmt.attr_key == keys.TILE for stmt in attributes))
    if (ctas := math.prod(values(keys.CLUSTER))) > 1:
        joined = math.prod(_extent(axis) for axis in obtained.grid if axis.tag.startswith("cluster"))
        yield Request("CTAs in a cluster", str(ctas), str(joined), joined == ctas)
    roles = {str(stmt.node) for stmt in attributes if stmt.attr_key == keys.ROLE}
    teams = obtained.requests.get(keys.TEAMS, 1)
    for asked_teams in values(keys.SPECIALIZE):
        yield yes_or_no("warps of their own for loads", len(roles) > 1)
        if asked_teams > 1:
            yield Request("teams that take turns", str(asked_teams), str(teams), teams == asked_teams)
    for count in values(keys.WARPGROUPS):
        computing = (threads // WARPGROUP_THREADS - (len(roles) > 1)) // teams
        yield Request("warpgroups on a tile", str(count), str(computing), computing == count)
    if values(keys.DEFER_STORES):
        yield yes_or_no("stores deferred to the next tile", deferred)
