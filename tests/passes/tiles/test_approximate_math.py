import pytest

from tests.passes.tiles import programs as p
from tests.passes.tiles.helpers import same, schedule, through

X = f"f32(A{p.HERE})"


def approximated(expression, dtype="float16"):
    text = p.program(p.each(f'C{p.HERE} = T.Cast("{dtype}", {expression})')).replace("C = float16", f"C = {dtype}")
    return through("ApproximateMath", schedule(text))[:2]


@pytest.mark.parametrize(
    ("expression", "fast"),
    [
        (f"T.tanh({X}) * {X}", ["__tanhf"]),
        (f"T.max(T.sigmoid({X}), {X})", ["__expf", "fast_reciprocal"]),
        (f"T.exp({X}) / (T.float32(1) + T.exp({X}))", ["__expf", "fast_reciprocal"]),
        (f"T.if_then_else(i < j, {X} / T.exp({X}), {X})", ["__expf", "fast_divide"]),
        (f"{X} / (T.float32(1) + T.tanh({X}))", ["fast_divide"]),
        (f"T.exp(T.tanh({X}) * T.float32(50))", ["__expf"]),
        (f"T.erf({X}) * {X}", ["fast_erf"]),
        (f"{X} / T.erf({X})", ["fast_divide"]),
    ],
)
def test_functions_under_a_16_bit_rounding_become_fast(expression, fast):
    text = str(approximated(expression)[1].body)
    assert [
        name for name in ("__expf", "fast_divide", "fast_reciprocal", "__tanhf", "fast_erf") if name in text
    ] == fast


def test_a_float32_result_is_left_exact():
    assert same(*approximated(f"T.tanh({X})", "float32"))


@pytest.mark.parametrize(
    "expression",
    [
        f"T.floor({X} / f32(B{p.HERE}))",
        f"T.Select(T.exp({X}) < {X}, {X}, -{X})",
        f'T.Cast("int32", T.exp({X}))',
        f'T.Cast("float8_e4m3fn", T.exp({X}))',
    ],
)
def test_nothing_changes_under_a_step(expression):
    assert same(*approximated(expression))
