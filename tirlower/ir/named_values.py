"""Named values that must not be pasted into their uses.

TVM's passes paste them all, which doubles the code with each step of `b = a * a; c = b * b; ...`.
"""

from typing import Any

from tvm import ir, tirx
from tvm_ffi import structural_visit

from tirlower.ir.nodes import dtype_of, find, rewrite, sequence
from tirlower.ir.numbers import type_of
from tirlower.ir.scalars import Register

_MOST_PASTED = 128  # mentions of variables in one value, written out


def large_names(body: tirx.Stmt) -> set[tirx.Var]:
    """If these are kept, all the others can be pasted."""
    sizes: dict[tirx.Var, int] = {}
    large: set[tirx.Var] = set()

    def measure(binding: tirx.Bind | tirx.Let, visitor: Any) -> None:
        visitor.visit(binding.value)
        if type_of(binding.var).bits and not find(binding.value, ir.TensorLoad):
            size = sum(sizes.get(var, 1) for var in find(binding.value, tirx.Var))
            if size > _MOST_PASTED:
                large.add(binding.var)
            else:
                sizes[binding.var] = size
        if isinstance(binding, tirx.Let):
            visitor.visit(binding.body)

    structural_visit(body, ((tirx.Bind, tirx.Let), measure))
    return large


def with_large_values_in_registers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    large = large_names(func.body)

    def hold(bind: tirx.Bind) -> tirx.Stmt:
        if bind.var not in large:
            return bind
        register = Register(f"{bind.var.name}_held", dtype_of(bind.var))
        return sequence([register.allocate(), register.store(bind.value), tirx.Bind(bind.var, register.load())])

    return func.with_body(rewrite(func.body, tirx.Bind, hold)) if large else func
