"""Register an operator with torch's dispatcher: its kernel, its fake, its derivatives and its autocast rule.

`torch.library.custom_op` would add several layers of Python to each call, and drop a forward-mode tangent in silence.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import _C
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from tirlower.errors import ArgumentError

_LIBRARY = torch.library.Library("tirlower", "DEF")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_AUTOCAST_KEYS = {"cuda": _C.DispatchKey.AutocastCUDA, "cpu": _C.DispatchKey.AutocastCPU}
_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Layout(NamedTuple):
    """Of an operand. A gradient that lies in memory as its operand does is accumulated without a copy."""

    rank: int
    transposed: bool


class Bilinear(NamedTuple):
    """The derivatives of `product(a, b) + bias`, from the result's gradient, the other operand and one's own layout."""

    of_a: Callable[[torch.Tensor, torch.Tensor, Layout], torch.Tensor]
    of_b: Callable[[torch.Tensor, torch.Tensor, Layout], torch.Tensor]
    has_bias: bool = False  # as its third argument


def register(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    derivatives: Bilinear | None = None,
    *,
    autocast: int = 0,
) -> Any:
    """Without `derivatives`, both modes of autograd are refused. Autocast converts the first `autocast` arguments."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.tirlower, name).default
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")  # every device, so that a wrong one gets our own error
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    _LIBRARY.impl(name, _autograd_kernel(operator, run, derivatives), "Autograd")
    for device, key in _AUTOCAST_KEYS.items() if autocast else ():
        _LIBRARY.impl(name, _autocast_kernel(operator, device, autocast), key.name)
    return operator


def can_skip_dispatcher(*tensors: torch.Tensor | None) -> bool:
    """Whether it would do nothing but call the kernel. Going round it saves a third of a call's time on the host."""
    if (
        torch.compiler.is_dynamo_compiling()
        or _C._is_any_autocast_enabled()
        or _C._is_torch_function_mode_enabled()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or _C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return False
    records = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TYPES or not tensor.is_cuda or tensor.is_neg():
            return False
        if records and tensor.requires_grad:
            return False
    return True


def _tensors_in(arguments: Sequence[Any]) -> list[torch.Tensor]:
    flat = [each for value in arguments for each in (value if isinstance(value, list) else [value])]
    return [value for value in flat if isinstance(value, torch.Tensor)]


def _is_differentiated(tensor: torch.Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(tensor).tangent is not None


def _autograd_kernel(operator: Any, run: Callable[..., Any], derivatives: Bilinear | None) -> Callable[..., Any]:
    function = derivatives and _function(operator, derivatives)

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        tensors = _tensors_in([*arguments, *keywords.values()])
        if can_skip_dispatcher(*tensors):
            return run(*arguments, **keywords)
        if not any(map(_is_differentiated, tensors)):
            with _C._AutoDispatchBelowAutograd():
                return operator(*arguments, **keywords)
        if function is None or tensors[0].dtype.itemsize == 1:
            raise ArgumentError(
                f"An operand requires a gradient or has a tangent, and {operator.name()} has no backward pass or "
                f"forward derivative{'' if function is None else ' for FP8'}. Call it under torch.no_grad(), or "
                "detach the operand."
            )
        with enable_single_level_autograd_function():
            return function.apply(torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled(), *arguments)

    return kernel


def _function(operator: Any, derivatives: Bilinear) -> Any:
    """Inside the dispatcher a function sees one level of `torch.func`, and must leave autograd on for the others."""

    class Function(_SingleLevelFunction):
        @staticmethod
        def forward(reverse_mode: bool, forward_mode: bool, *arguments: Any) -> torch.Tensor:
            with (
                torch.set_grad_enabled(reverse_mode),
                forward_ad._set_fwd_grad_enabled(forward_mode),
                _C._AutoDispatchBelowAutograd(),
            ):
                return operator(*arguments)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
            a, b, *ctx.rest = inputs[2:]
            if derivatives.has_bias:
                ctx.rest = []
            ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
            ctx.save_for_forward(a, b)
            ctx.operand_type, ctx.shape = a.dtype, output.shape
            ctx.layouts = [Layout(each.ndim, each.stride(-1) != 1) for each in (a, b)]
            ctx.set_materialize_grads(False)

        @staticmethod
        def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
            gradients: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
            if gradient is None:
                return tuple(gradients)
            # Autograd picks its own strides, such as the zeros of a sum's gradient. They are no cause for a warning.
            (a, b), operand = ctx.saved_tensors, gradient.to(ctx.operand_type).contiguous()
            needs_a, needs_b, *needs_rest = ctx.needs_input_grad[2:]
            if needs_a:
                gradients[2] = derivatives.of_a(operand, b, ctx.layouts[0])
            if needs_b:
                gradients[3] = derivatives.of_b(operand, a, ctx.layouts[1])
            if derivatives.has_bias and any(needs_rest):
                gradients[4] = gradient.sum_to_size(ctx.shape[-1:])
            return tuple(gradients)

        @staticmethod
        def jvp(ctx: Any, *tangents: torch.Tensor | None) -> torch.Tensor:
            (a, b), (of_a, of_b, *of_rest) = ctx.saved_tensors, tangents[2:]
            terms = [] if of_a is None else [operator(of_a, b, *ctx.rest)]
            terms += [] if of_b is None else [operator(a, of_b, *ctx.rest)]
            terms += [of_bias.expand(ctx.shape) for of_bias in of_rest if of_bias is not None]
            return sum(terms[1:], terms[0])

    Function.__name__ = Function._backward_cls.__name__ = f"{operator.name()}Backward"
    return Function


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """As autocast would pass it to a product."""
    device = tensor.device.type
    applies = device in _AUTOCAST_KEYS and torch.is_autocast_enabled(device) and tensor.dtype in _AUTOCAST_TYPES
    return tensor.to(torch.get_autocast_dtype(device)) if applies else tensor


def _autocast_kernel(operator: Any, device: str, count: int) -> Callable[..., Any]:
    def kernel(*arguments: Any, **keywords: Any) -> Any:
        converted = [each if each is None else autocast(each) for each in arguments[:count]]
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_AUTOCAST_KEYS[device])):
            return operator(*converted, *arguments[count:], **keywords)

    return kernel
