"""Exchanges between the lanes of a warp. They move values, and order no memory."""

import numpy as np

from tirlower.errors import DeadlockError
from tirlower.simulator.instructions.table import Call, instruction
from tirlower.simulator.reports import Site
from tirlower.simulator.scope import constant
from tirlower.simulator.threads import Closure, Group
from tirlower.simulator.values import BOOL, WORD, Value, spread

ALL_LANES = 0xFFFFFFFF


def require_members(group: Group, members: Value, site: Site) -> None:
    """Every lane that the mask names must be here, unless it has exited."""
    block, lanes = group.block, group.lanes
    if type(members) is int and members == ALL_LANES and lanes.is_converged:
        return
    absent = members & block.lanes(~block.exited).ballot & ~lanes.ballot
    if np.count_nonzero(absent[lanes.index]):
        raise group.fault(site, "only some of the lanes in a warp operation's mask reach it", DeadlockError)


def _shuffle(call: Call, mode: str, dtype: np.dtype, operands: list[Closure], clamp: Closure) -> Closure:
    """`clamp` is PTX's operand c: a segment mask in bits 8 to 12, and the last lane in bits 0 to 4."""
    members, value, distance = operands
    site = call.site("shuffle")
    call.scope.effects += 1

    def shuffle(group: Group) -> Value:
        require_members(group, members(group), site)
        values = value(group)
        if type(values) is not np.ndarray or values.shape[-1] != group.block.threads:
            return values
        thread = np.arange(group.block.threads)
        lane, step, packed = thread & 31, distance(group) & 31, clamp(group)
        segment = packed >> 8 & 31
        first = lane & segment
        bound = first | packed & 31 & ~segment
        source = {"up": lane - step, "down": lane + step, "bfly": lane ^ step, "idx": first | step & ~segment}[mode]
        source = thread - lane + np.where(source >= bound if mode == "up" else source <= bound, source, lane)
        result = values.take(source, axis=-1, mode="clip")
        is_defined = group.lanes.mask.take(source, mode="clip") & (source < len(thread))
        if np.count_nonzero(is_defined[group.lanes.index]) < group.lanes.count:
            group.block.cluster.note_uninitialised(site, "an inactive lane", group.lanes.agents.item(0))
            return np.where(is_defined, result, np.asarray(group.block.cluster.launch.garbage(dtype), dtype))
        return result

    return shuffle


_MODES = {"": "idx", "_up": "up", "_down": "down", "_xor": "bfly"}
_SHUFFLES = {
    name: mode for suffix, mode in _MODES.items() for name in (f"tvm_warp_shuffle{suffix}", f"cuda.__shfl{suffix}_sync")
}


@instruction(*_SHUFFLES)
def _cuda_shuffle(call: Call) -> Closure:
    mode, (_, value, distance, width) = _SHUFFLES[call.name], call.arguments()[:4]
    operands, last = [call.bits(call.args[0], WORD), value, distance], 0 if mode == "up" else 31
    return _shuffle(call, mode, call.type.element, operands, lambda group: 32 - width(group) << 8 | last)


@instruction("ptx.shfl_sync")
def _ptx_shuffle(call: Call) -> Closure:
    operands = [call.operand(name, WORD) for name in ("membermask", "a", "b")]
    shuffle = _shuffle(call, call.modifiers["mode"], WORD, operands, call.operand("c", WORD))
    return call.assign("d", WORD, lambda value: value, shuffle)


def _ballot(call: Call, members: Closure, predicate: Closure) -> Closure:
    site = call.site("vote")
    call.scope.effects += 1

    def ballot(group: Group) -> Value:
        mask = members(group)
        require_members(group, mask, site)
        return group.where(spread(predicate(group), BOOL, group.block.threads)).ballot & mask

    return ballot


@instruction("cuda.ballot_sync", "cuda.any_sync", "extern __ballot_sync")
def _cuda_vote(call: Call) -> Closure:
    ballot, dtype = _ballot(call, call.bits(call.args[0], WORD), call.bits(call.args[1], BOOL)), call.type.element
    if call.name == "cuda.any_sync":
        return lambda group: (ballot(group) != 0).astype(dtype)
    return lambda group: ballot(group).astype(dtype)


@instruction("ptx.vote_sync", "ptx.vote_sync_ballot")
def _ptx_vote(call: Call) -> Closure:
    members = call.operand("membermask", WORD)
    votes = {
        "ballot": lambda ayes, voters: ayes,
        "any": lambda ayes, voters: ayes != 0,
        "all": lambda ayes, voters: ayes == voters,
        "uni": lambda ayes, voters: (ayes == 0) | (ayes == voters),
    }
    ballot = _ballot(call, members, call.operand("a", BOOL))
    return call.assign("d", WORD, votes[call.modifiers["mode"]], ballot, lambda g: g.lanes.ballot & members(g))


@instruction("tvm_warp_activemask", "cuda.__activemask", "ptx.activemask")
def _active_mask(call: Call) -> Closure:
    call.scope.effects += 1
    if call.has("d"):
        return call.assign("d", WORD, lambda mask: mask, lambda group: group.lanes.ballot)
    return lambda group: group.lanes.ballot


@instruction("cuda.elect_sync")
def _elect(call: Call) -> Closure:
    site, dtype = call.site("election"), call.type.element
    call.scope.effects += 1

    def elect(group: Group) -> Value:
        require_members(group, ALL_LANES, site)
        return group.lanes.leaders.astype(dtype)

    return elect


@instruction("cuda.warp_sync", "ptx.bar_warp_sync", "extern __syncwarp")
def _warp_barrier(call: Call) -> Closure:
    members = call.bits(call.args[0], WORD) if call.args else constant(ALL_LANES)
    site = call.site("warp barrier")

    def synchronise(group: Group) -> None:
        mask = members(group)
        require_members(group, mask, site)
        for lanes, _ in group.partition(mask):
            for agents in lanes.agents_by_warp:
                group.block.cluster.clocks.synchronise(agents)

    return synchronise
