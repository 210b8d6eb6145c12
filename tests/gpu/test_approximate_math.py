"""The fast functions, on every bfloat16, against the same formula in float32."""

import pytest

import tirlower
from tests.passes.tiles.helpers import schedule

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")

FORMULAS = {
    "T.exp(X) / (T.float32(1) + T.exp(X))": lambda x: x.exp() / (1 + x.exp()),
    "X / (T.float32(1) + T.exp(-X))": lambda x: x / (1 + (-x).exp()),
    "T.sigmoid(X)": lambda x: 1 / (1 + (-x).exp()),
    "X / (X * T.float32(0.75))": lambda x: x / (x * 0.75),
    "T.float32(3) / X": lambda x: torch.full_like(x, 3) / x,
    "T.exp(X)": torch.exp,
    "T.tanh(X)": torch.tanh,
    "T.erf(X)": torch.erf,
    "T.exp(T.tanh(X) * T.float32(50))": lambda x: (x.tanh() * 50).exp(),
}


@pytest.mark.parametrize("formula", FORMULAS)
def test_within_one_rounding_over_the_whole_range(formula):
    value = formula.replace("X", "f32(A[x * 64 + i, j])")
    text = f"""
        A = bfloat16(256, 256)
        C = bfloat16(256, 256)
        for x in blocks(4):
            each i, j in 64, 256: C[x * 64 + i, j] = T.Cast("bfloat16", {value})
    """
    kernel = tirlower.build(schedule(text))
    assert any(fast in kernel.source for fast in ("__tanhf", "__expf", "tirlower_fast"))
    x = torch.arange(-(2**15), 2**15, device="cuda").to(torch.int16).view(torch.bfloat16).view(256, 256)
    kernel(x, got := torch.empty_like(x))
    smallest = torch.finfo(torch.bfloat16).tiny * 2**-7
    torch.testing.assert_close(got, FORMULAS[formula](x.float()).bfloat16(), rtol=2**-7, atol=smallest, equal_nan=True)
