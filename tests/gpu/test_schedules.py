"""The cases that the simulator runs, on the GPU, and what only a GPU can show."""

import functools

import numpy as np
import pytest

import tirlower
from tests.schedules import epilogue_cases, grouped_cases, matmul_cases, user_epilogue_cases
from tests.schedules.trials import on_gpu
from tirlower import schedules

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")

CASES = {
    "matmul": matmul_cases.CASES,
    "epilogue": epilogue_cases.CASES + epilogue_cases.MANY_TILES,
    "grouped": grouped_cases.CASES,
    "user": user_epilogue_cases.CASES + user_epilogue_cases.MORE_CASES,
}


@pytest.mark.parametrize("case", [pytest.param(c, id=f"{kind}-{c}") for kind, cases in CASES.items() for c in cases])
def test_case(case):
    kernel = case.build()
    case.check(on_gpu(kernel, torch))
    case.check(on_gpu(functools.partial(kernel, sm_count=8), torch))  # each CTA walks several tiles


@pytest.mark.parametrize("seed", range(6))
def test_any_shape_layout_type_and_config(seed):
    case = matmul_cases.random_case(seed)
    case.check(on_gpu(case.build(), torch))


def relative_error(got, want):
    return float((got.float() - want).norm() / want.norm())


@pytest.mark.filterwarnings("ignore::tirlower.TirlowerWarning")
@pytest.mark.parametrize("K", [4096, 4097], ids=["by-tma", "by-threads"])
def test_an_operand_past_2_31_elements(K):
    M, N = 2**19 + 200, 64
    a, b = (torch.randn(rows, K, dtype=torch.bfloat16, device="cuda") for rows in (M, N))
    c = torch.full((M, N), float("nan"), dtype=torch.bfloat16, device="cuda")
    tirlower.build(schedules.matmul(None, N, K, expected_m=M))(a, b, c)
    assert relative_error(c[-400:], a[-400:].float() @ b.float().T) < 3e-3


def test_fp8_error_is_no_worse_than_deepgemms():
    deep_gemm = pytest.importorskip("deep_gemm")
    groups, rows, N, K = 4, 256, 1024, 7168
    a, b = torch.randn(groups * rows, K, device="cuda"), torch.randn(groups, N, K, device="cuda")
    index = torch.arange(groups, dtype=torch.int32, device="cuda").repeat_interleave(rows)
    a, b = schedules.quantize_rows(a), schedules.quantize_blocks(b)
    want = (schedules.dequantize(*a).view(groups, rows, K) @ schedules.dequantize(*b).mT).view(-1, N)
    ours, theirs = (torch.full_like(want, float("nan"), dtype=torch.bfloat16) for _ in range(2))
    tirlower.build(schedules.grouped_gemm(groups, N, K, "fp8", expected_m=rows), strict=True)(*a, *b, index, ours)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, theirs, index)
    print(f"relative error: ours {relative_error(ours, want):.4e}, DeepGEMM {relative_error(theirs, want):.4e}")
    assert relative_error(ours, want) <= 1.001 * relative_error(theirs, want)


@pytest.mark.parametrize("mode", ["contiguous", "masked", "offsets"])
def test_one_graph_replays_after_the_routing_changes(mode):
    groups, N, K = 4, 136, 128
    tokens = torch.randn(300, K, dtype=torch.bfloat16, device="cuda")
    weights = torch.randn(groups, N, K, dtype=torch.bfloat16, device="cuda")
    kernel = tirlower.build(schedules.grouped_gemm(groups, N, K, mode=mode, expected_m=64), strict=True)
    pack = functools.partial(schedules.pack_tokens, tokens, groups=groups, mode=mode, capacity=896)
    captured = pack(np.zeros(300, int))
    out = captured.rows.new_empty((*captured.rows.shape[:-1], N))
    kernel(captured.rows, weights, captured.index, out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(captured.rows, weights, captured.index, out)

    for experts in (np.arange(300) % groups, np.where(np.arange(300) < 299, 3, 1)):
        packed = pack(experts)
        captured.rows.copy_(packed.rows)
        captured.index.copy_(packed.index)
        out.fill_(float("nan"))
        graph.replay()
        want = torch.einsum("tk,tnk->tn", tokens.float(), weights[torch.from_numpy(experts).cuda()].float())
        assert relative_error(packed.unpack(out), want) < 3e-3


def test_tune(tmp_path):
    a, b, c = (torch.randn(512, 512, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    before = c.clone()
    schedule = functools.partial(schedules.matmul, 512, 512, 512)
    best = tirlower.tune(schedule, a, b, c, top=2, record=tmp_path / "tuned.json")
    assert [each.failure for each in best.measurements] == [None, None]
    assert torch.equal(c, before)
    assert tirlower.tune(schedule, a, b, c, top=2, record=tmp_path / "tuned.json") == best
