"""Turn an expression into a closure that evaluates it for a group of threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tirlower.simulator import buffers, values
from tirlower.simulator.instructions import compile_call
from tirlower.simulator.scope import Scope, callee, constant, constant_of
from tirlower.simulator.threads import Closure, Group
from tirlower.simulator.values import BOOL, Value, type_of

_ndarray = np.ndarray


def compile_expression(scope: Scope, node: Any) -> Closure:
    kind = type(node).__name__
    if kind not in _COMPILERS:
        raise scope.unknown(f"{kind} expressions")
    return _COMPILERS[kind](scope, node)


def _variable(scope: Scope, node: Any) -> Closure:
    slot = scope.variables.get(node.__chandle__())
    if slot is None and node.__chandle__() in scope.buffers:
        return buffers.compile_address(scope, node)
    if slot is None:
        raise scope.unknown(f"a definition of the variable {node.name}")
    return lambda group: group.slots[slot]


def _integer(scope: Scope, node: Any) -> Closure:
    return constant(bool(node.value) if node.ty.dtype == "bool" else node.value)


def _apply(operation: values.Binary, a: Closure, b: Closure) -> Closure:
    right = constant_of(b)
    if right is not None:
        return lambda group: operation(a(group), right)
    return lambda group: operation(a(group), b(group))


def _comparison(scope: Scope, node: Any) -> Closure:
    return _apply(values.COMPARISONS[type(node).__name__], scope.expression(node.a), scope.expression(node.b))


def _arithmetic(scope: Scope, node: Any) -> Closure:
    name, dtype = type(node).__name__, type_of(node).element
    a, b = scope.expression(node.a), scope.expression(node.b)
    if name.endswith("Shift"):
        b = _map(values.converter(type_of(node.b).element, dtype), b)
    operation, right = values.arithmetic(name, dtype), constant_of(b)
    if dtype.kind not in "iu":
        return _apply(operation, a, b)
    if name in ("FloorDiv", "FloorMod") and right is not None and right > 0:
        if right & right - 1:
            return (lambda group: a(group) // right) if name == "FloorDiv" else (lambda group: a(group) % right)
        shift, mask = right.bit_length() - 1, right - 1
        return (lambda group: a(group) >> shift) if name == "FloorDiv" else (lambda group: a(group) & mask)
    if name not in ("Add", "Sub", "Mul", "LShift"):
        return _apply(operation, a, b)
    low, high = values.limits(dtype)

    def wrapping(group: Group) -> Value:
        value = operation(a(group), b(group) if right is None else right)
        if type(value) is int and not low <= value <= high:
            return ((value - low) & (high - low)) + low
        return value

    return wrapping


def _map(function: values.Unary, operand: Closure) -> Closure:
    value = constant_of(operand)
    return (lambda group: function(operand(group))) if value is None else constant(function(value))


def _cast(scope: Scope, node: Any) -> Closure:
    return _map(values.converter(type_of(node.value).element, type_of(node).element), scope.expression(node.value))


def _not(scope: Scope, node: Any) -> Closure:
    dtype = type_of(node).element
    ones = True if dtype == BOOL else -1 if dtype.kind == "i" else values.limits(dtype)[1]
    return _map(lambda value: value ^ ones, scope.expression(node.a))


def _choice(scope: Scope, test: Closure, chosen: Any, other: Any, result: values.Type) -> Closure:
    """`test ? chosen : other`. As in C, a thread evaluates only its own side."""
    effects, prelude, scope.prelude = scope.effects, scope.prelude, None
    a, b = (constant(side) if isinstance(side, bool) else scope.expression(side) for side in (chosen, other))
    is_pure, dtype, scope.prelude = effects == scope.effects, result.element, prelude

    def choose(group: Group) -> Value:
        condition = test(group)
        if type(condition) is not _ndarray:
            return a(group) if condition else b(group)
        if is_pure or condition.ndim > 1:
            return values.select(condition, a(group), b(group), dtype)
        lanes = group.where(condition)
        if lanes.count == group.lanes.count:
            return a(group)
        if not lanes.count:
            return b(group)
        return values.select(condition, group.under(lanes, a), group.under(group.where(~condition), b), dtype)

    return choose


def compile_condition(scope: Scope, node: Any) -> Closure:
    return _map_type(scope.expression(node), type_of(node).element, BOOL)


def _map_type(operand: Closure, source: np.dtype, target: np.dtype) -> Closure:
    return operand if source == target else _map(values.converter(source, target), operand)


def _logical(scope: Scope, node: Any) -> Closure:
    chosen, other = (node.b, False) if type(node).__name__ == "And" else (True, node.b)
    return _choice(scope, scope.expression(node.a), chosen, other, type_of(node))


def _select(scope: Scope, node: Any) -> Closure:
    return _choice(scope, compile_condition(scope, node.condition), node.true_value, node.false_value, type_of(node))


def _call(scope: Scope, node: Any) -> Closure:
    if callee(node) == "if_then_else":
        condition, chosen, other = node.args
        return _choice(scope, compile_condition(scope, condition), chosen, other, type_of(node))
    return compile_call(scope, node)


def _ramp(scope: Scope, node: Any) -> Closure:
    base, stride = scope.expression(node.base), scope.expression(node.stride)
    dtype, lanes = type_of(node)
    steps = np.arange(lanes, dtype=dtype)[:, None]
    return lambda group: steps * stride(group) + base(group)


def _broadcast(scope: Scope, node: Any) -> Closure:
    dtype, lanes = type_of(node)
    operand = scope.expression(node.value)
    return lambda group: np.asarray(operand(group), dtype).reshape(1, -1).repeat(lanes, axis=0)


def _shuffle(scope: Scope, node: Any) -> Closure:
    vectors = [(scope.expression(vector), type_of(vector).lanes) for vector in node.vectors]
    indices, dtype = [int(index) for index in node.indices], type_of(node).element

    def shuffle(group: Group) -> Value:
        parts = []
        for vector, lanes in vectors:
            parts += values.unstack(vector(group)) if lanes > 1 else [vector(group)]
        return values.stack([parts[index] for index in indices], dtype) if len(indices) > 1 else parts[indices[0]]

    return shuffle


def _let(scope: Scope, node: Any) -> Closure:
    value = scope.expression(node.value)
    slot = scope.define(node.var, node.value)
    body = scope.expression(node.body)

    def let(group: Group) -> Value:
        group.slots[slot] = value(group)
        return body(group)

    return let


_COMPILERS: dict[str, Callable[[Scope, Any], Closure]] = {
    "Var": _variable,
    "IntImm": _integer,
    "FloatImm": lambda scope, node: constant(type_of(node).element.type(node.value)),
    "StringImm": lambda scope, node: constant(str(node.value)),
    "Cast": _cast,
    "Not": _not,
    "BitwiseNot": _not,
    "And": _logical,
    "Or": _logical,
    "Select": _select,
    "Ramp": _ramp,
    "Broadcast": _broadcast,
    "Shuffle": _shuffle,
    "Let": _let,
    "Call": _call,
    "TensorLoad": buffers.compile_load,
    **dict.fromkeys(values.ARITHMETIC, _arithmetic),
    **dict.fromkeys(values.COMPARISONS, _comparison),
}
