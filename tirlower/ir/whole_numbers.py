"""Which values a small whole number takes, whatever its type."""

import operator
from typing import Any

import ml_dtypes
from tvm import ir, tirx

from tirlower.ir.narrowing import Interval
from tirlower.ir.nodes import constant
from tirlower.ir.numbers import type_of

_ARITHMETIC = {tirx.Add: operator.add, tirx.Sub: operator.sub}


def values_of(expr: ir.Expr) -> Interval | None:
    """None for a float that may be no whole number. Unlike TVM's bounds, these allow for wrapping and rounding."""
    kind, exact = type_of(expr), _before_wrapping(expr)
    if kind.is_integer:
        every = Interval(*kind.limits)
        return exact if exact and exact.within(every) else every
    if not kind.is_float:
        return Interval(0, 1)
    most = 2 << int(ml_dtypes.finfo(kind.element).nmant)
    return exact if exact and exact.within(Interval(-most, most)) else None


def may_wrap(expr: ir.Expr) -> bool:
    """Whether its last operation may give another value than it would on unbounded integers."""
    return _before_wrapping(expr) != values_of(expr)


def _before_wrapping(expr: Any) -> Interval | None:
    if isinstance(expr, tirx.IntImm | tirx.FloatImm):
        is_whole = float(expr.value).is_integer() and str(expr.value) != "-0.0"
        return Interval(int(expr.value), int(expr.value)) if is_whole else None
    if isinstance(expr, tirx.Cast):
        return values_of(expr.value)
    if isinstance(expr, tirx.Select):
        a, b = values_of(expr.true_value), values_of(expr.false_value)
        return a and b and Interval(min(a.low, b.low), max(a.high, b.high))
    if type(expr) in _ARITHMETIC:
        a, b = values_of(expr.a), values_of(expr.b)
        ends = [_ARITHMETIC[type(expr)](one, other) for one in a or () for other in b or ()]
        return Interval(min(ends), max(ends)) if ends else None
    if not isinstance(expr, tirx.BitwiseAnd | tirx.BitwiseXor | tirx.RShift | tirx.FloorMod | tirx.FloorDiv):
        return None
    return _with_constant(expr, values_of(expr.a), constant(expr.b))


def _with_constant(expr: ir.Expr, a: Interval | None, b: int | None) -> Interval | None:
    if a is None or b is None or b <= 0:
        return None
    if isinstance(expr, tirx.BitwiseAnd | tirx.FloorMod):
        return Interval(0, b - isinstance(expr, tirx.FloorMod))
    if isinstance(expr, tirx.BitwiseXor):
        return Interval(0, (1 << max(a.high, b).bit_length()) - 1) if a.low >= 0 else None
    divisor = 1 << b if isinstance(expr, tirx.RShift) else b
    return Interval(a.low // divisor, a.high // divisor)


def without_exact_casts(expr: ir.Expr) -> ir.Expr:
    """The same whole number, maybe in another type."""
    while isinstance(expr, tirx.Cast) and (inner := values_of(expr.value)) and inner == values_of(expr):
        expr = expr.value
    return expr
