"""Which bits of a word a small whole number is."""

from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from tirlower.analysis.prover import Facts
from tirlower.ir.nodes import constant
from tirlower.ir.numbers import type_of
from tirlower.ir.whole_numbers import without_exact_casts


@dataclass(frozen=True, eq=False)
class Field:
    """`(word >> shift & mask) ^ flipped`, which reads no bit past the word's own."""

    word: ir.TensorLoad
    shift: ir.Expr
    mask: int
    flipped: int

    @staticmethod
    def of(expr: Any, facts: Facts) -> "Field | None":
        flipped: int | None = 0
        if isinstance(expr, tirx.BitwiseXor):
            expr, flipped = without_exact_casts(expr.a), constant(expr.b)
        mask = constant(expr.b) if isinstance(expr, tirx.BitwiseAnd) else None
        if mask is None or flipped is None or not 0 <= flipped <= mask:
            return None
        source, bits = _low_bits(expr.a)
        shift = tirx.const(0, "int32")
        if isinstance(source, tirx.RShift):
            shift, _ = _low_bits(source.b)
            source, own = _low_bits(source.a)
            is_inside = type_of(shift).is_index and facts.holds(tirx.And(shift >= 0, shift + mask.bit_length() <= own))
            bits = bits if is_inside else 0
        is_field = isinstance(source, ir.TensorLoad) and mask.bit_length() <= bits
        return Field(source, shift, mask, flipped) if is_field else None


def _low_bits(expr: ir.Expr) -> tuple[ir.Expr, int]:
    """What is under the integer casts, and how many of its low bits pass through them and fit a register."""
    bits = min(type_of(expr).bits, 32)
    while isinstance(expr, tirx.Cast) and type_of(expr.value).is_integer:
        expr, bits = expr.value, min(bits, type_of(expr.value).bits)
    return (tirx.const(int(expr), "int32") if constant(expr) in range(64) else expr), bits
