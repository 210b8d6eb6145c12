"""`torch.ops.tirlower.linear`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tirlower.errors import ArgumentError
from tirlower.hardware import TMA_ALIGNMENT
from tirlower.runtime.views import View
from tirlower.torch import dense, dispatch, fused, operators
from tirlower.torch.operators import Described, described, name_of

_NAMES = ("x", "weight", "bias")


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """x @ weight.T + bias, as `torch.nn.functional.linear`: x[..., K], weight[N, K] and bias[N], of one 16-bit type."""
    if weight.ndim == 1:
        return linear(x, weight[None], bias).squeeze(-1)
    if bias is not None and (bias.ndim != 1 or bias.numel() == 1 != weight.shape[0]):  # torch lets it broadcast
        product = linear(x, weight)
        return product + bias.to(product.dtype).expand_as(product)
    return (_run if dispatch.can_skip_dispatcher(x, weight, bias) else _OPERATOR)(x, weight, bias)


def _run(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    addresses = x.data_ptr() | weight.data_ptr() | (0 if bias is None else bias.data_ptr())
    is_packed = x.is_contiguous() and weight.is_contiguous() and (bias is None or bias.is_contiguous())
    if not is_packed or addresses % TMA_ALIGNMENT:
        return _run_strided(x, weight, bias)
    operands = (x.shape, x.dtype), (weight.shape, weight.dtype)
    launch, result = _prepare(x.is_cuda, operands if bias is None else (*operands, (bias.shape, bias.dtype)))
    out = operators.empty(x, result, x.dtype)
    if bias is None:
        launch(x, weight, out)
    else:
        launch(x, weight, bias, out)
    return out


def _run_strided(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    shape = _result(described(x, weight, bias))
    if bias is None:
        return dense.run(x, weight.mT)
    (out,) = fused.run(dense.as_matrix(x), weight.mT, [bias], _with_bias(x.dtype))
    return torch.ops.aten._unsafe_view(out, shape)


def _fake(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return x.new_empty(_result(described(x, weight, bias)))


def _with_bias(dtype: torch.dtype) -> str:
    return f"add %0 %1; store_{name_of(dtype)} %2"


@functools.lru_cache(operators.REMEMBERED_CALLS)
def _prepare(on_gpu: bool, tensors: tuple[Described, ...]) -> tuple[Callable[..., None], View]:
    """For contiguous tensors: the kernel, and its result."""
    shape, ((x, _), ((n, k), dtype), *bias) = _result(tensors), tensors
    result = View.contiguous(*shape)
    if not bias:
        return dense.prepare(on_gpu, x, View.contiguous(*x).strides, dtype, (k, n), (1, k), dtype).launch, result
    rows = math.prod(shape[:-1])
    kernel = fused.kernel((((rows, k), dtype), ((k, n), dtype)), tuple(bias), "NT", _with_bias(dtype))
    return kernel.viewing(on_gpu, View.contiguous(rows, k), None, None, View.contiguous(rows, n)), result


def _result(tensors: tuple[Described, ...]) -> tuple[Any, ...]:
    (x, dtype), (weight, _), *bias = tensors
    if dtype not in operators.HALF_TYPES or any(other != dtype for _, other in tensors):
        found = " and ".join(f"{name} is {kind}" for name, (_, kind) in zip(_NAMES, tensors, strict=False))
        raise ArgumentError(f"{found}, but all must be bfloat16, or all float16. Convert them, or use torch.autocast.")
    if len(weight) != 2 or not x or x[-1] != weight[1]:
        raise ArgumentError(
            f"x has shape {tuple(x)} and weight has {tuple(weight)}, but they must be [..., K] and [N, K]."
        )
    for shape, _ in bias:
        operators.check_shape("bias", shape, weight[:1], "one element for each row of weight")
    return (*x[:-1], weight[0])


_OPERATOR = dispatch.register(
    "linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor",
    _run,
    _fake,
    dispatch.Bilinear(
        of_a=lambda gradient, weight, _: dense.matmul(gradient, weight),
        of_b=lambda gradient, x, _: fused.outer_sum(dense.as_matrix(gradient), dense.as_matrix(x)),
        has_bias=True,
    ),
    autocast=3,
)
