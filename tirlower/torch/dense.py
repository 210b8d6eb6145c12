"""`torch.ops.tirlower.matmul`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tirlower import schedules
from tirlower.errors import ArgumentError
from tirlower.hardware import TMA_ALIGNMENT
from tirlower.runtime.views import View
from tirlower.torch import dispatch, fused, operators
from tirlower.torch.operators import blocks, check_shape, copied

Shape = Sequence[Any]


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

    8-bit operands may have float32 scales: one element each; a_scales[..., 1] and b_scales[1, N], for each row and each
    column; or with FP8, a_scales[..., ceil(K / 128)] and b_scales[ceil(K / 128), ceil(N / 128)] for blocks. The
    keywords are those of `schedules.matmul`.
    """
    call = run if dispatch.can_skip_dispatcher(a, b, a_scales, b_scales) else _OPERATOR
    return call(a, b, a_scales, b_scales, out_dtype, expected_m, None if config is None else str(config))


class _Storage(NamedTuple):
    transposed: bool
    padded: bool


class _Call(NamedTuple):
    """All that follows from the shapes, strides and types, so that a repeated call decides nothing."""

    launch: Callable[..., None]
    copy_a: Callable[[torch.Tensor], torch.Tensor] | None
    copies_b: bool
    scaling: str | None
    result: View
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
    a_strides = None if a.data_ptr() % TMA_ALIGNMENT else a.stride()
    b_strides = None if b.data_ptr() % TMA_ALIGNMENT else b.stride()
    launch, copy_a, copies_b, scaling, result, dtype = prepare(
        a.is_cuda, a.shape, a_strides, a.dtype, b.shape, b_strides, b.dtype, scales, out_dtype, expected_m, config
    )
    out = operators.empty(a, result, dtype)
    a = copy_a(a) if copy_a else a
    b = copied("b", b.mT) if copies_b else b
    if a_scales is None or b_scales is None:
        launch(a, b, out)
    elif scaling != "block":
        launch(a, a_scales.contiguous(), b, b_scales.contiguous(), out)
    else:
        a_scales = a_scales if b.ndim == 3 else as_matrix(a_scales)
        launch(a, operators.scales_for_tma(a_scales), b, b_scales.mT.contiguous(), out)
    return out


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
    return a.new_empty(shape, dtype=operators.result_type(a.dtype, b.dtype, out_dtype, scaling))


@functools.lru_cache(operators.REMEMBERED_CALLS)
def prepare(
    on_gpu: bool,
    a_shape: Shape,
    a_strides: Shape | None,
    a_dtype: torch.dtype,
    b_shape: Shape,
    b_strides: Shape | None,
    b_dtype: torch.dtype,
    scales: tuple[Shape, Shape] | None = None,
    out_dtype: torch.dtype | None = None,
    expected_m: int | None = None,
    config: str | None = None,
) -> _Call:
    shape, scaling = _result(a_shape, b_shape, scales)
    dtype = operators.result_type(a_dtype, b_dtype, out_dtype, scaling)
    copy_a: Callable[[torch.Tensor], torch.Tensor] = functools.partial(copied, "a")
    out = result = View.contiguous(*shape)
    if len(b_shape) == 2 != len(a_shape):
        if a_strides is not None and (a_strides := _strides_as_matrix(a_shape, a_strides)) is None:
            copy_a = torch.Tensor.contiguous  # as `reshape` would, with no warning
        a_shape = (math.prod(a_shape[:-1]), a_shape[-1])
        out = View.contiguous(a_shape[0], shape[-1])
    # Where either reading fits, K is taken to be contiguous: the layout that is fast for every type.
    operands = (a_shape, a_strides, (False, True)), (b_shape, b_strides, (True, False))
    a, b = (_storage(*operand, strided=False) for operand in operands)
    if (a and a.padded) or (b and b.padded):
        a, b = (_storage(*operand, strided=True) for operand in operands)
    stored = (a or _Storage(False, False), b or _Storage(True, False))
    layout = "".join("T" if operand.transposed else "N" for operand in stored)
    batch, strided = b_shape[0] if len(b_shape) == 3 else None, any(operand.padded for operand in stored)
    problem = (None, b_shape[-1], b_shape[-2], (a_dtype, b_dtype), layout)
    options: dict[str, Any] = {"batch": batch, "scaling": scaling, "strided": strided, "out_dtype": dtype}
    options |= {"expected_m": expected_m, "config": schedules.Config.of(config)}
    kernel = operators.kernel_for_rows(a_shape[-2], schedules.matmul, *problem, **options)
    scale_views: list[View | None] = [None, None] if scaling else []
    if scaling == "tensor":
        scale_views = [View.contiguous(1), View.contiguous(1)]
    elif scaling == "rowwise":
        scale_views = [View.contiguous(*a_shape[:-1]), View.contiguous(*b_shape[:-2], b_shape[-1])]
    a_view, b_view = (
        _view(a_shape, a_strides if a else None, stored[0]),
        _view(b_shape, b_strides if b else None, stored[1]),
    )
    launch = kernel.viewing(on_gpu, a_view, *scale_views[:1], b_view, *scale_views[1:], out)
    return _Call(launch, None if a else copy_a, b is None, scaling, result, dtype)


def _strides_as_matrix(shape: Shape, strides: Shape) -> Shape | None:
    """Of a tensor whose leading axes are merged, or None if that takes a copy."""
    axes = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size != 1]
    if 0 not in shape and any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else shape[-1] * strides[-1], strides[-1]


def _view(shape: Shape, strides: Shape | None, storage: _Storage) -> View:
    """An operand as the kernel takes it, with its contiguous axis last. One with no strides is a packed copy."""
    view = View(tuple(shape), tuple(strides or shape))
    view = view.transposed() if storage.transposed else view
    return view if strides else View.contiguous(*view.shape)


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
    lead, n = tuple(b[:-2]), b[-1]
    if tuple(scales[1]) == (*lead, 1, n):
        check_shape("a_scales", scales[0], (*a[:-1], 1), "one scale for each row, as b_scales has one for each column")
        return shape, "rowwise"
    if len(scales[1]) <= 1:
        for name, given in zip(("a_scales", "b_scales"), scales, strict=True):
            check_shape(
                name, given or (1,), (1,), f"one for the whole tensor; for rows and columns, pass [..., 1] and [1, {n}]"
            )
        return shape, "tensor"
    check_shape("a_scales", scales[0], (*a[:-1], blocks(a[-1])), "one scale for every 128 elements of a row")
    check_shape("b_scales", scales[1], (*b[:-2], *map(blocks, b[-2:])), "one scale for each 128 x 128 block of b[K, N]")
    return shape, "block"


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
