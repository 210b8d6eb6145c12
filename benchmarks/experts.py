"""A layer of experts, from given ids and weights to the combined result, in service.

python -m benchmarks.experts                 # measure, and write docs/experts.md
python -m benchmarks.experts --save FILE     # only measure; --load FILE then writes the page

"Composed" is sort, gather, `torch._grouped_mm`, SwiGLU, `torch._grouped_mm` and a gathering combine, compiled. In FP8
the products are DeepGEMM's. DeepGEMM and SonicMoE are peers where they are installed. SonicMoE tunes itself for
about 90 s on each shape, and so is left out of decoding and of the two large models.
"""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from benchmarks import pages
from tirlower import schedules
from tirlower.torch import experts
from tirlower.tuning.timing import in_service

Sides = dict[str, Callable[[], Any]]
Figures = dict[str, dict[str, Any]]  # each side's seconds, and its peak of memory

_PAGE = Path(__file__).parents[1] / "docs" / "experts.md"


class Model(NamedTuple):
    hidden: int
    inner: int
    count: int
    top_k: int

    @property
    def is_narrow(self) -> bool:
        return self.inner <= 1024


MODELS = {
    "OLMoE": Model(2048, 1024, 64, 8),
    "Qwen3-30B": Model(2048, 768, 128, 8),
    "Qwen3-Next": Model(2048, 512, 512, 10),
    "Qwen3-235B": Model(4096, 1536, 128, 8),
    "Mixtral": Model(4096, 14336, 8, 2),
    "gpt-oss-20B": Model(2880, 2880, 32, 4),
}
TOKENS = {"prefill": 8192, "skewed": 8192, "decode": 32, "training": 8192, "fp8": 8192}
_TITLES = {"prefill": "Forward", "skewed": "Skewed", "decode": "32 tokens", "training": "With backward", "fp8": "FP8"}
_ALIGNMENT = 128  # of DeepGEMM's groups


def composed(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any) -> Any:
    sorted_ids, order = ids.flatten().sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (rows[places.view_as(ids)] * weights[..., None]).sum(1).to(x.dtype)


def composed_fp8(x: Any, gate_up: tuple[Any, Any], down: tuple[Any, Any], ids: Any, weights: Any) -> Any:
    import deep_gemm

    def product(rows: tuple[Any, Any], matrices: tuple[Any, Any]) -> Any:
        out = x.new_empty((len(owners), matrices[0].shape[1]))
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, matrices, out, owners)
        return out

    rows, owners, places = _compiled(_packed)(x, ids, len(down[0]))
    return _compiled(_combined)(product(_compiled(_gated)(product(rows, gate_up)), down), places, weights)


def _packed(x: Any, ids: Any, count: int) -> tuple[Any, Any, Any]:
    sorted_ids, order = ids.flatten().sort()
    bounds = torch.searchsorted(sorted_ids, torch.arange(count + 1, device=x.device))
    padded = (bounds.diff() + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    rows = torch.arange(len(order), device=x.device) + (padded.cumsum(0) - padded - bounds[:-1])[sorted_ids]
    length = len(order) + count * _ALIGNMENT
    owners = ids.new_full((length,), -1, dtype=torch.int32).scatter_(0, rows, sorted_ids.int())
    tokens = ids.new_zeros(length).scatter_(0, rows, order // ids.shape[1])
    values, scales = schedules.quantize_rows(x)
    places = torch.empty_like(order).scatter_(0, order, rows).view_as(ids)
    return (values[tokens], scales[tokens].T.contiguous().T), owners, places


def _gated(both: Any) -> tuple[Any, Any]:
    gate, up = both.float().chunk(2, -1)
    values, scales = schedules.quantize_rows(functional.silu(gate) * up)
    return values, scales.T.contiguous().T


def _combined(rows: Any, places: Any, weights: Any) -> Any:
    return (rows[places] * weights[..., None]).sum(1).to(rows.dtype)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = len(MODELS) * len(TOKENS)
    return torch.compile(function, dynamic=False, fullgraph=True)


def _sonic(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any) -> tuple[Callable[[], Any], list[Any]]:
    """Its call, and the tensors that it differentiates. It wants gate and up rows to alternate."""
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    first = gate_up.detach().unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).requires_grad_(x.requires_grad)
    tokens = torch.arange(len(x), dtype=torch.int32, device=x.device).repeat_interleave(ids.shape[1])
    chosen = ids.flatten().int()

    def call() -> Any:
        matrices = first.permute(1, 2, 0), None, down.permute(1, 2, 0), None
        options = len(down), 0, ActivationType.SWIGLU, not x.requires_grad
        return moe_general_routing_inputs(x, weights.flatten(), tokens, chosen, *matrices, *options)[0]

    return call, [x, first, down, weights]


def make_weights(model: Model, device: str = "cuda") -> list[Any]:
    shapes = (model.count, 2 * model.inner, model.hidden), (model.count, model.hidden, model.inner)
    return [torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(shape[-1] ** -0.5) for shape in shapes]


def make_sides(model: Model, case: str, gate_up: Any, down: Any) -> Sides:
    """Each side gives a tensor that the others' can be compared with: the result, or the tokens' gradient."""
    x = gate_up.new_empty((TOKENS[case], model.hidden)).normal_()
    # With Gumbel noise, an expert's chance of being a token's first choice falls as 1 / its rank.
    popularity = -torch.arange(1, model.count + 1, device=x.device).log() * (case == "skewed")
    logits, ids = (popularity - torch.rand(len(x), model.count, device=x.device).log().neg().log()).topk(model.top_k)
    weights = logits.softmax(-1)
    if case == "fp8":
        first, second = (
            tuple(map(torch.stack, zip(*map(schedules.quantize_blocks, w), strict=True))) for w in (gate_up, down)
        )
        scales = {"gate_up_scales": first[1], "down_scales": second[1]}
        sides: Sides = {"ours": functools.partial(experts, x, first[0], second[0], ids, weights, **scales)}
        if importlib.util.find_spec("deep_gemm"):
            sides["composed"] = functools.partial(composed_fp8, x, first, second, ids, weights)
        return sides

    leaves = [each.detach().requires_grad_(case == "training") for each in (x, gate_up, down, weights)]
    arguments = (*leaves[:3], ids, leaves[3])
    layers = {"ours": experts, "composed": _compiled(composed)}
    calls: dict[str, Any] = {name: (functools.partial(layer, *arguments), leaves) for name, layer in layers.items()}
    if importlib.util.find_spec("sonicmoe") and case != "decode" and model.hidden < 4096:
        calls["SonicMoE"] = _sonic(*arguments)
    if case != "training":
        return {name: call for name, (call, _) in calls.items()}
    gradient = torch.randn_like(x)
    return {name: functools.partial(_step, *pair, gradient) for name, pair in calls.items()}


def _step(call: Callable[[], Any], leaves: list[Any], gradient: Any) -> Any:
    return torch.autograd.grad(call(), leaves, gradient)[0]


def measure(sides: Sides) -> Figures:
    results, peaks = {}, {}
    for name, call in sides.items():
        call()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = call()
        peaks[name], results[name] = torch.cuda.max_memory_allocated() - before, result.float()
        del result
        if not (error := (results[name] - results["ours"]).norm() / results["ours"].norm()) < 0.04:
            raise AssertionError(f"The result of {name} is {error:.1%} from ours.")
    seconds = in_service({name: [call] for name, call in sides.items()})
    return {name: {"seconds": seconds[name], "peak": peaks[name]} for name in sides}


def cases_of(model: Model) -> list[str]:
    return [case for case in TOKENS if case != "fp8" or model.is_narrow]


def measure_model(model: Model) -> dict[str, Figures]:
    matrices = make_weights(model)
    return {case: measure(make_sides(model, case, *matrices)) for case in cases_of(model)}


def markdown(results: dict[str, dict[str, Figures]]) -> str:
    def row(name: str, figures: Figures) -> list[str]:
        ours, peers = figures["ours"], [figures.get(peer) for peer in ("composed", "SonicMoE")]
        ratios = [f"{peer['seconds'] / ours['seconds']:.2f}" if peer else "" for peer in peers]
        peaks = " / ".join(f"{side['peak'] >> 20}" for side in (ours, *peers) if side)
        return [name, f"{ours['seconds'] * 1e6:.0f}", *ratios, peaks]

    rows = [
        [title, *row(name, cases[case])]
        for case, title in _TITLES.items()
        for name, cases in results.items()
        if case in cases
    ]
    shapes = "; ".join(f"{name}: {', '.join(map(str, MODELS[name]))}" for name in results)
    header = ["Case", "Model", "Ours, µs", "Composed", "SonicMoE", "Peak MiB, in that order"]
    return f"{pages.table(header, rows)}\n\nH, I, experts and top k are, for {shapes}."


if __name__ == "__main__":
    pages.main(__doc__, _PAGE, lambda: {name: measure_model(model) for name, model in MODELS.items()}, markdown)
