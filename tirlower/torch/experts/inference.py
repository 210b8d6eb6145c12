"""The forward pass, in 16 bits and in FP8."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tirlower.schedules.experts import forward, tiling
from tirlower.torch import dispatch, gates
from tirlower.torch.experts.arguments import INPUTS, check, is_empty
from tirlower.torch.experts.routing import Routing
from tirlower.torch.operators import FP8, aligned, blocks, packed, run_tiles


def infer(*tensors: Tensor, gate: str) -> Tensor:
    call: Callable[..., Tensor] = _run if dispatch.can_skip_dispatcher(*tensors) else _FORWARD
    return call(*tensors, gate)


def infer_fp8(*tensors: Any, gate: str) -> Tensor:
    call: Callable[..., Tensor] = _run_fp8 if dispatch.can_skip_dispatcher(*tensors) else _FP8
    return call(*tensors, gate)


def run_experts(
    x: Tensor, gate_up: Tensor, down: Tensor, route: Routing, weights: Tensor, gate: str, saved: Tensor | None = None
) -> Tensor:
    """`saved` takes each row's two projections."""
    (count, hidden, inner), top_k = down.shape, weights.shape[1]
    gated, results = (x.new_empty((len(route.sources), width)) for width in (inner, hidden))
    halves, owners = packed("gate_up", gate_up).view(count, 2, inner, hidden), (route.owners, "tiles")
    tensors = [(packed("x", x), "tokens"), (halves,), (route.sources, "rows"), owners, (gated, "rows"), (saved, "rows")]
    run_tiles(forward.expand, tensors, top_k, gates.Gate(gate), tiling.for_expanding(route.height))
    tensors = [(gated, "rows"), (packed("down", down),), owners, (results, "rows")]
    run_tiles(forward.contract, tensors, tiling.for_contracting(route.height, hidden))
    return route.combine(results, weights)


def _run(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: str = gates.SWIGLU) -> Tensor:
    check(x, gate_up, down, ids, weights)
    if is_empty(x, ids, down):
        return x.new_zeros(x.shape)
    route = Routing.of(ids, len(down), tiling.height_for(ids.numel(), len(down), tiling.HEIGHTS))
    return run_experts(x, gate_up, down, route, weights, gate)


def _fake(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: str = gates.SWIGLU) -> Tensor:
    check(x, gate_up, down, ids, weights)
    return x.new_empty(x.shape)


def _run_fp8(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up_scales: Tensor,
    down_scales: Tensor,
    gate: str,
) -> Tensor:
    check(x, gate_up, down, ids, weights, (gate_up_scales, down_scales))
    if is_empty(x, ids, down):
        return x.new_zeros(x.shape)
    (count, hidden, inner), height = down.shape, tiling.height_for(ids.numel(), len(down), tiling.FP8_HEIGHTS)
    route = Routing.of(ids, count, height)
    rows, owners = len(route.sources), (route.owners, "tiles")

    x_scales = x.new_empty((len(x), blocks(hidden)), dtype=torch.float32)
    gated_scales = x.new_empty((rows // height, blocks(inner), height), dtype=torch.float32)
    inputs = [(x.new_empty(x.shape, dtype=FP8), "tokens"), (x_scales, "tokens")]
    gated = [(x.new_empty((rows, inner), dtype=FP8), "rows"), (gated_scales, "tiles")]
    results = x.new_empty((rows, hidden))
    run_tiles(forward.quantize, [(packed("x", x), "tokens"), *inputs])
    halves = [(each.unflatten(1, (2, -1)),) for each in (packed("gate_up", gate_up), aligned(gate_up_scales))]
    tensors = [*inputs, *halves, (route.sources, "rows"), owners, *gated]
    run_tiles(forward.expand_fp8, tensors, ids.shape[1], gates.Gate(gate), height)
    tensors = [*gated, (packed("down", down),), (aligned(down_scales),), owners, (results, "rows")]
    run_tiles(forward.contract_fp8, tensors, height)
    return route.combine(results, weights)


def _fake_fp8(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    check(x, gate_up, down, ids, weights, rest[:2])
    return x.new_empty(x.shape)


_FORWARD = dispatch.register(f'experts({INPUTS}, str gate="{gates.SWIGLU}") -> Tensor', _run, _fake, autocast=3)
_FP8 = dispatch.register(
    f"experts_fp8({INPUTS}, Tensor? gate_up_scales, Tensor? down_scales, str gate) -> Tensor",
    _run_fp8,
    _fake_fp8,
    autocast=1,
)
