"""The forward pass that saves, and the backward pass.

The backward pass is four calls, so that each large intermediate is freed once its last reader has been queued. The
operators' results have room for tiles of any height, so a compiled graph need not know which its call will take.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from tirlower.schedules.experts import backward, forward, tiling
from tirlower.torch import dispatch, gates
from tirlower.torch.experts.arguments import INPUTS, check, is_empty
from tirlower.torch.experts.inference import run_experts
from tirlower.torch.experts.routing import Routing
from tirlower.torch.operators import aligned, run_tiles


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: str) -> Tensor:
        out, saved, *routing = _SAVING(*(each.detach() for each in (x, gate_up, down, ids, weights)), gate)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, gate_up, down, weights, saved, *routing)
        ctx.gate = gate
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_up, down, weights, saved, *routing = ctx.saved_tensors
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained
        for_x, for_gate_up, for_down = ctx.needs_input_grad[:3]
        gradient = gradient.contiguous()
        of_saved, weighted, of_weights = _THROUGH_GATE(gradient, down, weights, saved, routing, ctx.gate, for_down)
        del saved
        of_x = _OF_TOKENS(of_saved, gate_up, routing) if for_x else None
        of_gate_up = _OF_MATRICES(x, of_saved, routing, True) if for_gate_up else None
        del of_saved
        of_down = _OF_MATRICES(gradient, weighted, routing, False) if for_down else None
        return of_x, of_gate_up, of_down, None, of_weights, None


def _in_use(routing: list[Tensor]) -> Routing:
    route = Routing(*routing)
    return route.trimmed(tiling.height_for(route.places.numel(), len(route.spans), tiling.TRAINING_HEIGHTS))


def _room(like: Tensor, *shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    """No kernel writes or reads the rows that a routing leaves over. Deterministic mode wants even those defined."""
    return (like.new_zeros if torch.are_deterministic_algorithms_enabled() else like.new_empty)(shape, dtype=dtype)


def _room_to_save(x: Tensor, down: Tensor, ids: Tensor) -> list[Tensor]:
    count, _, inner = down.shape
    rows = ids.numel() + torch.sym_min(count, ids.numel()) * (max(tiling.TRAINING_HEIGHTS) - 1)
    shapes = Routing.shapes(ids, count, rows, rows // min(tiling.TRAINING_HEIGHTS))
    return [_room(x, rows, 2, inner), *(_room(x, *shape, dtype=torch.int32) for shape in shapes)]


def _fake_saving(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: str) -> list[Tensor]:
    check(x, gate_up, down, ids, weights)
    return [x.new_empty(x.shape), *_room_to_save(x, down, ids)]


def _run_saving(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: str) -> list[Tensor]:
    """The result, the two projections, and the routing."""
    check(x, gate_up, down, ids, weights)
    saved, *routing = _room_to_save(x, down, ids)
    if is_empty(x, ids, down):
        return [x.new_zeros(x.shape), saved, *routing]
    route = _in_use(routing).sort(ids)
    return [run_experts(x, gate_up, down, route, weights, gate, saved[: len(route.sources)]), saved, *routing]


@functools.cache
def _with_slopes(gate: str) -> backward.GateWithSlopes:
    """Kernels are found by their constants, and the methods of two equal objects are not equal."""
    return gates.Gate(gate).with_slopes


def _fake_through_gate(
    gradient: Tensor, down: Tensor, weights: Tensor, saved: Tensor, routing: list[Tensor], gate: str, for_down: bool
) -> tuple[Tensor, Tensor, Tensor]:
    rows, _, inner = saved.shape
    of_saved, weighted = _room(saved, rows, 2 * inner), _room(saved, rows if for_down else 0, inner)
    return of_saved, weighted, weights.new_empty(weights.shape)


def _run_through_gate(
    gradient: Tensor, down: Tensor, weights: Tensor, saved: Tensor, routing: list[Tensor], gate: str, for_down: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of the projections, what that of `down` needs if it is wanted, and the gradient of `weights`."""
    of_saved, weighted, of_weights = _fake_through_gate(gradient, down, weights, saved, routing, gate, for_down)
    if is_empty(weights, down):
        return of_saved, weighted, of_weights.zero_()
    route = _in_use(routing)
    rows, tile = len(route.sources), tiling.for_gate_gradient(route.height, down.shape[2])
    parts = weights.new_empty((rows, -(-down.shape[2] // tile.width)), dtype=torch.float32)
    inputs = [(aligned(gradient), "tokens"), (aligned(down),), (saved[:rows], "rows")]
    inputs += [(aligned(weights).view(-1), "pairs"), (route.sources, "rows"), (route.owners, "tiles")]
    outputs = [(of_saved.view(saved.shape)[:rows], "rows"), (weighted[:rows] if for_down else None, "rows")]
    constants = weights.shape[1], _with_slopes(gate), tile
    run_tiles(backward.through_gate, [*inputs, *outputs, (parts, "rows")], *constants)
    return of_saved, weighted, parts.sum(1)[route.places].where(route.places >= 0, 0).to(weights.dtype)


def _fake_of_tokens(of_saved: Tensor, gate_up: Tensor, routing: list[Tensor]) -> Tensor:
    return of_saved.new_empty((Routing(*routing).places.shape[0], gate_up.shape[2]))


def _run_of_tokens(of_saved: Tensor, gate_up: Tensor, routing: list[Tensor]) -> Tensor:
    if is_empty(of_saved, gate_up):
        return _fake_of_tokens(of_saved, gate_up, routing).zero_()
    route, hidden = _in_use(routing), gate_up.shape[2]
    by_row = of_saved.new_empty((len(route.sources), hidden))
    tensors = [(of_saved[: len(by_row)], "rows"), (aligned(gate_up),), (route.owners, "tiles"), (by_row, "rows")]
    run_tiles(forward.contract, tensors, tiling.for_contracting(route.height, hidden), False)
    return route.combine(by_row, None)


def _fake_of_matrices(by_token: Tensor, by_row: Tensor, routing: list[Tensor], transposed: bool) -> Tensor:
    sides = by_token.shape[1], by_row.shape[1]
    return by_token.new_empty((Routing(*routing).spans.shape[0], *(sides[::-1] if transposed else sides)))


def _run_of_matrices(by_token: Tensor, by_row: Tensor, routing: list[Tensor], transposed: bool) -> Tensor:
    out = _fake_of_matrices(by_token, by_row, routing, transposed)
    if is_empty(by_row, out):
        return out.zero_()
    route = _in_use(routing)
    tensors: list[tuple[Any, ...]]
    by_token, by_row, top_k = aligned(by_token), by_row[: len(route.sources)], route.places.shape[1]
    if by_row.shape[1] >= tiling.WORTH_A_COPY:
        copied = route._replace(places=(route.sources // top_k)[:, None]).combine(by_token, None)
        left, right = (by_row, copied) if transposed else (copied, by_row)
        tensors, transposed = [(left, "rows"), (right, "rows"), (None,)], False
    else:
        right, tensors = by_row, [(by_token, "tokens"), (by_row, "rows"), (route.sources, "rows")]
    tile = tiling.for_weight_gradient(right.shape[1])
    run_tiles(backward.sum_over_rows, [*tensors, (route.spans,), (out,)], top_k, tile, transposed)
    return out


_SAVING = dispatch.register(f"experts_saving({INPUTS}, str gate) -> Tensor[]", _run_saving, _fake_saving)
_THROUGH_GATE = dispatch.register(
    "experts_gate_backward(Tensor gradient, Tensor down, Tensor weights, Tensor saved, Tensor[] routing, str gate, "
    "bool for_down) -> (Tensor, Tensor, Tensor)",
    _run_through_gate,
    _fake_through_gate,
)
_OF_TOKENS = dispatch.register(
    "experts_tokens_backward(Tensor of_saved, Tensor gate_up, Tensor[] routing) -> Tensor",
    _run_of_tokens,
    _fake_of_tokens,
)
_OF_MATRICES = dispatch.register(
    "experts_matrices_backward(Tensor by_token, Tensor by_row, Tensor[] routing, bool transposed) -> Tensor",
    _run_of_matrices,
    _fake_of_matrices,
)
