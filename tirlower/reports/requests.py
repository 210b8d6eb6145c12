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
    """For each launch, by function name and then in program order. Empty unless the trace passes LowerTiles."""
    changed = [step for step in trace.steps if step.changed]
    tiled = [step for step in changed if any(map(TileKernel.match, _launches(step)))]
    if not tiled or tiled[-1] is changed[-1]:
        return []
    lowered = changed[changed.index(tiled[-1]) + 1]
    # Until blocks have become loops, a launch without tiles is not an attribute, so only tile kernels are counted.
    asked, deferred = iter(_tile_kernels(tiled[0])), iter(_deferred(tiled))
    found: list[list[Request]] = []
    for before, after in zip(_launches(tiled[-1]), _launches(lowered), strict=False):
        got = TileKernel.match(before)
        if got is None or (wish := next(asked, None)) is None:
            found.append([])
            continue
        axes = filter(None, map(Axis.match, find(after, tirx.AttrStmt)))
        threads = next((_extent(axis) for axis in axes if axis.tag == "threadIdx.x"), 0)
        found.append([*_stages(wish, got), *_about_the_grid(wish, got, threads, next(deferred, False))])
    return found


def _launches(step: Step) -> list[tirx.Stmt]:
    found: list[tirx.Stmt] = []
    inner: set[tirx.Stmt] = set()
    for _, func in sorted(step.module.functions.items(), key=lambda item: item[0].name_hint):
        for stmt in find(func.body, tirx.AttrStmt):
            if stmt not in inner and (stmt.attr_key == keys.GRID or Axis.match(stmt)):
                found.append(stmt)
                inner.update(find(stmt.body, tirx.AttrStmt))
    return found


def _tile_kernels(step: Step) -> list[TileKernel]:
    return list(filter(None, map(TileKernel.match, _launches(step))))


def _deferred(tiled: list[Step]) -> list[bool]:
    """Deferred stores leave no mark but the change itself."""
    for step in tiled:
        if step.name == "DeferStores" and step.previous:
            pairs = zip(_tile_kernels(step.previous), _tile_kernels(step), strict=False)
            return [not structural_equal(before.body, after.body, map_free_vars=True) for before, after in pairs]
    return []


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
