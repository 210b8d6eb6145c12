"""The built-in jobs, `matmul M N K` and `grouped_gemm GROUPS N K`, with their inputs and references."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tirlower import schedules
from tirlower.cli.arrays import DEFAULT_SIZE, random_inputs
from tirlower.cli.job import Inputs, Job
from tirlower.errors import TirlowerError
from tirlower.schedules.config import choice_of
from tirlower.schedules.data.arrays import array_module, as_type
from tirlower.schedules.grouped import MODES
from tirlower.schedules.planner.problem import GROUP_ALIGNMENT

_DYNAMIC = ("m", "?", "dynamic", "none")


def matmul(words: Sequence[str], options: Mapping[str, Any]) -> Job:
    m, n, k = _sizes(words, "matmul M N K", "matmul 4096 4096 4096")
    make = functools.partial(schedules.matmul, m, n, k, **options)
    source = make()
    layout = options.get("layout", "NT").strip().upper()

    def oriented(a: Any, b: Any) -> list[Any]:
        """As [M, K] and [K, N]."""
        return [x if letter == "N" else x.swapaxes(-1, -2) for x, letter in zip((a, b), layout, strict=True)]

    def reference(*arguments: np.ndarray) -> list[np.ndarray]:
        a, b = oriented(*(as_type(x, "float32") for x in _operands(arguments)))
        if len(arguments) > 3:
            a = schedules.dequantize(a, arguments[1])
            b = schedules.dequantize(b.swapaxes(-1, -2), arguments[3]).swapaxes(-1, -2)
        return [a @ b]

    def inputs(rng: np.random.Generator, sizes: Mapping[str, int]) -> Inputs:
        return random_inputs(source, rng, sizes, options.get("expected_m", DEFAULT_SIZE))

    def peers(tensors: Sequence[Any]) -> dict[str, Callable[[], Any]]:
        if len({tensor.dtype for tensor in tensors}) > 1:
            return {}  # torch.matmul has one type throughout
        torch, (a, b), c = array_module(tensors[0]), oriented(*tensors[:2]), tensors[-1]
        return {"cuBLAS": lambda: torch.matmul(a, b, out=c)}

    def flops(arguments: Sequence[Any]) -> int:
        return 2 * k * math.prod(arguments[-1].shape)

    title = f"matmul {'M' if m is None else m} {n} {k}"
    return Job(title, source, inputs, lambda config: make(config=config), reference, flops=flops, peers=peers)


def grouped_gemm(words: Sequence[str], options: Mapping[str, Any]) -> Job:
    groups, n, k = _sizes(words, "grouped_gemm GROUPS N K", "grouped_gemm 8 4096 7168")
    if groups is None:
        raise TirlowerError(
            "GROUPS must be a number. The rows are always dynamic: --expected-m gives their usual count."
        )
    make = functools.partial(schedules.grouped_gemm, groups, n, k, **options)
    source = make()
    mode = choice_of(options.get("mode", "contiguous"), MODES, "mode")

    def inputs(rng: np.random.Generator, sizes: Mapping[str, int]) -> Inputs:
        if sizes:
            raise TirlowerError("--size does not apply to grouped_gemm. Give the rows of a group with --expected-m.")
        rows = options.get("expected_m", DEFAULT_SIZE)
        padded = rows if mode == "offsets" else -(-rows // GROUP_ALIGNMENT) * GROUP_ALIGNMENT
        arguments = random_inputs(source, rng, {}, padded if mode == "masked" else groups * padded).arguments
        if mode == "contiguous":
            arguments[-2][:] = np.where(np.arange(padded) < rows, np.arange(groups)[:, None], -1).ravel()
        else:
            arguments[-2][:] = rows if mode == "masked" else rows * np.arange(1, groups + 1)
        return Inputs(arguments, f"random inputs ({rows} rows in each group)")

    def rows_of_each_group(index: np.ndarray) -> Iterator[Any]:
        for group in range(groups):
            if mode == "contiguous":
                yield index == group
            else:
                yield (group, slice(index[group])) if mode == "masked" else slice(*[0, *index][group : group + 2])

    def reference(*arguments: np.ndarray) -> list[np.ndarray]:
        (a, b), scaled = _operands(arguments), len(arguments) > 4
        left = schedules.dequantize(a, arguments[1]) if scaled else as_type(a, "float32")
        out = np.full(arguments[-1].shape, np.nan, np.float32)
        for group, rows in enumerate(rows_of_each_group(arguments[-2])):
            right = schedules.dequantize(b[group], arguments[3][group]) if scaled else as_type(b[group], "float32")
            out[rows] = left[rows] @ right.T
        return [out]

    def flops(arguments: Sequence[Any]) -> int:
        return 2 * k * sum(arguments[-1][rows].size for rows in rows_of_each_group(arguments[-2]))

    title = f"grouped_gemm {groups} {n} {k}"
    return Job(title, source, inputs, lambda config: make(config=config), reference, flops=flops)


def _operands(arguments: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each is followed by its scales, if it has any."""
    return arguments[0], arguments[2 if len(arguments) > 4 else 1]


def _sizes(words: Sequence[str], form: str, example: str) -> tuple[int | None, int, int]:
    """Reads `4096 4096 4096`, `4096x4096x4096` and `4096, 4096, 4096`. The first size may be dynamic."""
    text = " ".join(words).lower().strip(" ()[]")
    parts = [part for part in re.split(r"\s*,\s+|\s+,\s*|[\sx*\u00d7]+", text) if part]
    if len(parts) == 1 and not re.search(r",0\d", text):
        parts = parts[0].split(",")
    remedy = f"Write {form}, as in: {example}."
    for at, part in enumerate(parts):
        if not re.fullmatch(r"[0-9]{1,10}(_[0-9]{3})*", part) and (at or part not in _DYNAMIC):
            cause = "has a comma in it" if "," in part else "is not a whole number"
            raise TirlowerError(f"The size {part!r} {cause}. {remedy}")
    if len(parts) != 3:
        raise TirlowerError(f"Three sizes are needed, and {len(parts)} were given. {remedy}")
    return None if parts[0] in _DYNAMIC else int(parts[0]), int(parts[1]), int(parts[2])
