"""Some of TVM's passes, each shielded from the input that it would get wrong."""

from collections.abc import Callable

import tvm
from tvm import ir, s_tir, tirx
from tvm_ffi import structural_mutate, structural_visit

from tirlower.ir.launches import is_kernel
from tirlower.ir.nodes import callee, dtype_of, find, is_shared, pointee, rewrite, sequence
from tirlower.ir.shields import HiddenAllocations, touch, without_touches


def place_allocations(mod: tvm.IRModule) -> tvm.IRModule:
    """PlanAndUpdateBufferAllocationLocation, except that a hand-written loop may carry a shared buffer's contents.

    The pass sinks an allocation into the innermost loop that holds all its accesses. A schedule's blocks make that
    safe. Bare statements promise nothing: `if k > 0: use(S)` may read what the last iteration left.
    """
    return _shielded(s_tir.transform.PlanAndUpdateBufferAllocationLocation(), _pin_outside_loops, mod)


def compact_allocations(mod: tvm.IRModule) -> tvm.IRModule:
    """CompactBufferAllocation, except that `address_of(buffer[i])` may reach all of the buffer, not one element."""
    return _shielded(s_tir.transform.CompactBufferAllocation(), _touch_addressed_buffers, mod)


def rewrite_private_storage(mod: tvm.IRModule) -> tvm.IRModule:
    """StorageRewrite, off shared memory: it would overlay buffers by textual order and drop their alignment."""
    hidden = HiddenAllocations()
    return _each(hidden.reveal, tirx.transform.StorageRewrite()(_each(hidden.hide, mod)))


def inject_async_copies(mod: tvm.IRModule) -> tvm.IRModule:
    """InjectPTXAsyncCopy, with a 64-bit source offset moved into the pointer: its CUDA helper takes an `int`."""

    def fold_offset(call: ir.Call) -> ir.Expr:
        if callee(call) != "tirx.s_tir.cp_async_raw" or dtype_of(call.args[3]) != "int64":
            return call
        destination, at, source, offset, *rest = call.args
        pointer = tirx.address_of(source.args[0][offset])
        return ir.Call(call.op, [destination, at, pointer, tirx.const(0, "int32"), *rest], ret_ty=call.ty)

    injected = s_tir.transform.InjectPTXAsyncCopy()(mod)
    return _each(lambda func: func.with_body(rewrite(func.body, ir.Call, fold_offset)), injected)


def share_subexpressions(mod: tvm.IRModule) -> tvm.IRModule:
    """CommonSubexprElim, except on what only a buffer's shape mentions: a kernel is not given those variables."""
    return _each(_drop_unevaluable_binds, tirx.transform.CommonSubexprElim()(mod))


def _drop_unevaluable_binds(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if not is_kernel(func):
        return func
    known = {*func.params, *(loop.loop_var for loop in find(func.body, tirx.For))}
    known |= {axis.var for axis in find(func.body, tirx.IterVar)} | {let.var for let in find(func.body, tirx.Let)}
    dropped: set[tirx.Var] = set()
    for bind in find(func.body, tirx.Bind):
        evaluable = not bind.var.name.startswith("cse_") or all(
            var in known or tirx.is_buffer_var(var) for var in _own_variables(bind.value)
        )
        (known if evaluable else dropped).add(bind.var)
    if not dropped:
        return func
    return func.with_body(rewrite(func.body, tirx.Bind, lambda s: tirx.Evaluate(0) if s.var in dropped else s))


def _own_variables(expr: ir.Expr) -> list[tirx.Var]:
    """The variables of an expression, without those in the shapes of its buffers."""
    found: list[tirx.Var] = []
    structural_visit(expr, (tirx.Var, lambda var, _: found.append(var)))
    return found


def _each(change: Callable[[tirx.PrimFunc], tirx.PrimFunc], mod: tvm.IRModule) -> tvm.IRModule:
    functions = {name: change(f) if isinstance(f, tirx.PrimFunc) else f for name, f in mod.functions.items()}
    return tvm.IRModule(functions, attrs=mod.attrs, global_infos=mod.global_infos)


def _shielded(
    stock: tvm.transform.Pass, add_touches: Callable[[tirx.PrimFunc], tirx.PrimFunc], mod: tvm.IRModule
) -> tvm.IRModule:
    touched = _each(add_touches, mod)
    if all(touched[name].same_as(func) for name, func in mod.functions.items()):
        return stock(mod)
    return _each(without_touches, stock(touched))


def _pin_outside_loops(func: tirx.PrimFunc) -> tirx.PrimFunc:
    declared = {buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers}
    shared = {buffer for buffer in declared if is_shared(buffer)}
    if not shared:
        return func
    in_kernel = False

    def pin(loop: tirx.For, mutator: object) -> tirx.Stmt:
        nonlocal in_kernel
        outside, is_thread = in_kernel, loop.kind == tirx.ForKind.THREAD_BINDING
        in_kernel = outside or is_thread
        changed = mutator.default_mutate(loop)  # type: ignore[attr-defined]
        in_kernel = outside
        if is_thread or not outside:
            return changed
        carried = [buffer for buffer in _bare_accesses(loop) if buffer in shared]
        return sequence([*(touch(buffer[(0,) * len(buffer.shape)]) for buffer in carried), changed])

    body = structural_mutate(func.body, (tirx.For, pin))
    return func if body.same_as(func.body) else func.with_body(rewrite(body, tirx.SeqStmt, lambda stmt: stmt))


def _bare_accesses(loop: tirx.For) -> list[tirx.Buffer]:
    """The buffers that `loop` mentions outside any block of its own."""
    found: dict[tirx.Buffer, None] = {}
    structural_visit(loop, [(s_tir.SBlock, lambda *_: None), (tirx.Var, lambda var, _: found.setdefault(var))])
    return list(found)


def _touch_addressed_buffers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    allocated = {buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers}
    allocated |= {stmt.buffer for stmt in find(func.body, tirx.AllocBuffer)}

    def addressed(root: tirx.Stmt) -> list[tirx.Buffer]:
        elements = [pointee(call) for call in find(root, ir.Call) if callee(call) == "tirx.address_of"]
        return [e.source for e in elements if isinstance(e, ir.TensorLoad) and e.source in allocated]

    def widen(stmt: tirx.Stmt) -> tirx.Stmt:
        buffers = dict.fromkeys(addressed(stmt))
        return sequence([*(touch(buffer.data) for buffer in buffers), stmt]) if buffers else stmt

    if not addressed(func.body):
        return func
    users = (tirx.Evaluate, tirx.BufferStore, tirx.Bind, tirx.DeclBuffer, tirx.IfThenElse, tirx.While)
    return func.with_body(rewrite(func.body, users, widen))
