"""Decode two neighbouring elements of a 16-bit tile with each instruction, where that gives the same bits.

    bfloat16(float32((word >> s & 15) - 8) * float32(scale))      ->      (((words >> s) & 0x000F000F | 0x43004300)
                                                                           - (136, 136)) * (scale, scale)

A small whole number in the mantissa of 128.0 is 128 plus that number, so a field needs no conversion. Where both
operands of a sum or product are exact in 16 bits, its one rounding is the one that the expression asks for.

Two fields that are 16 bits apart take one shift and one mask. Two in one byte are first spread by a multiplication, and
any others are extracted one by one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from tvm import ir, tirx

from tirlower.analysis.prover import Facts
from tirlower.analysis.tiles.bit_fields import Field
from tirlower.ir import ops
from tirlower.ir.narrowing import Interval
from tirlower.ir.nodes import constant, dtype_of, find, substitute
from tirlower.ir.numbers import cast, rounded
from tirlower.ir.operation import Operation
from tirlower.ir.scalars import declare
from tirlower.ir.whole_numbers import may_wrap, values_of, without_exact_casts

_OPERATIONS = {tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul"}
_ONE_BYTE = 0x4440  # the selector that takes byte 0 of the first word, and fills up with the second's


@dataclass(frozen=True, eq=False)
class PairDecoder:
    dtype: str
    column: tuple[tirx.Var, int]  # and its extent
    facts: Facts
    word_of: Callable[[ir.Expr], ir.Expr | None]  # both neighbours of a load, if they are at hand
    at: Callable[[ir.Expr, int], ir.Expr]  # an expression's value for the first or the second neighbour
    steps: list[tirx.Stmt]  # takes the instructions

    def decode(self, value: ir.Expr) -> ir.Expr | None:
        """The packed pair, or None unless `value` is 16-bit arithmetic on some small whole number from memory."""
        has_field = any(find(each, ir.TensorLoad) and self._fits(each) for each in find(value, tirx.Cast))
        return self._rounded(value) if has_field else self.word_of(value)

    def _rounded(self, value: Any) -> ir.Expr | None:
        """`value`, rounded to 16 bits."""
        if self._fits(value):
            return self._whole(value)
        if isinstance(value, tirx.Cast) and {dtype_of(value), dtype_of(value.value)} == {self.dtype, "float32"}:
            return self._rounded(value.value)
        if type(value) in _OPERATIONS and all(map(self._is_exact, (value.a, value.b))):
            a, b = self._rounded(value.a), self._rounded(value.b)
            return None if a is None or b is None else self._apply(_OPERATIONS[type(value)], a, b)
        if isinstance(value, tirx.Select):
            return self._chosen(value)
        if isinstance(value, tirx.FloatImm):
            return self._number(float(rounded(value.value, dtype_of(value))))
        if dtype_of(value) != self.dtype or not isinstance(value, ir.TensorLoad):
            return None
        if (word := self.word_of(value)) is not None:
            return word
        first, second = self._halves(tirx.reinterpret("uint16", value))
        return first * _twice(1) if self._is_shared(value) else first + second * _word(0x10000)

    def _chosen(self, choice: tirx.Select) -> ir.Expr | None:
        """Both values are computed, so neither may count on the condition to keep a load in bounds."""
        if not all(map(self._is_in_bounds, find([choice.true_value, choice.false_value], ir.TensorLoad))):
            return None
        a, b = self._rounded(choice.true_value), self._rounded(choice.false_value)
        if a is None or b is None:
            return None
        low, high = (tirx.Select(self.at(choice.condition, n), _word(0xFFFF << 16 * n), _word(0)) for n in (0, 1))
        return a & (low | high) | b & ~(low | high)

    def _is_in_bounds(self, load: ir.TensorLoad) -> bool:
        sides = zip(load.indices, load.source.shape, strict=True)
        return all(ops.RingSlot.match(at) or self.facts.holds(tirx.And(at >= 0, at < size)) for at, size in sides)

    def _is_exact(self, value: ir.Expr) -> bool:
        if isinstance(value, tirx.FloatImm):
            return float(rounded(value.value, self.dtype)) == float(rounded(value.value, dtype_of(value)))
        narrow = value.value if isinstance(value, tirx.Cast) and dtype_of(value) == "float32" else value
        return dtype_of(narrow) == self.dtype or self._fits(value)

    @property
    def _base(self) -> int:
        """From here on, a step of the mantissa is one."""
        return 1 << int(ml_dtypes.finfo(self.dtype).nmant)

    def _fits(self, value: ir.Expr) -> bool:
        """Whether it is a whole number, with no more values than a mantissa has."""
        values, base = values_of(value), self._base
        is_small = values is not None and values.high - values.low < base and values.within(Interval(-base, 2 * base))
        return is_small and not isinstance(value, tirx.FloatImm)

    def _whole(self, value: Any) -> ir.Expr:
        value, base = without_exact_casts(value), self._base
        if isinstance(value, tirx.Add | tirx.Sub) and not may_wrap(value):
            a, b = (values_of(side) for side in (value.a, value.b))
            if a and b and a.within(mantissa := Interval(0, base - 1)):
                if b.low == b.high and abs(b.low) <= base:
                    offset = b.low if isinstance(value, tirx.Add) else -b.low
                    return self._apply("sub", self._biased(value.a, 0), self._number(base - offset))
                if isinstance(value, tirx.Sub) and b.within(mantissa):
                    return self._apply("sub", self._biased(value.a, 0), self._biased(value.b, 0))
        values = values_of(value)
        assert values is not None
        return self._apply("sub", self._biased(value, values.low), self._number(base - values.low))

    def _biased(self, value: ir.Expr, least: int) -> ir.Expr:
        """`value - least`, in the mantissa of the base."""
        value, exponent = without_exact_casts(value), int(self._number(self._base)) % 0x10000
        field = None if least else Field.of(value, self.facts)
        if field is None or (fields := self._side_by_side(field)) is None:
            first, second = self._halves(cast("int32", value) + (exponent - least))
            return first + second * _word(0x10000)
        return self._emit(ops.MaskAndFlip(fields, _twice(field.mask), _twice(field.flipped | exponent)))

    def _side_by_side(self, field: Field) -> ir.Expr | None:
        """A word whose halves end with the neighbours' fields."""
        shift, bits = cast("uint32", self.at(field.shift, 0)), field.mask.bit_length()
        start, second = self._for_neighbours(field.shift)
        apart = constant(self.facts.simplify(second - start))
        if apart == 0 and (words := self.word_of(field.word)) is not None:
            return words >> shift
        if not self._is_shared(field.word):
            return None
        word = cast("uint32", self.at(field.word, 0))
        if apart == 16:
            return word >> shift
        if apart is None or not bits <= apart <= 8 - bits or not self.facts.divides(8, start):
            return None
        return self._emit(ops.PermuteBytes(word, _word(0), shift // 8 + _ONE_BYTE)) * _word(1 + (1 << 16 - apart))

    def _for_neighbours(self, value: Any) -> list[Any]:
        (column, extent), pair = self.column, tirx.Var("pair", "int32")
        self.facts.bind(pair, extent // 2)
        return [substitute(value, {column: 2 * pair + half}) for half in (0, 1)]

    def _is_shared(self, load: ir.TensorLoad) -> bool:
        """Whether both neighbours read the same element."""
        pairs = zip(*self._for_neighbours(list(load.indices)), strict=True)
        return all(constant(self.facts.simplify(first - second)) == 0 for first, second in pairs)

    def _halves(self, bits: ir.Expr) -> list[ir.Expr]:
        return [cast("uint32", self.at(bits, half)) for half in (0, 1)]

    def _number(self, value: float) -> ir.Expr:
        return _twice(int(np.array(rounded(value, self.dtype)).view(np.uint16)))

    def _apply(self, operation: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return self._emit(ops.PairArithmetic(operation, a, b, self.dtype))

    def _emit(self, operation: Operation) -> ir.Expr:
        return declare("pair", operation.expr(), self.steps, "uint32")


def _word(value: int) -> ir.Expr:
    return tirx.const(value, "uint32")


def _twice(half: int) -> ir.Expr:
    return _word(half << 16 | half)
