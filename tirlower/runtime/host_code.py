"""Write small host functions in TIR, for the steps of a call that would each take a microsecond or two in Python.

A launch takes about four, and torch's whole `matmul` twelve.
"""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import ir, tirx


def compiled(parameters: Sequence[tirx.Var], body: Sequence[tirx.Stmt]) -> tvm.runtime.Module:
    """Its function is `main`. It may be needed first under a PassContext of the user's, which is not meant for it."""
    with tvm.transform.PassContext():
        return tirx.build(tirx.PrimFunc(parameters, tirx.SeqStmt(body)).with_attr("global_symbol", "main"), "llvm")


def call_packed(name: str, *arguments: Any) -> ir.Expr:
    return ir.Call("tirx.tvm_call_packed", [ir.StringImm(name), *arguments], ret_ty="int64")


def array_at(pointer: ir.Expr, length: Any, dtype: str = "int64") -> tuple[Any, tirx.Stmt]:
    """A buffer, and its declaration. `pointer` may be an address."""
    buffer = tirx.decl_buffer((length,), dtype, layout=None)
    return buffer, tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, pointer))


def slot(dtype: str) -> tuple[Any, tirx.Stmt]:
    """One number on the stack, and its declaration."""
    buffer = tirx.decl_buffer((1,), dtype, layout=None)
    return buffer, tirx.AllocBuffer(buffer, {"disable_lower_builtin": True})
