"""Read a nest that is marked as a product."""

from tvm import ir, tirx

from tirlower.errors import ScheduleError
from tirlower.ir.annotations import ELEMENTWISE
from tirlower.ir.nodes import callee, dtype_of, element_bytes, sequence
from tirlower.ir.scalars import assign
from tirlower.ir.tile_ops import Nest, TileMma, TileMmaWait, whole
from tirlower.passes.tiles._base import Context
from tirlower.passes.tiles.recognize_tiles.checks import check_mma

K_MUST_BE_LAST = "tensor cores read 8-bit operands only with K contiguous"


def recognize_product(nest: Nest, context: Context) -> tirx.Stmt:
    mma, steps = _read_product(nest), list[tirx.Stmt]()
    if mma.a_transposed and element_bytes(mma.a.source) == 1:
        mma = mma.replace(a=_transposed_copy(mma.a.source, steps, context), a_transposed=False)
    if mma.b_transposed and element_bytes(mma.b.source) == 1:
        mma = mma.replace(b=_transposed_copy(mma.b.source, steps, context), b_transposed=False)
    check_mma(mma)
    return sequence([*steps, mma.stmt(), TileMmaWait(mma.accumulator, 0).stmt()])


def _transposed_copy(tile: tirx.Buffer, into: list[tirx.Stmt], context: Context) -> ir.TensorRegion:
    """Of a tile that cannot simply be stored transposed, because a product takes it the other way round too."""
    rows, columns = map(int, tile.shape)
    copy = tirx.decl_buffer((columns, rows), dtype_of(tile), f"{tile.name}_transposed", scope="shared")
    i, j = (tirx.Var(name, "int32") for name in "ij")
    transposing = Nest(ELEMENTWISE, ((i, columns), (j, rows)), None, assign(copy[i, j], tile[j, i]))
    into += [tirx.AllocBuffer(copy), transposing.stmt()]
    context.decline(f"threads transpose {tile.name}", K_MUST_BE_LAST, "Load it a second time, from a transposed tensor")
    return whole(copy)


def _read_product(nest: Nest) -> TileMma:
    accumulator, value = nest.store.buffer, nest.store.value
    spans = dict(nest.axes)

    def refuse(why: str) -> ScheduleError:
        return ScheduleError(
            f"The mma that writes {accumulator.name} {why}. It must read "
            "`acc[i, j] += float32(a[i, k]) * float32(b[j, k])` over whole tiles; either operand may have k first."
        )

    def walks_whole(load: ir.TensorLoad) -> bool:
        pairs = zip(load.indices, load.source.shape, strict=True)
        return len(set(load.indices)) == 2 and all(spans.get(index) == int(extent) for index, extent in pairs)

    if nest.guard is not None or len(nest.axes) != 3 or not isinstance(value, tirx.Add):
        raise refuse("is not an unguarded sum over three loops")
    previous, product = (value.a, value.b) if isinstance(value.b, tirx.Mul) else (value.b, value.a)
    if not isinstance(product, tirx.Mul) or not isinstance(previous, ir.TensorLoad):
        raise refuse("does not add one product to its accumulator")
    same_element = all(a.same_as(b) for a, b in zip(previous.indices, nest.store.indices, strict=False))
    operands = [factor.value if isinstance(factor, tirx.Cast) else factor for factor in (product.a, product.b)]
    if not previous.source.same_as(accumulator) or not same_element or any(map(callee, operands)):
        raise refuse("does not add one product to its accumulator")
    if not all(isinstance(load, ir.TensorLoad) and walks_whole(load) for load in (previous, *operands)):
        raise refuse("does not walk three whole tiles")
    row, column = nest.store.indices
    (depth,) = set(spans) - {row, column}
    by_axes = {frozenset(load.indices): load for load in operands}
    a, b = by_axes.get(frozenset({row, depth})), by_axes.get(frozenset({column, depth}))
    if a is None or b is None:
        raise refuse("does not pair a tile of rows with a tile of columns")
    return TileMma(
        whole(accumulator),
        whole(a.source),
        a.indices[0].same_as(depth),
        whole(b.source),
        b.indices[0].same_as(depth),
        tirx.const(True, "bool"),
    )
