"""Refuse an unsound order of passes, from what each needs, gives and invalidates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import transform

from tirlower.errors import PassOrderError
from tirlower.passes.base import INITIAL_FACTS, SAFETY_FACTS, Fact, LoweringPass


@dataclass(frozen=True)
class Contract:
    needs: frozenset[Fact] = frozenset()
    gives: frozenset[Fact] = frozenset()
    invalidates: frozenset[Fact] = frozenset()


_MOVES_ACCESSES = Contract(invalidates=SAFETY_FACTS)

# TVM's passes declare nothing, so we speak for those that matter. Any other pass is taken to keep every fact.
_STOCK = {
    "s_tir.LowerOpaqueBlock": Contract(gives=frozenset({Fact.BLOCKS_REMOVED})),
    "tirx.FlattenBuffer": Contract(needs=frozenset({Fact.THREADS}), gives=frozenset({Fact.FLAT_BUFFERS})),
    "tirx.SplitHostDevice": Contract(gives=frozenset({Fact.SPLIT})),
    "s_tir.MergeSharedMemoryAllocations": Contract(gives=frozenset({Fact.MERGED}), invalidates=SAFETY_FACTS),
    "s_tir.ThreadSync": Contract(gives=frozenset({Fact.SYNCHRONISED})),
    "s_tir.InjectDoubleBuffer": _MOVES_ACCESSES,
    "s_tir.InjectPTXAsyncCopy": _MOVES_ACCESSES,
    "s_tir.InjectSoftwarePipeline": _MOVES_ACCESSES,
    "s_tir.InjectVirtualThread": _MOVES_ACCESSES,
    "tirx.StorageRewrite": _MOVES_ACCESSES,
}


def check_order(steps: Sequence[tuple[str, transform.Pass]]) -> frozenset[Fact]:
    """Raise PassOrderError if the order is unsound. Returns the safety facts that no pass gives."""
    contracts = [(name, contract) for name, step in steps for contract in _contracts(step)]
    absent = SAFETY_FACTS.difference(*(contract.gives for _, contract in contracts))
    given_by = dict.fromkeys(INITIAL_FACTS | absent, "")
    undone_by: dict[Fact, str] = {}
    lost: dict[Fact, str] = {}

    for at, (name, contract) in enumerate(contracts):
        for fact in sorted(contract.needs - given_by.keys(), key=lambda fact: fact.name):
            giver = next((other for other, later in contracts[at + 1 :] if fact in later.gives), None)
            if fact in SAFETY_FACTS and giver is None:
                raise _undone(fact, lost[fact], undone_by[fact])
            why_not = _why_not(name, giver, undone_by.get(fact), _missing_giver(fact, [name for name, _ in steps]))
            raise PassOrderError(f"{name} needs that {fact.value}, but {why_not}")
        undone = contract.invalidates | ({Fact.THREADS} if Fact.TILE_OPS in contract.gives else set())
        for fact in (undone & given_by.keys()) - absent:
            undone_by[fact], lost[fact] = name, given_by.pop(fact)
        given_by.update(dict.fromkeys(contract.gives, name))

    for fact in (Fact.SYNCHRONISED, Fact.FENCED):
        if fact not in given_by:
            raise _undone(fact, lost[fact], undone_by[fact])
    return absent


def _undone(fact: Fact, giver: str, undoer: str) -> PassOrderError:
    return PassOrderError(
        f"{undoer} comes after {giver} and changes which bytes are accessed, or when. It then no longer holds that "
        f"{fact.value}, and the kernel may race. Put {undoer} before {giver}."
    )


def _missing_giver(fact: Fact, names: list[str]) -> str | None:
    """The pass of ours that gives `fact`, if the pipeline lacks it."""
    kinds = [kind for base in LoweringPass.__subclasses__() for kind in (base, *base.__subclasses__())]
    givers = [kind.__name__ for kind in kinds if fact in kind.gives and kind.__module__.startswith("tirlower.")]
    return givers[0] if givers and not set(givers) & set(names) else None


def _why_not(name: str, later_giver: str | None, undoer: str | None, missing: str | None) -> str:
    if later_giver:
        return f"{later_giver}, which sees to that, comes later. Put {later_giver} before {name}."
    if missing:
        return (
            f"{missing}, which sees to that, is not in this pipeline. Keep it: only optimising passes can be left out."
        )
    if undoer:
        return f"that no longer holds after {undoer}. Keep the pass that restores it, or put {name} before {undoer}."
    return "no pass of this pipeline sees to that. Keep the pass that does: only optimising passes can be left out."


def _contracts(step: transform.Pass) -> Iterator[Contract]:
    if isinstance(step, LoweringPass):
        yield Contract(step.needs, step.gives, step.invalidates)
    elif isinstance(step, transform.Sequential):
        for inner in step.passes:
            yield from _contracts(inner)
    else:
        yield _STOCK.get(str(step.info.name), Contract())
