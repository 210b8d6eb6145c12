"""Let an elementwise output overwrite an input tile in place.

    tile_load(R_shared, residual[...])                    tile_load(R_shared, residual[...])
    C_shared[i, j] = acc[i, j] + R_shared[i, j]     ->    R_shared[i, j] = acc[i, j] + R_shared[i, j]
    tile_store(C[...], C_shared)                          tile_store(C[...], R_shared)

Each thread overwrites only what it has just read, and the staging tile disappears. An output that is staged a few
columns at a time takes the same columns of the input. The bytes then belong to the input's channel, so FormChannels
gives them back to the producer only after the store has read them.

If not even two stages would fit otherwise, an output also takes the place of a loaded tile that is no longer
needed. That holds up the next tile's load, so it is not done for less.
"""

from tvm import ir, tirx
from tvm_ffi import structural_equal

from tirlower.analysis.prover import Facts
from tirlower.analysis.tiles.effects import effects_of
from tirlower.analysis.tiles.shared_bytes import shared_bytes
from tirlower.hardware import SHARED_MEMORY_BYTES, SWIZZLE_SPANS
from tirlower.ir.annotations import DEFER_STORES, ELEMENTWISE, SPECIALIZE
from tirlower.ir.nodes import constant, dtype_of, element_bytes, is_shared, sequence
from tirlower.ir.tile_kernel import TileKernel
from tirlower.ir.tile_ops import Nest, TileLoad, TileStore, leaves, move_tile, scopes, users_of, without_allocations
from tirlower.passes.base import Fact
from tirlower.passes.tiles._base import Context, TilePass
from tirlower.passes.tiles._slots import add_slots, asked_stages


class AliasEpilogueInput(TilePass):
    optional = True
    needs = frozenset({Fact.TILE_OPS, Fact.SINGLE_SLOTS, Fact.SYNCHRONOUS_LOADS})

    def transform_kernel(self, kernel: TileKernel, context: Context) -> TileKernel:
        if kernel.requests.get(SPECIALIZE) == 2:  # each team needs staging bytes that the other never touches
            return kernel
        if DEFER_STORES in kernel.requests:  # the two will share registers instead
            return kernel
        body = kernel.body
        while (aliased := _alias_one(body, context.facts)) is not None:
            body = aliased
        kernel = kernel.with_body(body)
        while (aliased := _into_a_dead_tile(kernel.body)) is not None and not _fits(kernel):
            kernel = kernel.with_body(aliased)
        return kernel


def _fits(kernel: TileKernel) -> bool:
    fewest = {asker: min(stages, 2) for asker, stages in asked_stages(kernel).items()}
    return shared_bytes(add_slots(kernel, fewest)[0]) <= SHARED_MEMORY_BYTES


def _into_a_dead_tile(body: tirx.Stmt) -> tirx.Stmt | None:
    for steps in scopes(body):
        loaded = [load.tile.source for step in steps if (load := TileLoad.match(step))]
        for output in (store.tile.source for step in steps if (store := TileStore.match(step))):
            first, *others = users_of(output, body)
            if not all(step in steps for step in (first, *others)) or not Nest.match(first):
                continue
            later = effects_of(sequence(steps[steps.index(first) :])).touches
            for tile in (tile for tile in loaded if tile not in later and dtype_of(tile) == dtype_of(output)):
                if structural_equal(tile.shape, output.shape):
                    return _overlay(body, output, tile, tirx.const(0, "int32"))
    return None


def _alias_one(body: tirx.Stmt, facts: Facts) -> tirx.Stmt | None:
    for step in leaves(body):
        nest = Nest.match(step)
        if nest is None or nest.kind != ELEMENTWISE or nest.guard is not None or not is_shared(nest.store.buffer):
            continue
        output = nest.store.buffer
        first, *stores = users_of(output, body)
        if not first.same_as(step) or len(stores) != 1 or not TileStore.match(stores[0]):
            continue
        for read in nest.loads:
            steps = users_of(read.source, body) if is_shared(read.source) and len(read.indices) == 2 else []
            if len(steps) != 2 or not TileLoad.match(steps[0]):
                continue
            start = _first_column(nest, read, _loops_between(body, steps[0], step, stores[0]), facts)
            if start is not None:
                return _overlay(body, output, read.source, start)
    return None


def _overlay(body: tirx.Stmt, output: tirx.Buffer, tile: tirx.Buffer, start: ir.Expr) -> tirx.Stmt:
    return move_tile(without_allocations(body, {output}), output, tile, lambda at: [at[0], at[1] + start])


def _loops_between(body: tirx.Stmt, load: tirx.Stmt, nest: tirx.Stmt, store: tirx.Stmt) -> list[tirx.For] | None:
    """The loop, if any, that repeats the nest and its store for one load. None if they are arranged in another way."""
    (steps,) = (steps for steps in scopes(body) if load in steps)
    if nest in steps and store in steps:
        return []
    loops = [s for s in steps if isinstance(s, tirx.For) and {nest, store} <= set(next(scopes(s.body)))]
    return loops or None


def _first_column(nest: Nest, read: ir.TensorLoad, loops: list[tirx.For] | None, facts: Facts) -> ir.Expr | None:
    """Where in the input the output can lie: on just the elements that the nest reads, which no other trip reads."""
    output, tile = nest.store.buffer, read.source
    whole_tile = [(var, int(extent)) for var, extent in zip(nest.store.indices, output.shape, strict=True)]
    if loops is None or dtype_of(tile) != dtype_of(output) or not structural_equal(whole_tile, nest.axes):
        return None
    (row, rows), (column, columns) = nest.axes
    start = loops[0].loop_var * columns if loops and constant(loops[0].extent) != 1 else tirx.const(0, "int32")
    in_panels = columns == int(tile.shape[1]) or columns * element_bytes(tile) % SWIZZLE_SPANS[0] == 0
    reads = [load.indices for load in nest.loads if load.source.same_as(tile)]
    in_place = all(
        indices[0].same_as(row) and constant(facts.simplify(indices[1] - start - column)) == 0 for indices in reads
    )
    fits = rows == int(tile.shape[0]) and int(tile.shape[1]) % columns == 0
    return start if in_panels and in_place and fits else None
