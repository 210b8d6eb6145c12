import numpy as np
import pytest

from tests.passes.tiles.helpers import lowered
from tests.schedules.trials import numpy_type
from tirlower.schedules import tiles
from tirlower.simulator import simulate


@tiles.kernel
def decode(words, scales, identity, out, levels):
    tiles.grid(1)
    out[:, :] = (levels(words[:, :]) * scales[:][:, None]).astype(out.dtype) @ identity[:, :]


@pytest.mark.parametrize(
    ("dtype", "levels", "instructions"),
    [
        ("bfloat16", lambda w: (w >> 12 & 15) - 8, {"lop3", "mul"}),
        ("bfloat16", lambda w: (w & 127) + 128, {"lop3", "mul"}),
        ("bfloat16", lambda w: ((w >> 4 & 15) ^ 8) - 8, {"lop3", "mul"}),
        ("bfloat16", lambda w: (w & 15) - (w >> 4 & 15), {"lop3", "mul"}),
        ("float16", lambda w: (w >> 8 & 255) - 128, {"lop3", "mul"}),
        ("float16", lambda w: w >> 14 & 15, {"mul"}),  # it takes in the word's sign
        ("bfloat16", lambda w: w >> 12, {"mul"}),
        ("float16", lambda w: w.astype("int8"), {"mul"}),
        ("float16", lambda w: ((w & 15) - 8).astype("uint8"), {"mul"}),  # it wraps
        ("bfloat16", lambda w: (w >> 8 & 255) - 128, set()),  # too wide for the mantissa
        ("bfloat16", lambda w: (w & 15) + 250, set()),  # it would be rounded before the product
    ],
)
def test_a_field_of_a_word_is_decoded_in_pairs_where_the_bits_are_the_same(dtype, levels, instructions):
    rng, half = np.random.default_rng(0), numpy_type(dtype)
    words, scales = rng.integers(-(2**15), 2**15, (64, 32), "int16"), rng.normal(size=64).astype(half)
    arguments = words, scales, np.eye(32, dtype=half), np.zeros((64, 32), half)
    mod = lowered(decode(*arguments, levels))
    simulate(mod, *arguments)
    want = (levels(words.astype("int32")).astype("float32") * scales.astype("float32")[:, None]).astype(half)
    np.testing.assert_array_equal(arguments[-1].astype(float), want.astype(float))
    assert {name for name in ("lop3", "mul") if name in mod.script()} == instructions
