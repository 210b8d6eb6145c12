"""`tirlower.torch.experts`. The modules here are its operators, and `schedules/experts/` has the kernels."""

import torch
from torch import Tensor

from tirlower.torch import dispatch, gates
from tirlower.torch.experts.inference import infer, infer_fp8
from tirlower.torch.experts.training import Differentiable
from tirlower.torch.operators import FP8


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    gate: gates.TorchGate | None = None,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
) -> Tensor:
    """out[t] = the sum over k of weights[t, k] * down[e] @ gate(*(gate_up[e] @ x[t]).chunk(2)), e = expert_ids[t, k].

    x is [tokens, H], gate_up is [experts, 2 * I, H] and down is [experts, H, I]. An id out of range, such as -1, adds
    nothing. `gate` is an elementwise function of two tensors, by default silu(g) * u. FP8 weights need both tensors of
    scales, one float32 for each 128 x 128 block, and have no backward pass.
    """
    text = gates.SWIGLU if gate is None else gates.text_of(gate)
    if gate_up.dtype == FP8 or gate_up_scales is not None or down_scales is not None:
        return infer_fp8(x, gate_up, down, expert_ids, weights, gate_up_scales, down_scales, gate=text)
    return with_gate_text(x, gate_up, down, expert_ids, weights, text)


def with_gate_text(x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, weights: Tensor, text: str) -> Tensor:
    if torch.is_grad_enabled() and any(each.requires_grad for each in (x, gate_up, down, weights)):
        x, gate_up, down = map(dispatch.autocast, (x, gate_up, down))
        return Differentiable.apply(x, gate_up, down, expert_ids, weights, text)
    return infer(x, gate_up, down, expert_ids, weights, gate=text)
