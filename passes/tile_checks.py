"""What RecognizeTiles refuses: tile programs whose sequential meaning the hardware would not keep."""

from tvm import ir, sym, tirx
from tvm_ffi import structural_equal

from tirlower.errors import ScheduleError
from tirlower.hardware import MMA_COLUMN_STEP, MMA_DEPTH_BYTES, MMA_MAX_COLUMNS, MMA_ROWS, SWIZZLE_SPANS
from tirlower.ir.nodes import constant, dtype_of, element_bytes, find, is_shared, sequence, variables
from tirlower.ir.scalars import is_scalar
from tirlower.ir.tile_ops import (
    Nest,
    TileLoad,
    TileMma,
    TileStore,
    children,
    is_leaf,
    leaves,
    loaded_tile,
    scopes,
    written_buffer,
)

_OPERAND_TYPES = ("float16", "bfloat16", "float8_e4m3fn")


def check_mma(mma: TileMma) -> None:
    accumulator, a, b = mma.accumulator.source, mma.a.source, mma.b.source
    rows, columns = map(int, accumulator.shape)
    depth = int(a.shape[0 if mma.a_transposed else 1])
    step = MMA_DEPTH_BYTES // element_bytes(a)
    narrowest = SWIZZLE_SPANS[-1] // element_bytes(b)
    rules = [
        (accumulator.scope() == "local" and dtype_of(accumulator) == "float32", "accumulate in a local float32 tile"),
        (is_shared(a) and is_shared(b), f"have {a.name} and {b.name} in shared memory"),
        (dtype_of(a) == dtype_of(b) in _OPERAND_TYPES, f"have both operands in one of {', '.join(_OPERAND_TYPES)}"),
        (rows % MMA_ROWS == 0, f"have a multiple of {MMA_ROWS} rows, not {rows}"),
        (
            columns % MMA_COLUMN_STEP == 0 and columns <= MMA_MAX_COLUMNS,
            f"have a multiple of {MMA_COLUMN_STEP} columns, at most {MMA_MAX_COLUMNS}, not {columns}",
        ),
        (depth % step == 0, f"have a depth that is a multiple of {step}, not {depth}"),
        (
            not mma.b_transposed or columns % narrowest == 0,
            f"have a multiple of {narrowest} columns, not {columns}, as {b.name} has its columns contiguous",
        ),
    ]
    for holds, demand in rules:
        if not holds:
            raise ScheduleError(f"To run on tensor cores, the mma that writes {accumulator.name} must {demand}.")


def check_elementwise(nest: Nest) -> None:
    """The iterations will run in parallel, so each must write its own element and read no other that is written."""
    store, name = nest.store, nest.store.buffer.name
    loops = {var: ir.Range(0, extent) for var, extent in nest.axes}
    if not _is_injective(list(store.indices), loops):
        raise ScheduleError(
            f"The {nest.kind} that writes {name} may write one element in several iterations. "
            "Give each iteration its own element; the only reduction of tiles is an mma."
        )
    for load in nest.loads:
        if load.source.same_as(store.buffer) and not structural_equal(load.indices, store.indices):
            raise ScheduleError(
                f"The {nest.kind} that writes {name} reads `{load}`, which another of its iterations may write. "
                "Write to a second tile."
            )


def _is_injective(indices: list[ir.Expr], loops: dict[tirx.Var, ir.Range]) -> bool:
    """Each loop can be read back from an index that is linear in it and in no other loop still unknown."""
    unknown = set(loops)
    for _ in loops:
        for index in indices:
            present = [var for var in unknown if var in variables(index)]
            steps = list(sym.detect_linear_equation(index, present)) if len(present) == 1 else []
            if steps and constant(steps[0]):
                unknown.remove(present[0])
    if unknown:  # several loops in one index, as after a split
        analyzer = sym.Analyzer()
        fused = sym.detect_iter_map(indices, loops, check_level="bijective", analyzer=analyzer)
        return len(fused.indices) > 0 and set(loops) <= variables(indices)
    return True


def check_scalar_step(stmt: tirx.Stmt) -> None:
    """Every thread repeats a statement that is outside the tile operations, so it may only keep a private scalar."""
    if isinstance(stmt, tirx.AllocBuffer | tirx.AssertStmt):
        return
    if isinstance(stmt, tirx.Evaluate) and constant(stmt.value) is not None:
        return
    tiles = [load.source for load in find(stmt, ir.TensorLoad) if load.source.scope() != "global"]
    if isinstance(stmt, tirx.BufferStore):
        tiles.append(stmt.buffer)
    if not all(map(is_scalar, tiles)) or not isinstance(stmt, tirx.Bind | tirx.BufferStore):
        text = str(stmt).strip().splitlines()[-1]
        raise ScheduleError(
            f"`{text}` is in a kernel of tile operations, but in none of them. "
            "Mark its loop nest as a copy, an mma or elementwise."
        )


def check_loaded_tiles(body: tirx.Stmt) -> None:
    """A slot lives from its load to the end of that list of statements, so the tile may be used nowhere else."""
    everywhere = leaves(body)
    for steps in scopes(body):
        for at, tile in enumerate(map(loaded_tile, steps)):
            if tile is None:
                continue
            later = [step for step in leaves(sequence(steps[at + 1 :])) if loaded_tile(step) is None]
            allowed = {steps[at], *later}
            if any(
                tile in variables(s) and s not in allowed for s in everywhere if not isinstance(s, tirx.AllocBuffer)
            ):
                raise ScheduleError(
                    f"{tile.name} is loaded twice, or used before its load or outside the loop or branch that loads "
                    "it. Give each load a tile of its own, and compute it at the loop that uses it."
                )


def check_tensor_order(body: tirx.Stmt) -> None:
    """Loads run ahead and stores lag behind, so a tile may update a tensor in place but not read back what it wrote."""
    steps = _steps(body, ())
    for at, (writer, writer_loops) in enumerate(steps):
        tensor = written_buffer(writer)
        if tensor is None or tensor.scope() != "global":
            continue
        for other_at, (other, other_loops) in enumerate(steps):
            if other_at == at or tensor not in variables(other):
                continue
            repeats = bool(set(writer_loops) & set(other_loops))
            if other_at > at or (repeats and not _same_new_box(other, writer, writer_loops)):
                raise ScheduleError(
                    f"A tile touches {tensor.name} again after it has written it, and nothing orders the two in global "
                    "memory. Keep the value in a shared or local tile, and write it out once."
                )


def _steps(stmt: tirx.Stmt, loops: tuple[tirx.Stmt, ...]) -> list[tuple[tirx.Stmt, tuple[tirx.Stmt, ...]]]:
    if is_leaf(stmt):
        return [(stmt, loops)]
    inner = (*loops, stmt) if isinstance(stmt, tirx.For | tirx.While) else loops
    return [step for child in children(stmt) for step in _steps(child, inner)]


def _same_new_box(reader: tirx.Stmt, writer: tirx.Stmt, loops: tuple[tirx.Stmt, ...]) -> bool:
    """In each trip of the loops, `reader` reads just what `writer` then writes, and no trip repeats another's."""
    tensor = written_buffer(writer)
    boxes = [_box_of(step, tensor) for step in (reader, writer)]
    if boxes[0] is None or boxes[1] is None or not structural_equal(boxes[0], boxes[1]):
        return False
    starts, extents = boxes[0]

    def moves_on(loop: tirx.Stmt) -> bool:
        if not isinstance(loop, tirx.For):
            return False
        steps = (list(sym.detect_linear_equation(start, [loop.loop_var])) for start in starts)
        strides = [constant(step[0]) or 0 if step else 0 for step in steps]
        return constant(loop.extent) == 1 or any(abs(s) >= n for s, n in zip(strides, extents, strict=True))

    return all(map(moves_on, loops))


def _box_of(step: tirx.Stmt, tensor: tirx.Buffer) -> tuple[list[ir.Expr], list[int]] | None:
    analyzer = sym.Analyzer()
    if op := TileLoad.match(step) or TileStore.match(step):
        return [analyzer.simplify(axis.min) for axis in op.tensor.region], [int(a.extent) for a in op.tensor.region]
    nest = Nest.match(step)
    if nest is None:
        return None
    accesses = [load.indices for load in nest.loads if load.source.same_as(tensor)]
    accesses += [nest.store.indices] if nest.store.buffer.same_as(tensor) else []
    if any(not structural_equal(indices, accesses[0]) for indices in accesses):
        return None
    starts, extents = [], []
    for index in accesses[0]:
        terms = list(sym.detect_linear_equation(index, [var for var, _ in nest.axes]))
        if not terms or any(constant(term) not in (0, 1) for term in terms[:-1]):
            return None
        starts.append(analyzer.simplify(terms[-1]))
        extents.append(1 + sum(int(term) * (n - 1) for term, (_, n) in zip(terms, nest.axes, strict=False)))
    return starts, extents
