"""The wording of the simulator's findings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tirlower.errors import RaceError
from tirlower.simulator.clocks import AGENT, IN_FLIGHT, time_of

if TYPE_CHECKING:
    from tirlower.simulator.cluster import Cluster
    from tirlower.simulator.memory import Memory

_LONGEST_QUOTE = 160


@dataclass(frozen=True, eq=False)
class Site:
    """One operation in the kernel's text."""

    action: str
    node: Any
    role: str | None = None
    find_buffers: Callable[[], list[str]] = list
    completed_by: str | None = None  # What ends it, if it is asynchronous.

    @cached_property
    def buffers(self) -> list[str]:
        """The buffers that its address was computed from."""
        return self.find_buffers()

    def quote(self) -> str:
        lines = [line for line in str(self.node).splitlines() if line.strip() and not line.startswith("#")]
        text = lines[-1].strip() if lines else ""
        return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "..."

    def by(self, who: str) -> str:
        role = f" (role {self.role})" if self.role else ""
        return f"by {who}{role}\n      at {self.quote()}"


def spans(numbers: list[int]) -> str:
    """[0, 1, 2, 7] reads "0-2, 7"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ", ".join(text if len(text) <= 4 else [*text[:3], "...", text[-1]])


def race(
    cluster: "Cluster", memory: "Memory", first: int, last: int, earlier: int, later: int, missing: str | None = None
) -> RaceError:
    """The report for two stamps that meet on bytes `first` to `last` of `memory`."""
    launch = cluster.launch
    lines, places = [], []
    for stamp in (earlier, later):
        time = time_of(stamp)
        site = launch.timeline.sites[time]
        assert site is not None
        place = launch.timeline.cluster_at(time), launch.timeline.issuers.get(time, stamp & AGENT)
        places.append((site, *place))
        lines.append(f"{site.action} of {memory.name_at(first, site)} {site.by(launch.name_thread(*place))}")
    (site, cluster_a, thread_a), (_, cluster_b, thread_b) = places
    if missing is None:
        if cluster_a != cluster_b:
            missing = "an order between blocks; only a new launch, or a release and an acquire, gives one"
        elif site.completed_by and (earlier >= IN_FLIGHT or earlier & AGENT != thread_a):
            missing = site.completed_by
        elif site.completed_by:
            missing = f"a barrier after the wait for the {site.action}; a wait protects only the thread that runs it"
        elif thread_a // launch.stride != thread_b // launch.stride:
            missing = "a cluster barrier or an mbarrier between them"
        elif thread_a // 32 == thread_b // 32:
            missing = "a barrier between them; the lanes of a warp are not in lockstep"
        else:
            missing = "a barrier between them"
    return RaceError(
        f"Race in {launch.name} on {memory.name_bytes(first, last)}:\n"
        f"  first: {lines[0]}\n  then:  {lines[1]}\n  missing: {missing}."
    )
