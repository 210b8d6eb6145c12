"""Give the trips in which a mask is all true a loop of their own, without the mask.

    for n in range(N):                               for n in range(clear):
        tile_mma(s)                         ->           tile_mma(s)
        s = s if n * 128 + j <= row else -inf        for n in range(clear, N):
                                                         tile_mma(s)
                                                         s = s if n * 128 + j <= row else -inf

A mask is a choice between a value and a constant, or a branch with no product in it. Each comparison in it that is
linear in the counter bounds the clear trips from one side, and the others stay. It runs on the pipelined loop, so the
products stay in flight from one part to the next.
"""

from dataclasses import dataclass, field
from functools import reduce

from tvm import ir, tirx

from tirlower.analysis.linear import Linear
from tirlower.analysis.prover import Facts
from tirlower.analysis.tiles.early_reads import is_in_bounds
from tirlower.analysis.tiles.effects import effects_of
from tirlower.analysis.tiles.masks import Choice, worst_margin
from tirlower.ir.annotations import COPY
from tirlower.ir.nodes import find, renamed, rewrite, sequence, statements, variables
from tirlower.ir.scalars import all_of, conjuncts, declare, when
from tirlower.ir.tile_kernel import TileKernel
from tirlower.ir.tile_ops import Nest, TileMma, header_of, is_leaf
from tirlower.passes.base import Fact
from tirlower.passes.tiles._base import Context, TilePass


class SplitMaskedLoops(TilePass):
    optional = True
    needs = frozenset({Fact.TILE_OPS, Fact.CHANNELS})

    def transform_kernel(self, kernel: TileKernel, context: Context) -> TileKernel:
        def visit(stmt: tirx.Stmt) -> tirx.Stmt:
            if is_leaf(stmt):
                return stmt
            stmt = context.facts.descend(stmt, visit)
            is_main_loop = isinstance(stmt, tirx.For) and any(map(TileMma.match, statements(stmt.body)))
            return _split(stmt, context.facts) if is_main_loop else stmt

        return kernel.with_body(visit(kernel.body))


def _split(loop: tirx.For, facts: Facts) -> tirx.Stmt:
    held = [load for load in find(loop.body, ir.TensorLoad) if load.source.scope() == "local"]
    if (
        loop.loop_var in variables([load.indices for load in held])
        or variables(header_of(loop)) & effects_of(loop).writes
    ):
        return loop  # the first will be written out, trip by trip
    clear = _ClearTrips(loop, facts)
    body = sequence(map(clear.without_masks, statements(loop.body)))
    if not clear.firsts and not clear.ends:
        return loop

    def part(first: ir.Expr, end: ir.Expr, trip: tirx.Stmt) -> tirx.Stmt:
        return renamed(tirx.For(loop.loop_var, first, end - first, loop.kind, trip, None, loop.annotations))

    steps: list[tirx.Stmt] = []
    start, stop = first, end = loop.min, loop.min + loop.extent
    if clear.firsts:
        first = declare(
            "first_clear", facts.simplify(reduce(tirx.max, [tirx.min(n, stop) for n in clear.firsts], start)), steps
        )
        steps.append(part(start, first, loop.body))
    if clear.ends:
        end = declare("end_of_clear", tirx.max(facts.simplify(reduce(tirx.min, clear.ends, stop)), first), steps)
    return sequence([*steps, part(first, end, body), part(end, stop, loop.body) if clear.ends else None])


@dataclass
class _ClearTrips:
    """The trips from the greatest of `firsts` up to the least of `ends`."""

    loop: tirx.For
    facts: Facts
    firsts: list[ir.Expr] = field(default_factory=list)
    ends: list[ir.Expr] = field(default_factory=list)

    def without_masks(self, step: tirx.Stmt) -> tirx.Stmt:
        if isinstance(step, tirx.IfThenElse) and step.else_case is None and isinstance(step.condition, tirx.Not):
            left = self._what_is_left(step.condition.a, ())
            return sequence([]) if left is None else when(tirx.Not(left), step.then_case)
        nest = Nest.match(step)
        if nest is None or nest.kind == COPY:
            return step

        def unmask(node: ir.Expr) -> ir.Expr:
            choice = Choice.match(node)
            if choice and not variables(choice.kept):
                choice = Choice(
                    self.facts.simplify(tirx.Not(choice.condition)), choice.fill, choice.kept, choice.is_lazy
                )
            if choice is None or variables(choice.fill):
                return node
            return choice.under(self._what_is_left(choice.condition, nest.axes))

        return rewrite(step, (tirx.Select, ir.Call), unmask)

    def _what_is_left(self, condition: ir.Expr, axes: tuple[tuple[tirx.Var, int], ...]) -> ir.Expr | None:
        return all_of(part for part in conjuncts(condition) if not self._takes_over(part, axes))

    def _takes_over(self, part: ir.Expr, axes: tuple[tuple[tirx.Var, int], ...]) -> bool:
        if isinstance(part, tirx.Or):
            return self._takes_over(part.a, axes) or self._takes_over(part.b, axes)
        margin = worst_margin(part, axes)
        linear = None if margin is None else Linear.of(margin, self.loop.loop_var)
        if linear is None or not linear.step or not self._is_known_before(linear.rest):
            return False
        if linear.step > 0:
            self.ends.append((linear.step - 1 - linear.rest) // linear.step)
        else:
            self.firsts.append(linear.rest // -linear.step + 1)
        return True

    def _is_known_before(self, value: ir.Expr) -> bool:
        """It does not change in the loop, and is safe to read even if the loop never does."""
        in_bounds = all(is_in_bounds(load, self.facts) for load in find(value, ir.TensorLoad))
        return in_bounds and not variables(value) & effects_of(self.loop).writes
