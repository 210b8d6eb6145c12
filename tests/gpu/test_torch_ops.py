import numpy as np
import pytest

import tirlower
from tirlower import schedules

torch = pytest.importorskip("torch")
from tirlower.torch import grouped_gemm, matmul  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*in place of TMA")]
N, K = 264, 400


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def assert_close(got, want):
    assert got.shape == want.shape
    assert float((got.float() - want).norm()) <= 3e-3 * float(want.norm())


OPERANDS = {
    "NN": lambda: (normal(200, K), normal(K, N)),
    "TT": lambda: (normal(K, 200).T, normal(N, K).T),
    "padded": lambda: (normal(200, K + 8)[:, :K], normal(N, K).T),
    "heads": lambda: (normal(200, 3, K).transpose(0, 1), normal(3, N, K).mT),
}


@pytest.mark.parametrize("layout", OPERANDS)
def test_layouts(layout):
    a, b = OPERANDS[layout]()
    assert_close(matmul(a, b, expected_m=200), a.float() @ b.float())


@pytest.mark.parametrize("types", [(torch.float8_e5m2, torch.float8_e4m3fn), (torch.int8, torch.int8)], ids=str)
def test_a_scale_for_each_row_and_column(types):
    a, b = (normal(2, 101, K) * 3).to(types[0]), (normal(2, N, K) * 3).to(types[1])
    rows, columns = normal(2, 101, 2).float()[..., :1], normal(2, 1, N).float()
    want = (a.float() @ b.float().mT) * rows * columns
    assert_close(matmul(a, b.mT, rows, columns), want)
    assert_close(matmul(a, b[0].T, rows, columns[0])[0], want[0])
    ends = torch.tensor([101, 202], dtype=torch.int32, device="cuda")
    got = grouped_gemm(a.flatten(0, 1), b, ends, rows.flatten(), columns[:, 0], mode="offsets", expected_m=100)
    assert_close(got, want.flatten(0, 1))


@pytest.mark.parametrize("scaling", ["tensor", "block"])
def test_fp8(scaling):
    block = scaling == "block"
    a, a_scales = (schedules.quantize_rows if block else schedules.quantize_tensor)(normal(200, K).float())
    b, b_scales = (schedules.quantize_blocks if block else schedules.quantize_tensor)(normal(N, K).float())
    got = matmul(a, b.T, a_scales, b_scales.t(), expected_m=200)
    assert_close(got, schedules.dequantize(a, a_scales) @ schedules.dequantize(b, b_scales).T)


@torch.no_grad()
def test_a_layer_in_eager_mode_then_compiled_then_in_a_graph():
    weight = torch.nn.Parameter(normal(N, K))

    def layer(x):
        return matmul(x, weight.T).relu()

    def reference(x):
        return (x.float() @ weight.float().T).relu()

    for rows in (0, 1, 3000):
        x = normal(2, rows, K)
        assert_close(layer(x), reference(x))
    with pytest.raises(tirlower.ArgumentError, match="device"):
        layer(x.cpu())

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for rows in (7, 300):
        x = normal(2, rows, K)
        assert_close(compiled(x), reference(x))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    x.normal_()
    graph.replay()
    assert_close(out, reference(x))


@pytest.mark.parametrize("mode, fp8", [("contiguous", True), ("masked", False), ("offsets", False)])
def test_a_compiled_grouped_gemm_replays_after_the_routing_changes(mode, fp8):
    groups, tokens, weights = 4, normal(300, K), normal(4, N, K)
    b, b_scales = schedules.quantize_blocks(weights) if fp8 else (weights, None)
    compiled = torch.compile(grouped_gemm, backend="aot_eager", fullgraph=True)

    def route(experts):
        packed = schedules.pack_tokens(tokens, experts, groups, mode=mode, capacity=896)
        return packed, (*(schedules.quantize_rows(packed.rows) if fp8 else (packed.rows, None)), packed.index)

    _, captured = route(np.zeros(300, int))

    def call():
        a, a_scales, index = captured
        return compiled(a, b, index, a_scales, b_scales, mode=mode, expected_m=64)

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()

    experts = np.arange(300) % groups
    packed, fresh = route(experts)
    for old, new in zip(captured, fresh):
        if old is not None:
            old.copy_(new)
    out.fill_(float("nan"))
    graph.replay()
    if fp8:
        tokens, weights = packed.unpack(schedules.dequantize(*fresh[:2])), schedules.dequantize(b, b_scales)
    want = torch.einsum("tk,tnk->tn", tokens.float(), weights.float()[torch.from_numpy(experts).cuda()])
    assert_close(packed.unpack(out), want)
