"""How a kernel holds its shared memory once that is merged, and how to read it back.

    arena = T.alloc_buffer((49152,), "uint8", scope="shared.dyn", align=1024)
    A_shared = T.decl_buffer((8192,), "bfloat16", data=T.reinterpret(..., T.address_of(arena[0])))
    C_shared = T.decl_buffer((8192,), "float32", data=T.reinterpret(..., T.address_of(arena[16384])))

Every buffer keeps its name, type and indices, and becomes a view at a constant byte offset. No access names the
arena itself. The table of places and lifetimes is an attribute of the kernel, so it outlives the passes that follow.
"""

from dataclasses import dataclass

from tvm import ir, tirx

from tirlower.ir.nodes import callee, constant, element_bytes, find, is_shared, pointee

ARENA = "tirlower.arena"  # on a kernel: its SharedMemory, as nested lists
DYNAMIC_SIZE = "tirx.use_dyn_shared_memory"  # TVM's tag for the launch argument that sizes dynamic shared memory


@dataclass(frozen=True)
class SharedBuffer:
    """One buffer's place. `lifetime` is its first and last step, counting the statements that use shared memory."""

    name: str
    offset: int
    size: int
    lifetime: tuple[int, int]

    @property
    def end(self) -> int:
        return self.offset + self.size

    def overlaps(self, other: "SharedBuffer") -> bool:
        """Whether the two have bytes in common."""
        return self.offset < other.end and other.offset < self.end


@dataclass(frozen=True)
class SharedMemory:
    """A kernel's arena. Look a buffer up by its name, or print the whole as a table.

    `sized_at_launch` names the buffers whose size depends on the arguments. They follow the `nbytes` counted here.
    """

    nbytes: int = 0
    buffers: tuple[SharedBuffer, ...] = ()
    sized_at_launch: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> SharedBuffer:
        for buffer in self.buffers:
            if buffer.name == name:
                return buffer
        raise KeyError(f"no shared buffer is called {name}; there are {[buffer.name for buffer in self.buffers]}")

    def __str__(self) -> str:
        late = [f"{name} follows, with a size set at the launch" for name in self.sized_at_launch]
        if not self.buffers:
            return "\n".join(late) or "no shared memory"
        width = max(len("buffer"), *(len(buffer.name) for buffer in self.buffers))
        lines = [f"{'buffer':<{width}}  {'offset':>7}  {'size':>7}  {'lifetime':<9}  shares bytes with"]
        for buffer in self.buffers:
            sharers = ", ".join(other.name for other in self.buffers if other is not buffer and other.overlaps(buffer))
            steps = "{}-{}".format(*buffer.lifetime)
            lines.append(
                f"{buffer.name:<{width}}  {buffer.offset:>7}  {buffer.size:>7}  {steps:<9}  {sharers}".rstrip()
            )
        return "\n".join([*lines, f"{'total':<{width}}  {'':>7}  {self.nbytes:>7}", *late])


def shared_memory(kernel: tirx.PrimFunc) -> SharedMemory:
    """The arena of a merged kernel. It is empty if the kernel has no shared memory, or has not been merged."""
    if ARENA not in kernel.attrs:
        return SharedMemory()
    nbytes, late, *rows = kernel.attrs[ARENA]
    buffers = [
        SharedBuffer(str(name), int(at), int(size), (int(first), int(last))) for name, at, size, first, last in rows
    ]
    return SharedMemory(int(nbytes), tuple(buffers), tuple(map(str, late)))


def with_shared_memory(kernel: tirx.PrimFunc, memory: SharedMemory) -> tirx.PrimFunc:
    rows = [[buffer.name, buffer.offset, buffer.size, *buffer.lifetime] for buffer in memory.buffers]
    return kernel.with_attr(ARENA, [memory.nbytes, list(memory.sized_at_launch), *rows])


def view(buffer: tirx.Buffer, arena: tirx.Buffer, offset: int | ir.Expr) -> tirx.Stmt:
    """The declaration that puts `buffer` at a byte offset of the arena."""
    return tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, tirx.address_of(arena[offset])))


def storages(root: tirx.Stmt) -> dict[tirx.Buffer, tuple[tirx.Buffer, int | None]]:
    """For each shared buffer or view: the allocation that holds it, and its byte offset there if that is constant."""
    found: dict[tirx.Buffer, tuple[tirx.Buffer, int | None]] = {}
    for stmt in find(root, (tirx.AllocBuffer, tirx.DeclBuffer)):
        if isinstance(stmt, tirx.AllocBuffer):
            if is_shared(stmt.buffer):
                found[stmt.buffer] = (stmt.buffer, 0)
            continue
        parent, offset = _origin(stmt.data)
        if parent in found:
            allocation, start = found[parent]
            found[stmt.buffer] = (allocation, None if start is None or offset is None else start + offset)
    return found


def _origin(pointer: ir.Expr) -> tuple[tirx.Buffer | None, int | None]:
    """The buffer that a pointer leads into, and how many bytes in."""
    match callee(pointer):
        case "tirx.reinterpret":
            return _origin(pointer.args[0])
        case "tirx.buffer_data":
            return pointer.args[0], 0
        case "tirx.address_of" if isinstance(pointee(pointer), ir.TensorLoad):
            element = pointee(pointer)
            index = constant(element.indices[0]) if len(element.indices) == 1 else None
            return element.source, None if index is None else index * element_bytes(element.source)
    return next((var for var in find(pointer, tirx.Var) if tirx.is_buffer_var(var)), None), None
