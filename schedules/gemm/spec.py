"""A matrix product and its epilogue, before any tiling. Every built-in schedule starts from one."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import ir, tirx
from tvm_ffi import structural_equal

from tirlower import hardware
from tirlower.ir.nodes import constant, dtype_of, element_bytes, find, substitute, variables
from tirlower.schedules.dtypes import OUTPUT_TYPES, itemsize
from tirlower.schedules.gemm.windows import Window
from tirlower.schedules.planner.problem import SCALE_BLOCK


def index_var(name: str) -> tirx.Var:
    return tirx.Var(name, "int32")


def as_expr(value: Any) -> ir.Expr:
    return tirx.const(value, "int32") if isinstance(value, int) else value


@dataclass(frozen=True, eq=False)
class Axes:
    """The variables that a product's expressions are written in."""

    batch: tirx.Var = field(default_factory=lambda: index_var("batch"))
    row: tirx.Var = field(default_factory=lambda: index_var("row"))
    column: tirx.Var = field(default_factory=lambda: index_var("column"))
    depth: tirx.Var = field(default_factory=lambda: index_var("depth"))
    total: tirx.Var = field(
        default_factory=lambda: tirx.Var("total", "float32")
    )  # the finished sum; int32, of integers


@dataclass(frozen=True, eq=False)
class Routing:
    """What a grouped product reads from its index tensor. Here `row` stands for a tile's first row."""

    scalars: list[tuple[tirx.Var, ir.Expr]]
    live: ir.Expr  # whether the tile runs
    row_limit: ir.Expr | None = None  # if set, rows from here on belong to another group
    row_alignment: int = 0  # if set, the group changes only at multiples of this many rows


@dataclass(frozen=True, eq=False)
class Section:
    """One more sum with the same A, such as a gate's value. A tile holds the same columns of each."""

    total: tirx.Var
    b: ir.TensorLoad


@dataclass(frozen=True, eq=False)
class Partner:
    """The finished sum at another column of the same row, as a rotary embedding reads it."""

    total: tirx.Var
    run: int  # so many columns are at the same distance from their partners
    distances: tuple[int, ...]  # of each run in turn, and then again; no partner is outside this period

    @property
    def period(self) -> int:
        return self.run * len(self.distances)


@dataclass(frozen=True, eq=False)
class RowReduction:
    """`var` is `start`, combined with `value` at every column of the row."""

    var: tirx.Var
    value: ir.Expr
    combine: Any  # tirx.Add, Max or Min
    start: ir.Expr


@dataclass(frozen=True, eq=False)
class Product:
    """total = sum over depth of a * b, for each batch, row and column; then each of `outputs` is stored."""

    params: list[tirx.Var]
    axes: Axes
    batches: ir.Expr
    m: ir.Expr
    n: ir.Expr
    k: ir.Expr
    a: ir.TensorLoad
    b: ir.TensorLoad
    outputs: list[tirx.BufferStore]
    block_scales: tuple[ir.TensorLoad, ir.TensorLoad] | None = None  # A's and B's; each term is multiplied by both
    routing: Routing | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    values: list[tirx.Bind | RowReduction] = field(default_factory=list)  # named for later ones and for `outputs`
    sections: list[Section] = field(default_factory=list)
    partners: list[Partner] = field(default_factory=list)
    scale_depth: int = SCALE_BLOCK  # so many terms share their block scales
    column_scales: bool = False  # B's differ from column to column, and not only from block to block

    def __str__(self) -> str:
        """What is computed, and nothing about how."""
        routing = [value for _, value in self.routing.scalars] if self.routing else []
        steps = [*self.operands, *(self.block_scales or ()), *routing, *(step.value for step in self.values)]
        steps += [part for output in self.outputs for part in (output.buffer[tuple(output.indices)], output.value)]
        return "; ".join(str(step).splitlines()[-1] for step in steps)

    @property
    def operands(self) -> list[ir.TensorLoad]:
        return [self.a, self.b, *(section.b for section in self.sections)]

    @property
    def reduces_rows(self) -> bool:
        return any(isinstance(value, RowReduction) for value in self.values)

    def substituted(self, new: Mapping[tirx.Var, Any]) -> "Product":
        """With other tensors, or other expressions for its variables."""
        values = [
            dataclasses.replace(value, value=substitute(value.value, new))
            if isinstance(value, RowReduction)
            else substitute(value, new)
            for value in self.values
        ]
        return dataclasses.replace(
            self,
            params=[new.get(param, param) for param in self.params],
            a=substitute(self.a, new),
            b=substitute(self.b, new),
            outputs=[substitute(output, new) for output in self.outputs],
            block_scales=self.block_scales and tuple(substitute(list(self.block_scales), new)),
            values=values,
            sections=[Section(section.total, substitute(section.b, new)) for section in self.sections],
        )

    def is_transposed(self, operand: ir.TensorLoad) -> bool:
        """Whether K is not the operand's contiguous axis."""
        return self.axes.depth not in variables(operand.indices[-1])

    def epilogue_loads(self) -> list[ir.TensorLoad]:
        return distinct(find([step.value for step in (*self.values, *self.outputs)], ir.TensorLoad))

    def tile_inputs(self) -> list[ir.TensorLoad]:
        """The epilogue's inputs that are laid out like the output, and so can be staged in shared memory."""
        return [load for load in self.epilogue_loads() if self.is_staged(load.source, load.indices)]

    def table_inputs(self) -> list[ir.TensorLoad]:
        """Other inputs of which a tile reads a box, such as `cos[row, column % 128]`.

        Staging rules out swapped and split tiles, so it is for epilogues that rule those out already.
        """
        spans = {self.axes.row: hardware.MMA_ROWS, self.axes.column: hardware.TMA_ALIGNMENT}
        written = {output.buffer for output in self.outputs}
        return [
            load
            for load in (self.epilogue_loads() if self.partners or self.sections or self.reduces_rows else [])
            if not self.is_staged(load.source, load.indices)
            and load.source not in written
            and dtype_of(load) in OUTPUT_TYPES
            and tma_condition(load.source) == []
            and variables(list(load.indices)) <= {*spans, self.axes.batch}
            and Window.of(load, spans)
        ]

    def vector_inputs(self, axis: tirx.Var) -> list[ir.TensorLoad]:
        """The epilogue's inputs that, within a batch, depend on `axis` alone."""

        def is_vector(load: ir.TensorLoad) -> bool:
            walked = [index for index in load.indices if axis in variables(index)]
            return len(walked) == 1 and variables(list(load.indices)) <= {axis, self.axes.batch}

        return list(filter(is_vector, self.epilogue_loads()))

    def is_staged(self, buffer: tirx.Buffer, indices: Sequence[ir.Expr]) -> bool:
        row, column = self.axes.row, self.axes.column
        walked = [index for index in indices if variables(index) & {row, column}]
        if len(walked) != 2 or not indices[-1].same_as(column) or find(list(indices), ir.TensorLoad):
            return False
        starts = [var for var, _ in self.routing.scalars] if self.routing else []
        is_box = any(same(walked[0], index) for index in (row, *(start + row for start in starts)))
        return is_box and dtype_of(buffer) in OUTPUT_TYPES

    def tiled_tensors(self) -> list[tirx.Buffer]:
        """The tensors that move through shared memory a tile at a time."""
        loads = [*self.operands, *self.tile_inputs(), *self.table_inputs()]
        stores = [store.buffer for store in self.outputs if self.is_staged(store.buffer, store.indices)]
        return distinct([load.source for load in loads] + stores)


def distinct(nodes: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    for node in nodes:
        if not any(same(node, other) for other in found):
            found.append(node)
    return found


def same(left: Any, right: Any) -> bool:
    if isinstance(left, tirx.Var):
        return bool(left.same_as(right))
    return bool(structural_equal(left, right))


def tensor(name: str, shape: Sequence[Any], dtype: str, strides: Sequence[Any] = (), alignment: int = 0) -> tirx.Buffer:
    """A parameter. Unless told otherwise, it asks for no more alignment than its element's."""
    sizes, steps = [as_expr(size) for size in shape], [as_expr(step) for step in strides]
    return tirx.decl_buffer(sizes, dtype, name, strides=steps or None, data_alignment=alignment or itemsize(dtype))


def realigned(product: Product, tensors: Iterable[tirx.Buffer], alignment: int) -> Product:
    """The same product, with these parameters declared to start on a multiple of `alignment` bytes."""
    new = {old: tensor(old.name, old.shape, dtype_of(old), old.strides, alignment) for old in tensors}
    return product.substituted(new)


def is_threaded(product: Product, operand: ir.TensorLoad) -> bool:
    """Whether TMA can never bring the operand in as the tensor cores need it."""
    return tma_condition(operand.source) is None or (element_bytes(operand) == 1 and product.is_transposed(operand))


def rows_contiguous(product: Product) -> list[ir.Expr]:
    """What must hold at the call for TMA to load A's block scales; nothing if it never can."""
    if product.block_scales is None or len(product.block_scales[0].source.strides) < 2:
        return []
    scales = product.block_scales[0]
    *batch, rows, blocks = scales.source.strides
    step = hardware.TMA_ALIGNMENT // element_bytes(scales)
    pitches = [claim for pitch in (*batch, blocks) for claim in (tirx.EQ(pitch % step, as_expr(0)), pitch > 0)]
    return [tirx.EQ(rows, as_expr(1)), *pitches] if scales.indices[-2].same_as(product.axes.row) else []


def tma_condition(buffer: tirx.Buffer) -> list[ir.Expr] | None:
    """What must hold at the call for TMA to address `buffer`, or None if it never can."""
    step = hardware.TMA_ALIGNMENT // element_bytes(buffer)
    if len(buffer.strides) and constant(buffer.strides[-1]) != 1:
        return None
    pitches = list(buffer.strides)[:-1] if len(buffer.strides) else [buffer.shape[-1]]
    if any((constant(pitch) or 0) % step for pitch in pitches):
        return None
    symbolic = [pitch for pitch in pitches if constant(pitch) is None]
    return [claim for pitch in symbolic for claim in (tirx.EQ(pitch % step, as_expr(0)), pitch > 0)]
