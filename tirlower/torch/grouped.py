"""`torch.ops.tirlower.grouped_gemm`."""

import functools
from typing import Any

import torch

from tirlower import schedules
from tirlower.errors import ArgumentError
from tirlower.schedules import grouped_gradients
from tirlower.schedules.config import choice_of
from tirlower.schedules.dtypes import FP8_TYPES
from tirlower.schedules.grouped import MODES
from tirlower.torch import dispatch, operators
from tirlower.torch.operators import Described, aligned, blocks, check_shape, described, packed


def grouped_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    index: torch.Tensor,
    a_scales: torch.Tensor | None = None,
    b_scales: torch.Tensor | None = None,
    *,
    mode: str = "contiguous",
    out_dtype: torch.dtype | None = None,
    expected_m: int | None = None,
    config: schedules.Config | str | None = None,
) -> torch.Tensor:
    """out[row] = a[row] @ b[group of the row].T in a new tensor. Rows that are in no group are unspecified.

    The tensors and the keywords are those of `schedules.grouped_gemm`. FP8 operands need both scales, whose shapes
    say which scaling they are. There is a backward pass for 16-bit operands in offsets mode.
    """
    text = None if config is None else str(config)
    trains = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if trains and mode == "offsets" and a.element_size() > 1 and a_scales is b_scales is None:
        return _Differentiable.apply(dispatch.autocast(a), dispatch.autocast(b), index, out_dtype, expected_m, text)
    call = _run if dispatch.can_skip_dispatcher(a, b, index, a_scales, b_scales) else _OPERATOR
    return call(a, b, index, a_scales, b_scales, mode, out_dtype, expected_m, text)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, offsets: Any, out_dtype: Any, expected_m: Any, config: Any) -> torch.Tensor:
        ctx.save_for_backward(a, b, offsets)
        return _OPERATOR(a.detach(), b.detach(), offsets, None, None, "offsets", out_dtype, expected_m, config)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, b, offsets = ctx.saved_tensors
        gradient, (needs_a, needs_b, *_) = gradient.to(a.dtype), ctx.needs_input_grad
        of_a = grouped_untransposed(gradient, b, offsets) if needs_a else None
        return of_a, _OUTER_SUM(gradient, a, offsets) if needs_b else None, None, None, None, None


def _run_untransposed(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """a[row] @ b[its group], with b stored [groups, K, N]. Rows in no group are zero."""
    out = _fake_untransposed(a, b, offsets).zero_()
    if out.numel() and b.numel():
        tensors = [(aligned(a), "rows"), (aligned(b),), (offsets.contiguous(),), (out, "rows")]
        operators.run_tiles(grouped_gradients.of_rows, tensors)
    return out


def _fake_untransposed(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return a.new_empty((a.shape[0], b.shape[2]))


def _run_outer_sum(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """a[rows].T @ b[rows], for the rows of each group."""
    out = _fake_outer_sum(a, b, offsets)
    if not a.numel() or not out.numel():
        return out.zero_()
    tensors = [(aligned(a), "rows"), (aligned(b), "rows"), (offsets.contiguous(),), (out,)]
    operators.run_tiles(grouped_gradients.of_weights, tensors)
    return out


def _fake_outer_sum(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return a.new_empty((offsets.shape[0], a.shape[1], b.shape[1]))


def _run(
    a: torch.Tensor,
    b: torch.Tensor,
    index: torch.Tensor,
    a_scales: torch.Tensor | None = None,
    b_scales: torch.Tensor | None = None,
    mode: str = "contiguous",
    out_dtype: torch.dtype | None = None,
    expected_m: int | None = None,
    config: str | None = None,
) -> torch.Tensor:
    kernel, shape, dtype = _prepare(described(a, b, index, a_scales, b_scales), mode, out_dtype, expected_m, config)
    out = a.new_empty(*shape, dtype=dtype)
    if a_scales is None or b_scales is None:
        kernel(packed("a", a), packed("b", b), index.contiguous(), out)
    else:
        a_scales = operators.scales_for_tma(a_scales) if b_scales.ndim == b.ndim else a_scales.contiguous()
        kernel(packed("a", a), a_scales, packed("b", b), b_scales.contiguous(), index.contiguous(), out)
    return out


def _fake(
    a: torch.Tensor,
    b: torch.Tensor,
    index: torch.Tensor,
    a_scales: torch.Tensor | None = None,
    b_scales: torch.Tensor | None = None,
    mode: str = "contiguous",
    out_dtype: torch.dtype | None = None,
    expected_m: int | None = None,
    config: str | None = None,
) -> torch.Tensor:
    shape, dtype, _ = _result(described(a, b, index, a_scales, b_scales), choice_of(mode, MODES, "mode"), out_dtype)
    return a.new_empty(shape, dtype=dtype)


@functools.lru_cache(operators.REMEMBERED_CALLS)
def _prepare(
    tensors: tuple[Described, ...],
    mode: str,
    out_dtype: torch.dtype | None,
    expected_m: int | None,
    config: str | None,
) -> tuple[operators.Launch, tuple[int, ...], torch.dtype]:
    mode = choice_of(mode, MODES, "mode")
    shape, dtype, scaling = _result(tensors, mode, out_dtype)
    weights, operand_type = tensors[1][0], (tensors[0][1], tensors[1][1])
    options: dict[str, Any] = {
        "mode": mode,
        "scaling": scaling,
        "expected_m": expected_m,
        "out_dtype": dtype,
        "config": schedules.Config.of(config),
    }
    return operators.kernel_for_rows(shape[-2], schedules.grouped_gemm, *weights, operand_type, **options), shape, dtype


def _result(
    tensors: tuple[Described, ...], mode: str, out_dtype: torch.dtype | None
) -> tuple[tuple[Any, ...], torch.dtype, str | None]:
    (a, a_dtype), (b, b_dtype), (index, index_dtype), *scales = tensors
    scaling = {1: "tensor", 2: "rowwise"}.get(len(scales[-1][0]), "block") if scales else None
    dtype = operators.result_type(a_dtype, b_dtype, out_dtype, scaling)
    masked = mode == "masked"
    if len(b) != 3 or len(a) != 2 + masked or a[-1] != b[-1] or (masked and a[0] != b[0]):
        raise ArgumentError(
            f"a has shape {tuple(a)} and b has {tuple(b)}, but in {mode} mode they must be "
            f"{'[groups, M, K]' if masked else '[M, K]'} and [groups, N, K]."
        )
    if index_dtype != torch.int32:
        raise ArgumentError(f"index is {index_dtype}, but must be torch.int32. Convert it with index.int().")
    count, unit = (a[0], "row") if mode == "contiguous" else (b[0], "group")
    check_shape("index", index, (count,), f"one entry for each {unit}, in {mode} mode")
    if len(scales) == 1 or (not scales and operators.name_of(a_dtype) in FP8_TYPES):
        raise ArgumentError(f"a is {a_dtype}. Pass both a_scales and b_scales with FP8, and both or neither with int8.")
    if scaling == "tensor":
        check_shape("a_scales", scales[0][0], (1,), "one scale for the whole tensor, as b_scales has one axis")
        check_shape("b_scales", scales[1][0], b[:1], "one scale for each group")
    elif scaling == "rowwise":
        check_shape("a_scales", scales[0][0], a[:-1], "one scale for each row, as b_scales has two axes")
        check_shape("b_scales", scales[1][0], b[:2], "one scale for each column of each group")
    elif scaling:
        check_shape("a_scales", scales[0][0], (*a[:-1], blocks(a[-1])), "one scale for every 128 elements of a row")
        check_shape("b_scales", scales[1][0], (b[0], *map(blocks, b[1:])), "one scale for each 128 x 128 block")
    return (*a[:-1], b[1]), dtype, scaling


_OPERATOR = dispatch.register(
    "grouped_gemm(Tensor a, Tensor b, Tensor index, Tensor? a_scales=None, Tensor? b_scales=None, "
    'str mode="contiguous", ScalarType? out_dtype=None, int? expected_m=None, str? config=None) -> Tensor',
    _run,
    _fake,
    autocast=2,
)
grouped_untransposed = dispatch.register(
    "grouped_untransposed(Tensor a, Tensor b, Tensor offsets) -> Tensor", _run_untransposed, _fake_untransposed
)
_OUTER_SUM = dispatch.register(
    "grouped_outer_sum(Tensor a, Tensor b, Tensor offsets) -> Tensor", _run_outer_sum, _fake_outer_sum
)
