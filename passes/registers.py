"""A per-thread variable that can be assigned again, and that outlives the branch in which it is set."""

from typing import Any

from tvm import DataType, ir, tirx


class Register:
    def __init__(self, name: str, dtype: str) -> None:
        lanes = DataType(dtype).lanes
        self.dtype = dtype
        self.buffer = tirx.decl_buffer((lanes,), dtype.removesuffix(f"x{lanes}"), name, scope="local")
        self._index = tirx.const(0, "int32") if lanes == 1 else tirx.Ramp(0, 1, lanes)

    def allocate(self) -> tirx.Stmt:
        return tirx.AllocBuffer(self.buffer)

    def load(self) -> ir.Expr:
        return tirx.BufferLoad(self.buffer, [self._index])

    def store(self, value: Any) -> tirx.Stmt:
        value = tirx.const(value, self.dtype) if isinstance(value, int) else value
        return tirx.BufferStore(self.buffer, value, [self._index])
