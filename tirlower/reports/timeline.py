"""What each role of a kernel does to shared memory, and where it synchronises, in program order.

It is read from the IR just before LowerToPtx, where each operation still names its buffers. Between two
synchronisations, statements that do the same thing to the same buffers are one event.
"""

import dataclasses
import functools
from dataclasses import dataclass, field

from tvm import ir, tirx

from tirlower.analysis import effects
from tirlower.analysis.effects import Completion
from tirlower.analysis.pointers import pointer_aliases
from tirlower.driver.comments import all_syncs
from tirlower.ir import ops
from tirlower.ir.annotations import ROLE
from tirlower.ir.nodes import find, pointee, statements, variables
from tirlower.ir.operation import Operation
from tirlower.ir.syncs import Sync

WHOLE_CTA = "all threads"  # the role of whatever no role has been given

SYNC, COMMIT, RELEASE, INIT, EXIT = "sync", "commit", "release", "init", "exit"
READ, WRITE, TMA_LOAD, TMA_STORE, COPY, WGMMA = "read", "write", "TMA load", "TMA store", "cp.async", "wgmma"
ALLOCATE, USE = "allocate", "use"  # of accumulator registers


@dataclass(frozen=True, eq=False)
class Region:
    """A loop, or a branch that only some iterations of a loop take."""

    label: str
    repeats: bool
    counter: tirx.Var | None = None


@dataclass(eq=False)
class Event:
    role: str
    regions: tuple[Region, ...]  # outermost first, and only those that synchronise
    action: str
    stmt: tirx.Stmt | None = field(repr=False)
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    others: tuple[str, ...] = ()  # accumulators, mbarriers, or the tiles that a release gives back
    guards: tuple[ir.Expr, ...] = field(default=(), repr=False)
    queue: Completion | None = None  # of an asynchronous access, or of the commit or wait for one
    pending: int = 0  # the groups that a wait leaves in flight
    sync: Sync | None = None

    @property
    def buffers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.writes, *self.reads, *self.others)))

    @property
    def label(self) -> str:
        if self.sync is not None:
            return self.sync.kind.replace("_", " ").replace("mma", "wgmma")
        if self.action == WRITE and self.reads:
            return f"read {', '.join(self.reads)}, write {', '.join(self.writes)}"
        return f"{self.action} {', '.join(self.reads if self.action == WGMMA else self.buffers)}".strip()

    @functools.cached_property
    def code(self) -> str:
        """The statement as TVMScript, under the innermost conditions that guard it."""
        if self.stmt is None:
            return ""
        shown = effects.expressions(self.stmt) if isinstance(self.stmt, tirx.IfThenElse | tirx.While | tirx.For) else []
        lines = [f"if {_last_line(guard)}:" for guard in self.guards[-2:]] + [_last_line((shown or [self.stmt])[-1])]
        return "\n".join("  " * depth + line for depth, line in enumerate(lines))


def timeline(kernel: tirx.PrimFunc) -> list[Event]:
    """The events of all roles, in the order of the kernel's text. Each role ends with its exit."""
    walk = _Walk(kernel)
    walk.visit(kernel.body, Event(WHOLE_CTA, (), "", None))
    synchronising = {region for event in walk.events if event.sync for region in event.regions}
    events: list[Event] = []
    recent: dict[tuple[object, ...], Event] = {}
    for event in walk.events:
        event.regions = tuple(region for region in event.regions if region in synchronising)
        key = (event.role, event.regions, event.action, *([] if event.action in (TMA_LOAD, INIT) else [event.label]))
        if event.action in (SYNC, COMMIT):
            recent.clear()
        if (twin := recent.get(key)) is not None:
            twin.writes = tuple(dict.fromkeys(twin.writes + event.writes))
            twin.others = tuple(dict.fromkeys(twin.others + event.others))
        else:
            events.append(recent.setdefault(key, event))
    roles = list(dict.fromkeys(event.role for event in events))
    return events + [Event(role, (), EXIT, None) for role in roles if role != WHOLE_CTA or len(roles) == 1]


class _Walk:
    def __init__(self, kernel: tirx.PrimFunc) -> None:
        self.events: list[Event] = []
        self._kernel = kernel
        self._aliases = pointer_aliases(kernel.body)
        self._accumulators = {pointee(mma.accumulator).source for mma in ops.Wgmma.find(kernel.body)}

    def visit(self, stmt: tirx.Stmt | None, place: Event) -> None:
        """`place` holds the role, regions and guards round the statement."""
        for step in statements(stmt):
            if sync := Sync.match(step):
                self._sync(sync, statements(step.body)[0], place)
            elif isinstance(step, tirx.AttrStmt):
                starts_role = step.attr_key == ROLE
                self.visit(step.body, Event(str(step.node), (), "", None) if starts_role else place)
            elif isinstance(step, tirx.IfThenElse):
                self._leaf(step, place)
                for arm, guard in ((step.then_case, step.condition), (step.else_case, tirx.Not(step.condition))):
                    by_iteration = any(region.counter in variables(guard) for region in place.regions)
                    regions = (*place.regions, *([Region(f"if {_last_line(guard)}", False)] if by_iteration else []))
                    self.visit(arm, dataclasses.replace(place, regions=regions, guards=(*place.guards, guard)))
            elif isinstance(step, tirx.For | tirx.While):
                inside = dataclasses.replace(place, regions=(*place.regions, _loop(step)))
                self._leaf(step, inside if isinstance(step, tirx.While) else place)
                self.visit(step.body, inside)
            elif isinstance(step, tirx.Evaluate) and (written := all_syncs(self._kernel.with_body(step))):
                self._sync(written[0], step, place)
            else:
                self._leaf(step, place)

    def _sync(self, sync: Sync, stmt: tirx.Stmt, place: Event) -> None:
        event = dataclasses.replace(place, action=SYNC, stmt=stmt, sync=sync)
        if isinstance(wait := effects.ordering(stmt), effects.Wait):
            event.queue, event.pending = wait.queue, wait.pending or 0
        self.events.append(event)

    def _leaf(self, stmt: tirx.Stmt, place: Event) -> None:
        def add(action: str, **fields: object) -> None:
            self.events.append(dataclasses.replace(place, action=action, stmt=stmt, **fields))  # type: ignore[arg-type]

        op = Operation.match(stmt)
        if isinstance(commit := effects.ordering(stmt), effects.Commit):
            return add(COMMIT, queue=commit.queue)
        if isinstance(op, ops.ChannelRelease):
            return add(RELEASE, others=_names(effects.channel_tiles(op) or [pointee(op.empty).source]))
        if isinstance(op, ops.ChannelInit):
            return add(INIT, others=_names([pointee(op.barrier).source]))
        if isinstance(stmt, tirx.AllocBuffer) and stmt.buffer in self._accumulators:
            return add(ALLOCATE, others=_names([stmt.buffer]))

        mentioned = effects.expressions(stmt) + ([stmt.buffer] if isinstance(stmt, tirx.BufferStore) else [])
        registers = _names(list(variables(mentioned) & self._accumulators)) if self._accumulators else ()
        # An access that is read, written and ordered by a channel is to the channel's own mbarrier.
        accesses = [
            access
            for access in effects.accesses(stmt, self._aliases)
            if not (access.completion is Completion.CHANNEL and access.reads)
        ]
        if not accesses:
            return add(USE, others=registers) if registers and not isinstance(op, ops.PinRegisters) else None
        reads, writes = (
            _names([a.buffer for a in accesses if a.reads]),
            _names([a.buffer for a in accesses if a.writes]),
        )
        queue = accesses[-1].completion
        actions = {Completion.STORE_WAIT: TMA_STORE, Completion.MMA_WAIT: WGMMA, Completion.COPY_WAIT: COPY}
        actions[Completion.CHANNEL] = TMA_LOAD if isinstance(op, ops.TmaLoad) else COPY
        add(actions.get(queue, WRITE if writes else READ), reads=reads, writes=writes, others=registers, queue=queue)


def _names(buffers: list[tirx.Buffer]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(buffer.name) for buffer in buffers))


def _loop(loop: tirx.For | tirx.While) -> Region:
    if isinstance(loop, tirx.While):
        return Region("while", True)
    counted = not find(loop.extent, tirx.Var)
    trips = f" \u00d7 {_last_line(loop.extent)}" if counted else ""
    return Region(f"for {loop.loop_var.name}{trips}", True, loop.loop_var)


def _last_line(node: tirx.Stmt | ir.Expr) -> str:
    """TVM first declares whatever the node mentions, and ends with a comment if it has left metadata out."""
    lines = [line for line in str(node).splitlines() if line.strip() and not line.startswith("#")]
    return lines[-1].strip().replace("T.tirlower.", "") if lines else ""
