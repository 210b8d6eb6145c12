"""How deep and how large a function may be. One past a limit is refused before any pass has spent time on it."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from tvm import ir, s_tir, tirx
from tvm_ffi import structural_visit

from tirlower.errors import ScheduleError
from tirlower.ir.nodes import constant

MAX_NESTING = 256  # loops, branches and blocks inside one another; each `elif` counts
MAX_EXPRESSION_DEPTH = 1024
MAX_NODES = 500_000  # with shared subexpressions and `T.unroll` loops written out

_NESTING = f"it may nest {MAX_NESTING} loops, branches and blocks"
_DEPTH = f"an expression may be {MAX_EXPRESSION_DEPTH} operations deep"
_DEEPEST = 3 * MAX_NESTING + MAX_EXPRESSION_DEPTH  # a level of nesting is at most three nodes
_USUAL_RECURSION_LIMIT, _FRAMES_PER_LEVEL, _SHALLOW = 1000, 10, 48
_NESTS = (tirx.For, tirx.While, tirx.IfThenElse, tirx.AttrStmt, s_tir.SBlock)
_LEAVES = (tirx.Var, tirx.IntImm, tirx.FloatImm)


class _Extent(NamedTuple):
    nodes: int = 1
    nesting: int = 0
    expression_depth: int = 0


def check_limits(func: tirx.PrimFunc) -> None:
    check_size(func.body, str(func.attrs.get("global_symbol", "The function")))


def check_size(body: tirx.Stmt, name: str) -> None:
    """Refuse the code, or see to it that Python may recurse as deeply as its passes will."""
    known: dict[Any, _Extent] = {}
    children: list[list[_Extent]] = [[]]
    problems: list[str] = []  # An error would take minutes to cross a thousand levels of C++.

    def measure(node: Any, visitor: Any) -> None:
        if isinstance(node, _LEAVES) or problems:
            children[-1].append(_Extent())
            return
        if len(children) > _DEEPEST:
            problems.append(f"is too deep: {_NESTING}, and {_DEPTH}. Compute it in several statements, or in a loop")
            return
        if node not in known:
            if len(children) > _SHALLOW:  # Never lowered again: other threads, and the simulator, count on it too.
                needed = _USUAL_RECURSION_LIMIT + _FRAMES_PER_LEVEL * len(children)
                sys.setrecursionlimit(max(sys.getrecursionlimit(), needed))
            children.append([])
            visitor.default_visit(node)
            known[node] = _extent(node, children.pop())
            problems.extend(_problems(known[node]))
        children[-1].append(known[node])

    structural_visit(body, ((tirx.Stmt, ir.Expr), measure))
    if problems:
        raise ScheduleError(f"{name} {problems[0]}.")


def _extent(node: Any, parts: list[_Extent]) -> _Extent:
    copies = 1
    if isinstance(node, tirx.For) and node.kind == tirx.ForKind.UNROLLED:
        copies = max(constant(node.extent) or 1, 1)
    return _Extent(
        1 + copies * sum(part.nodes for part in parts),
        isinstance(node, _NESTS) + max((part.nesting for part in parts), default=0),
        isinstance(node, ir.Expr) + max((part.expression_depth for part in parts), default=0),
    )


def _problems(extent: _Extent) -> Iterator[str]:
    if extent.nesting > MAX_NESTING:
        yield f"is nested too deeply: {_NESTING}. Fuse loops, and replace a long chain of elif by a table"
    if extent.expression_depth > MAX_EXPRESSION_DEPTH:
        yield f"has too long an expression: {_DEPTH}. Compute it in several statements, or in a loop"
    if extent.nodes > MAX_NODES:
        yield (
            f"has more than {MAX_NODES:,} nodes, with its unrolled loops and reused expressions written out. "
            "Unroll less, and store a value that is used several times"
        )
