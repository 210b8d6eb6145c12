"""`torch.ops.tirlower.attention`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tirlower import hardware, schedules
from tirlower.errors import ArgumentError
from tirlower.schedules import decoding
from tirlower.schedules.attention import checked_scale
from tirlower.schedules.config import whole_number
from tirlower.schedules.planner.attention import HEAD_DIMS, plan_attention, plan_parts
from tirlower.torch import dispatch, operators
from tirlower.torch.operators import HALF_TYPES, Described, check_shape, described


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    key_ranges: torch.Tensor | None = None,
    first_keys: torch.Tensor | None = None,
    return_lse: bool = False,
    dropout_p: float = 0.0,
) -> Any:
    """softmax(q @ k.T * scale) @ v, on tensors of [batch, length, heads, head_dim]. Forward only.

    The keywords are those of `schedules.attention`, with the tensors themselves for `key_ranges` and `first_keys`.
    Views are read in place. With `return_lse`, a float32 [batch, heads, length] is returned too.
    """
    if dropout_p:
        raise ArgumentError(f"dropout_p={dropout_p}, and dropout is not supported. Use scaled_dot_product_attention.")
    call = _run if dispatch.can_skip_dispatcher(q, k, v, key_ranges, first_keys) else _OPERATOR
    out, lse = call(q, k, v, key_ranges, causal, scale, window, return_lse, first_keys)
    return (out, lse) if return_lse else out


def _run(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    key_ranges: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    return_lse: bool = False,
    first_keys: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    kernel = _prepare(described(q, k, v, key_ranges), described(first_keys), causal, scale, window, return_lse)
    out, lse = _results(q, return_lse)
    bounds = [operators.aligned(each.int()) for each in (key_ranges, first_keys) if each is not None]
    if not k.numel():  # an empty tensor's strides mean nothing
        return out.zero_(), lse.fill_(-math.inf)
    if out.numel():
        kernel(_for_tma("q", q), _for_tma("k", k), _for_tma("v", v), out, *([lse] if return_lse else []), *bounds)
    return out, lse


def _decode(
    scale: float,
    window: int | None,
    with_lse: bool,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    *extras: torch.Tensor,
) -> None:
    """Takes what the general kernel does. One query is level with the last key, so a causal mask hides nothing."""
    (batch, _, heads, width), (_, keys, kv_heads, _), ranges = q.shape, k.shape, extras[with_lse:]
    if window is not None and (hidden := keys - window) > 0:
        k, v, keys, ranges = k[:, hidden:], v[:, hidden:], window, tuple(each - hidden for each in ranges)
    group = heads // kv_heads
    parts = _parts(batch * kv_heads * -(-group // hardware.MMA_ROWS), keys, width)
    lse = extras[0] if with_lse else q.new_empty((batch, heads, 1), dtype=torch.float32)
    partial, partial_lse = out, lse
    if parts > 1:
        partial, partial_lse = lse.new_empty(batch, parts, heads, width), lse.new_empty(batch, parts, heads)

    def by_group(tensor: torch.Tensor) -> torch.Tensor:
        return _for_tma("q", tensor.view(-1, kv_heads, group, width).transpose(1, 2))

    attend = operators.kernel_for(decoding.attend, kv_heads, group, width, q.dtype, partial.dtype, scale, bool(ranges))
    attend(by_group(q), k, v, by_group(partial), partial_lse.view(-1, kv_heads, group), *ranges, parts)
    if parts > 1:
        operators.kernel_for(decoding.merge, heads, width, operators.name_of(q.dtype))(partial, partial_lse, out, lse)


_parts = functools.lru_cache(operators.REMEMBERED_CALLS)(plan_parts)


def _fake(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    key_ranges: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    return_lse: bool = False,
    first_keys: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    _check(described(q, k, v, key_ranges), described(first_keys))
    return _results(q, return_lse)


def _results(q: torch.Tensor, with_lse: bool) -> tuple[torch.Tensor, torch.Tensor]:
    batch, length, heads, _ = q.shape
    return q.new_empty(q.shape), q.new_empty((batch, heads, length) if with_lse else (0,), dtype=torch.float32)


@functools.lru_cache(operators.REMEMBERED_CALLS)
def _prepare(
    tensors: tuple[Described, ...],
    firsts: tuple[Described, ...],
    causal: bool,
    scale: float | None,
    window: int | None,
    lse: bool,
) -> Callable[..., None]:
    _check(tensors, firsts)
    ((_, length, heads, width), dtype), (keys, _), _, *ranges = tensors
    if length == 1 and not firsts:
        reach = None if window is None else whole_number(window, "window", least=1)
        return functools.partial(_decode, checked_scale(scale, width), reach, lse)
    tile = plan_attention(width, causal, window, length, bool(firsts))
    options = {"causal": causal, "scale": scale, "window": window, "key_ranges": bool(ranges), "lse": lse, "tile": tile}
    options["first_keys"] = bool(firsts)
    return operators.kernel_for(schedules.attention, heads, width, dtype, kv_heads=keys[2], strided=True, **options)


def _check(tensors: tuple[Described, ...], firsts: tuple[Described, ...]) -> None:
    (q, q_type), (k, k_type), (v, v_type), *ranges = tensors
    if not q_type == k_type == v_type or q_type not in HALF_TYPES:
        raise ArgumentError(f"q, k and v are {q_type}, {k_type} and {v_type}. Make all bfloat16, or all float16.")
    if len(q) != 4 or len(k) != 4 or q[3] not in HEAD_DIMS:
        raise ArgumentError(
            f"q has shape {tuple(q)} and k has {tuple(k)}, but each must be [batch, length, heads, head_dim], with a "
            f"head_dim among {HEAD_DIMS}."
        )
    check_shape("k", k, (q[0], k[1], k[2], q[3]), "the batch and head_dim of q")
    check_shape("v", v, k, "the shape of k")
    if k[2] == 0 or q[2] % k[2]:
        raise ArgumentError(f"q has {q[2]} heads, which is no multiple of the {k[2]} of k. Heads are the third axis.")
    for shape, _ in ranges:
        check_shape("key_ranges", shape, (q[0], 2), "each sequence's first key, and the one after its last")
    for shape, _ in firsts:
        check_shape("first_keys", shape, q[:2], "each query's first key")
    for name, given in (("key_ranges", ranges), ("first_keys", firsts)):
        if given and given[0][1] not in (torch.int32, torch.int64):
            raise ArgumentError(f"{name} is {given[0][1]}, but must be torch.int32 or torch.int64.")


def _for_tma(name: str, tensor: torch.Tensor) -> torch.Tensor:
    step, (*strides, last) = hardware.TMA_ALIGNMENT // tensor.element_size(), tensor.stride()
    # An axis of one element is never stepped along, so its stride is free.
    wanted = [stride if size > 1 else step for size, stride in zip(tensor.shape, strides, strict=False)]
    if last != 1 or tensor.data_ptr() % hardware.TMA_ALIGNMENT or any(stride % step or not stride for stride in wanted):
        return operators.copied(name, tensor)
    return (
        tensor
        if all(stride > 0 and not stride % step for stride in strides)
        else tensor.as_strided(tensor.shape, (*wanted, 1))
    )


_OPERATOR = dispatch.register(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? key_ranges=None, bool causal=False, float? scale=None, "
    "int? window=None, bool return_lse=False, Tensor? first_keys=None) -> (Tensor, Tensor)",
    _run,
    _fake,
    autocast=3,
)
