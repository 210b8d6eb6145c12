"""The types of numbers: what kind each is, and which values it holds."""

import functools
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from tvm import DataType, ir, tirx


class NumberType(NamedTuple):
    element: str
    bits: int
    lanes: int

    @property
    def is_float(self) -> bool:
        return "float" in self.element

    @property
    def is_integer(self) -> bool:
        return "int" in self.element

    @property
    def is_signed(self) -> bool:
        return self.element.startswith("int")

    @property
    def is_index(self) -> bool:
        """The two types that are taken never to overflow."""
        return self.element in ("int32", "int64")

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest integer."""
        return (-(1 << self.bits - 1), (1 << self.bits - 1) - 1) if self.is_signed else (0, (1 << self.bits) - 1)


@functools.cache
def number_type(name: str) -> NumberType:
    """Of a name such as "float16x8". Pointers and void have no bits."""
    if name in ("", "void", "handle"):
        return NumberType("", 0, 1)
    dtype = DataType(name)
    return NumberType(name.removesuffix(f"x{dtype.lanes}"), dtype.bits, dtype.lanes)


def type_of(node: Any) -> NumberType:
    """The type of a value, or of a buffer's elements."""
    return number_type(str(getattr(node.ty, "dtype", "")))


def cast(dtype: str, value: ir.Expr) -> ir.Expr:
    """Unlike `astype`, it folds nothing: TVM folds the cast of a constant without rounding or wrapping it."""
    return value if type_of(value) == number_type(dtype) else tirx.Cast(dtype, value)


def wrapped_literal(value: int, dtype: str) -> ir.Expr:
    low, high = number_type(dtype).limits
    return tirx.const((value - low) % (high - low + 1) + low, dtype)


def rounded(value: float, dtype: str) -> np.generic:
    """A literal holds a double. This is the number that it stands for in its own type."""
    with np.errstate(over="ignore"):
        return np.dtype(getattr(ml_dtypes, dtype, dtype)).type(value)  # type: ignore[no-any-return]
