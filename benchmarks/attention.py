"""Attention against FlashAttention-4, cuDNN and flex_attention, in service. A peer that is not installed is skipped.

python -m benchmarks.attention                     # measure, and write docs/attention.md
python -m benchmarks.attention --save times.json   # measure, and leave the docs alone
python -m benchmarks.attention --load times.json   # write the docs; needs no GPU
"""

import functools
import importlib.util
import runpy
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tirlower
from benchmarks import pages
from tirlower import schedules
from tirlower.tuning.timing import in_service

TOKENS, FEATURES = 16384, 2048
WIDTHS, LENGTHS = (64, 128, 256), (1024, 4096, 16384)
OTHER_SHAPES = [(1, 3000, 40, 128), (3, 2048, 28, 128), (8, 700, 12, 64), (2, 6000, 16, 96), (1, 8192, 16, 256)]
PASSES = [
    "ApproximateMath",
    "OrderTiles",
    "PersistTiles",
    "HoldOperands",
    "PipelineLoads",
    "PipelineMmas",
    "SpecializeWarps",
    "RotateMainLoops",
    "StaggerWarpgroups",
    "SplitMaskedLoops",
    "FoldScales",
    "AnchorWaits",
    "PipelineTmaStores",
]
_ROOT = Path(__file__).parent.parent
_MOST_ERROR = 6e-3

Sides = dict[str, Callable[[], Any]]


def _tensors(batch: int, length: int, heads: int, width: int) -> list[Any]:
    import torch

    return [torch.randn(batch, length, heads, width, device="cuda", dtype=torch.bfloat16) for _ in range(3)]


def _peers(q: Any, k: Any, v: Any, causal: bool) -> Sides:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    def cudnn() -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            heads_first = (each.transpose(1, 2) for each in (q, k, v))
            return scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)

    if importlib.util.find_spec("flash_attn") is None:
        return {"cuDNN": cudnn}
    from flash_attn.cute import flash_attn_func

    return {"cuDNN": cudnn, "FlashAttention-4": lambda: flash_attn_func(q, k, v, causal=causal)[0]}


def _timed(sides: Sides) -> dict[str, float]:
    """Seconds for each side, all of which must agree with the first."""
    want, *others = (call().float() for call in sides.values())
    for name, got in zip(list(sides)[1:], others, strict=True):
        if not (error := float((got - want).norm() / want.norm())) < _MOST_ERROR:
            raise AssertionError(f"{name} is off by {error:.1e}")
    return in_service({name: [call] * 2 for name, call in sides.items()})


def _through_a_kernel(kernel: tirlower.Kernel, q: Any, k: Any, v: Any, *more: Any) -> Callable[[], Any]:
    out = q.new_empty(q.shape)
    return lambda: (kernel(q, k, v, out, *more), out)[1]


def against_peers(shape: tuple[int, int, int, int], causal: bool) -> dict[str, Any]:
    from tirlower.torch import attention

    q, k, v = _tensors(*shape)
    sides = _peers(q, k, v, causal) | {"ours": functools.partial(attention, q, k, v, causal=causal)}
    return {"shape": shape, "causal": causal, "seconds": _timed(sides)}


def decoding(batch: int, kv_heads: int) -> dict[str, Any]:
    from tirlower.torch import attention

    (q, _, _), (_, k, v) = _tensors(batch, 1, 32, 128), _tensors(batch, 8192, kv_heads, 128)
    sides = {"cuDNN": _peers(q, k, v, False)["cuDNN"], "ours": functools.partial(attention, q, k, v)}
    return {"batch": batch, "kv_heads": kv_heads, "seconds": _timed(sides)}


def variants() -> Iterator[dict[str, Any]]:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    example, (q, k, v) = runpy.run_path(str(_ROOT / "examples" / "attention_variants.py")), _tensors(4, 4096, 16, 128)
    cap, slopes = example["CAP"], 2 ** -(torch.arange(1, 17, device="cuda") / 2)
    changes = {
        "soft cap": lambda s, b, h, row, key: torch.tanh(s * (1 / cap)) * cap,
        "ALiBi": lambda s, b, h, row, key: s + slopes[h] * (key - row),
    }
    mask = create_block_mask(lambda b, h, row, key: key <= row, None, None, 4096, 4096)
    compiled, heads_first = torch.compile(flex_attention, dynamic=False), [each.transpose(1, 2) for each in (q, k, v)]
    for name, change in changes.items():
        kernel = tirlower.build(example["schedule"](name, 16, 128, "bfloat16"), strict=True)
        sides = {
            "flex_attention": lambda change=change: compiled(*heads_first, change, mask).transpose(1, 2),
            "ours": _through_a_kernel(kernel, q, k, v, *([slopes] if name == "ALiBi" else [])),
        }
        yield {"name": name, "seconds": _timed(sides)}


def without(*names: str, width: int = 128) -> tirlower.Kernel:
    pipeline = tirlower.default_pipeline().without(*names)
    return tirlower.build(schedules.attention(FEATURES // width, width, causal=True), pipeline=pipeline)


def ablations(names: list[str], width: int) -> dict[str, float]:
    """The time without each pass, over the time with all."""
    q, k, v = _tensors(4, 4096, FEATURES // width, width)
    kernels = {"all": without(width=width)} | {name: without(name, width=width) for name in names}
    seconds = _timed({name: _through_a_kernel(kernel, q, k, v) for name, kernel in kernels.items()})
    return {name: seconds[name] / seconds["all"] for name in names}


def padding() -> float:
    """What reading each sequence's range costs, when it hides no key."""
    import torch

    from tirlower.torch import attention

    plain = functools.partial(attention, *_tensors(4, 4096, 16, 128), causal=True)
    ranges = torch.tensor([[0, 4096]] * 4, dtype=torch.int32, device="cuda")
    seconds = _timed({"plain": plain, "ranges": functools.partial(plain, key_ranges=ranges)})
    return seconds["ranges"] / seconds["plain"]


def measure() -> dict[str, Any]:
    cells = [(TOKENS // length, length, FEATURES // width, width) for width in WIDTHS for length in LENGTHS]
    return {
        "cells": [against_peers(shape, causal) for causal in (False, True) for shape in cells],
        "others": [against_peers(shape, causal) for causal in (False, True) for shape in OTHER_SHAPES],
        "decoding": [decoding(batch, kv_heads) for batch in (1, 4, 32) for kv_heads in (32, 8)],
        "ablations": ablations(PASSES, 128) | ablations(["SkipUnitScales"], 256),
        "padding": padding(),
        "variants": list(variants()),
    }


def _ratio(seconds: dict[str, float]) -> float:
    return min(time for name, time in seconds.items() if name != "ours") / seconds["ours"]


def _against_peers(results: list[dict[str, Any]]) -> str:
    def row(result: dict[str, Any]) -> list[str]:
        (batch, length, heads, width), seconds = result["shape"], result["seconds"]
        teraflops = 4 * batch * heads * length**2 * width / (1 + result["causal"]) / 1e12
        rates = [f"{teraflops / time:.0f}" for time in seconds.values()]
        return [
            f"{batch}, {length}, {heads}, {width}",
            "Causal" if result["causal"] else "",
            *rates,
            f"{_ratio(seconds):.3f}",
        ]

    ratios = [_ratio(result["seconds"]) for result in results]
    head = ["Batch, length, heads, dimension", "Mask", *(f"{name}, TFLOPS" for name in results[0]["seconds"]), "Ratio"]
    mean, worst = statistics.geometric_mean(ratios), min(ratios)
    summary = f"against the faster peer, a geometric mean of {mean:.3f}, and {worst:.3f} at worst."
    return f"{summary}\n\n{pages.table(head, map(row, results))}"


def markdown(record: dict[str, Any]) -> str:
    def beside(seconds: dict[str, float]) -> list[str]:
        return [*(f"{time * 1e6:.0f}" for time in seconds.values()), f"{_ratio(seconds):.2f}"]

    parts = [
        f"The {len(record['cells'])} standard shapes: {_against_peers(record['cells'])}",
        f"Other lengths and head counts: {_against_peers(record['others'])}",
        "The variants, causal, with batch 4, length 4,096 and 16 heads of 128:",
        pages.table(
            ["Variant", "flex_attention, µs", "Ours, µs", "Ratio"],
            ([each["name"], *beside(each["seconds"])] for each in record["variants"]),
        ),
        "What each pass is worth on the plain kernel at that shape (`SkipUnitScales` with 8 heads of 256):",
        pages.table(
            ["Left out", "Time without over time with"],
            ([f"`{name}`", f"{worth:.2f}"] for name, worth in record["ablations"].items()),
        ),
        f"With `key_ranges`, that kernel takes {record['padding']:.2f} times as long.",
        "Decoding, with one query against 8,192 keys and 32 heads of 128:",
        pages.table(
            ["Batch", "KV heads", "cuDNN, µs", "Ours, µs", "Ratio"],
            ([each["batch"], each["kv_heads"], *beside(each["seconds"])] for each in record["decoding"]),
        ),
    ]
    return "\n\n".join(parts)


if __name__ == "__main__":
    pages.main(__doc__, _ROOT / "docs" / "attention.md", measure, markdown)
