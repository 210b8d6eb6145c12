"""Loads, stores and atomics through pointers."""

import operator
from collections.abc import Callable

import numpy as np

from tirlower.simulator import memory
from tirlower.simulator.barriers import Fences
from tirlower.simulator.clocks import ATOMIC, merge
from tirlower.simulator.instructions.arithmetic import ptx_type
from tirlower.simulator.instructions.table import Call, instruction
from tirlower.simulator.memory import REGION_SHIFT, Memory
from tirlower.simulator.reports import Site
from tirlower.simulator.shadow import Access
from tirlower.simulator.threads import Closure, Group
from tirlower.simulator.values import ADDRESS, Value, select, spread, stack, unstack

_ACQUIRING, _RELEASING = ("acquire", "acq_rel"), ("release", "acq_rel")
_UPDATES: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "inc": lambda old, limit: 0 if old >= limit else old + 1,
    "dec": lambda old, limit: limit if old == 0 or old > limit else old - 1,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
}


def _by_block(group: Group, address: Value, access: Closure, dtype: np.dtype) -> Value:
    """Lanes may name different blocks of the cluster."""
    if type(address) is not np.ndarray or address.item(group.lanes.first) >> REGION_SHIFT != 1:
        return access(group)
    result = None
    for lanes, _ in group.partition(address >> memory.RANK_SHIFT):
        part = group.under(lanes, access)
        result = part if result is None else select(lanes.mask, part, result, dtype)
    return result


def _communicate(group: Group, region: Memory, offsets: np.ndarray, sem: str, reads: bool, writes: bool) -> None:
    """Pass clocks through the locations of a strong access: from a release or a fence, to an acquire or a fence."""
    clocks, fences, released = group.block.cluster.clocks, group.block.unit(Fences), region.shadow.released
    if not (released or fences.fenced or sem in _RELEASING):
        return
    lanes = group.lanes
    for index, offset in enumerate(np.broadcast_to(offsets, lanes.count).tolist()):
        thread, agent = lanes.threads.item(index), lanes.agents[index : index + 1]
        before = released.get(offset, {}) if reads else {}
        if before and sem in _ACQUIRING:
            clocks.adopt(agent, before)
        elif before:
            fences.observed.setdefault(thread, []).append(before)
        if writes:
            known = clocks.release(agent) if sem in _RELEASING else fences.fenced.get(thread)
            after = released[offset] = dict(before)
            for cluster, ordered in ({} if known is None else clocks.export(known)).items():
                after[cluster] = merge(after[cluster][None], ordered[None])[0] if cluster in after else ordered


def _semantics(call: Call) -> str:
    """Empty for a weak access. Ordering that is scoped to a block is not modelled, so it counts as relaxed."""
    sem = call.modifiers.get("sem", "").removeprefix("weak")
    return "relaxed" if sem and call.modifiers.get("scope") == "cta" else sem


@instruction("ptx.ld", "ptx.ld_vec")
def _load(call: Call) -> Closure:
    dtype, site, address, sem = ptx_type(call), call.site("read", "addr"), call.address("addr"), _semantics(call)
    stores = call.destinations("d", dtype)
    count, flags = len(stores), ATOMIC if sem else 0
    nbytes = count * dtype.itemsize

    def load(group: Group) -> None:
        where = address(group)
        value = _by_block(group, where, lambda g: memory.load(g, where, dtype, count, nbytes, site, None, flags), dtype)
        if sem:
            _communicate(group, *memory.locate(group, where, nbytes, nbytes, site), sem, reads=True, writes=False)
        for store, part in zip(stores, unstack(value) if count > 1 else [value], strict=True):
            store(group, part)

    return load


@instruction("cuda.ldg", "extern __ldg")
def _load_read_only(call: Call) -> Closure:
    if len(call.args) > 2:
        raise call.scope.unknown("the vector form of ldg")
    (dtype, count), address, site = call.type, call.pointer(call.args[0]), call.site("read", call.args[0])
    call.scope.effects += 1
    return lambda group: memory.load(group, address(group), dtype, count, count * dtype.itemsize, site)


@instruction("ptx.st", "ptx.st_vec")
def _store(call: Call) -> Closure:
    dtype, site, address, sem = ptx_type(call), call.site("write", "addr"), call.address("addr"), _semantics(call)
    parts = call.operands("value", dtype)
    count, flags = len(parts), ATOMIC if sem else 0
    nbytes = count * dtype.itemsize

    def store(group: Group) -> None:
        where, value = address(group), stack([part(group) for part in parts], dtype)
        _by_block(group, where, lambda g: memory.store(g, where, value, dtype, count, nbytes, site, None, flags), dtype)
        if sem:
            _communicate(group, *memory.locate(group, where, nbytes, nbytes, site), sem, reads=False, writes=True)

    return store


def _atomic(site: Site, name: str, dtype: np.dtype, address: Closure, operands: list[Closure], sem: str) -> Closure:
    update, size = _UPDATES[name], dtype.itemsize

    def run(group: Group) -> Value:
        lanes, threads = group.lanes, group.block.threads
        region, offsets = memory.locate(group, spread(address(group), ADDRESS, threads), size, size, site)
        given = [spread(operand(group), dtype, threads) for operand in operands]
        elements, results = (offsets // size).tolist(), np.zeros(threads, dtype)
        current: dict[int, Value] = {}
        for thread, element in zip(lanes.threads.tolist(), elements, strict=True):
            old = results[thread] = current[element] if element in current else region.view(dtype)[element]
            current[element] = dtype.type(update(old, *[operand[thread] for operand in given]))
        access = Access(offsets, size, size, lanes.agents, site, ATOMIC)
        if region.is_shared:
            region.shadow.read(group.block.cluster, access)
        memory.write(group, region, access, np.array([current[element] for element in elements], dtype))
        _communicate(group, region, offsets, sem, reads=True, writes=True)
        return results

    return run


@instruction("cuda.atomic_add", "atomic_add", "extern atomicAdd", "cuda.atomic_cas", "extern atomicCAS")
def _cuda_atomic(call: Call) -> Closure:
    address, *operands = call.arguments()
    site, name = call.site("atomic update", call.args[0]), "add" if len(operands) == 1 else "cas"
    if call.type.lanes > 1:
        raise call.scope.unknown("vector atomics")
    call.scope.effects += 1
    return _atomic(site, name, call.type.element, address, operands, "relaxed")


@instruction("ptx.red", *[f"ptx.atom{form}{sink}" for form in ("", "_cas", "_exch") for sink in ("", "_bitbucket")])
def _ptx_atomic(call: Call) -> Closure:
    call.only(op=tuple(_UPDATES))
    dtype, site = ptx_type(call), call.site("atomic update", "addr")
    operands = [call.operand(name, dtype) for name in ("compare", "value") if call.has(name)]
    run = _atomic(site, call.modifiers["op"], dtype, call.address("addr"), operands, _semantics(call) or "relaxed")
    return call.assign("d", dtype, lambda old: old, run) if call.has("d") else run


@instruction("ptx.prefetch", "ptx.cp_async_bulk_prefetch")
def _prefetch(call: Call) -> None:
    """Caches are not modelled."""
