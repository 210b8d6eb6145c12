"""`torch.ops.tirlower.matmul`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tirlower import hardware, schedules
from tirlower.errors import ArgumentError
from tirlower.torch import dispatch, fused, operators
from tirlower.torch.operators import FP8, blocks, check_shape, copied

Shape = Sequence[Any]

_transposed = operator.attrgetter("mT")


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scales: torch.Tensor | None = None,
    b_scales: torch.Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    expected_m: int | None = None,
    config: schedules.Config | str | None = None,
) -> torch.Tensor:
    """a @ b in a new tensor: [..., K] by [K, N], or [batch, M, K] by [batch, K, N]. The strides give the layout.

    FP8 operands may have float32 scales: one element each, or a_scales[..., ceil(K / 128)] for the rows of `a` and
    b_scales[ceil(K / 128), ceil(N / 128)] for the blocks of `b`. The keywords are those of `schedules.matmul`.
    """
    call = run if dispatch.can_skip_dispatcher(a, b, a_scales, b_scales) else _OPERATOR
    return call(a, b, a_scales, b_scales, out_dtype, expected_m, None if config is None else str(config))


class _Storage(NamedTuple):
    transposed: bool
    padded: bool


class _Call(NamedTuple):
    """All that follows from the shapes, strides and types, so that a repeated call decides nothing."""

    kernel: operators.Launch
    read_a: Callable[[torch.Tensor], torch.Tensor] | None  # gives the operand as the kernel takes it, if that differs
    read_b: Callable[[torch.Tensor], torch.Tensor] | None
    scaling: str | None
    shape: tuple[int, ...]
    matrix: tuple[int, int] | None  # the result's shape in the kernel, if its leading axes are merged
    dtype: torch.dtype


def run(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scales: torch.Tensor | None = None,
    b_scales: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    expected_m: int | None = None,
    config: str | None = None,
) -> torch.Tensor:
    scales = None if a_scales is b_scales is None else _shapes(a_scales, b_scales)
    # An operand that TMA cannot start on is treated as one with impossible strides.
    a_strides = None if a.data_ptr() % hardware.TMA_ALIGNMENT else a.stride()
    b_strides = None if b.data_ptr() % hardware.TMA_ALIGNMENT else b.stride()
    launch, read_a, read_b, scaling, shape, matrix, dtype = _prepare(
        a.shape, a_strides, a.dtype, b.shape, b_strides, b.dtype, scales, out_dtype, expected_m, config
    )
    # A result that was itself a view could not be changed in place under autograd.
    result = a.new_empty(*shape, dtype=dtype)
    out = result.view(*matrix) if matrix else result
    a, b = read_a(a) if read_a else a, read_b(b) if read_b else b
    if a_scales is None or b_scales is None:
        launch(a, b, out)
    elif scaling == "tensor":
        launch(a, a_scales.view(1), b, b_scales.view(1), out)
    else:
        a_scales = as_matrix(a_scales) if matrix else a_scales
        launch(a, operators.scales_for_tma(a_scales), b, b_scales.mT.contiguous(), out)
    return result


def _fake(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scales: torch.Tensor | None = None,
    b_scales: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    expected_m: int | None = None,
    config: str | None = None,
) -> torch.Tensor:
    shape, scaling = _result(a.shape, b.shape, _shapes(a_scales, b_scales))
    return a.new_empty(shape, dtype=_result_type(a.dtype, b.dtype, scaling, out_dtype))


@functools.lru_cache(operators.REMEMBERED_CALLS)
def _prepare(
    a_shape: Shape,
    a_strides: Shape | None,
    a_dtype: torch.dtype,
    b_shape: Shape,
    b_strides: Shape | None,
    b_dtype: torch.dtype,
    scales: tuple[Shape, Shape] | None,
    out_dtype: torch.dtype | None,
    expected_m: int | None,
    config: str | None,
) -> _Call:
    shape, scaling = _result(a_shape, b_shape, scales)
    dtype = _result_type(a_dtype, b_dtype, scaling, out_dtype)
    merge, matrix = None, None
    if len(b_shape) == 2 != len(a_shape):
        a_shape, a_strides, merge = _merged(a_shape, a_strides)
        matrix = (a_shape[0], shape[-1])
    # Where either reading fits, K is taken to be contiguous: the layout that is fast for every type.
    operands = (a_shape, a_strides, (False, True)), (b_shape, b_strides, (True, False))
    a, b = (_storage(*operand, strided=False) for operand in operands)
    if (a and a.padded) or (b and b.padded):
        a, b = (_storage(*operand, strided=True) for operand in operands)
    stored = (a or _Storage(False, False), b or _Storage(True, False))
    layout = "".join("T" if operand.transposed else "N" for operand in stored)
    batch, strided = b_shape[0] if len(b_shape) == 3 else None, any(operand.padded for operand in stored)
    hints = {"expected_m": expected_m, "config": schedules.Config.of(config)}
    launch = kernel(a_shape[-2], b_shape[-1], b_shape[-2], a_dtype, dtype, layout, batch, scaling, strided, **hints)
    read_a = functools.partial(copied, "a") if a is None else _transposed if a.transposed else None
    read_b = (lambda given: copied("b", given.mT)) if b is None else _transposed if b.transposed else None
    read_merged = (lambda given: read_a(merge(given))) if merge and read_a else merge or read_a
    return _Call(launch, read_merged, read_b, scaling, shape, matrix, dtype)


def _merged(shape: Shape, strides: Shape | None) -> tuple[Shape, Shape | None, Callable[[torch.Tensor], torch.Tensor]]:
    """The shape and strides of a tensor whose leading axes are merged as by `reshape`, and how to merge them."""
    matrix = (math.prod(shape[:-1]), shape[-1])
    merged = None if strides is None else torch.empty_strided(shape, strides, device="meta").reshape(matrix).stride()
    return matrix, merged, operator.methodcaller("reshape", *matrix)


def kernel(
    rows: int,
    n: int,
    k: int,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    layout: str,
    batch: int | None = None,
    scaling: str | None = None,
    strided: bool = False,
    **hints: Any,
) -> operators.Launch:
    options: dict[str, Any] = {"batch": batch, "scaling": scaling, "strided": strided, "out_dtype": out_dtype}
    return operators.kernel_for_rows(rows, schedules.matmul, None, n, k, dtype, layout, **options, **hints)


def _shapes(a_scales: torch.Tensor | None, b_scales: torch.Tensor | None) -> tuple[Shape, Shape] | None:
    if a_scales is None and b_scales is None:
        return None
    if a_scales is None or b_scales is None:
        raise ArgumentError("Only one of a_scales and b_scales was given. Pass both, or neither.")
    return a_scales.shape, b_scales.shape


def _result(a: Shape, b: Shape, scales: tuple[Shape, Shape] | None) -> tuple[tuple[Any, ...], str | None]:
    """The product's shape, and how it is scaled."""
    batched = len(a) == len(b) == 3 and a[0] == b[0]
    if not (batched or (len(a) >= 1 and len(b) == 2)) or a[-1] != b[-2]:
        raise ArgumentError(
            f"Cannot multiply shape {tuple(a)} by {tuple(b)}. Pass [..., K] and [K, N], or [batch, M, K] and "
            "[batch, K, N]. For weights of shape [N, K], pass weights.T."
        )
    shape = (*a[:-1], b[-1])
    if scales is None:
        return shape, None
    if len(scales[1]) <= 1:
        for name, given in zip(("a_scales", "b_scales"), scales, strict=True):
            check_shape(name, given or (1,), (1,), "one scale for the whole tensor, as b_scales has no blocks")
        return shape, "tensor"
    check_shape("a_scales", scales[0], (*a[:-1], blocks(a[-1])), "one scale for every 128 elements of a row")
    check_shape("b_scales", scales[1], (*b[:-2], *map(blocks, b[-2:])), "one scale for each 128 x 128 block of b[K, N]")
    return shape, "block"


def _result_type(a: torch.dtype, b: torch.dtype, scaling: str | None, asked: torch.dtype | None) -> torch.dtype:
    if scaling and a != FP8:
        raise ArgumentError(f"Scales are for {FP8} operands, and a is {a}. Leave the scales out.")
    return operators.result_type(a, b, asked)


def _storage(shape: Shape, strides: Shape | None, readings: tuple[bool, bool], strided: bool) -> _Storage | None:
    """How a matrix lies in memory, or None if neither of its sides is contiguous.

    An axis of one element may have any stride, unless it is the last and the kernel is `strided`.
    """
    if strides is None:
        return None
    if 0 in shape and not strided:
        return _Storage(readings[0], False)
    found = []
    for transposed in readings:
        axes = list(zip(shape, strides, strict=True))
        if transposed:
            axes[-2:] = axes[-1], axes[-2]
        dense = [
            size == 1 or stride == math.prod(n for n, _ in axes[at + 1 :]) for at, (size, stride) in enumerate(axes)
        ]
        if axes[-1][1] == 1 if strided else dense[-1]:
            found.append(_Storage(transposed, not all(dense)))
    return min(found, key=lambda storage: storage.padded, default=None)


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _gradient_of_b(gradient: torch.Tensor, a: torch.Tensor, b: dispatch.Layout) -> torch.Tensor:
    if b.rank == 2:
        gradient, a = as_matrix(gradient), as_matrix(a)
    return fused.outer_sum(gradient, a).mT if b.transposed else fused.outer_sum(a, gradient)


_OPERATOR = dispatch.register(
    "matmul(Tensor a, Tensor b, Tensor? a_scales=None, Tensor? b_scales=None, ScalarType? out_dtype=None, "
    "int? expected_m=None, str? config=None) -> Tensor",
    run,
    _fake,
    dispatch.Bilinear(of_a=lambda gradient, b, _: matmul(gradient, b.mT), of_b=_gradient_of_b),
    autocast=2,
)
