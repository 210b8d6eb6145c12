"""Nests that touch local tiles: each thread runs the iterations whose elements it holds.

16-bit shared tiles are read and written 16 columns at a time, with ldmatrix and stmatrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tvm import ir, tirx
from tvm_ffi import structural_equal

from tirlower.analysis.linear import offset_from
from tirlower.analysis.prover import Facts
from tirlower.analysis.tiles.early_reads import guarded_reads, is_in_bounds
from tirlower.analysis.tiles.reductions import Reduction
from tirlower.analysis.tiles.register_layouts import Frame
from tirlower.hardware import MMA_COLUMN_STEP
from tirlower.ir import ops
from tirlower.ir.annotations import REDUCE
from tirlower.ir.nodes import dtype_of, element_bytes, find, rewrite, sequence, substitute, variables
from tirlower.ir.scalars import Index, all_of, assign, half_of, int32, registers, repeat, when
from tirlower.ir.tile_ops import Nest, accesses
from tirlower.passes.tiles.lower_tiles.layouts import Layouts
from tirlower.passes.tiles.lower_tiles.pairs import PairDecoder
from tirlower.passes.tiles.lower_tiles.reductions import across_lanes
from tirlower.passes.tiles.lower_tiles.registers import HALF_TYPES, Element, HeldTile, index_of, nth_element
from tirlower.passes.tiles.lower_tiles.warps import Threads

_PER_GROUP = 4  # a thread's elements in 16 rows of 8 columns


@dataclass(frozen=True, eq=False)
class FragmentNest:
    nest: Nest
    frame: Frame
    layouts: Layouts
    threads: Threads
    facts: Facts
    stand_ins: dict[tirx.Buffer, HeldTile] = field(default_factory=dict)  # for vectors, during this nest

    def lower(self) -> tirx.Stmt:
        nest, target = self.nest, self.layouts.local.get(self.nest.store.buffer)
        for var, extent in nest.axes:
            self.facts.bind(var, extent)
        steps = self._add_up_partial_sums()
        reduction = Reduction.of(nest) if nest.kind == REDUCE else None
        if reduction is None or target is None or target.is_partial:
            return sequence([*steps, self._iterations()])
        if reduction.combine is not tirx.Add:  # every replica may take in the old value
            return sequence(
                [*steps, self._iterations(), across_lanes(target.storage, target.layout.replicas, reduction.combine)]
            )
        own = self._stand_in(nest.store.buffer, "part", steps)
        count = target.layout.registers
        return sequence(
            [
                *steps,
                repeat("row", count, lambda n: assign(own[n], reduction.identity)),
                self._iterations(),
                across_lanes(own, target.layout.replicas, tirx.Add),
                repeat("row", count, lambda n: assign(target.storage[n], target.storage[n] + own[n])),
            ]
        )

    def _add_up_partial_sums(self) -> list[tirx.Stmt]:
        """Those that the nest reads as values. One that it adds to another partial sum stays in parts."""
        nest, local, steps = self.nest, self.layouts.local, list[tirx.Stmt]()
        target = nest.store.buffer
        if nest.kind != REDUCE and target in local and local[target].is_partial:
            return steps
        for vector in dict.fromkeys(load.source for load in nest.loads if not load.source.same_as(target)):
            if vector in local and (parts := local[vector]).is_partial:
                total = self._stand_in(vector, "total", steps)
                steps += [assign(total[n], parts.storage[n]) for n in range(parts.layout.registers)]
                steps.append(across_lanes(total, parts.layout.replicas, tirx.Add))
        return steps

    def _stand_in(self, vector: tirx.Buffer, suffix: str, steps: list[tirx.Stmt]) -> tirx.Buffer:
        held = self.layouts.local[vector]
        storage = registers(f"{vector.name}_{suffix}", held.layout.registers, dtype_of(vector))
        self.stand_ins[vector] = replace(held, storage=storage)
        steps.append(tirx.AllocBuffer(storage))
        return storage

    def _iterations(self) -> tirx.Stmt:
        layout = self.frame.layout
        if len(layout.axes) == 2 and not layout.is_whole:
            return repeat("block", layout.axes[0][1].extent, self._rows if self._skips_rows() else self._block)
        loop = repeat("element", layout.registers, lambda n: self._iteration(nth_element(layout, n), []))
        if self.nest.store.buffer.scope() == "local":
            return loop
        return when(all_of(tirx.EQ(self.threads.value_of(digit), 0) for digit in layout.replicas), loop)

    def _skips_rows(self) -> bool:
        column, _ = self.frame.axes[1]
        is_in_registers = all(
            each.source.scope() == "local" and not self._is_packed(each) for each in accesses(self.nest)
        )
        return self.nest.guard is not None and column not in variables(self.nest.guard) and is_in_registers

    def _rows(self, block: ir.Expr) -> tirx.Stmt:
        """One branch for each row, where a guard on each element would cost more than it spares."""

        def row(half: ir.Expr) -> tirx.Stmt:
            def element(n: ir.Expr) -> tirx.Stmt:
                return self._at(self.nest.store, ((block, half), (n // 2, n % 2)), [])

            guard = self._at(tirx.Evaluate(self.nest.guard), ((block, half), (0, 0)), []).value
            return when(guard, repeat("element", 2 * self.frame.axes[1][1] // MMA_COLUMN_STEP, element))

        return repeat("half", 2, row)

    def _block(self, block: ir.Expr) -> tirx.Stmt:
        pairs, odd = divmod(self.frame.axes[1][1] // MMA_COLUMN_STEP, 2)
        last = self._groups(block, int32(2 * pairs), 1) if odd else None
        return sequence([repeat("pair", pairs, lambda pair: self._groups(block, pair * 2, 2)), last])

    def _groups(self, block: ir.Expr, group: ir.Expr, count: int) -> tirx.Stmt:
        """One or two groups of 8 columns."""
        nest, steps, size = self.nest, [], count * _PER_GROUP

        def element(n: Index) -> Element:
            return (block, n // 2 % 2), (group + n // _PER_GROUP, n % 2)

        staged: list[tuple[ir.TensorLoad, tirx.Buffer]] = []
        for load in filter(self._can_be_read_early, nest.loads) if nest.guard is None else []:
            if _lookup(load, staged) is None and (row := self._matrix_row(load, block, group, count)) is not None:
                held = registers(f"{load.source.name}_fragment", size, dtype_of(load))
                staged.append((load, held))
                steps += [tirx.AllocBuffer(held), ops.LoadMatrix(row, tirx.address_of(held[0]), 2 * count).stmt()]

        paired: list[tuple[tirx.Cast, tirx.Buffer]] = []
        for cast in self._inner_roundings():
            if _lookup(cast, paired) is None:
                words = registers(f"{cast.value.source.name}_rounded", size // 2, "uint32")
                paired.append((cast, words))
                steps.append(tirx.AllocBuffer(words))
                for n in range(0, size, 2):
                    low, high = (self._register(cast.value, element(at)) for at in (n, n + 1))
                    steps.append(assign(words[n // 2], ops.RoundPair(low, high, dtype_of(cast)).expr()))

        def iteration(n: ir.Expr) -> tirx.Stmt:
            halves = [(cast, half_of(words[n // 2], n % 2, dtype_of(cast))) for cast, words in paired]
            return self._iteration(element(n), [(load, held[n]) for load, held in staged] + halves)

        target, source = accesses(nest)[0], nest.store.value
        transposed = target.source in self.layouts.written_by_columns
        row = self._matrix_row(target, block, group, count, transposed) if nest.guard is None else None
        row = row if dtype_of(target) in HALF_TYPES else None  # stmatrix's values are rounded from float32
        store_matrix = ops.StoreMatrixTransposed if transposed else ops.StoreMatrix
        if row is None and not self._is_packed(target):
            return sequence([*steps, repeat("element", size, iteration)])
        pairs = range(0, size, 2)
        if self._is_packed(source):
            moved = [self._register(source, element(n)) for n in pairs]
            if row is not None:
                return store_matrix(row, tuple(moved)).stmt()
            return sequence(assign(self._register(target, element(n)), moved[n // 2]) for n in pairs)

        decoding: list[tirx.Stmt] = []
        decoded = {n: self._decoded(element, staged, n, decoding) for n in pairs}
        if row is None and decoded[0] is not None:
            return sequence(
                [*steps, *decoding, *(assign(self._register(target, element(n)), decoded[n]) for n in pairs)]
            )

        results = registers(f"{target.source.name}_values", size, "float32")
        compute = repeat("element", size, lambda n: assign(results[n], _before_rounding(iteration(n).value)))
        steps += [tirx.AllocBuffer(results), compute]
        if row is not None:
            return sequence([*steps, store_matrix(row, tuple(results[n] for n in range(size))).stmt()])
        for n in pairs:
            rounded = ops.RoundPair(results[n], results[n + 1], dtype_of(target)).expr()
            steps.append(assign(self._register(target, element(n)), rounded))
        return sequence(steps)

    def _decoded(
        self,
        element: Callable[[Index], Element],
        staged: list[tuple[ir.TensorLoad, tirx.Buffer]],
        n: int,
        steps: list[tirx.Stmt],
    ) -> ir.Expr | None:
        """The pair that starts with the n-th of the staged elements, if both can be had at once."""

        def word_of(load: ir.Expr) -> ir.Expr | None:
            if (held := _lookup(load, staged)) is None:
                return None
            low, high = (tirx.reinterpret("uint16", held[at]).astype("uint32") for at in (n, n + 1))
            return low | high << tirx.const(16, "uint32")

        def at(value: ir.Expr, half: int) -> ir.Expr:
            ready = [(load, held[n + half]) for load, held in staged]
            return self._at(tirx.Evaluate(value), element(n + half), ready).value

        decoder = PairDecoder(dtype_of(self.nest.store.buffer), self.frame.axes[1], self.facts, word_of, at, steps)
        return decoder.decode(self.nest.store.value)

    def _inner_roundings(self) -> list[tirx.Cast]:
        """Where the expression rounds an accumulator to 16 bits and goes on. These are rounded two at a time.

        Left single, ptxas may move them ahead of the wgmma's wait, and then serialises the wgmmas.
        """
        value = self.nest.store.value
        return [
            cast
            for cast in find(value, tirx.Cast)
            if not cast.same_as(value)
            and dtype_of(cast) in HALF_TYPES
            and dtype_of(cast.value) == "float32"
            and isinstance(cast.value, ir.TensorLoad)
            and cast.value.source in self.layouts.accumulators
            and self._can_be_read_early(cast.value)
        ]

    def _can_be_read_early(self, load: ir.TensorLoad) -> bool:
        """For all of a thread's elements at once, whatever the conditions round it."""
        is_guarded = self.nest.guard is not None or load in self._guarded_reads
        return not is_guarded or is_in_bounds(load, self.facts)

    @cached_property
    def _guarded_reads(self) -> set[ir.TensorLoad]:
        return set(guarded_reads(self.nest.store.value))

    def _is_packed(self, value: ir.Expr) -> bool:
        held = self.layouts.local.get(value.source) if isinstance(value, ir.TensorLoad) else None
        return held is not None and held.is_packed

    def _matrix_row(
        self, access: ir.TensorLoad, block: ir.Expr, group: ir.Expr, count: int, transposed: bool = False
    ) -> ir.Expr | None:
        """The 16 bytes that this lane addresses, if ldmatrix or stmatrix can do `access`."""
        layout = self.layouts.shared.get(access.source)
        if layout is None or len(layout.shape) != 2 or element_bytes(access) != 2:
            return None
        (row, _), (column, _) = self.frame.axes
        slot, within = list(access.indices)[:-2], list(access.indices)[-2:]
        row_index, column_index = reversed(within) if transposed else within
        start = offset_from(column, column_index, {row, column})
        if start is None or not row_index.same_as(row) or layout.shape[1] % MMA_COLUMN_STEP:
            return None
        if not self.facts.divides(MMA_COLUMN_STEP, start):
            return None
        lane, top = self.threads.lane, index_of(self.frame.layout.axes[0][:3], [block], self.threads) * 16
        left = start + (group + lane // 16 % count) * MMA_COLUMN_STEP
        at = (left + lane % 8, top + lane // 8 % 2 * 8) if transposed else (top + lane % 16, left)
        return tirx.address_of(layout.element([*slot, *at]))

    def _iteration(self, element: Element, staged: list[tuple[ir.Expr, ir.Expr]]) -> tirx.Stmt:
        """The nest's statement for one of this thread's elements. A packed target is left for the caller to write."""
        return self._at(when(self.nest.guard, self.nest.store), element, staged)

    def _at(self, statement: tirx.Stmt, element: Element, staged: list[tuple[ir.Expr, ir.Expr]]) -> tirx.Stmt:
        along = zip(self.frame.axes, self.frame.layout.axes, element, strict=True)
        values = {var: index_of(digits, own, self.threads) for (var, _), digits, own in along}

        def is_spread(buffer: tirx.Buffer) -> bool:
            return buffer in self.layouts.local and not self.layouts.local[buffer].layout.is_whole

        def move(node: Any) -> Any:
            if isinstance(node, tirx.BufferStore):
                target = node.buffer[tuple(node.indices)]
                in_register = is_spread(node.buffer) and not self._is_packed(target)
                return assign(self._register(target, element), node.value) if in_register else node
            if not is_spread(node.source):
                return node if (ready := _lookup(node, staged)) is None else ready
            register = self._register(node, element)
            return half_of(register, element[-1][-1], dtype_of(node)) if self._is_packed(node) else register

        def rounded(cast: tirx.Cast) -> ir.Expr:
            return cast if (ready := _lookup(cast, staged)) is None else ready

        statement = rewrite(statement, tirx.Cast, rounded)
        statement = rewrite(statement, (ir.TensorLoad, tirx.BufferStore), move)
        return self.layouts.resolve(substitute(statement, values))

    def _register(self, access: ir.TensorLoad, element: Element) -> ir.TensorLoad:
        held = self.stand_ins.get(access.source) or self.layouts.local[access.source]
        fit = self.frame.fit(access, held.layout)
        assert fit is not None
        return held.register(tuple(each.moved(element[each.axis]) for each in fit))


def _lookup(access: ir.Expr, table: Sequence[tuple[ir.Expr, Any]]) -> Any:
    return next((value for known, value in table if structural_equal(known, access)), None)


def _before_rounding(value: ir.Expr) -> ir.Expr:
    """StoreMatrix rounds two values in one instruction, so hand it the float32 that the cast would have rounded."""
    return (
        value.value if isinstance(value, tirx.Cast) and dtype_of(value.value) == "float32" else value.astype("float32")
    )
