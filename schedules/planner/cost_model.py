"""A small physical model of how long a tiled product takes in service: back to back, on a hot card, with cold weights.

A CTA's step through one K tile is held up by the slowest of three things: the tensor cores, the delivery of its
operands, and a ring too shallow to cover their latency. Tiles run in waves, each ending in an epilogue that idles the
tensor cores unless it is deferred or a second team hides it. DRAM bounds the whole. A cycle is one of the SMs, whose
clock falls as the work gets heavier. `python -m benchmarks.calibrate` fits the constants.

The fields of a Choice, and a Problem's rows and batches, may be arrays: one call then prices thousands of cases.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import maximum, minimum, where

from tirlower import hardware
from tirlower.schedules.planner.problem import Choice, Problem, scale_runs

Number = Any  # or an array of them


@dataclass(frozen=True)
class Machine:
    """Every constant of the model, for an H100 SXM. An H200 differs only in `dram_bytes`. Rates are per cycle."""

    megahertz: float = 1310.0  # at the power limit
    light_clock_gain: float = 0.422  # how much faster the clock runs when the tensor cores are idle
    light_clock_knee: float = 5.25  # that gain falls with their load, raised to this exponent
    energy_cost: float = 0.22  # a card at its limit slows with shared memory's traffic, raised to this exponent
    usual_traffic: float = 88.0  # the traffic of a 128 x 256 tile

    launch_cycles: float = 3910.0  # from the end of the kernel before to the first operand tile
    walk_cycles: float = 853.0  # setting a persistent loop up
    relaunch_cycles: float = 2390.0  # between two CTAs of a grid on one SM
    cluster_launch_cycles: float = 200.0  # for each doubling of the cluster
    second_kernel_cycles: float = 1790.0  # adding the parts of a split K
    second_kernel_bytes: float = 877.0

    mma_cycles_per_column: float = 0.5  # of one m64 instruction
    operand_read_bytes: float = 120.0  # by the tensor cores of one SM
    step_cycles: float = 3.0  # the wait and release of each K tile
    promoted_step_cycles: float = 106.0  # the same, with its scales, where nothing is left in flight
    scale_run_cycles: float = 7.39  # for each run of a tile's columns that has a block scale of its own
    fp8_pace: float = 0.87  # of a step, against the same bytes of 16-bit operands
    shared_promotion_pace: float = 1.07  # of a promoted step, in a loop of unknown length or with stores in it
    stream_k_pace: float = 1.012  # of any step under stream-K, which leaves no SM idle to give its power up
    swapped_pace: float = 1.004  # settles a tie in favour of the plain layout
    least_step_cycles: float = 277.0  # the latency of a K tile's chain of instructions
    promotion_cycles: float = 0.257  # for each accumulator register
    promotion_latency_cycles: float = 119.0  # draining the tensor cores before each promotion
    promotion_exposure: float = 0.633  # the share of a promotion that another warpgroup does not hide

    row_cycles: float = 0.588  # for one SM's TMA unit to ask for a row of a box
    l2_rows: float = 64.9  # that L2 serves to all SMs
    sm_bytes: float = 109.0  # into one SM, multicast included
    common_row_cost: float = 0.399  # of a row of A, for which many SMs ask at the same moment
    skewed_row_cost: float = 0.7  # ... or at different moments, under stream-K
    stored_row_cost: float = 0.5  # of a row of the output, which takes L2's time too
    pitch_16_cost: float = 1.45  # extra, of a row that starts on an odd multiple of 16 bytes, and so on
    pitch_32_cost: float = 0.398
    pitch_64_cost: float = 0.63
    narrow_row_cost: float = 0.618  # of a row of 64 or 32 bytes
    absent_row_cycles: float = 0.163  # for TMA to fill a row past the tensor's edge with zeros
    busy_absent_row_cycles: float = 9.1  # more, if every SM is loading
    multicast_absent_cost: float = 0.282  # extra, of such a row, for each doubling of the CTAs that get it
    absent_exposure: float = 0.04  # the share of a multicast's filling that waiting for DRAM does not hide
    absent_sharing: float = 0.779  # 1 if the tiles inside the tensor bear that cost equally, 0 if they bear none
    load_latency_cycles: float = 1370.0
    cluster_step_cost: float = 0.006  # peers wait for one another; for each doubling of the cluster

    dram_bytes: float = 3.2e6  # in a microsecond
    uneven_pairs_cost: float = 0.216  # SMs are paired; if only some pairs have two CTAs, those finish late
    l2_capacity: float = 18.5e6  # what stays resident, given that each half of L2 keeps its own copy
    eviction_cost: float = 0.197  # of each byte that pushes an older, perhaps dirty, line out of L2
    scattered_readers_cost: float = 0.339  # of an operand whose readers are not neighbours
    shared_readers_cost: float = 0.173  # ... and of one that has several readers at all
    shared_sector_cost: float = 0.033  # extra, of an output whose tiles meet inside 64 bytes
    streaming_bytes: float = 172e3  # from DRAM into one SM, in a microsecond
    crowding: float = 0.345  # that falls with a cluster's size, raised to this exponent: its SMs share their links
    common_streams: float = 0.159  # 1 if CTAs that read the same weights keep no more in flight than one does
    early_eviction_cost: float = 0.15  # of an operand that L2 may drop before the last CTA has read it
    skewed_eviction_cost: float = 0.304  # ... for each CTA that comes to it later, under stream-K

    tile_cycles: float = 150.0  # draining the last multiply, and finding the next tile
    chunk_cycles: float = 194.0  # the barriers round one staged chunk
    store_bytes: float = 92.8  # from registers to shared memory, and the reverse
    store_drain_bytes: float = 58.9  # from one SM to L2
    narrow_store_cost: float = 2.36  # extra, if a stored row is no multiple of 64 bytes
    epilogue_lanes: float = 200.0  # operations in a cycle
    deferring_cycles: float = 300.0  # setting the held registers up, and going round the last tile once more
    deferred_exposure: float = 0.151  # the share of a deferred store that still slows the main loop
    swapped_deferred_exposure: float = 0.746  # ... of one that transposes too
    turn_cycles: float = 150.0  # handing the tensor cores to the other team
    ping_pong_exposure: float = 0.034  # the share of a hidden epilogue that still slows the other team
    arithmetic_exposure: float = 0.4  # ... and of its arithmetic beyond the cast, which takes issue slots and power

    combine_cycles: float = 2810.0  # counting a shared tile's parts in
    spill_bytes: float = 135.0  # of a part, from one SM to L2
    all_spill_bytes: float = 2260.0  # ... and from all of them
    gather_bytes: float = 61.6  # ... and back
    skew_cost: float = 0.511  # of the operands of shared tiles, which are read again a few steps later
    stray_cost: float = 1.0  # of the loads of a part that is level with no other along K

    overlap: float = 7.24  # the p of the p-norm that joins two limits: higher is closer to their maximum

    @staticmethod
    def resident(cluster: Number) -> Number:
        """Clusters do not straddle the GPU's groups of 16 or 18 SMs."""
        return where(cluster <= 2, hardware.SM_COUNT, 120)


H100 = Machine()
_UNSPECIALIZED_COST = 1.5
_THREADED_ROW_COST = 12.0
_SUM_BYTES = 4


class Estimate(NamedTuple):
    microseconds: float
    tiles: int
    ctas: int
    waves: float  # whole, unless the last are shared along K
    mma_cycles: float  # these three are the limits on one step through K
    load_cycles: float
    latency_cycles: float
    exposed_cycles: float  # of each tile's epilogue
    dram_bytes: float
    dram_microseconds: float


def tile_counts(problem: Problem, choice: Choice) -> tuple[Number, Number]:
    """Aligned groups lie end to end, so their mean height need not be whole tiles."""
    down = problem.m / choice.tile_m
    is_mean = (problem.row_alignment > 0) & (problem.m > problem.row_alignment)
    return where(is_mean, down, np.ceil(down)), np.ceil(problem.n / choice.tile_n)


class _Work:
    """What the tiled kernel computes, and how its CTAs divide that."""

    def __init__(self, problem: Problem, choice: Choice, machine: Machine) -> None:
        # For a second kernel to add, the parts of K are a longer batch of plain float32 sums.
        parts = where(choice.stream_k, 1, choice.split_k)
        self.is_split = parts > 1
        self.batches, self.steps = problem.batches * parts, np.ceil(problem.k / (parts * choice.tile_k))
        self.output_bytes = where(self.is_split, _SUM_BYTES, sum(problem.outputs))
        self.input_bytes = where(self.is_split, 0, sum(problem.inputs))
        self.operations = where(self.is_split, 1, problem.epilogue_operations)
        self.row_bytes = minimum(self.steps * choice.tile_k, problem.k) * problem.operand_bytes

        self.cluster = choice.cluster_m * choice.cluster_n
        self.tiles_m, self.tiles_n = tile_counts(problem, choice)
        down = where(choice.cluster_m > 1, np.ceil(self.tiles_m / choice.cluster_m), self.tiles_m)
        units = np.ceil(self.batches * down - 1e-6) * np.ceil(self.tiles_n / choice.cluster_n)
        most = machine.resident(self.cluster) // self.cluster
        whole_waves = np.ceil(units / most)
        sharers = minimum(most, units * minimum(choice.split_k, self.steps))
        workers = where(choice.stream_k, sharers, np.ceil(units / whole_waves))
        self.slots, self.ctas = units * self.cluster, workers * self.cluster
        self.waves = where(choice.stream_k, np.ceil(units * self.steps / workers) / self.steps, whole_waves)
        self.active = self.slots / self.waves

        self.shares = choice.stream_k & (units % workers > 0)
        self.is_skewed = self.shares & (workers % units > 0)
        self.parts = where(self.shares, np.ceil(workers / units) + self.is_skewed, 1)
        self.share = minimum(units / workers, 1 + units % workers / workers)  # in tiles
        self.shared_fraction = self.shares * (1 - maximum(units // workers - 1, 0) * workers / units)


def estimate(problem: Problem, choice: Choice, machine: Machine = H100) -> Estimate:
    choice = Choice(*map(np.asarray, choice))  # type: ignore[arg-type]
    work = _Work(problem, choice, machine)
    doublings = np.log2(work.cluster)

    mma = _mma_cycles(problem, choice, machine) * (1 + machine.cluster_step_cost * doublings)
    load = _load_cycles(problem, choice, machine, work)
    latency = machine.load_latency_cycles / maximum(choice.stages - 1.5, 0.5)  # one slot is being read, one released
    heat = _heat(problem, machine)
    mma = mma * (_traffic(problem, choice) / mma / machine.usual_traffic) ** (machine.energy_cost * np.sqrt(heat))
    step = _join(machine, mma, load, latency)
    main_loop = work.steps * step

    computing, storing, drain = _epilogue_cycles(problem, choice, machine, work)
    epilogue = computing + storing
    exposure = where(choice.swap, machine.swapped_deferred_exposure, machine.deferred_exposure)
    deferred = computing + maximum(storing * exposure, storing + drain - main_loop)
    arithmetic = (computing - machine.tile_cycles) * (1 - 1 / maximum(work.operations, 1)) * machine.arithmetic_exposure
    hidden = maximum(
        machine.turn_cycles + epilogue * machine.ping_pong_exposure + arithmetic, (epilogue - main_loop) / 2
    )
    exposed = where(choice.ping_pong, hidden, where(choice.defer_stores, deferred, epilogue))
    exposed = exposed + ~choice.persistent * (machine.relaunch_cycles + drain)
    busy = work.waves * main_loop + (np.ceil(work.waves) - 1) * exposed
    unhidden = 0
    for filling, steps, is_multicast in _absent_rows(problem, choice, machine, work):
        unhidden = unhidden + is_multicast * work.waves * steps * filling * machine.absent_exposure
        busy = busy + work.waves * steps * (_join(machine, mma, load + filling, latency) - step)

    traffic = _dram_bytes(problem, choice, machine, work)
    rate = machine.megahertz * (1 + machine.light_clock_gain * (1 - heat))
    dram = traffic * _dram_pace(choice, machine, work) * rate

    fixed = machine.launch_cycles + choice.persistent * machine.walk_cycles + doublings * machine.cluster_launch_cycles
    fixed = fixed + choice.defer_stores * machine.deferring_cycles + _adding_cycles(problem, choice, machine, work)
    cycles = fixed + unhidden + _join(machine, busy, dram) + epilogue + drain
    tiles = np.ceil(work.batches * work.tiles_m) * work.tiles_n
    return Estimate(cycles / rate, tiles, work.ctas, work.waves, mma, load, latency, exposed, traffic, dram / rate)


def _heat(problem: Problem, machine: Machine) -> Number:
    """From 0, where the tensor cores mostly wait and the clock is at its highest, to 1 at the card's power limit."""
    weights = problem.batches * problem.n * problem.k * problem.operand_bytes
    instructions = weights / hardware.MMA_DEPTH_BYTES * problem.m / hardware.MMA_ROWS / hardware.SM_COUNT
    multiplying = instructions * machine.mma_cycles_per_column
    reading = weights * problem.shares_in_memory[1] / machine.dram_bytes * machine.megahertz
    load = multiplying / (_join(machine, multiplying, reading) + machine.launch_cycles)
    return load**machine.light_clock_knee


def _traffic(problem: Problem, choice: Choice) -> Number:
    """The bytes that a step writes to shared memory, and half of those that it reads, which cost less."""
    read = choice.mma_rows // hardware.MMA_ROWS * (hardware.MMA_ROWS + choice.mma_columns)
    return (choice.tile_m + choice.tile_n + read / 2) * choice.tile_k * problem.operand_bytes


def _dram_pace(choice: Choice, machine: Machine, work: _Work) -> Number:
    """Microseconds a byte. Too few SMs cannot keep DRAM busy, and those that share the weights' tile count as one."""
    sharers = choice.cluster_m * np.clip(work.tiles_m / choice.cluster_m, 1, 4) ** machine.common_streams
    each = machine.streaming_bytes / (sharers * work.cluster**machine.crowding)

    def pace(ctas: Number) -> Number:
        return _join(machine, 1 / machine.dram_bytes, 1 / (ctas * each))

    last_wave = where(choice.stream_k, work.ctas, work.slots - (work.waves - 1) * work.ctas)
    pairs = work.ctas / (hardware.SM_COUNT / 2)
    unevenness = 1 + machine.uneven_pairs_cost * (pairs > 1) * (2 - pairs) ** 4
    return ((work.slots - last_wave) * pace(work.ctas) + last_wave * pace(last_wave)) / work.slots * unevenness


def _adding_cycles(problem: Problem, choice: Choice, machine: Machine, work: _Work) -> Number:
    """Of the parts of K: by a second kernel, or by the last CTA of each shared tile."""
    second = (
        machine.second_kernel_cycles + _SUM_BYTES * work.batches * problem.m * problem.n / machine.second_kernel_bytes
    )
    part = _SUM_BYTES * choice.tile_m * choice.tile_n
    gathered = work.parts - (work.parts == 2)
    combine = (
        machine.combine_cycles
        + part * (1 / machine.spill_bytes + work.ctas / machine.all_spill_bytes)
        + gathered * part / machine.gather_bytes
    )
    return work.is_split * second + work.shares * combine


def _dram_bytes(problem: Problem, choice: Choice, machine: Machine, work: _Work) -> Number:
    """A band keeps one operand's strip in L2, if it fits, and streams the other operand past it."""
    along_m = choice.band_axis == "m"

    def size(rows: Number, evict: Number, readers: Number, is_apart: Number) -> Number:
        nbytes, is_first, is_shared = rows * work.row_bytes, evict == "first", readers > 1
        is_needed_again = is_shared & (work.waves > 1)
        evicting = (
            (~is_first | is_needed_again)
            * machine.eviction_cost
            * minimum(nbytes, 2 * machine.l2_capacity / work.batches)
        )
        late = machine.skewed_eviction_cost * minimum(readers - 1, 8)
        dropped = is_first * (is_needed_again * machine.early_eviction_cost + work.is_skewed * late)
        sharing = is_shared * (machine.shared_readers_cost + is_apart * machine.scattered_readers_cost)
        return nbytes * (1 + sharing + dropped) + evicting

    def oriented(of_a: Number, of_b: Number) -> tuple[Number, Number]:
        return where(along_m, of_a, of_b), where(along_m, of_b, of_a)

    a_share, b_share = problem.shares_in_memory
    a = size(
        problem.m * a_share, choice.evict_a, np.ceil(work.tiles_n / choice.cluster_n), (choice.cluster_m > 1) | along_m
    )
    b = size(
        problem.n * b_share, choice.evict_b, np.ceil(work.tiles_m / choice.cluster_m), (choice.cluster_n > 1) | ~along_m
    )
    (kept, streamed), (tiles_along, tiles_across) = oriented(a, b), oriented(work.tiles_m, work.tiles_n)
    kept_tile, streamed_tile = oriented(choice.tile_m, choice.tile_n)
    band = np.ceil(tiles_along / maximum(np.round(tiles_along / choice.band), 1))
    strip = band * kept_tile * work.row_bytes
    wave = minimum(np.ceil(work.ctas / band), tiles_across) * streamed_tile * work.row_bytes
    kept_reads = 1 + maximum(band * tiles_across / work.ctas - 1, 0) * _miss_rate(strip + wave, machine)
    is_dropped = where(along_m, choice.evict_b, choice.evict_a) == "first"
    misses = maximum(_miss_rate(strip + streamed, machine), is_dropped)
    streamed_reads = 1 + (np.ceil(tiles_along / band) - 1) * misses
    is_ragged = choice.tile_n * work.output_bytes % hardware.SWIZZLE_SPANS[1] > 0
    written = work.output_bytes * (1 + is_ragged * machine.shared_sector_cost)
    epilogue = problem.m * problem.n * (written + work.input_bytes)
    return work.batches * (kept * kept_reads + streamed * streamed_reads + epilogue) + _skew_bytes(
        problem, choice, machine, work
    )


def _skew_bytes(problem: Problem, choice: Choice, machine: Machine, work: _Work) -> Number:
    """Under stream-K, tiles' late steps form a second front, and a share that lies within one tile joins neither."""
    sizes = [rows * work.row_bytes * work.batches * work.shared_fraction for rows in (problem.m, problem.n)]
    rereads = work.tiles_n / choice.cluster_n - 1, work.tiles_m / choice.cluster_m - 1
    lag = _miss_rate(sum(sizes) * np.abs(work.share - np.round(work.share)) + machine.l2_capacity / 2, machine)
    strays = machine.stray_cost * _stray_fraction(work)
    return work.is_skewed * sum(
        size * (machine.skew_cost * lag * np.clip(again, 0, 1) + strays * maximum(again, 0) * _miss_rate(size, machine))
        for size, again in zip(sizes, rereads, strict=True)
    )


def _stray_fraction(work: _Work) -> Number:
    return maximum(1 - work.share, 0)


def _miss_rate(footprint: Number, machine: Machine) -> Number:
    return np.clip(footprint / machine.l2_capacity - 1, 0.0, 1.0)


def _join(machine: Machine, *limits: Number) -> Number:
    return sum(limit**machine.overlap for limit in limits) ** (1 / machine.overlap)


def _mma_cycles(problem: Problem, choice: Choice, machine: Machine) -> Number:
    if problem.computed:
        return problem.computed.step_cycles(choice) * where(choice.specialize, 1, _UNSPECIALIZED_COST)
    width, parts = choice.promote_columns, choice.mma_columns // choice.promote_columns
    depth = choice.tile_k * problem.operand_bytes / hardware.MMA_DEPTH_BYTES
    reading = (hardware.MMA_ROWS + width) * hardware.MMA_DEPTH_BYTES / machine.operand_read_bytes
    cycles = choice.mma_rows // hardware.MMA_ROWS * depth * maximum(width * machine.mma_cycles_per_column, reading)
    registers = choice.mma_rows * width / (choice.warpgroups * hardware.WARPGROUP_THREADS)
    promotion = registers * machine.promotion_cycles + machine.promotion_latency_cycles
    promoted = maximum(cycles + promotion * machine.promotion_exposure, cycles / choice.warpgroups + promotion)
    scales = problem.block_scaled * scale_runs(choice.tile_n) * machine.scale_run_cycles
    step = where(
        choice.promote, parts * promoted + machine.promoted_step_cycles + scales, parts * cycles + machine.step_cycles
    )
    step = step * (machine.fp8_pace if problem.operand_bytes == 1 else 1)
    step = step * where(choice.promote & (choice.stream_k | choice.defer_stores), machine.shared_promotion_pace, 1)
    step = step * where(choice.stream_k, machine.stream_k_pace, 1) * where(choice.swap, machine.swapped_pace, 1)
    return _join(machine, step, machine.least_step_cycles) * where(choice.specialize, 1, _UNSPECIALIZED_COST)


def _load_cycles(problem: Problem, choice: Choice, machine: Machine, work: _Work) -> Number:
    """Of one step: out of L2, and into the SM."""
    line = hardware.CACHE_LINE_BYTES

    def rows(side: Number, transposed: bool, pitch: int) -> Number:
        """How many aligned rows of 128 bytes an operand's tile is worth."""
        height, width = (choice.tile_k, side) if transposed else (side, choice.tile_k)
        width = width * problem.operand_bytes
        span = maximum(np.gcd(width, line), min(hardware.SWIZZLE_SPANS))
        cost = {16: machine.pitch_16_cost, 32: machine.pitch_32_cost, 64: machine.pitch_64_cost}.get(pitch, 0.0)
        cost = (1 + cost * (pitch < span)) * where(span == line, 1.0, machine.narrow_row_cost)
        return height * width / span * cost

    a_share, b_share = problem.shares_in_memory
    a = rows(choice.tile_m, problem.a_transposed, problem.a_pitch) * a_share
    b = rows(choice.tile_n, problem.b_transposed, problem.b_pitch) * b_share
    a = a * where(work.is_skewed, machine.skewed_row_cost, machine.common_row_cost)
    asked = (a / choice.cluster_n + b / choice.cluster_m) * (_THREADED_ROW_COST if problem.threaded else 1)
    moved = choice.tile_m * choice.tile_n * (machine.stored_row_cost * work.output_bytes + work.input_bytes)
    width = where(choice.swap, line, minimum(choice.store_columns * maximum(work.output_bytes, 1), line))
    asked = asked + moved / width / work.steps
    received = (choice.tile_m * a_share + choice.tile_n * b_share) * choice.tile_k * problem.operand_bytes
    return maximum(asked * maximum(machine.row_cycles, work.active / machine.l2_rows), received / machine.sm_bytes)


def _absent_rows(problem: Problem, choice: Choice, machine: Machine, work: _Work) -> Iterator[tuple[Number, ...]]:
    """For each operand: how long rows past its edge hold a step up, how many steps a tile, and if it is multicast."""
    operands = [(problem.n, choice.tile_n, choice.cluster_m, work.tiles_n, problem.b_transposed)]
    if not problem.grouped:  # the rows past a group's edge are real
        operands.append((problem.m, choice.tile_m, choice.cluster_n, work.tiles_m, problem.a_transposed))
    each = machine.absent_row_cycles + machine.busy_absent_row_cycles * work.active / hardware.SM_COUNT
    lines = choice.tile_k * problem.operand_bytes / hardware.CACHE_LINE_BYTES
    for extent, side, peers, tiles, transposed in operands:
        absent = minimum(-extent % side, side / peers) * lines / tiles**machine.absent_sharing
        filling = absent * each * (1 + np.log2(peers) * machine.multicast_absent_cost)
        yield filling, _steps_that_fill(choice, work, (peers == 1) & (not transposed)), peers > 1


def _steps_that_fill(choice: Choice, work: _Work, keeps_zeros: Number) -> Number:
    return where(keeps_zeros, minimum(choice.stages, work.steps), work.steps)


def _epilogue_cycles(problem: Problem, choice: Choice, machine: Machine, work: _Work) -> tuple[Number, Number, Number]:
    """How long the epilogue computes, how long its stores hold it, and how long the last of them take after that."""
    elements = choice.tile_m * choice.tile_n // problem.sections
    chunks = choice.mma_columns // problem.sections // choice.store_columns
    computing = machine.tile_cycles + elements * work.operations / machine.epilogue_lanes
    moving = elements * (work.output_bytes + work.input_bytes) / machine.store_bytes
    is_narrow = ~choice.swap & (choice.store_columns * work.output_bytes % hardware.SWIZZLE_SPANS[1] > 0)
    draining = (
        minimum(choice.tile_m, problem.m) * (elements // choice.tile_m) * work.output_bytes / machine.store_drain_bytes
    )
    draining = draining * (1 + is_narrow * machine.narrow_store_cost)
    # Chunks beyond the slots wait for an earlier store to leave, and then for their own input to arrive.
    late = maximum(chunks - choice.store_slots, 0)
    waiting = draining * late / chunks
    held = where(choice.store_slots > 1, maximum(moving, waiting), moving + waiting)
    fetches = ((work.input_bytes > 0) & ~choice.defer_stores) * np.ceil(late / choice.store_slots)
    return computing, chunks * machine.chunk_cycles + held + fetches * machine.load_latency_cycles, draining - waiting
