"""The parts of a persistent tile that DeferStores moves, or why they cannot move."""

from dataclasses import dataclass

from tvm import ir, tirx

from tirlower.analysis.effects import Completion
from tirlower.analysis.tiles.effects import effects_of
from tirlower.ir.annotations import TILE
from tirlower.ir.nodes import (
    constant,
    dtype_of,
    element_bytes,
    find,
    is_shared,
    pointee,
    sequence,
    statements,
    variables,
)
from tirlower.ir.ops import ChannelWait
from tirlower.ir.rings import Ring
from tirlower.ir.scalars import all_of, is_scalar
from tirlower.ir.tile_ops import Nest, SlotRelease, TileMma, leaves, scopes, users_of, writes_tensor, written_buffer


class Immovable(Exception):
    """Its arguments are the reason and the remedy."""

    def __init__(self, why: str, remedy: str = "Drop the request") -> None:
        super().__init__(why, remedy)


@dataclass(frozen=True, eq=False)
class Input:
    """A chunk that is loaded for the staging nest alone, and is laid out like its output."""

    element: ir.TensorLoad
    before: list[tirx.Stmt]  # its acquire, fill and wait
    after: list[tirx.Stmt]  # its release, and the step of its ring
    guard: ir.Expr | None  # under which the epilogue runs


@dataclass(frozen=True, eq=False)
class Epilogue:
    main_loop: tirx.For
    chunk_loop: tirx.For | None
    staging: tirx.Stmt  # the nest that writes the staging tile
    store: tirx.Stmt
    input: Input | None


def find_main_loop(body: tirx.Stmt) -> tuple[tirx.For, list[tirx.Stmt]]:
    """And the steps that follow it."""
    tiles = [stmt for stmt in find(body, tirx.AttrStmt) if stmt.attr_key == TILE]
    if not tiles:
        raise Immovable("the kernel is not persistent, so there is no next tile", "Ask for persistence too")
    steps = next((steps for steps in scopes(tiles[0]) if any(map(_is_main_loop, steps))), [])
    loop = next(filter(_is_main_loop, steps), None)
    if loop is None or constant(loop.min) != 0:
        raise Immovable("the tile has no main loop that counts from zero")
    return loop, steps[steps.index(loop) + 1 :]


def find_epilogue(body: tirx.Stmt, loop: tirx.For, tail: tirx.Stmt) -> Epilogue:
    stores = [step for step in leaves(body) if writes_tensor(step)]
    if len(stores) != 1 or stores[0] not in leaves(tail):
        remedy = "Copy the accumulator to a 16-bit local tile, and make every store from that"
        raise Immovable("the tile does not end in exactly one store", remedy)

    (store,) = stores
    (neighbours,) = (steps for steps in scopes(tail) if store in steps)
    staging = _staging_nest(store, neighbours, body)
    loops = [inner for inner in find(tail, (tirx.For, tirx.While)) if store in leaves(inner) and inner != store]
    is_counted = all(
        isinstance(inner, tirx.For) and constant(inner.min) == 0 and constant(inner.extent) for inner in loops
    )
    if len(loops) > 1 or not is_counted or (loops and store not in statements(loops[0].body)):
        raise Immovable("the output's chunks are not stored one to a trip of a single loop of constant length")
    chunk_loop = loops[0] if loops else None
    if chunk_loop is not None and variables(store) & _scalars_set_in(chunk_loop):
        raise Immovable("a scalar that changes from chunk to chunk places the store", "Place it by the loop's counter")
    source = _input(staging, neighbours, chunk_loop is not None, tail, _scalars_set_in(sequence([loop, tail])))
    return Epilogue(loop, chunk_loop, staging, store, source)


def _scalars_set_in(stmt: tirx.Stmt) -> set[tirx.Var]:
    stores = {store.buffer for store in find(stmt, tirx.BufferStore) if is_scalar(store.buffer)}
    return stores | {bind.var for bind in find(stmt, tirx.Bind)}


def _is_main_loop(stmt: tirx.Stmt) -> bool:
    return isinstance(stmt, tirx.For) and any(map(TileMma.match, statements(stmt.body)))


def _staging_nest(store: tirx.Stmt, neighbours: list[tirx.Stmt], body: tirx.Stmt) -> tirx.Stmt:
    buffers = [var for var in variables(store) if isinstance(var.ty, tirx.BufferType) and var.scope() != "global"]
    tiles = [buffer for buffer in buffers if not is_scalar(buffer)]
    if len(tiles) != 1 or not is_shared(tiles[0]):
        raise Immovable("the output is not staged in shared memory", "Stage it")
    (tile,) = tiles
    staging, *others = users_of(tile, body)
    nest = Nest.match(staging)
    is_sole_writer = nest and others == [store] and staging in neighbours and tile.same_as(written_buffer(staging))
    if not nest or not is_sole_writer or nest.guard is not None or element_bytes(tile) != 2:
        raise Immovable(f"{tile.name} is not a 16-bit tile that one elementwise operation writes for the store alone")
    if not _walks_whole(nest, tile[tuple(nest.store.indices)]):
        raise Immovable(f"{tile.name} is not written whole")
    if not any(load.source.scope() == "local" and len(load.indices) == 2 for load in nest.loads):
        raise Immovable(f"{tile.name} is not computed from a local tile")
    return staging


def _walks_whole(nest: Nest, access: ir.TensorLoad) -> bool:
    sides = list(zip(access.indices, access.source.shape, strict=True))[-2:]
    return len(nest.axes) == len(sides) == 2 and all(
        index.same_as(var) and int(side) == extent
        for (index, side), (var, extent) in zip(sides, nest.axes, strict=True)
    )


def _input(
    staging: tirx.Stmt, neighbours: list[tirx.Stmt], is_chunked: bool, tail: tirx.Stmt, changing: set[tirx.Var]
) -> Input | None:
    nest, waits = Nest.match(staging), ChannelWait.find(neighbours)
    assert nest is not None
    for wait in (wait for wait in waits if len(wait.tiles) == 1):
        tile = pointee(wait.tiles[0]).source
        reads = [load for load in nest.loads if load.source.same_as(tile)]
        if not reads or dtype_of(tile) != dtype_of(nest.store.buffer) or not all(_walks_whole(nest, r) for r in reads):
            continue
        steps = [step for step in neighbours if tile in effects_of(step).touches]
        before, after = steps[: steps.index(staging)], steps[steps.index(staging) + 1 :]
        only_arrives = all(effects_of(leaf).completion is Completion.CHANNEL for leaf in leaves(sequence(before)))
        if not only_arrives or not all(map(SlotRelease.match, after)) or (is_chunked and len(waits) > 1):
            continue
        advances = [step for step in neighbours if is_chunked and Ring.match(step)]
        guards = [branch for branch in find(tail, tirx.IfThenElse) if staging in leaves(branch)]
        needed = variables([before, [guard.condition for guard in guards]]) - {tile}
        if not needed & changing and all(guard.else_case is None for guard in guards):
            return Input(reads[0], before, [*after, *advances], all_of(guard.condition for guard in guards))
    return None
