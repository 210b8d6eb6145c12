"""Hold a tile's rounded output in registers, and store it a chunk at a time during the next tile's main loop.

    for tile in tiles:                        for tile in tiles:
        for k: multiply                           for k:
        for c in chunks:                              multiply
            C_shared = round(acc[c])     ->           if pending and k == c: C_shared = held[c]; tile_store(C_shared)
            tile_store(C_shared)                  held = round(acc); pending = True
                                              if pending: store what is held

All CTAs finish a tile at about the same time, so their stores come in one burst that the tensor cores would sit out.
Deferred, the epilogue holds them up only for the rounding, and the smallest staging tile is enough. The price is half
as many registers again as the accumulator takes.
"""

from dataclasses import dataclass

from tvm import ir, tirx

from tirlower.analysis.tile_facts import Facts
from tirlower.ir.annotations import DEFER_STORES, SPECIALIZE, TILE
from tirlower.ir.nodes import (
    constant,
    dtype_of,
    element_bytes,
    find,
    is_shared,
    pointee,
    renamed,
    rewrite,
    sequence,
    statements,
    substitute,
    variables,
    with_body,
)
from tirlower.ir.ops import ChannelWait
from tirlower.ir.scalars import assign, declare, int32, registers, when
from tirlower.ir.tile_kernel import TileKernel
from tirlower.ir.tile_ops import (
    Nest,
    TileMma,
    leaves,
    map_leaves,
    map_scopes,
    scopes,
    without_allocations,
    writes_tensor,
)
from tirlower.passes.base import Fact
from tirlower.passes.tile_pass import Context, TilePass

_MOST_TRIPS_APART = 4  # further apart buys nothing


class _Declined(Exception):
    """Its arguments are the reason and the remedy."""


@dataclass(frozen=True, eq=False)
class _Epilogue:
    main_loop: tirx.For
    chunk_loop: tirx.For | None
    staging: tirx.Stmt  # the nest that writes the staging tile
    store: tirx.Stmt


class DeferStores(TilePass):
    needs = frozenset({Fact.TILE_OPS, Fact.CHANNELS, Fact.ONE_ROLE})

    def transform_kernel(self, kernel: TileKernel, context: Context) -> TileKernel:
        if not kernel.requests.get(DEFER_STORES):
            return kernel
        kernel = kernel.without(DEFER_STORES)
        try:
            if kernel.requests.get(SPECIALIZE) == 2:
                raise _Declined("two teams already hide each other's stores", "Ask for one or the other")
            return kernel.with_body(_defer(kernel.body, _find_epilogue(kernel.body, context.facts), context.facts))
        except _Declined as declined:
            context.decline("the stores are not deferred", *declined.args)
            return kernel


def _find_epilogue(body: tirx.Stmt, facts: Facts) -> _Epilogue:
    tiles = [stmt for stmt in find(body, tirx.AttrStmt) if stmt.attr_key == TILE]
    if not tiles:
        raise _Declined("the kernel is not persistent, so there is no next tile", "Ask for persistence too")
    steps = next((steps for steps in scopes(tiles[0]) if any(map(_is_main_loop, steps))), [])
    loop = next(filter(_is_main_loop, steps), None)
    if loop is None or constant(loop.min) != 0 or not facts.holds(loop.extent > 0):
        raise _Declined("the tile has no main loop that is sure to run", "Drop the request")
    tail = sequence(steps[steps.index(loop) + 1 :])
    stores = [step for step in leaves(body) if writes_tensor(step)]
    if len(stores) != 1 or stores[0] not in leaves(tail):
        raise _Declined("the tile does not end in exactly one store", "Drop the request")

    (neighbours,) = (steps for steps in scopes(tail) if stores[0] in steps)
    staging = neighbours[neighbours.index(stores[0]) - 1]
    nest = Nest.match(staging)
    tile = nest.store.buffer if nest else None
    users = [step for step in leaves(body) if tile in variables(step) and not isinstance(step, tirx.AllocBuffer)]
    if nest is None or tile is None or not is_shared(tile) or not _is_plain_store(stores[0], tile):
        raise _Declined("the output is not staged in shared memory just before its store", "Stage it")
    if any(pointee(riding).source.same_as(tile) for wait in ChannelWait.find(body) for riding in wait.tiles):
        raise _Declined(f"the output lies in {tile.name}, which the next tile loads", "Drop the request")
    whole_tile = [(index, int(extent)) for index, extent in zip(nest.store.indices, tile.shape, strict=True)][-2:]
    is_whole = len(nest.axes) == 2 and all(
        a.same_as(b) and m == n for (a, m), (b, n) in zip(whole_tile, nest.axes, strict=True)
    )
    if element_bytes(tile) != 2 or nest.guard is not None or not is_whole or len(users) != 2:
        raise _Declined(f"{tile.name} is not a 16-bit tile that is written whole, once", "Drop the request")

    loops = [inner for inner in find(tail, (tirx.For, tirx.While)) if stores[0] in leaves(inner) and inner != stores[0]]
    if len(loops) > 1 or not all(
        isinstance(s, tirx.For) and constant(s.min) == 0 and constant(s.extent) for s in loops
    ):
        raise _Declined("the store repeats in more than one loop of constant length", "Drop the request")
    if loops and stores[0] not in statements(loops[0].body):
        raise _Declined("some chunks of the output may be skipped", "Drop the request")
    return _Epilogue(loop, loops[0] if loops else None, staging, stores[0])


def _is_main_loop(stmt: tirx.Stmt) -> bool:
    return isinstance(stmt, tirx.For) and any(map(TileMma.match, statements(stmt.body)))


def _is_plain_store(store: tirx.Stmt, tile: tirx.Buffer) -> bool:
    """It reads the staging tile, and no other tile that will have changed by the time it runs."""
    buffers = [var for var in variables(store) if isinstance(var.ty, tirx.BufferType) and var.scope() != "global"]
    return tile in set(buffers) and all(var.same_as(tile) or _is_scalar(var) for var in buffers)


def _is_scalar(buffer: tirx.Buffer) -> bool:
    return buffer.scope() == "local" and [constant(extent) for extent in buffer.shape] == [1]


def _defer(body: tirx.Stmt, epilogue: _Epilogue, facts: Facts) -> tirx.Stmt:
    nest, chunk_loop = Nest.match(epilogue.staging), epilogue.chunk_loop
    assert nest is not None
    tile, ((row, rows), (column, columns)) = nest.store.buffer, nest.axes
    chunk = tirx.Var("chunk", "int32") if chunk_loop is None else chunk_loop.loop_var
    chunks = 1 if chunk_loop is None else int(chunk_loop.extent)

    held = tirx.decl_buffer((rows, chunks * columns), dtype_of(tile), f"{tile.name}_held", scope="local")
    element = held[row, column if chunks == 1 else chunk * columns + column]
    prologue = [allocation for allocation in find(body, tirx.AllocBuffer) if allocation.buffer.same_as(tile)]
    prologue.append(tirx.AllocBuffer(held))
    pending = declare("store_pending", 0, prologue)
    restage = Nest(nest.kind, nest.axes, None, tirx.BufferStore(tile, element, nest.store.indices)).stmt()
    later, saves = _with_saved_scalars(sequence([restage, epilogue.store]), body, chunk, prologue)

    def store_chunk(number: int) -> tirx.Stmt:
        return renamed(substitute(later, {chunk: number}))

    def hold(step: tirx.Stmt) -> tirx.Stmt:
        if step.same_as(epilogue.staging):
            return Nest(nest.kind, nest.axes, None, assign(element, nest.store.value)).stmt()
        return sequence([*saves, assign(pending, 1)]) if step.same_as(epilogue.store) else step

    loop = epilogue.main_loop
    apart = max(min((constant(loop.extent) or 0) // chunks, _MOST_TRIPS_APART), 1)
    trips = [facts.simplify(tirx.min(int32(number * apart), loop.extent - 1)) for number in range(chunks)]
    due = when(pending > 0, *(when(tirx.EQ(loop.loop_var, trip), store_chunk(n)) for n, trip in enumerate(trips)))

    def interleave(steps: list[tirx.Stmt], _owner: tirx.Stmt | None) -> list[tirx.Stmt]:
        def extended(step: tirx.Stmt) -> tirx.Stmt:
            if not isinstance(step, tirx.For) or not step.loop_var.same_as(loop.loop_var):
                return step
            return sequence([with_body(step, sequence([step.body, due])), assign(pending, 0)])

        return [extended(step) for step in steps]

    walk = map_scopes(map_leaves(without_allocations(body, {tile}), hold), interleave)
    return sequence([*prologue, walk, when(pending > 0, *map(store_chunk, range(chunks)))])


def _with_saved_scalars(
    later: tirx.Stmt, body: tirx.Stmt, chunk: tirx.Var, prologue: list[tirx.Stmt]
) -> tuple[tirx.Stmt, list[tirx.Stmt]]:
    """`later`, reading copies of the scalars that the next tile will change; and the steps that make the copies."""
    binds = [bind.var for bind in find(body, tirx.Bind)] + [loop.loop_var for loop in find(body, tirx.For)]
    own = {chunk, *(loop.loop_var for loop in find(later, tirx.For))}
    scalars = [allocation.buffer for allocation in find(body, tirx.AllocBuffer) if _is_scalar(allocation.buffer)]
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
