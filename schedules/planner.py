"""Fill in a Config: list what the hardware allows, and rank it by the model in planner_model."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tirlower import hardware
from tirlower.errors import ScheduleError
from tirlower.ir.remarks import Remark
from tirlower.schedules.config import Config
from tirlower.schedules.planner_model import H100, Estimate, Machine, dram_bytes, estimate
from tirlower.schedules.problem import Choice, Problem, objection, stage_bytes, stages_that_fit, staging_bytes

_TILE_HEIGHTS = (128, 64, 256, 192)
_TILE_WIDTHS = (*range(256, 128, -16), *range(128, 8, -8))
_CLUSTER_SIDES = (1, 2, 4, 8)
_BANDS = (16, 8, 32, 4)
_MAX_STAGES = 12
_MAX_CHUNKS = 8  # the epilogue's code is written out once for each
_FINALISTS = 12  # tiles for which every staging, cluster and band is tried

_ROW_SAMPLES = (16, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_MAX_VARIANTS = 4
_VARIANT_PRICE = 0.02  # another kernel must save this much, summed over the samples, to be worth its build


@dataclass(frozen=True)
class Plan:
    """A complete Config, with the model's view of it."""

    problem: Problem
    choice: Choice
    estimate: Estimate
    remarks: tuple[Remark, ...] = ()

    @property
    def config(self) -> Config:
        return self.choice.config()

    @property
    def reasons(self) -> list[str]:
        problem, choice, cost = self.problem, self.choice, self.estimate
        limits = {
            "the tensor cores": cost.mma_cycles,
            "loads from L2": cost.load_cycles,
            "load latency": cost.latency_cycles,
        }
        ring = choice.stages * stage_bytes(problem, choice)
        return [
            f"about {cost.microseconds:.1f} us for {problem.batches} x ({problem.m}, {problem.n}, {problem.k})",
            f"{cost.tiles} tiles take {cost.waves} wave(s) of {cost.ctas} CTAs, "
            f"which keeps {cost.tiles / (cost.waves * hardware.SM_COUNT):.0%} of the SMs busy",
            f"a K tile waits for {max(limits, key=limits.__getitem__)}: "
            + ", ".join(f"{cycles:.0f} cycles for {limit}" for limit, cycles in limits.items()),
            f"{cost.exposed_cycles:.0f} cycles of each epilogue are exposed",
            f"DRAM moves {cost.dram_bytes / 1e6:.1f} MB, in {cost.dram_microseconds:.1f} us",
            f"shared memory holds {ring:,} bytes of operands and {staging_bytes(problem, choice):,} for the epilogue",
        ]

    def __str__(self) -> str:
        return "\n  ".join([str(self.config), *self.reasons])


@functools.lru_cache(maxsize=256)
def rank(problem: Problem, config: Config, machine: Machine = H100) -> tuple[Plan, ...]:
    """The best ways to complete `config`, fastest first: one for each tile and cluster that is in the running."""
    wanted, remarks = _attainable(problem, config)

    def time(choice: Choice) -> float:
        return estimate(problem, choice, machine).microseconds

    def rough_time(tile: Choice) -> float:
        sketch = next(_stagings(problem, tile, wanted))._replace(band=_BANDS[0])
        return min(map(time, _clusters(problem, sketch, wanted, largest=2)))

    choices = []
    for tile in sorted(_tiles(problem, config, wanted), key=rough_time)[:_FINALISTS]:
        banded = min(_bands(problem, tile, wanted), key=lambda choice: dram_bytes(problem, choice, machine))
        staged = min(_stagings(problem, banded, wanted), key=time)
        choices += _clusters(problem, staged, wanted, largest=hardware.MAX_CLUSTER_CTAS)
    plans = [
        Plan(problem, choice, estimate(problem, choice, machine), remarks + _stage_remarks(choice, wanted))
        for choice in choices
    ]
    return tuple(sorted(plans, key=lambda plan: (len(plan.remarks), plan.estimate.microseconds)))


def plan_row_ranges(problem: Problem, machine: Machine = H100) -> list[tuple[int | None, Plan]]:
    """For an M that is unknown: a few plans, each with the most rows that it serves. The last serves the rest."""
    samples = [dataclasses.replace(problem, m=rows) for rows in _ROW_SAMPLES]
    rankings = [rank(sample, Config(), machine) for sample in samples]
    plans = [plan for ranking in rankings for plan in ranking[:4]]
    regrets = [
        [
            estimate(sample, plan.choice, machine).microseconds / ranking[0].estimate.microseconds - 1
            for sample, ranking in zip(samples, rankings, strict=True)
        ]
        for plan in plans
    ]

    @functools.cache
    def best(first: int, end: int) -> tuple[float, int]:
        return min((sum(regret[first:end]), index) for index, regret in enumerate(regrets))

    splits = [
        list(itertools.pairwise((0, *cuts, len(samples))))
        for count in range(_MAX_VARIANTS)
        for cuts in itertools.combinations(range(1, len(samples)), count)
    ]
    spans = min(splits, key=lambda split: sum(best(*span)[0] + _VARIANT_PRICE for span in split))
    return [(_ROW_SAMPLES[end - 1] if end < len(samples) else None, plans[best(first, end)[1]]) for first, end in spans]


def _attainable(problem: Problem, config: Config) -> tuple[dict[str, Any], tuple[Remark, ...]]:
    """The fields that were asked for, less what a grouped product cannot have."""
    wanted, remarks = config.chosen(), []
    if problem.grouped and wanted.get("cluster_m", 1) > 1:
        what, why = f"cluster_m={wanted['cluster_m']} became 1", "tiles above one another may be in different groups"
        remarks.append(Remark("planner", what, why, "Use cluster_n, which shares A's tile"))
    if problem.grouped and wanted.get("band_axis") == "n":
        why = "a grouped product finds its live tiles along M"
        remarks.append(Remark("planner", "band_axis=n became m", why, "Leave band_axis out"))
    return wanted | ({"cluster_m": 1, "band_axis": "m"} if problem.grouped else {}), tuple(remarks)


def _stage_remarks(choice: Choice, wanted: dict[str, Any]) -> tuple[Remark, ...]:
    if choice.stages >= wanted.get("stages", 0):
        return ()
    what = f"stages={wanted['stages']} became {choice.stages}"
    why = f"no more fit in {hardware.SHARED_MEMORY_BYTES:,} bytes of shared memory"
    return (Remark("planner", what, why, "Ask for fewer stages, a smaller tile or fewer store_columns"),)


def _options(wanted: dict[str, Any], name: str, otherwise: Iterable[Any]) -> Iterable[Any]:
    return (wanted[name],) if name in wanted else otherwise


def _tiles(problem: Problem, config: Config, wanted: dict[str, Any]) -> list[Choice]:
    """Each legal tile and division of labour, with the smallest staging."""
    defaults: dict[str, Any] = {
        "tile_k": max(hardware.SWIZZLE_SPANS) // problem.operand_bytes,
        "promote": problem.operand_bytes == 1,  # the tensor cores keep only about 14 bits of an FP8 sum
        "persistent": True,
        "specialize": True,
    }
    legal, objections = [], []
    for tile_m in _options(wanted, "tile_m", _TILE_HEIGHTS):
        for tile_n, (warpgroups, ping_pong) in itertools.product(_widths(problem, wanted), _teams(tile_m, wanted)):
            fields = {"tile_m": tile_m, "tile_n": tile_n, "warpgroups": warpgroups, "ping_pong": ping_pong}
            fields["promote_columns"] = tile_n
            columns = wanted.get("store_columns", _store_widths(tile_n)[0])
            slots = 2 if ping_pong and problem.inputs and columns < tile_n else 1
            tile = Choice(**defaults | fields | {"store_columns": columns, "store_slots": slots} | wanted)
            if reason := objection(problem, tile):
                objections.append(reason)
            else:
                legal.append(tile)
    if not legal:
        raise ScheduleError(f"The config '{config}' cannot be built: {objections[0]}.")
    return legal


def _widths(problem: Problem, wanted: dict[str, Any]) -> Iterable[int]:
    covering = min((width for width in _TILE_WIDTHS if width >= problem.n and width % 16 == 0), default=256)
    widest = max(covering, wanted.get("store_columns", 0))
    return _options(wanted, "tile_n", [width for width in _TILE_WIDTHS if width <= widest])


def _teams(tile_m: int, wanted: dict[str, Any]) -> list[tuple[int, bool]]:
    """Pairs of warpgroups and ping_pong."""
    counts = [count for count in (2, 3) if tile_m % (count * hardware.MMA_ROWS) == 0][:1] or [1]
    together = [(count, False) for count in _options(wanted, "warpgroups", counts)]
    if "ping_pong" in wanted:
        return [(1, True)] if wanted["ping_pong"] else together
    return together + ([(1, True)] if wanted.get("warpgroups", 1) == 1 else [])


@functools.cache
def _store_widths(tile_n: int) -> list[int]:
    """Narrowest first. Whole swizzled rows of 64 columns are preferred, then 32."""
    for step in (64, 32, 16):
        widths = [width for width in range(step, tile_n + 1, step) if tile_n % width == 0]
        if widths := [width for width in widths if tile_n // width <= _MAX_CHUNKS]:
            return widths
    return [tile_n]


def _stagings(problem: Problem, tile: Choice, wanted: dict[str, Any]) -> Iterator[Choice]:
    """Each way to divide shared memory between the ring and the epilogue. Those that give the stages asked for win."""
    found = []
    for columns in _options(wanted, "store_columns", _store_widths(tile.tile_n)):
        chunks = tile.tile_n // columns
        for slots in _options(wanted, "store_slots", dict.fromkeys((min(2, chunks), chunks, 1))):
            choice = tile._replace(store_columns=columns, store_slots=slots)
            if not objection(problem, choice):
                stages = min(stages_that_fit(problem, choice), wanted.get("stages", _MAX_STAGES))
                found.append(choice._replace(stages=stages))
    enough = min(max(choice.stages for choice in found), wanted.get("stages", 2))
    return (choice for choice in found if choice.stages >= enough)


def _clusters(problem: Problem, tile: Choice, wanted: dict[str, Any], largest: int) -> list[Choice]:
    def sides(name: str, extent: int, side: int, shared_rows: int) -> Iterable[int]:
        splitting = [count for count in _CLUSTER_SIDES if shared_rows % (count * hardware.SWIZZLE_ROWS) == 0]
        return _options(wanted, name, [count for count in splitting if (count - 1) * side < extent])

    a_rows = tile.tile_k if problem.a_transposed else tile.tile_m
    b_rows = tile.tile_k if problem.b_transposed else tile.promote_columns
    largest = max(1 if problem.threaded else largest, tile.cluster_m * tile.cluster_n)
    return [
        tile._replace(cluster_m=along_m, cluster_n=along_n)
        for along_m in sides("cluster_m", problem.m, tile.tile_m, b_rows)
        for along_n in sides("cluster_n", problem.n, tile.tile_n, a_rows)
        if along_m * along_n <= largest
    ]


def _bands(problem: Problem, tile: Choice, wanted: dict[str, Any]) -> Iterator[Choice]:
    for axis, band in itertools.product(_options(wanted, "band_axis", "mn"), _options(wanted, "band", _BANDS)):
        yield tile._replace(band_axis=axis, band=band)
