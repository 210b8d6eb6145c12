"""Find, on a timeline, the two accesses that each barrier, fence and wait names in its record.

The record says "read of A_shared". The link goes to the nearest event that does that, looking round each enclosing
loop before looking outside it, and past the groups that a wait leaves in flight.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tirlower.analysis.effects import Completion
from tirlower.ir.syncs import CHANNEL_WAIT, Sync
from tirlower.reports import timeline
from tirlower.reports.timeline import Event

_Test = Callable[[Event], bool]

# The first of these words in a phrase says which events it can mean, and which of their buffers it names.
_MEANINGS: dict[str, Callable[[Event], Sequence[str]]] = {
    "TMA store": lambda event: event.reads if event.action == timeline.TMA_STORE else (),
    "wgmma": lambda event: event.buffers if event.action == timeline.WGMMA else (),
    "release": lambda event: event.buffers if event.action == timeline.RELEASE else (),
    "initialisation": lambda event: event.buffers if event.action == timeline.INIT else (),
    "register access": lambda event: event.others if event.action != timeline.WGMMA else (),
    "read": lambda event: event.reads,
    "write|load|refill": lambda event: event.writes,
    "use|reuse": lambda event: event.buffers if event.action != timeline.RELEASE else (),
}


@dataclass(frozen=True, eq=False)
class Link:
    """An end is None if the record names no access, as for a barrier that the kernel came with."""

    sync: Sync
    at: Event
    earlier: Event | None
    later: Event | None


def links(events: Sequence[Event]) -> list[Link]:
    """One for each synchronisation among `events`, in the same order."""
    names = {name for event in events for name in event.buffers}
    return [_link(event.sync, event, events, names) for event in events if event.sync]


def _link(sync: Sync, at: Event, events: Sequence[Event], names: set[str]) -> Link:
    own = [event for event in events if event.role == at.role]
    others = [event for event in events if event.role != at.role]
    backward, forward = _completed(at, _outward(at, own[::-1])), _outward(at, own)
    if at.queue is Completion.COPY_WAIT and not sync.earlier:  # TVM's own wait, which has no record
        copy = next((event for event in backward if event.action == timeline.COPY), None)
        written = set(copy.writes if copy else ())
        return Link(sync, at, copy, next((event for event in forward if written & set(event.reads)), None))
    is_earlier, is_later = _meaning(sync.earlier, names), _meaning(sync.later, names)
    # A channel's other end is in another role, if there is one.
    across = next(filter(is_earlier, reversed(others)), None)
    within = next(filter(is_earlier, backward), None)
    earlier = (across or within) if sync.kind == CHANNEL_WAIT else (within or across)
    return Link(sync, at, earlier, next(filter(is_later, forward), None) or next(filter(is_later, others), None))


def _outward(at: Event, events: Sequence[Event]) -> Iterator[Event]:
    """The events that can follow `at` in the order given, nearest first."""
    rest = list(events[events.index(at) + 1 :])
    for loop in (region for region in reversed(at.regions) if region.repeats):
        yield from (event for event in rest if loop in event.regions)
        laps = 1 + max(event.pending for event in events)
        yield from [event for event in events if loop in event.regions] * laps
        rest = [event for event in rest if loop not in event.regions]
    yield from rest


def _completed(at: Event, backward: Iterator[Event]) -> Iterator[Event]:
    """`backward`, with the asynchronous accesses that the nearest wait leaves in flight put last."""
    commits_to_pass = {at.queue: at.pending + 1} if at.pending else {}
    in_flight = []
    for event in backward:
        if event.action == timeline.SYNC and event.pending:
            commits_to_pass.setdefault(event.queue, event.pending + 1)
        elif event.action == timeline.COMMIT and commits_to_pass.get(event.queue):
            commits_to_pass[event.queue] -= 1
        elif commits_to_pass.get(event.queue):
            in_flight.append(event)
        else:
            yield event
    yield from in_flight


def _meaning(phrase: str, names: set[str]) -> _Test:
    if phrase == "exit":
        return lambda event: event.action == timeline.EXIT
    if phrase.endswith("first use of an mbarrier"):
        by_tma = phrase.startswith("TMA")
        return lambda event: (
            event.action in (timeline.TMA_LOAD, timeline.COPY, timeline.WRITE)
            if by_tma
            else event.sync is not None and event.sync.kind == CHANNEL_WAIT
        )
    found = {match: named for words, named in _MEANINGS.items() if (match := re.search(rf"\b({words})\b", phrase))}
    if not found:
        return lambda event: False
    first = min(found, key=re.Match.start)
    wanted = {name for name in names if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", phrase[first.end() :])}
    return lambda event: not (wanted or names).isdisjoint(found[first](event))
