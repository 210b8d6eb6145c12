"""A Llama decoder block through tirlower.relax, against stock TVM.

python -m benchmarks.llama_block
python -m benchmarks.llama_block --compile-only    # needs no GPU

stock      tvm.compile as it comes, for sm_90, so that dlight uses the tensor cores
folded     the same after TVM's FuseTransposeMatmul, which spares it a copy of every weight
static     folded, and compiled for one token alone, so that dlight uses its GEMV

Ours must be at most 5% slower than the better of the first two at every length, and twice as fast at 4096. A module
compiled for one token is held against `static`. All sides use one NVRTC, with fast math as TVM has it.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

import tirlower
import tirlower.relax
from tests.cases.library import llama_block
from tirlower.driver.nvrtc import compile_cuda
from tirlower.tuning.timing import rested

HIDDEN, HEADS, INTERMEDIATE = 4096, 32, 11008
_TOKENS = (1, 128, 1001, 4096)  # at 1001, TMA cannot address the rows of the attention matrix
_STOCK_TARGET = {"kind": "cuda", "arch": "sm_90", "max_shared_memory_per_block": 48 * 1024}
_PEERS = {"ours": ("stock", "folded"), "ours, static": ("static",)}
_TOLERANCE = 3e-3  # of the norm; rounding to float16 at each step gives about a fifth of it
_MOST_SLOWDOWN = 1.05
_LEAST_SPEEDUP = {4096: 2.0}


def block(static: bool) -> tvm.IRModule:
    mod = llama_block.make(hidden=HIDDEN, heads=HEADS, intermediate=INTERMEDIATE)
    return relax.transform.BindSymbolicVars({"length": 1})(mod) if static else mod


def compile_stock(side: str, path: Path) -> Path:
    """In a process of its own, as it replaces TVM's CUDA compiler."""
    binary = functools.cache(lambda source: compile_cuda(source, ["--use_fast_math"])[0])
    tvm_ffi.register_global_func("tvm_callback_cuda_compile", lambda source, *_: binary(str(source)), override=True)
    mod = block(static=side == "static")
    if side != "stock":
        mod = relax.transform.FuseTransposeMatmul()(mod)
    executable = tvm.compile(mod, tvm.target.Target(_STOCK_TARGET, host="llvm"))
    for library in executable.mod.imports:
        for device in library.imports:
            binary(str(device.inspect_source("cuda")))  # without a driver, TVM has not asked for it
    executable.export_library(str(path))
    return path


def compile_sides(folder: Path, meanwhile: Callable[[], None]) -> dict[str, Any]:
    workers = min(len(os.sched_getaffinity(0)), 12)
    with (
        ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool,  # workers never use the GPU
        ThreadPoolExecutor(1) as background,
    ):
        peers = [side for sides in _PEERS.values() for side in sides]
        libraries = {side: pool.submit(compile_stock, side, folder / f"{side}.so") for side in peers}
        other_work = background.submit(meanwhile)
        target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
        pipeline = tirlower.relax.pipeline(executor=pool)
        sides = {side: tvm.compile(block(side != "ours"), target, relax_pipeline=pipeline) for side in _PEERS}
        other_work.result()
        return sides | {side: library.result() for side, library in libraries.items()}


def load(compiled: Any) -> Callable[..., Any]:
    library = tvm.runtime.load_module(str(compiled)) if isinstance(compiled, Path) else compiled
    return relax.VirtualMachine(library, tvm.cuda())["main"]


def start_torch() -> None:
    import torch

    ones = torch.ones(8, 8, device="cuda")
    (ones @ ones).sum().item()


def random_weights(device: str) -> list[Any]:
    import torch

    def gain() -> Any:
        return (torch.rand(HIDDEN, device=device) + 0.5).half()

    def weight(width_in: int, width_out: int) -> Any:
        return (torch.randn(width_out, width_in, device=device) * width_in**-0.5).half()

    attention = [gain(), weight(HIDDEN, 3 * HIDDEN), weight(HIDDEN, HIDDEN)]
    return [*attention, gain(), weight(HIDDEN, 2 * INTERMEDIATE), weight(INTERMEDIATE, HIDDEN)]


def reference(*tensors: Any) -> Any:
    """`llama_block.reference` in torch: NumPy would take minutes at this size."""
    import torch

    (x,), attention_gain, qkv, out, mlp_gain, gate_up, down = (tensor.float() for tensor in tensors)

    def norm(y: Any, gain: Any) -> Any:
        return y * (y.square().mean(-1, keepdim=True) + llama_block.EPSILON).rsqrt() * gain

    q, k, v = (norm(x, attention_gain) @ qkv.T).view(len(x), 3, HEADS, -1).permute(1, 2, 0, 3)
    future = torch.ones(len(x), len(x), dtype=torch.bool, device=x.device).triu(1)
    weights = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill_(future, -torch.inf).softmax(-1)
    x = x + (weights @ v).transpose(0, 1).reshape(x.shape) @ out.T
    gate, up = (norm(x, mlp_gain) @ gate_up.T).chunk(2, -1)
    return (x + (torch.nn.functional.silu(gate) * up) @ down.T)[None]


def back_to_back(call: Callable[[], Any], calls: int) -> float:
    """Seconds a call by the host's clock, so that the launches count if the GPU has to wait for them."""
    import torch

    rounds = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds)


def compare(mains: dict[str, Callable[..., Any]], tensors: list[Any]) -> list[str]:
    """Print a row for each side, and return what falls short."""
    import torch

    tokens, want = tensors[0].shape[1], reference(*tensors)
    arguments = [tvm.runtime.from_dlpack(tensor) for tensor in tensors]  # TVM and torch both use the default stream
    calls = {side: functools.partial(main, *arguments) for side, main in mains.items()}
    errors = {}
    for side, call in calls.items():
        got = torch.from_dlpack(call())
        errors[side] = float((got.float() - want).norm() / want.norm())
        got.fill_(torch.nan)  # the next side gets the same memory from TVM's pool
    seconds = rested(calls)

    misses = []
    for side, call in calls.items():
        looped = back_to_back(call, max(2, round(0.02 / seconds[side])))
        cells = [tokens, side, f"{errors[side]:.1e}", f"{seconds[side] * 1e6:.0f}", f"{looped * 1e6:.0f}", ""]
        if side in _PEERS:
            speedup = min(seconds[peer] for peer in _PEERS[side]) / seconds[side]
            cells[-1] = f"{speedup:.2f}"
            if speedup < _LEAST_SPEEDUP.get(tokens, 1 / _MOST_SLOWDOWN):
                misses.append(f"{side} is {speedup:.2f} times as fast as stock at {tokens} tokens")
        if side in _PEERS and not errors[side] < _TOLERANCE:
            misses.append(f"{side} is wrong at {tokens} tokens")
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return misses


def print_kernel_times(main: Callable[..., Any], tensors: list[Any]) -> None:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        main(*map(tvm.runtime.from_dlpack, tensors))
        torch.cuda.synchronize()
    launches = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    times = ", ".join(f"{event.name} {event.time_range.elapsed_us():.0f}" for event in launches)
    print(f"\nOur kernels at {tensors[0].shape[1]} tokens, in microseconds: {times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=_TOKENS)
    parser.add_argument("--kernels", action="store_true", help="also show the time of each of our kernels")
    parser.add_argument("--compile-only", action="store_true")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*in place of TMA", tirlower.TirlowerWarning)

    start = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="tirlower-") as folder:
        sides = compile_sides(Path(folder), (lambda: None) if options.compile_only else start_torch)
        print(f"Compiled {len(sides)} modules in {time.perf_counter() - start:.0f} s.", flush=True)
        if options.compile_only:
            return
        mains = {side: load(compiled) for side, compiled in sides.items()}

    import torch

    torch.manual_seed(0)
    weights = random_weights("cuda")
    inputs = [[torch.randn(1, tokens, HIDDEN, device="cuda").half(), *weights] for tokens in options.tokens]
    print(f"{torch.cuda.get_device_name()}; hidden size {HIDDEN}, {HEADS} heads, MLP width {INTERMEDIATE}\n")
    print("| Tokens | Side | Error | Microseconds | Back to back | Speedup |\n|---|---|---|---|---|---|")
    misses = []
    for tokens, tensors in zip(options.tokens, inputs, strict=True):
        misses += compare({side: f for side, f in mains.items() if tokens == 1 or "static" not in side}, tensors)
    for tensors in inputs if options.kernels else []:
        print_kernel_times(mains["ours"], tensors)
    raise SystemExit("; ".join(misses) or 0)


if __name__ == "__main__":
    main()
