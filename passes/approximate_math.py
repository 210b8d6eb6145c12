"""Use the special function unit where an elementwise result is about to be rounded to 16 bits.

    bfloat16(x / (1 + exp(-x)))      ->      bfloat16(fdividef(x, 1 + __expf(-x)))

The library's tanh, exp and division spend most of their instructions on the last bits of a float32, and an epilogue's
instructions idle the tensor cores. Only float32 operations under that final rounding change. Their errors are far below
it, unless the expression then cancels nearly equal terms; leave the pass out if yours does.
"""

from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from tirlower.ir.nodes import callee, dtype_of, rewrite
from tirlower.ir.tile_kernel import TileKernel
from tirlower.ir.tile_ops import Nest, map_leaves
from tirlower.passes.base import Fact
from tirlower.passes.tile_pass import Context, TilePass


class ApproximateMath(TilePass):
    needs = frozenset({Fact.TILE_OPS})

    def transform_kernel(self, kernel: TileKernel, context: Context) -> TileKernel:
        return kernel.with_body(map_leaves(kernel.body, _approximate))


def _approximate(step: tirx.Stmt) -> tirx.Stmt:
    nest = Nest.match(step)
    if nest is None or dtype_of(nest.store.buffer) not in ("float16", "bfloat16"):
        return step
    value = rewrite(nest.store.value, (ir.Call, tirx.Div), _cheaper)
    return replace(nest, store=tirx.BufferStore(nest.store.buffer, value, nest.store.indices)).stmt()


def _cheaper(node: Any) -> ir.Expr:
    if not isinstance(node.ty, ir.PrimType) or dtype_of(node) != "float32":
        return node
    if isinstance(node, tirx.Div):
        return _fast("__fdividef", node.a, node.b)
    match (callee(node) or "").rpartition(".")[2]:
        case "tanh":
            return _fast("__tanhf", *node.args)
        case "exp":
            return _fast("__expf", *node.args)
        case "sigmoid":
            return _fast("__fdividef", tirx.const(1, "float32"), 1 + _fast("__expf", -node.args[0]))
    return node


def _fast(name: str, *arguments: ir.Expr) -> ir.Expr:
    return tirx.call_pure_extern("float32", name, *arguments)
