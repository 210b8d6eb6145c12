"""A small physical model of how long a tiled product takes.

A CTA's step through one K tile is held up by the slowest of three things: the tensor cores, the delivery of its
operands from L2, and a ring too shallow to cover their latency. Tiles run in waves, each ending in an epilogue that
idles the tensor cores unless a second team hides it. DRAM bounds the whole. The model ranks choices; it leaves out
clock throttling and the order in which a partial wave finishes, so its times are only a guide.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tirlower import hardware
from tirlower.schedules.problem import Choice, Problem, accumulator_registers


@dataclass(frozen=True)
class Machine:
    """Every constant of the model, for an H100 SXM. Rates are per cycle."""

    cycles_per_microsecond: float = 1700.0
    launch_cycles: float = 7000.0  # from the call to the first operand tile
    cluster_launch_cycles: float = 600.0  # the cluster barriers at entry and exit
    resident_ctas: tuple[tuple[int, int], ...] = ((1, hardware.SM_COUNT), (2, hardware.SM_COUNT), (4, 120), (8, 120))

    mma_cycles_per_column: float = 0.5  # of one m64 instruction
    shared_bytes: float = 128.0  # read by the tensor cores of one SM
    shared_traffic_cost: float = 0.08  # the share of operand-read time that is not hidden behind the multiply
    step_cycles: float = 12.0  # the wait and release of each K tile
    lone_step_cycles: float = 40.0  # the same, when no other warpgroup fills the gap
    roomy_registers: tuple[int, ...] = (192, 192, 96)  # accumulators that leave room for the rest, by warpgroups
    crowding_cost: float = 1.06  # with more than that, addresses are recomputed or spilled
    promotion_cycles: float = 1.1  # for each accumulator register
    promotion_latency_cycles: float = 130.0  # draining the tensor cores before each promotion
    promotion_exposure: float = 0.2  # the share of a promotion that another warpgroup does not hide

    sm_bytes: float = 64.0  # into one SM
    l2_bytes: float = 7000.0  # to all SMs; it counts on neighbours' requests for one line being merged
    l2_capacity: float = 24e6  # what stays resident, given that each half of L2 keeps its own copy
    dram_bytes: float = 1600.0
    load_latency_cycles: float = 1600.0
    cluster_step_cost: float = 0.01  # peers wait for one another; for each doubling of the cluster
    narrow_box_cost: float = 1.3  # a transposed tile whose rows are under 128 bytes
    unspecialized_cost: float = 1.15

    tile_cycles: float = 450.0  # draining the last multiply, and finding the next tile
    chunk_cycles: float = 70.0  # the barriers round one staged chunk
    store_bytes: float = 110.0  # from registers to shared memory, and the reverse
    narrow_store_cost: float = 1.5  # a staging tile whose rows are no multiple of 128 bytes
    store_drain_bytes: float = 32.0  # from one SM to L2
    epilogue_lanes: float = 128.0  # operations in a cycle
    ping_pong_exposure: float = 0.1  # the share of a hidden epilogue that still slows the other team

    overlap: float = 8.0  # the p of the p-norm that joins two limits: higher is closer to their maximum


H100 = Machine()


class Estimate(NamedTuple):
    microseconds: float
    tiles: int
    ctas: int
    waves: int
    mma_cycles: float  # these three are the limits on one step through K
    load_cycles: float
    latency_cycles: float
    exposed_cycles: float  # of each tile's epilogue
    dram_bytes: float
    dram_microseconds: float


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def estimate(problem: Problem, choice: Choice, machine: Machine = H100) -> Estimate:
    cluster = choice.cluster_m * choice.cluster_n
    tiles_m, tiles_n = ceil_div(problem.m, choice.tile_m), ceil_div(problem.n, choice.tile_n)
    slots = problem.batches * ceil_div(tiles_m, choice.cluster_m) * ceil_div(tiles_n, choice.cluster_n) * cluster
    ctas = min(slots, dict(machine.resident_ctas)[cluster])
    waves = ceil_div(slots, ctas)

    mma = _mma_cycles(problem, choice, machine) * (1 + machine.cluster_step_cost * (cluster.bit_length() - 1))
    load = _load_cycles(problem, choice, machine, slots / waves)
    latency = machine.load_latency_cycles / max(choice.stages - 1.5, 0.5)  # one slot is being read, one released
    main_loop = ceil_div(problem.k, choice.tile_k) * _join(machine, mma, load, latency)

    epilogue, drain = _epilogue_cycles(problem, choice, machine)
    exposed = epilogue
    if choice.ping_pong:
        exposed = max(epilogue * machine.ping_pong_exposure, (epilogue - main_loop) / 2)
    if not choice.persistent:
        exposed += machine.load_latency_cycles + drain
    busy = waves * main_loop + (waves - 1) * exposed

    traffic = dram_bytes(problem, choice, machine)
    dram = traffic / machine.dram_bytes
    launch = machine.launch_cycles + (machine.cluster_launch_cycles if cluster > 1 else 0)
    cycles = launch + _join(machine, busy, dram) + epilogue + drain
    tiles, rate = problem.batches * tiles_m * tiles_n, machine.cycles_per_microsecond
    return Estimate(cycles / rate, tiles, ctas, waves, mma, load, latency, exposed, traffic, dram / rate)


def dram_bytes(problem: Problem, choice: Choice, machine: Machine = H100) -> float:
    """A band keeps one operand's strip in L2, if it fits, and streams the other operand past it."""
    sides = [(problem.m, choice.tile_m), (problem.n, choice.tile_n)]
    (kept, kept_tile), (streamed, streamed_tile) = sides if choice.band_axis == "m" else sides[::-1]
    row_bytes = problem.k * problem.operand_bytes
    tiles_along = ceil_div(kept, kept_tile)
    band = min(choice.band, tiles_along)
    strip = min(band * kept_tile, kept) * row_bytes
    wave = min(ceil_div(hardware.SM_COUNT, band) * streamed_tile, streamed) * row_bytes
    waves_in_band = max(1.0, band * ceil_div(streamed, streamed_tile) / hardware.SM_COUNT)
    kept_reads = 1 + (waves_in_band - 1) * _miss_rate(strip + wave, machine)
    streamed_reads = 1 + (ceil_div(tiles_along, band) - 1) * _miss_rate(strip + streamed * row_bytes, machine)
    epilogue = problem.m * problem.n * (sum(problem.outputs) + sum(problem.inputs))
    return problem.batches * ((kept * kept_reads + streamed * streamed_reads) * row_bytes + epilogue)


def _miss_rate(footprint: float, machine: Machine) -> float:
    return min(max(footprint / machine.l2_capacity - 1, 0.0), 1.0)


def _join(machine: Machine, *limits: float) -> float:
    return float(sum(limit**machine.overlap for limit in limits) ** (1 / machine.overlap))


def _mma_cycles(problem: Problem, choice: Choice, machine: Machine) -> float:
    instructions = choice.tile_m // hardware.MMA_ROWS * choice.tile_k * problem.operand_bytes / hardware.MMA_DEPTH_BYTES
    reading = (hardware.MMA_ROWS + choice.tile_n) * hardware.MMA_DEPTH_BYTES / machine.shared_bytes
    multiplying = choice.tile_n * machine.mma_cycles_per_column
    cycles = instructions * (max(multiplying, reading) + machine.shared_traffic_cost * reading)
    alone = choice.warpgroups == 1
    cycles += machine.lone_step_cycles if alone else machine.step_cycles
    if choice.promote:
        registers = choice.tile_m * choice.tile_n / (choice.warpgroups * hardware.WARPGROUP_THREADS)
        promotion = registers * machine.promotion_cycles + machine.promotion_latency_cycles
        hidden = cycles + promotion * machine.promotion_exposure
        cycles = max(hidden, cycles / choice.warpgroups + promotion)
    if accumulator_registers(choice) > machine.roomy_registers[choice.warpgroups - 1]:
        cycles *= machine.crowding_cost
    return cycles if choice.specialize else cycles * machine.unspecialized_cost


def _load_cycles(problem: Problem, choice: Choice, machine: Machine, active_ctas: float) -> float:
    row_bytes = choice.tile_k * problem.operand_bytes
    # Rows past a tensor's edge are zeros that cost no traffic. Rows past a group's edge are real.
    a = row_bytes * (choice.tile_m if problem.grouped else min(choice.tile_m, problem.m))
    b = row_bytes * float(min(choice.tile_n, problem.n))
    if problem.b_transposed and choice.tile_n * problem.operand_bytes % max(hardware.SWIZZLE_SPANS):
        b *= machine.narrow_box_cost
    from_l2 = a / choice.cluster_n + b / choice.cluster_m
    return max((a + b) / machine.sm_bytes, from_l2 * active_ctas / machine.l2_bytes)


def _epilogue_cycles(problem: Problem, choice: Choice, machine: Machine) -> tuple[float, float]:
    """How long the epilogue holds its warpgroups, and how long its last stores take after that."""
    elements, chunks = choice.tile_m * choice.tile_n, choice.tile_n // choice.store_columns
    moving = elements * (sum(problem.outputs) + sum(problem.inputs)) / machine.store_bytes
    if any(choice.store_columns * size % max(hardware.SWIZZLE_SPANS) for size in problem.outputs):
        moving *= machine.narrow_store_cost
    computing = elements * problem.epilogue_operations / machine.epilogue_lanes
    draining = elements * sum(problem.outputs) / machine.store_drain_bytes
    # Chunks beyond the slots wait for an earlier store to leave, and then for their own input to arrive.
    late = max(chunks - choice.store_slots, 0)
    working, waiting = moving + computing, draining * late / chunks
    held = max(working, waiting) if choice.store_slots > 1 else working + waiting
    if problem.inputs:
        held += ceil_div(late, choice.store_slots) * machine.load_latency_cycles
    return machine.tile_cycles + chunks * machine.chunk_cycles + held, draining - waiting
