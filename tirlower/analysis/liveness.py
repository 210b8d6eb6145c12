"""When each shared buffer of a kernel holds something that is still needed.

The statements that use shared memory are numbered in program order. A buffer lives from its first step to its last,
both included, so a statement's source and destination always meet. That span then grows:

    for k in range(n):          # over a whole loop, if an iteration may read what an earlier one wrote
    if tx < 48: ... else: ...   # over a whole branch or loop on which threads disagree: no barrier fits inside
    cp.async, TMA store, wgmma  # up to the wait that surely completes it

Buffers of a channel, mbarriers, and buffers whose address goes where we cannot follow live for the whole kernel. Roles
run at the same time, so buffers of different roles always meet. A lifetime has no holes: a buffer that is filled and
used twice keeps its bytes in between.
"""

from dataclasses import dataclass, field

from tvm import ir, tirx

from tirlower.analysis import effects
from tirlower.analysis.effects import Commit, Completion, Wait
from tirlower.analysis.pointers import pointer_aliases
from tirlower.ir.annotations import ROLE
from tirlower.ir.arena import storages
from tirlower.ir.nodes import callee, find, variables

_JUMPS = ("tirx.break_loop", "tirx.continue_loop", "tirx.thread_return", "tirx.ret")


@dataclass(frozen=True)
class Lifetime:
    first: int
    last: int
    role: str | None = None

    def meets(self, other: "Lifetime") -> bool:
        return self.role != other.role or (self.first <= other.last and other.first <= self.last)


def lifetimes(kernel: tirx.PrimFunc) -> dict[tirx.Buffer, Lifetime]:
    """The lifetime of each shared allocation. A view counts as its allocation."""
    scan = _Scan(kernel.body)
    scan.statement(kernel.body)
    end = max(scan.step - 1, 0)
    for flight in scan.in_flight:
        flight.use.last = end
    found = {}
    for buffer, uses in scan.uses.items():
        roles = {use.role for use in uses}
        if buffer in scan.permanent or len(roles) > 1 or (uses and scan.exits_early):
            found[buffer] = Lifetime(0, end)
        elif not uses:
            found[buffer] = Lifetime(0, 0)
        else:
            _carry_round_loops(uses, scan.allocated_in[buffer], scan.loops)
            found[buffer] = Lifetime(min(use.first for use in uses), max(use.last for use in uses), roles.pop())
    return found


@dataclass(eq=False)
class _Loop:
    first: int
    last: int = 0


@dataclass(eq=False)
class _Use:
    first: int
    last: int
    role: str | None
    loops: frozenset[_Loop]  # those round it
    reads: bool
    varies_in: frozenset[_Loop]  # the loops from one of whose iterations to the next it may write other bytes

    def cover(self, first: int, last: int) -> None:
        self.first, self.last = min(self.first, first), max(self.last, last)


@dataclass(frozen=True)
class _Flight:
    """An asynchronous access that no wait has yet covered."""

    use: _Use
    queue: Completion
    groups_closed: int = 0  # since it was issued, at the least; the first is its own


def _carry_round_loops(uses: list[_Use], allocated_in: frozenset[_Loop], loops: list[_Loop]) -> None:
    """Stretch uses over each loop that may carry the contents. `loops` lists inner loops first."""
    around = frozenset().union(*(use.loops for use in uses)) - allocated_in
    for loop in filter(around.__contains__, loops):
        inside = [use for use in uses if loop in use.loops]
        reads, writes = [use for use in uses if use.reads], [use for use in uses if not use.reads]
        # If every iteration writes the same bytes before it reads any, it cannot see what the last one left.
        rewritten = (
            len(inside) == len(uses)
            and not any(loop in write.varies_in for write in writes)
            and max((write.last for write in writes), default=-1) < min((r.first for r in reads), default=loop.last + 1)
        )
        if not rewritten:
            for use in inside:
                use.cover(loop.first, loop.last)


@dataclass
class _Scan:
    body: tirx.Stmt
    step: int = 0
    uses: dict[tirx.Buffer, list[_Use]] = field(default_factory=dict)
    allocated_in: dict[tirx.Buffer, frozenset[_Loop]] = field(default_factory=dict)
    loops: list[_Loop] = field(default_factory=list)
    in_flight: list[_Flight] = field(default_factory=list)
    exits_early: bool = False

    def __post_init__(self) -> None:
        self._owners = {buffer: owner for buffer, (owner, _) in storages(self.body).items()}
        self._aliases = pointer_aliases(self.body)
        held = [place.buffer for places in self._aliases.values() for place in places]
        self.permanent = {self._owners[buffer] for buffer in held if buffer in self._owners}
        self._all_uses: list[_Use] = []
        self._role: str | None = None
        self._open_loops: frozenset[_Loop] = frozenset()
        self._guards_vary_in: frozenset[_Loop] = frozenset()
        self._variable_varies_in: dict[tirx.Var, frozenset[_Loop]] = {}
        self._hand_threaded = False
        self._jumps = 0
        self._by_thread: set[tirx.Var] = set()

    def statement(self, stmt: tirx.Stmt) -> None:
        if isinstance(stmt, tirx.SeqStmt):
            for child in stmt.seq:
                self.statement(child)
        elif isinstance(stmt, tirx.AttrStmt):
            self._attribute(stmt)
        elif isinstance(stmt, tirx.For | tirx.While | tirx.IfThenElse):
            self._control(stmt)
        elif isinstance(stmt, tirx.AllocBuffer):
            if stmt.buffer in self._owners:
                self.uses[stmt.buffer], self.allocated_in[stmt.buffer] = [], self._open_loops
        elif not isinstance(stmt, tirx.DeclBuffer):
            self._leaf(stmt)

    def _attribute(self, stmt: tirx.AttrStmt) -> None:
        role, hand_threaded = self._role, self._hand_threaded
        if stmt.attr_key == ROLE:
            self._role = str(stmt.node)
        if stmt.attr_key == "thread_extent" and stmt.node.thread_tag.startswith("threadIdx"):
            self._by_thread.add(stmt.node.var)
        self._hand_threaded |= stmt.attr_key == "hand_threaded"
        wait, commit = effects.region_ordering(stmt)
        self._order(wait)
        self.statement(stmt.body)
        self._order(commit)
        self._role, self._hand_threaded = role, hand_threaded

    def _control(self, stmt: tirx.Stmt) -> None:
        first, start, jumps = self.step, len(self._all_uses), self._jumps
        open_loops, guards, before = self._open_loops, self._guards_vary_in, self.in_flight
        head = effects.expressions(stmt)
        loop = None if isinstance(stmt, tirx.IfThenElse) else _Loop(first)
        self._guards_vary_in |= self._varies_in(head)
        if loop is not None:
            self._open_loops |= {loop}
        if isinstance(stmt, tirx.For):
            self._variable_varies_in[stmt.loop_var] = self._open_loops - open_loops
        head_uses = self._record(stmt)

        # The body may be skipped, so only what it issues itself is surely covered by its waits.
        issued: list[_Flight] = []
        for arm in (stmt.then_case, stmt.else_case) if loop is None else (stmt.body,):
            if arm is not None:
                self.in_flight = []
                self.statement(arm)
                issued += self.in_flight
        last = self.step - 1
        self.in_flight, self._open_loops, self._guards_vary_in = before + issued, open_loops, guards

        covering = head_uses + ([flight.use for flight in issued] if loop is not None else [])
        if self._jumps > jumps or self._diverges(head):
            # The branch that hands out a role is the one divergence that has barriers of its own.
            covering += [use for use in self._all_uses[start:] if use.role == self._role]
        for use in covering:
            use.cover(first, last)
        if loop is not None:
            loop.last = last
            self.loops.append(loop)

    def _leaf(self, stmt: tirx.Stmt) -> None:
        jump = callee(stmt.value) if isinstance(stmt, tirx.Evaluate) else None
        if isinstance(stmt, tirx.Break | tirx.Continue | tirx.Return) or jump in _JUMPS:
            self._jumps += 1
            self.exits_early |= isinstance(stmt, tirx.Return) or jump in _JUMPS[2:]
            # It may jump past a wait.
            self.permanent |= {
                buffer for buffer, uses in self.uses.items() if any(f.use in uses for f in self.in_flight)
            }
        if isinstance(stmt, tirx.Bind):
            self._variable_varies_in[stmt.var] = self._varies_in([stmt.value])
            if self._diverges([stmt.value]):
                self._by_thread.add(stmt.var)
        self._record(stmt)
        self._order(effects.ordering(stmt))

    def _record(self, stmt: tirx.Stmt) -> list[_Use]:
        """Note what the statement itself uses, as one step."""
        mentioned = variables(effects.expressions(stmt)) | (
            {stmt.buffer} if isinstance(stmt, tirx.BufferStore) else set()
        )
        unexplained = mentioned & self._owners.keys()
        if not unexplained:
            return []
        start = len(self._all_uses)
        for access in effects.accesses(stmt, self._aliases):
            if access.buffer not in self._owners:
                continue
            unexplained.discard(access.buffer)
            plain = isinstance(stmt, tirx.BufferStore) and not access.reads
            varies = self._guards_vary_in | self._varies_in(list(stmt.indices)) if plain else self._open_loops
            use = _Use(self.step, self.step, self._role, self._open_loops, access.reads, varies)
            self.uses[self._owners[access.buffer]].append(use)
            self._all_uses.append(use)
            # A call that we do not know may keep the address, or go on using it after it returns.
            foreign = access.offset is None and access.reads and access.writes
            if foreign or self._hand_threaded or access.completion is Completion.CHANNEL:
                self.permanent.add(self._owners[access.buffer])
            elif access.completion is not Completion.AT_ONCE:
                self.in_flight = [*self.in_flight, _Flight(use, access.completion)]
        self.permanent |= {self._owners[buffer] for buffer in unexplained}  # a channel's tiles, among others
        self.step += 1
        return self._all_uses[start:]

    def _order(self, event: object) -> None:
        if isinstance(event, Commit):
            self.in_flight = [
                _Flight(flight.use, flight.queue, flight.groups_closed + (flight.queue is event.queue))
                for flight in self.in_flight
            ]
        elif isinstance(event, Wait):
            needed = 0 if event.pending is None else event.pending + 1
            done = [f for f in self.in_flight if f.queue is event.queue and f.groups_closed >= needed]
            for flight in done:
                flight.use.cover(flight.use.first, self.step - 1)
            self.in_flight = [f for f in self.in_flight if f.queue is not event.queue or f.groups_closed < needed]

    def _varies_in(self, exprs: list[ir.Expr]) -> frozenset[_Loop]:
        if find(exprs, (ir.TensorLoad, ir.Call)):
            return self._open_loops
        return frozenset().union(*(self._variable_varies_in.get(var, ()) for var in variables(exprs)))

    def _diverges(self, exprs: list[ir.Expr]) -> bool:
        if all(callee(expr) == "tirx.tvm_thread_invariant" for expr in exprs):
            return False
        return any(
            var in self._by_thread or (tirx.is_buffer_var(var) and var.scope() == "local") for var in variables(exprs)
        )
