"""Keep the reads of a gather's indices off the path from a free slot to its copies.

    for k in range(K):                                   rows[n] = ids[m + row n of this thread], or -1
        acquire(slot)                                    for k in range(K):
        x_shared[i, j] = x[ids[m + i], k0 + j]     ->        acquire(slot)
                                                             copy_async(x[rows[n], k0 + j], valid=rows[n] >= 0)

Indices that change with the trip, as when the rows are a product's depth, are fetched a trip ahead.
"""

from typing import NamedTuple

from tvm import tirx

from tirlower.ir.nodes import find, renamed, rewrite, sequence, statements, substitute, variables, with_body
from tirlower.ir.scalars import when

_INDEX_READS = "tirlower.index_reads"


class IndexReads(NamedTuple):
    """Steps that fill some registers from tensors which the kernel does not write."""

    indices: tirx.Stmt  # their allocation
    fetch: tirx.Stmt  # only starts the loads
    rows: tirx.Stmt  # likewise
    decode: tirx.Stmt  # waits for the indices, and turns them into rows

    def stmt(self) -> tirx.Stmt:
        return tirx.AttrStmt(0, _INDEX_READS, 0, tirx.SeqStmt(list(self)))

    @staticmethod
    def match(stmt: tirx.Stmt) -> "IndexReads | None":
        is_marked = isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == _INDEX_READS
        return IndexReads(*statements(stmt.body)) if is_marked else None


def with_early_index_reads(role: tirx.Stmt) -> tirx.Stmt:
    return rewrite(rewrite(role, tirx.For, _hoisted), tirx.AttrStmt, lambda s: s.body if IndexReads.match(s) else s)


def _hoisted(loop: tirx.For) -> tirx.Stmt:
    steps = statements(loop.body)
    others = [step for step in steps if not IndexReads.match(step)]
    if len(others) == len(steps):
        return loop
    changing = {bind.var for bind in find(others, tirx.Bind)} | {s.buffer for s in find(others, tirx.BufferStore)}
    trip, runs = loop.loop_var, loop.extent > 0
    before, first, rest = list[tirx.Stmt | None](), [], []
    for step in steps:
        reads = IndexReads.match(step)
        if reads is None or variables(step) & changing:
            rest.append(step)
        elif trip not in variables(step):
            before += [reads.indices, reads.rows, when(runs, reads.fetch, reads.decode)]
        else:
            following = trip + (1 if loop.step is None else loop.step)
            before += [reads.indices, when(runs, renamed(substitute(reads.fetch, {trip: loop.min})))]
            first += [
                reads.rows,
                reads.decode,
                when(following < loop.min + loop.extent, substitute(reads.fetch, {trip: following})),
            ]
    return sequence([*before, with_body(loop, sequence([*first, *rest]))])
