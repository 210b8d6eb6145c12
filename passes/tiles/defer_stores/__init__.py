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

A tile that rounds its accumulator into a local tile for itself may go on in any way: with loads, arithmetic, reductions
and several stores. All of that moves, and so runs while products are in flight.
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
from tirlower.passes.tiles.defer_stores.epilogue import Epilogue, Immovable, find_epilogue, find_main_loop
from tirlower.passes.tiles.defer_stores.remainder import Remainder, find_remainder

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
            return kernel.with_body(_defer(kernel.body, context.facts))
        except Immovable as obstacle:
            context.decline("the stores are not deferred", *obstacle.args)
            return kernel


def _defer(body: tirx.Stmt, facts: Facts) -> tirx.Stmt:
    loop, tail = find_main_loop(body)
    remainder = find_remainder(body, tail)
    if remainder and not remainder.obstacle:
        return _defer_remainder(body, loop, remainder, facts)
    try:
        return _defer_one_store(body, find_epilogue(body, loop, sequence(tail)), facts)
    except Immovable as obstacle:
        raise (remainder and remainder.obstacle) or obstacle from None


def _defer_remainder(body: tirx.Stmt, loop: tirx.For, remainder: Remainder, facts: Facts) -> tirx.Stmt:
    prologue = [allocation for allocation in find(body, tirx.AllocBuffer) if allocation.buffer in remainder.lasting]
    pending = declare("store_pending", 0, prologue)
    pieces, saves = _with_saved_scalars(remainder.pieces, body, prologue)
    changes = dict.fromkeys(remainder.steps, sequence([]))
    changes[remainder.steps[0]] = sequence([*saves, assign(pending, 1)])
    changes[loop] = _interleaved(loop, [when(pending > 0, piece) for piece in pieces], pending, facts)
    walk = without_allocations(_replace(body, changes), remainder.lasting)
    return sequence([*prologue, walk, when(pending > 0, *map(renamed, pieces))])


def _defer_one_store(body: tirx.Stmt, epilogue: Epilogue, facts: Facts) -> tirx.Stmt:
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
    (store,), saves = _with_saved_scalars([sequence([restage, epilogue.store])], body, prologue, chunk)

    value, fetch = nest.store.value, sequence([])
    changes = {epilogue.store: sequence([*saves, assign(pending, 1)])}
    if source:
        value = rewrite(
            value, ir.TensorLoad, lambda load: element if load.source.same_as(source.element.source) else load
        )
        fetch = when(source.guard, *source.before, elementwise(element, source.element), *source.after)
        changes |= dict.fromkeys(source.before + source.after, sequence([]))
    changes[epilogue.staging] = elementwise(element, value)

    def by_chunk(steps: tirx.Stmt) -> list[tirx.Stmt]:
        return [substitute(steps, {chunk: number}) for number in range(chunks)]

    exchanges = by_chunk(sequence([when(pending > 0, store), fetch]))
    changes[epilogue.main_loop] = _interleaved(epilogue.main_loop, exchanges, pending, facts)
    walk = without_allocations(_replace(body, changes), {tile})
    return sequence([*prologue, walk, when(pending > 0, *map(renamed, by_chunk(store)))])


def _interleaved(loop: tirx.For, pieces: list[tirx.Stmt], pending: ir.TensorLoad, facts: Facts) -> tirx.Stmt:
    apart = max(min((constant(loop.extent) or 0) // len(pieces), _MOST_TRIPS_APART), 1)
    trips = [facts.simplify(tirx.min(int32(number * apart), loop.extent - 1)) for number in range(len(pieces))]
    due = [when(tirx.EQ(loop.loop_var, trip), renamed(piece)) for piece, trip in zip(pieces, trips, strict=True)]
    at_once = None if facts.holds(loop.extent > 0) else when(loop.extent <= 0, *map(renamed, pieces))
    body = sequence([loop.body, when(loop.loop_var <= trips[-1], *due)])
    return sequence([with_body(loop, body), at_once, assign(pending, 0)])


def _replace(stmt: tirx.Stmt, changes: dict[tirx.Stmt, tirx.Stmt]) -> tirx.Stmt:
    if stmt in changes:
        return changes[stmt]
    return stmt if is_leaf(stmt) else map_bodies(stmt, lambda inner: _replace(inner, changes))


def _with_saved_scalars(
    later: list[tirx.Stmt], body: tirx.Stmt, prologue: list[tirx.Stmt], *own_counters: tirx.Var
) -> tuple[list[tirx.Stmt], list[tirx.Stmt]]:
    """`later`, reading copies of the scalars that the next tile will change; and the steps that make the copies."""
    binds = [bind.var for bind in find(body, tirx.Bind)] + [loop.loop_var for loop in find(body, tirx.For)]
    own = {*own_counters, *(loop.loop_var for loop in find(later, tirx.For))}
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
    return [substitute(rewrite(step, ir.TensorLoad, read_copy), values) for step in later], saves
