"""Reads that a pass would make earlier than the program does, outside the guard that keeps them in bounds."""

from typing import Any

from tvm import ir, tirx

from tirlower.analysis.prover import Facts
from tirlower.analysis.tiles.masks import Choice
from tirlower.ir.nodes import dtype_of, find, rewrite
from tirlower.ir.ops import RingSlot


def _bounds(load: ir.TensorLoad) -> list[ir.Expr]:
    sides = zip(load.indices, load.source.shape, strict=True)
    return [claim for index, extent in sides if not RingSlot.match(index) for claim in (index >= 0, index < extent)]


def is_in_bounds(load: ir.TensorLoad, facts: Facts) -> bool:
    return all(map(facts.holds, _bounds(load)))


def within_bounds(load: ir.TensorLoad) -> ir.Expr:
    """The element, or zero if there is none."""
    return tirx.if_then_else(tirx.all(*_bounds(load)), load, tirx.const(0, dtype_of(load)))


def with_safe_reads(root: Any, facts: Facts) -> Any:
    """`root`, in a form that reads no tensor out of bounds, even under no guard."""

    def safe(load: ir.TensorLoad) -> ir.Expr:
        return load if load.source.scope() != "global" or is_in_bounds(load, facts) else within_bounds(load)

    return rewrite(root, ir.TensorLoad, safe)


def guarded_reads(value: ir.Expr) -> list[ir.TensorLoad]:
    """Those that a choice, an `and` or an `or` may skip."""
    choices = filter(None, map(Choice.match, find(value, (tirx.Select, ir.Call))))
    skipped = [side for choice in choices for side in (choice.kept, choice.fill)]
    return find([skipped, [logic.b for logic in find(value, (tirx.And, tirx.Or))]], ir.TensorLoad)
