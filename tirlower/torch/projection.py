"""`torch.ops.tirlower.linear`."""

import functools
import math
from typing import Any

import torch

from tirlower import hardware
from tirlower.errors import ArgumentError
from tirlower.torch import dense, dispatch, fused, operators
from tirlower.torch.operators import Described, described, name_of

_NAMES = ("x", "weight", "bias")


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """x @ weight.T + bias, as `torch.nn.functional.linear`: x[..., K], weight[N, K] and bias[N], of one 16-bit type."""
    if weight.ndim == 1:
        return linear(x, weight[None], bias).squeeze(-1)
    if bias is not None and bias.shape != weight.shape[:1]:  # torch lets it be anything that broadcasts
        product = linear(x, weight)
        return product + bias.to(product.dtype).expand_as(product)
    return (_run if dispatch.can_skip_dispatcher(x, weight, bias) else _OPERATOR)(x, weight, bias)


def _run(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    addresses = x.data_ptr() | weight.data_ptr()
    is_packed = x.is_contiguous() and weight.is_contiguous() and not addresses % hardware.TMA_ALIGNMENT
    launch, shape, rows = _prepare(described(x, weight, bias), is_packed)
    if launch is None and bias is None:
        return dense.run(x, weight.mT)
    flat = x if len(shape) == 2 else x.reshape(rows, x.shape[-1])
    biases = () if bias is None else (operators.aligned(bias),)
    if launch is None:
        return torch.ops.aten._unsafe_view(fused.run(flat, weight.mT, biases, _with_bias(x.dtype))[0], shape)
    out = x.new_empty(*shape)
    launch(flat, weight, *biases, out if len(shape) == 2 else out.view(rows, shape[-1]))
    return out


def _fake(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return x.new_empty(_result(described(x, weight, bias)))


def _with_bias(dtype: torch.dtype) -> str:
    return f"add %0 %1; store_{name_of(dtype)} %2"


@functools.lru_cache(operators.REMEMBERED_CALLS)
def _prepare(tensors: tuple[Described, ...], is_packed: bool) -> tuple[operators.Launch | None, tuple[int, ...], int]:
    """The kernel, if it can take the tensors as they are; the result's shape; and its number of rows."""
    shape, (_, ((n, k), dtype), *bias) = _result(tensors), tensors
    rows = math.prod(shape[:-1])
    if not is_packed:
        return None, shape, rows
    if bias:
        operands = ((rows, k), dtype), ((k, n), dtype)
        return fused.prepare(operands, tuple(bias), "NT", _with_bias(dtype))[0], shape, rows
    return dense.kernel(rows, n, k, dtype, dtype, "NT"), shape, rows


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
