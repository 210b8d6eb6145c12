"""How much shared memory a tile kernel will need, before it has channels, roles or layouts."""

from itertools import combinations

import networkx as nx
from tvm import tirx

from tirlower.analysis.memory.packing import Block, extent, pack
from tirlower.analysis.tiles.effects import effects_of
from tirlower.hardware import SWIZZLE_ROWS, SWIZZLE_SPANS, TMA_ALIGNMENT, TMA_SHARED_ALIGNMENT
from tirlower.ir.annotations import DEFER_STORES, SPECIALIZE
from tirlower.ir.limits import SLOT_BARRIER_BYTES, tile_bytes
from tirlower.ir.nodes import element_bytes, find, is_shared
from tirlower.ir.rings import slots_of
from tirlower.ir.tile_kernel import TileKernel
from tirlower.ir.tile_ops import TileMma, is_leaf, leaves, loaded_tile, scopes, stored_tile


def shared_bytes(kernel: TileKernel) -> int:
    """The tiles are packed as the merge will pack them, with lifetimes that are no shorter than it will find."""
    steps = [step for step in leaves(kernel.body) if not isinstance(step, tirx.AllocBuffer)]
    teams = kernel.requests.get(SPECIALIZE) or 1
    allocations = {each.buffer: each for each in find(kernel.body, tirx.AllocBuffer) if is_shared(each.buffer)}
    loaded = set(map(loaded_tile, steps))
    is_interleaved = teams > 1 or DEFER_STORES in kernel.requests
    lasting = loaded | (set(map(stored_tile, steps)) if is_interleaved else set())

    lifetimes = {}
    for tile, allocation in allocations.items():
        lifetime = set(range(len(steps))) if tile in lasting else _lifetime(allocation, kernel.body, steps)
        lifetimes[_block(allocation, 1 if tile in loaded else teams)] = lifetime
    conflicts = nx.Graph(pair for pair in combinations(lifetimes, 2) if lifetimes[pair[0]] & lifetimes[pair[1]])
    conflicts.add_nodes_from(lifetimes)
    barriers = sum(
        _barriers([allocations[tile] for tile in map(loaded_tile, scope) if tile is not None], scope, teams)
        for scope in scopes(kernel.body)
    )
    return extent(pack(list(lifetimes), conflicts)) + barriers


def _barriers(loaded: list[tirx.AllocBuffer], scope: list[tirx.Stmt], teams: int) -> int:
    """At most a channel for each product and each number of slots. Teams have a pair of their own at each."""
    slots = sorted((slots_of(allocation) or 1 for allocation in loaded), reverse=True)
    channels = slots[: len(set(slots)) * max(len(TileMma.find(scope)), 1)]
    return SLOT_BARRIER_BYTES * sum(count + (teams > 1) for count in channels)


def _lifetime(allocation: tirx.AllocBuffer, body: tirx.Stmt, steps: list[tirx.Stmt]) -> set[int]:
    """From its first use to its last, and all through any loop that could carry it to the next trip.

    The merge cannot see that stores from registers cover a tile, so it takes one that they write to be carried.
    """
    tile = allocation.buffer
    users = {step for step in steps if tile in effects_of(step).touches}
    first = next((step for step in steps if step in users), None)
    for loop in (loop for loop in find(body, (tirx.For, tirx.While)) if not is_leaf(loop)):
        if users & set(inside := leaves(loop)):
            starts_afresh = allocation in inside and tile in effects_of(first).overwrites - effects_of(first).reads
            starts_afresh &= not any(map(_is_in_registers, effects_of(first).reads))
            is_pipelined = isinstance(loop, tirx.For) and any(map(TileMma.match, next(scopes(loop.body))))
            users |= set() if starts_afresh and not is_pipelined else set(inside)
    places = [at for at, step in enumerate(steps) if step in users]
    is_operand = any(mma.a.source.same_as(tile) or mma.b.source.same_as(tile) for mma in TileMma.find(body))
    return set(range(places[0], len(steps) if is_operand else places[-1] + 1)) if places else set()


def _is_in_registers(var: tirx.Var) -> bool:
    return tirx.is_buffer_var(var) and var.scope() == "local" and len(var.shape) == 2


def _block(allocation: tirx.AllocBuffer, copies: int) -> Block:
    slots, size = slots_of(allocation), element_bytes(allocation.buffer)
    shape = [int(side) for side in allocation.buffer.shape][slots is not None :]
    spans = [span for span in SWIZZLE_SPANS if len(shape) == 2 and shape[1] * size % span == 0]
    alignment = spans[0] * SWIZZLE_ROWS if spans else TMA_SHARED_ALIGNMENT if len(shape) == 2 else TMA_ALIGNMENT
    return Block(copies * (slots or 1) * tile_bytes(shape, size), alignment)
