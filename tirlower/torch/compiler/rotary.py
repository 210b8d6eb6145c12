"""Make a rotary embedding, as transformers writes it, the epilogue of its projection.

x = mm(a, w).view(batch, length, heads, d).transpose(1, 2)
y = x * cos + cat([-x[..., d // 2 :], x[..., : d // 2]], -1) * sin

->   y = fused_matmul(a, w, [cos, sin], "mul %0 %1; rotate %0 d; ...").view(batch, length, heads, d).transpose(1, 2)
"""

from dataclasses import replace
from typing import Any

from torch import fx

from tirlower.schedules.planner.attention import HEAD_DIMS
from tirlower.torch.compiler.epilogues import Epilogue, Input
from tirlower.torch.compiler.nodes import RESHAPES, aten, fixed, insert, is_laid_out_alike, only_user, shared, value_of


def take_rotary(bare: Epilogue) -> Epilogue | None:
    """If the product is used only so, remove the embedding from the graph, and return the epilogue that replaces it."""
    x = only_user(bare.product)
    while x is not None and x.target in RESHAPES:
        x = only_user(x)
    if x is None or x.target is not aten.permute.default or x.args[1] != [0, 2, 1, 3]:
        return None
    sizes = batch, heads, length, width = [fixed(size) or 0 for size in value_of(x).shape]
    is_by_heads = all(sizes) and width in HEAD_DIMS and heads * width == fixed(value_of(bare.product).shape[1])
    if not is_by_heads or (nodes := _embedding_of(x, width)) is None:
        return None
    *_, straight, crossed, y = nodes
    tables = [next(each for each in node.all_input_nodes if each not in (x, *nodes)) for node in (straight, crossed)]
    shapes = (1, 1, length, width), (batch, 1, length, width)
    if not all(tuple(map(fixed, value_of(each).shape)) in shapes for each in tables):
        return None

    def by_row(table: fx.Node) -> fx.Node:
        return shared(insert(y, aten.expand.default, table, [batch, 1, length, width]))

    cos, sin = map(by_row, tables)
    y.replace_all_uses_with(x)
    for node in reversed(nodes):
        node.graph.erase_node(node)
    value = bare.values[bare.product]
    rotated = ("add", ("mul", value, cos), ("mul", ("rotate", value, float(width)), sin))
    inputs = {table: Input(table, (-1, width)) for table in (cos, sin)}
    return replace(bare, values={bare.product: rotated}, inputs=bare.inputs | inputs)


def _embedding_of(x: fx.Node, width: int) -> list[fx.Node] | None:
    """Its nodes in order, ending with the two terms and their sum, if nothing else uses `x` or any of them."""
    halves = {_columns(user, width): user for user in x.users}
    first, second, straight = map(halves.get, [range(width // 2), range(width // 2, width), None])
    if first is None or second is None or straight is None or len(x.users) != 3:
        return None
    chain: list[Any] = [second]
    for target in (aten.neg.default, aten.cat.default, aten.mul.Tensor, aten.add.Tensor):
        if (user := only_user(chain[-1])) is None or user.target is not target or user.kwargs:
            return None
        chain.append(user)
    _, negated, turned, crossed, y = chain
    is_turned = turned.args in [([negated, first], axis) for axis in (-1, 3)] and only_user(first) is turned
    is_summed = straight.target is aten.mul.Tensor and only_user(straight) is y and is_laid_out_alike(x, y)
    is_by_tables = len(straight.all_input_nodes) == len(crossed.all_input_nodes) == 2
    return [first, second, negated, turned, straight, crossed, y] if is_turned and is_summed and is_by_tables else None


def _columns(node: fx.Node, width: int) -> range | None:
    """Those that it slices from the last axis."""
    arguments: Any = node.args[1:]
    is_slice = node.target is aten.slice.Tensor and len(arguments) == 3 and arguments[0] in (-1, 3)
    return range(width)[slice(*arguments[1:])] if is_slice and len(node.all_input_nodes) == 1 else None
