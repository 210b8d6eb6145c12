import pytest

torch = pytest.importorskip("torch")
from tests.torch.layers import layer  # noqa: E402
from tirlower import schedules  # noqa: E402
from tirlower.torch import gates  # noqa: E402

pytestmark = pytest.mark.gpu
OPS, N, K = torch.ops.tirlower, 128, 256


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def trained(*shapes):
    return [normal(*shape).requires_grad_() for shape in shapes]


def grouped():
    return [normal(70, K), normal(2, N, K), torch.tensor([30, 70], dtype=torch.int32, device="cuda")]


def experts():
    return layer(70, K, N, 8, 2, "uniform", device="cuda")


def experts_backward(part):
    x, gate_up, down, _, weights = arguments = experts()
    out, saved, *routing = OPS.experts_saving(*arguments, gates.SWIGLU)
    return {
        "gate": [out, down, weights, saved, routing, gates.SWIGLU, True],
        "tokens": [saved.flatten(1), gate_up, routing],
        "matrices": [x, saved.flatten(1), routing, True],
    }[part]


def experts_fp8():
    x, *matrices, ids, weights = experts()
    values, scales = zip(*map(schedules.quantize_blocks, matrices))
    return [x, *values, ids, weights, *scales, gates.SWIGLU]


SAMPLES = {
    "attention": lambda: [normal(2, 70, 4, 64), normal(2, 70, 2, 64), normal(2, 70, 2, 64), None, True],
    "experts": experts,
    "experts_saving": lambda: [*experts(), gates.SWIGLU],
    "experts_gate_backward": lambda: experts_backward("gate"),
    "experts_tokens_backward": lambda: experts_backward("tokens"),
    "experts_matrices_backward": lambda: experts_backward("matrices"),
    "experts_fp8": experts_fp8,
    "fused_matmul": lambda: [normal(70, K), normal(N, K).T, [normal(N)], "add %0 %1; store_bfloat16 %2"],
    "grouped_gemm": lambda: [*grouped(), None, None, "offsets"],
    "grouped_outer_sum": lambda: [normal(70, N), *grouped()[::2]],
    "grouped_untransposed": lambda: [normal(70, N), *grouped()[1:]],
    "linear": lambda: trained((2, 35, K), (N, K), (N,)),
    "matmul": lambda: trained((2, 35, K), (K, N)),
    "outer_sum": lambda: trained((70, N), (70, K)),
}


@pytest.fixture
def deterministic():
    """Otherwise the rows that a routing leaves over hold whatever was there, and two calls differ."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", sorted(OPS))
def test_every_operator_passes_opcheck(name, deterministic, monkeypatch):
    # The check for a changed argument compares by `allclose`, which torch 2.11 does not have for FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    assert set(torch.library.opcheck(getattr(OPS, name), tuple(SAMPLES[name]())).values()) == {"SUCCESS"}
