"""Random layers of experts, and checks of them on any device."""

import torch
from torch.nn import functional as F

from tirlower import schedules
from tirlower.torch import experts, grouped_gemm

ROUTINGS = ("uniform", "one expert", "absent")


def layer(tokens, hidden, inner, count, top_k, routing, dtype=torch.bfloat16, device="cpu"):
    options = {"generator": torch.Generator(device).manual_seed(tokens), "device": device}
    shapes = (tokens, hidden), (count, 2 * inner, hidden), (count, hidden, inner)
    x, gate_up, down = (torch.randn(shape, **options) for shape in shapes)
    ids = torch.rand(tokens, count, **options).topk(top_k).indices
    weights, draw = torch.rand(tokens, top_k, **options), torch.rand(tokens, top_k, **options)
    if routing == "one expert":
        ids.fill_(count // 2)
    elif routing != "uniform":
        strays = torch.tensor([-1, count, -(2**40), 2**32], device=device)[ids % 4]
        is_absent = draw < (0.4 if routing == "absent" else 0.95)
        ids, weights = strays.where(is_absent, ids), weights.masked_fill(is_absent, torch.nan)
    return x.to(dtype), (gate_up * hidden**-0.5).to(dtype), (down * inner**-0.5).to(dtype), ids, weights


def reference(x, gate_up, down, ids, weights, gate=lambda g, u: F.silu(g) * u):
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, (first, second) in enumerate(zip(gate_up.float().unbind(), down.float().unbind())):
        token, choice = torch.where(ids == expert)
        gated = gate(*(x[token].float() @ first.T).chunk(2, -1))
        out = out.index_add(0, token, gated @ second.T * weights[token, choice, None])
    return out


def assert_close(got, wanted, tolerance=0.01):
    assert got.shape == wanted.shape
    assert (got.float() - wanted.float()).norm() <= tolerance * wanted.float().norm()
    assert not got[wanted.flatten(1).abs().sum(1) == 0].any(), "an absent token or an idle expert gets exact zeros"


def check_forward(arguments):
    assert_close(experts(*arguments), reference(*arguments))


def check_gradients(arguments, run=experts, **options):
    leaves = [each.requires_grad_() for each in arguments if each.is_floating_point()]
    got = run(*arguments, **options)
    if gate := options.get("gate"):  # the saved projections are rounded, which takes a few across a clamp's limit
        options = {"gate": lambda *halves: gate(*(half.to(got.dtype).float() for half in halves))}
    wanted = reference(*arguments, **options)
    assert_close(got, wanted)
    gradient = torch.randn(got.shape, generator=torch.Generator().manual_seed(0)).to(got)
    for pair in zip(torch.autograd.grad(got, leaves, gradient), torch.autograd.grad(wanted, leaves, gradient.float())):
        assert_close(*pair)


def check_fp8(arguments):
    x, gate_up, down, ids, weights = arguments
    first, second = schedules.quantize_blocks(gate_up), schedules.quantize_blocks(down)

    def rounded(rows):
        return schedules.dequantize(*schedules.quantize_rows(rows))

    got = experts(x, first[0], second[0], ids, weights, gate_up_scales=first[1], down_scales=second[1])
    exact = [schedules.dequantize(*pair) for pair in (first, second)]
    assert_close(
        got, reference(rounded(x), *exact, ids, weights, lambda g, u: rounded((F.silu(g) * u).bfloat16())), 0.015
    )


def check_grouped_gradients(ends, rows, width, depth, device="cpu"):
    """The rows after the last group hold NaN."""
    a, b, gradient = (
        torch.randn(shape, device=device).bfloat16()
        for shape in ((rows, depth), (len(ends), width, depth), (rows, width))
    )
    a[ends[-1] :] = gradient[ends[-1] :] = torch.nan
    offsets, leaves = torch.tensor(ends, dtype=torch.int32, device=device), (a.requires_grad_(), b.requires_grad_())
    got = torch.autograd.grad(grouped_gemm(a, b, offsets, mode="offsets"), leaves, gradient)
    exact = torch.cat([a[first:end].float() @ w.float().T for first, end, w in zip([0, *ends], ends, b)])
    for pair in zip(got, torch.autograd.grad(exact, leaves, gradient[: ends[-1]].float())):
        assert_close(*pair)
