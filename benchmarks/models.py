"""Whole layers of models against `torch.compile`, in service, and eager calls against torch's.

python -m benchmarks.models                  # measure, and write the figures of docs/torch.md
python -m benchmarks.models --save FILE      # or keep them, for --load FILE to write

The block is that of benchmarks.llama_block. A named model has two layers, no vocabulary head, and one sequence of 4,096
tokens in bfloat16. Its peer is the faster of two: causal `scaled_dot_product_attention` with no mask tensor, by torch's
choice of kernel and by cuDNN's.

Each case compiles in a process of its own. When all are ready, they take turns on the GPU.
"""

import contextlib
import copy
import functools
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import tvm
import tvm_ffi
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tirlower.relax
import tirlower.torch
from benchmarks import llama_block, overheads, pages
from tirlower.tuning.timing import in_service

_PAGE = Path(__file__).parent.parent / "docs" / "torch.md"
_TOKENS = 4096
_MODELS: dict[str, dict[str, Any]] = {
    "Llama-3-8B": {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    | {"vocab_size": 128256},
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768}
    | {"num_key_value_heads": 4, "vocab_size": 151936, "num_experts": 128, "num_experts_per_tok": 8}
    | {"norm_topk_prob": True},
}
_BLOCK_TOKENS = (1, 128, 1001, 4096)
# The leading axes of x, N and K. Between them they take a plain grid, a persistent one, and scratch memory.
_EAGER_SHAPES = [((128,), 2048, 2048), ((1, 1), 2048, 2048), ((16,), 4096, 14336), ((1, 1100), 4096, 4096)]


class Case(NamedTuple):
    sides: dict[str, Callable[[], Any]]  # torch's are named "torch..."
    exact: Callable[[], Any]  # in float32


def block(x: Any, first_gain: Any, qkv: Any, out: Any, second_gain: Any, gate_up: Any, down: Any) -> Any:
    def norm(y: Any, gain: Any) -> Any:
        return functional.rms_norm(y, gain.shape, gain, llama_block.llama_block.EPSILON)

    heads = functional.linear(norm(x, first_gain), qkv).view(*x.shape[:2], 3, llama_block.HEADS, -1)
    mixed = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
    x = x + functional.linear(mixed.transpose(1, 2).reshape(x.shape), out)
    gate, up = functional.linear(norm(x, second_gain), gate_up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, down)


def block_case(tokens: int, library: Path) -> Case:
    tensors = [torch.randn(1, tokens, llama_block.HIDDEN, device="cuda").half(), *llama_block.random_weights("cuda")]
    arguments, main = list(map(tvm.runtime.from_dlpack, tensors)), functools.cache(lambda: llama_block.load(library))

    def through_relax() -> Any:
        with tvm_ffi.use_torch_stream():
            return main()(*arguments)

    sides = {
        side: functools.partial(torch.compile(block, backend=backend, fullgraph=True, dynamic=False), *tensors)
        for side, backend in [("torch", "inductor"), ("back end", "tirlower")]
    }
    return Case(sides | {"Relax": through_relax}, lambda: llama_block.reference(*tensors))


def model_case(name: str) -> Case:
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    import tirlower.torch.transformers  # noqa: F401

    # With no mask function under its name, it gets no mask tensor, which would cost it its fastest kernels.
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 8192}
    config = transformers.AutoConfig.for_model(**sizes, **_MODELS[name])
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    ids = torch.randint(config.vocab_size, (1, _TOKENS), device="cuda")

    def variant(attention: str, experts: str, share_weights: bool = True) -> Any:
        other = copy.deepcopy(model, {id(each): each for each in model.parameters() if share_weights})
        other.set_attn_implementation(attention)
        if "num_experts" in _MODELS[name]:
            other.set_experts_implementation(experts)
        return other

    def side(attention: str, experts: str, backend: str, context: Any = contextlib.nullcontext) -> Callable[[], Any]:
        other = variant(attention, experts)

        def forward() -> Any:
            with context():
                return other(ids).last_hidden_state

        return torch.compile(forward, backend=backend, fullgraph=True)

    sides = {
        "torch": side("unmasked", "grouped_mm", "inductor"),
        "torch, cuDNN": side("unmasked", "grouped_mm", "inductor", lambda: sdpa_kernel(SDPBackend.CUDNN_ATTENTION)),
        "back end": side("tirlower", "tirlower", "tirlower"),
    }
    return Case(sides, lambda: variant("unmasked", "eager", share_weights=False).float()(ids).last_hidden_state)


def errors_of(case: Case) -> dict[str, float]:
    want = case.exact()
    results = ((side, torch.from_dlpack(call()).float()) for side, call in case.sides.items())
    return {side: float((got - want).norm() / want.norm()) for side, got in results}


def seconds_of(case: Case) -> dict[str, float]:
    return in_service({side: [call] for side, call in case.sides.items()})


@torch.no_grad()
def _run_case(name: int | str, library: Path, ready: Any, turn: Any) -> dict[str, Any]:
    try:
        torch.manual_seed(0)
        case = model_case(name) if isinstance(name, str) else block_case(name, library)
        for side in case.sides.keys() - {"Relax"}:
            case.sides[side]()
    finally:
        ready.wait()
    with turn:
        return {"case": name, "errors": errors_of(case), "seconds": seconds_of(case)}


def eager_calls(lead: tuple[int, ...], n: int, k: int) -> dict[str, Callable[[], object]]:
    x, weight, bias = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in [(*lead, k), (n, k), (n,)])
    transposed = weight.T
    return {
        "`matmul`": lambda: tirlower.torch.matmul(x, transposed),
        "`torch.matmul`": lambda: torch.matmul(x, transposed),
        "`linear` with a bias": lambda: tirlower.torch.linear(x, weight, bias),
        "`F.linear`": lambda: functional.linear(x, weight, bias),
    }


def export_block(path: Path, workers: int = 6) -> None:
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:  # workers never use the GPU
        target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
        pipeline = tirlower.relax.pipeline(executor=pool)
        tvm.compile(llama_block.block(static=False), target, relax_pipeline=pipeline).export_library(str(path))


def measure() -> dict[str, Any]:
    names: list[int | str] = [*_BLOCK_TOKENS, *_MODELS]
    with (
        tempfile.TemporaryDirectory(prefix="tirlower-") as folder,
        multiprocessing.get_context("fork").Manager() as manager,
        ProcessPoolExecutor(len(names), multiprocessing.get_context("spawn")) as pool,
    ):
        library, ready, turn = Path(folder) / "block.so", manager.Barrier(len(names) + 1), manager.Lock()
        runs = [pool.submit(_run_case, name, library, ready, turn) for name in names]
        try:
            export_block(library)
        finally:
            ready.wait()
        cases = [run.result() for run in runs]
    eager = [{"shape": shape, "seconds": overheads.host_seconds(eager_calls(*shape))} for shape in _EAGER_SHAPES]
    return {"cases": cases, "eager": eager}


def markdown(results: dict[str, Any]) -> str:
    def model_row(case: int | str, errors: dict[str, float], seconds: dict[str, float]) -> list[str]:
        peer = min((side for side in seconds if side.startswith("torch")), key=seconds.__getitem__)
        ours = [
            f"{seconds[peer] / seconds[side]:.3f}x | {errors[side]:.1e}" if side in seconds else " | "
            for side in ("back end", "Relax")
        ]
        name, tokens = (f"{case}, two layers", _TOKENS) if isinstance(case, str) else ("Llama block", case)
        return [name, str(tokens), f"{seconds[peer] * 1e6:.0f}", f"{errors[peer]:.1e}", *ours]

    def eager_row(shape: Any, seconds: dict[str, float]) -> list[str]:
        lead, n, k = shape
        return [str([*lead, k]), str(n), *(f"{each * 1e6:.1f}" for each in seconds.values())]

    header = ["Case", "Tokens", "`torch.compile`, µs", "Error", "The back end", "Error", "Relax", "Error"]
    models = pages.table(header, [model_row(**each) for each in results["cases"]])
    header = ["Host µs, with x of shape", "N", *results["eager"][0]["seconds"]]
    return f"{models}\n\n{pages.table(header, [eager_row(**each) for each in results['eager']])}"


if __name__ == "__main__":
    pages.main(__doc__, _PAGE, measure, markdown)
