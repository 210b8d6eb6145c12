import random

import pytest

from tests.passes.stock.loop_helpers import remarks_when_right


def reads(indices):
    lines = (f"    Y[t, {at}] = Y[t, {at}] * 3 % 1009 + X[t, ({index}) % 16]" for at, index in enumerate(indices))
    return "\n".join(["for j in range(128):", *lines])


def test_an_offset_outside_a_remainder_is_kept():
    assert not remarks_when_right(reads(["(j + 5) % 96 + 1", "(j - 32) % 96 // 2 + 1", "(j + 64) % 96 + n"]))


def test_a_dividend_may_wrap_round_or_count_downwards():
    assert not remarks_when_right(reads(["(j % 4 + 1) // 2", "(j % 16 + n) // 4", "(7 - j) % 3", "(j * -3 + 5) // 4"]))


@pytest.mark.parametrize("seed", range(4))
def test_generated_indices_keep_their_meaning(seed):
    rng = random.Random(seed)

    def index():
        text = rng.choice(["j", "(t * 128 + j)"])
        for _ in range(rng.randint(1, 3)):
            offset, divisor = rng.choice([0, 1, 5, 32, -32, "n"]), rng.choice([2, 3, 4, 32, 96])
            text = f"(({text} * {rng.choice([1, 1, 3, -1])} + {offset}) {rng.choice(['%', '//'])} {divisor})"
        return f"{text} + {rng.randrange(3)}"

    assert not remarks_when_right(reads(index() for _ in range(16)))
