"""Writes tile operations as plain blocks, and remembers which primitive each is to be marked with."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tvm import ir, s_tir, tirx

from tirlower.ir.annotations import STAGES
from tirlower.ir.nodes import dtype_of, find, sequence, substitute, variables
from tirlower.schedules import hopper
from tirlower.schedules.gemm.spec import as_expr, distinct, index_var
from tirlower.schedules.gemm.windows import Window

Mark = Callable[[s_tir.Schedule], None]

_BLOCK_THREADS = 256


class Side(NamedTuple):
    """Along the product's `axis`, `offset` walks `length` elements, from `start` past the tile's corner."""

    axis: tirx.Var
    offset: tirx.Var
    length: int
    start: int = 0


class NestWriter:
    """For one kernel. `suffix` keeps its block names apart from those of the function's other kernels."""

    def __init__(self, suffix: str) -> None:
        self.suffix = suffix
        self.buffers: list[tirx.Buffer] = []
        self.marks: list[Mark] = []
        self._names: set[str] = set()

    def allocate(self, name: str, shape: Sequence[int], dtype: str, scope: str) -> tirx.Buffer:
        self.buffers.append(tirx.decl_buffer(list(shape), dtype, self._fresh(name), scope=scope))
        return self.buffers[-1]

    def copy(
        self,
        name: str,
        extents: Mapping[tirx.Var, int],
        body: tirx.Stmt,
        evict: str = "normal",
        stages: int | None = None,
    ) -> tirx.Stmt:
        return self._nest(
            name, extents, body, functools.partial(hopper.copy, rank=len(extents), evict=evict, stages=stages)
        )

    def stage(
        self, window: Window, first: Mapping[tirx.Var, Any], evict: str = "normal"
    ) -> tuple[tirx.Buffer, tirx.Stmt]:
        """A shared tile for the box of the tile that starts at `first`, and its copy."""
        tensor, extents = window.load.source, dict(zip(map(index_var, "ij"), window.shape, strict=True))
        tile = self.allocate(f"{tensor.name}_shared", window.shape, dtype_of(tensor), "shared")
        store = tirx.BufferStore(tile, window.element(first, list(extents)), list(extents))
        return tile, self.copy(f"load_{tensor.name}", extents, store, evict)

    def operand(
        self, name: str, load: ir.TensorLoad, corner: Mapping[tirx.Var, Any], own: Side, depth: Side, evict: str
    ) -> tuple[tirx.Stmt, ir.Expr]:
        """The copy of an operand's tile, in the tensor's own axis order, and the element that the product reads."""
        sides = (own, depth) if depth.axis in variables(load.indices[-1]) else (depth, own)
        extents = {side.offset: side.length for side in sides}
        shared = self.allocate(f"{name}_shared", list(extents.values()), dtype_of(load), "shared")
        moved = {side.axis: corner[side.axis] + (side.start + side.offset) for side in sides}
        store = tirx.BufferStore(shared, padded(substitute(load, {**corner, **moved}), set(extents)), list(extents))
        return self.copy(f"load_{name.lower()}", extents, store, evict), shared[tuple(extents)]

    def multiply(
        self, acc: tirx.Buffer, a: ir.Expr, b: ir.Expr, i: tirx.Var, j: tirx.Var, k: tirx.Var, depth: int
    ) -> tirx.Stmt:
        term = tirx.Cast(dtype_of(acc), a) * tirx.Cast(dtype_of(acc), b)
        extents = {i: int(acc.shape[0]), j: int(acc.shape[1]), k: depth}
        return self.mma(extents, tirx.BufferStore(acc, acc[i, j] + term, [i, j]))

    def elementwise(self, name: str, extents: Mapping[tirx.Var, int], body: tirx.Stmt) -> tirx.Stmt:
        return self._nest(name, extents, body, functools.partial(hopper.elementwise, rank=len(extents)))

    def mma(self, extents: Mapping[tirx.Var, int], body: tirx.Stmt) -> tirx.Stmt:
        return self._nest("mma", extents, body, hopper.mma)

    def reduce(self, name: str, extents: Mapping[tirx.Var, int], body: tirx.Stmt) -> tirx.Stmt:
        return self._nest(name, extents, body, hopper.reduce)

    def pipelined(self, var: tirx.Var, extent: Any, stages: int, nests: Sequence[tirx.Stmt]) -> tirx.Stmt:
        """A serial loop round `nests`, whose shared tiles get `stages` slots."""
        return tirx.For(var, as_expr(0), as_expr(extent), tirx.ForKind.SERIAL, sequence(nests), None, {STAGES: stages})

    def tile_block(self, body: tirx.Stmt) -> tirx.Stmt:
        """The block that owns the tiles. It claims the whole of each tensor that it touches."""
        inner = find(body, s_tir.SBlock)

        def whole(regions: list[Any]) -> list[Any]:
            tensors = distinct(region.source for region in regions if region.source.scope() == "global")
            return [tirx.BufferRegion(t, [ir.Range.from_min_extent(0, size) for size in t.shape]) for t in tensors]

        writes = whole([region for block in inner for region in block.writes])
        # As in a reduction, an update in place counts as a write alone. TVM would otherwise refuse to bind the grid.
        written = {region.source for region in writes}
        reads = whole([region for block in inner for region in block.reads if region.source not in written])
        # It also refuses a block that claims a tensor which several of its own blocks write.
        writers = Counter(region.source for block in inner for region in block.writes)
        writes = [region for region in writes if writers[region.source] == 1]
        block = s_tir.SBlock([], reads, writes, f"tile{self.suffix}", body, alloc_buffers=self.buffers)
        return s_tir.SBlockRealize([], True, block)

    def _nest(self, name: str, extents: Mapping[tirx.Var, int], body: tirx.Stmt, primitive: Any) -> tirx.Stmt:
        name = self._fresh(name) + self.suffix
        own = {var: index_var(var.name) for var in extents}  # a variable belongs to one loop
        body = substitute(body, own)
        (store,) = find(body, tirx.BufferStore)
        reads = [point_region(load.source, load.indices) for load in distinct(find(body, ir.TensorLoad))]
        nest = s_tir.SBlockRealize(
            [], True, s_tir.SBlock([], reads, [point_region(store.buffer, store.indices)], name, body)
        )
        for var, extent in reversed(list(extents.items())):
            nest = loop(own[var], extent, nest)
        self.marks.append(lambda sch: primitive(sch, name))
        return nest

    def _fresh(self, name: str) -> str:
        fresh, count = name, 1
        while fresh in self._names:
            count += 1
            fresh = f"{name}{count}"
        self._names.add(fresh)
        return fresh


def loop(var: tirx.Var, extent: Any, body: tirx.Stmt) -> tirx.Stmt:
    return tirx.For(var, as_expr(0), as_expr(extent), tirx.ForKind.SERIAL, body)


def each_element(shape: Sequence[ir.Expr], body: Callable[[list[ir.Expr]], tirx.Stmt]) -> tirx.Stmt:
    """A plain kernel with one thread for each element. Neighbours along the last axis share a block."""
    block, thread = index_var("block"), index_var("thread")
    *outer, last = shape
    per_row = tirx.ceildiv(last, _BLOCK_THREADS)
    at, blocks = [block % per_row * _BLOCK_THREADS + thread], per_row
    for extent in reversed(outer):
        at.insert(0, block // blocks % extent)
        blocks = blocks * extent
    threads = _bound(thread, _BLOCK_THREADS, "threadIdx.x", guarded([at[-1] < last], body(at)))
    return _bound(block, blocks, "blockIdx.x", threads)


def _bound(var: tirx.Var, extent: Any, tag: str, body: tirx.Stmt) -> tirx.Stmt:
    axis = tirx.IterVar(None, index_var(tag), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(var, as_expr(0), as_expr(extent), tirx.ForKind.THREAD_BINDING, body, axis)


def guarded(claims: Sequence[ir.Expr], body: tirx.Stmt) -> tirx.Stmt:
    return tirx.IfThenElse(tirx.all(*claims), body, None) if claims else body


def padded(load: ir.TensorLoad, moving: set[tirx.Var]) -> ir.Expr:
    """`load`, or zero where an index that depends on one of `moving` is past the tensor's edge."""
    claims = within(load.source, load.indices, moving)
    return tirx.if_then_else(tirx.all(*claims), load, tirx.const(0, dtype_of(load))) if claims else load


def within(buffer: tirx.Buffer, indices: Sequence[ir.Expr], moving: set[tirx.Var]) -> list[ir.Expr]:
    return [index < size for index, size in zip(indices, buffer.shape, strict=True) if variables(index) & moving]


def point_region(buffer: tirx.Buffer, indices: Sequence[ir.Expr]) -> Any:
    ranges = [
        ir.Range.from_min_extent(0, size) if find(index, ir.TensorLoad) else ir.Range.from_min_extent(index, 1)
        for index, size in zip(indices, buffer.shape, strict=True)
    ]
    return tirx.BufferRegion(buffer, ranges)
