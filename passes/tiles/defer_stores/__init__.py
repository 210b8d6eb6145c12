"""Hold a tile's rounded output in registers, and store it a chunk at a time during the next tile's main loop.

    for tile in tiles:                        for tile in tiles:
        for k: multiply                           for k:
        for c in chunks:                              multiply
            C_shared = round(acc[c])     ->           if pending and k == c: C_shared = held[c]; tile_store(C_shared)
            tile_store(C_shared)                  held = round(acc); pending = True
                                              if pending: store what is held

All CTAs finish a tile at about the same time, so their stores come in one burst that the tensor cores would sit out.
Deferred, the epilogue holds them up only for the rounding, and the smallest staging tile is enough. The price is half
as many registers again as the accumulator takes. A tile whose main loop has no trips stores all that is held at once.

An input that is laid out like the output takes the same registers: each chunk of it is read in as soon as the previous
tile's chunk has left. Its load is then hidden too, and needs one small slot.
"""

from tvm import ir, tirx

from tirlower.analysis.prover import Facts
from tirlower.ir.annotations import DEFER_STORES, SPECIALIZE
from tirlower.ir.nodes import (
    constant,
    dtype_of,
    find,
    map_bodies,
    renamed,
    rewrite,
    sequence,
    substitute,
    variables,
    with_body,
)
from tirlower.ir.scalars import assign, declare, int32, is_scalar, registers, when
from tirlower.ir.tile_kernel import TileKernel
from tirlower.ir.tile_ops import Nest, is_leaf, row_and_column, without_allocations
from tirlower.passes.base import Fact
from tirlower.passes.tiles._base import Context, TilePass
from tirlower.passes.tiles.defer_stores.epilogue import Epilogue, Immovable, find_epilogue

_MOST_TRIPS_APART = 4  # further apart buys nothing


class DeferStores(TilePass):
    optional = True
    needs = frozenset({Fact.TILE_OPS, Fact.CHANNELS, Fact.ONE_ROLE})

    def transform_kernel(self, kernel: TileKernel, context: Context) -> TileKernel:
        if not kernel.requests.get(DEFER_STORES):
            return kernel
        kernel = kernel.without(DEFER_STORES)
        try:
            if kernel.requests.get(SPECIALIZE) == 2:
                raise Immovable("two teams already hide each other's stores", "Ask for one or the other")
            return kernel.with_body(_defer(kernel.body, find_epilogue(kernel.body), context.facts))
        except Immovable as obstacle:
            context.decline("the stores are not deferred", *obstacle.args)
            return kernel


def _defer(body: tirx.Stmt, epilogue: Epilogue, facts: Facts) -> tirx.Stmt:
    nest, chunk_loop, source = Nest.match(epilogue.staging), epilogue.chunk_loop, epilogue.input
    assert nest is not None
    tile, ((row, rows), (column, columns)) = nest.store.buffer, row_and_column(nest)
    chunk = tirx.Var("chunk", "int32") if chunk_loop is None else chunk_loop.loop_var
    chunks = 1 if chunk_loop is None else int(chunk_loop.extent)

    def elementwise(target: ir.TensorLoad, value: ir.Expr) -> tirx.Stmt:
        return Nest(nest.kind, nest.axes, None, assign(target, value)).stmt()

    held = tirx.decl_buffer((rows, chunks * columns), dtype_of(tile), f"{tile.name}_held", scope="local")
    element = held[row, column if chunks == 1 else chunk * columns + column]
    prologue = [allocation for allocation in find(body, tirx.AllocBuffer) if allocation.buffer.same_as(tile)]
    prologue.append(tirx.AllocBuffer(held))
    pending = declare("store_pending", 0, prologue)
    restage = elementwise(tile[tuple(nest.store.indices)], element)
    store, saves = _with_saved_scalars(sequence([restage, epilogue.store]), body, chunk, prologue)

    value, fetch = nest.store.value, sequence([])
    changes = {epilogue.store: sequence([*saves, assign(pending, 1)])}
    if source:
        value = rewrite(
            value, ir.TensorLoad, lambda load: element if load.source.same_as(source.element.source) else load
        )
        fetch = when(source.guard, *source.before, elementwise(element, source.element), *source.after)
        changes |= dict.fromkeys(source.before + source.after, sequence([]))
    changes[epilogue.staging] = elementwise(element, value)

    def of_chunk(steps: tirx.Stmt, number: int) -> tirx.Stmt:
        return renamed(substitute(steps, {chunk: number}))

    loop = epilogue.main_loop
    apart = max(min((constant(loop.extent) or 0) // chunks, _MOST_TRIPS_APART), 1)
    trips = [facts.simplify(tirx.min(int32(number * apart), loop.extent - 1)) for number in range(chunks)]
    exchange = sequence([when(pending > 0, store), fetch])
    due = [when(tirx.EQ(loop.loop_var, trip), of_chunk(exchange, number)) for number, trip in enumerate(trips)]
    interleaved = with_body(loop, sequence([loop.body, when(loop.loop_var <= trips[-1], *due)]))
    at_once = [] if facts.holds(loop.extent > 0) else [of_chunk(exchange, number) for number in range(chunks)]
    changes[loop] = sequence([interleaved, when(loop.extent <= 0, *at_once) if at_once else None, assign(pending, 0)])

    walk = without_allocations(_replace(body, changes), {tile})
    return sequence([*prologue, walk, when(pending > 0, *(of_chunk(store, number) for number in range(chunks)))])


def _replace(stmt: tirx.Stmt, changes: dict[tirx.Stmt, tirx.Stmt]) -> tirx.Stmt:
    if stmt in changes:
        return changes[stmt]
    return stmt if is_leaf(stmt) else map_bodies(stmt, lambda inner: _replace(inner, changes))


def _with_saved_scalars(
    later: tirx.Stmt, body: tirx.Stmt, chunk: tirx.Var, prologue: list[tirx.Stmt]
) -> tuple[tirx.Stmt, list[tirx.Stmt]]:
    """`later`, reading copies of the scalars that the next tile will change; and the steps that make the copies."""
    binds = [bind.var for bind in find(body, tirx.Bind)] + [loop.loop_var for loop in find(body, tirx.For)]
    own = {chunk, *(loop.loop_var for loop in find(later, tirx.For))}
    scalars = [allocation.buffer for allocation in find(body, tirx.AllocBuffer) if is_scalar(allocation.buffer)]
    used = variables(later) - own
    copies, saves = {}, []
    for var in (var for var in binds + scalars if var in used):
        copies[var] = copy = registers(f"{var.name}_held", 1, dtype_of(var))
        prologue += [tirx.AllocBuffer(copy), assign(copy[0], tirx.const(0, dtype_of(var)))]
        saves.append(assign(copy[0], var[0] if var in set(scalars) else var))

    def read_copy(load: ir.TensorLoad) -> ir.TensorLoad:
        return copies[load.source][0] if load.source in copies else load

    values = {var: copies[var][0] for var in binds if var in copies}
    return substitute(rewrite(later, ir.TensorLoad, read_copy), values), saves
