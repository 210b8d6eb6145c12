import numpy as np
import pytest

import tirlower
from tirlower import schedules

torch = pytest.importorskip("torch")
from tirlower.torch import grouped_gemm  # noqa: E402

pytestmark = pytest.mark.usefixtures("built")
GROUPS, N, K = 3, 40, 144


@pytest.mark.parametrize("mode, fp8", [("contiguous", True), ("masked", False), ("offsets", False)])
def test_each_mode_under_torch_compile(mode, fp8):
    torch.manual_seed(0)
    tokens, weights = torch.randn(30, K).bfloat16(), torch.randn(GROUPS, N, K).bfloat16()
    experts = np.arange(30) % 2 * 2
    packed = schedules.pack_tokens(tokens, experts, GROUPS, mode=mode)
    a, b, scales = packed.rows, weights, ()
    if fp8:
        (a, a_scales), (b, b_scales) = schedules.quantize_rows(a), schedules.quantize_blocks(b)
        scales, weights = (a_scales, b_scales), schedules.dequantize(b, b_scales)
        tokens = packed.unpack(schedules.dequantize(a, a_scales))
    compiled = torch.compile(grouped_gemm, backend="aot_eager", fullgraph=True)
    out = compiled(a, b, packed.index, *scales, mode=mode, expected_m=16, out_dtype=torch.float32)
    want = torch.einsum("tk,tnk->tn", tokens.float(), weights.float()[experts])
    torch.testing.assert_close(packed.unpack(out), want, rtol=1e-3, atol=1e-2)


def test_int8_with_a_scale_for_each_row_and_column():
    a, b = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((20, K), (GROUPS, N, K)))
    rows, columns, ends = torch.rand(20), torch.rand(GROUPS, N), torch.tensor([7, 7, 20], dtype=torch.int32)
    out = grouped_gemm(a, b, ends, rows, columns, mode="offsets", expected_m=16, out_dtype=torch.float32)
    experts = (torch.arange(20) >= 7) * 2
    want = torch.einsum("tk,tnk->tn", a.float(), b.float()[experts]) * rows[:, None] * columns[experts]
    torch.testing.assert_close(out, want)


A, B = torch.zeros(128, K).bfloat16(), torch.zeros(GROUPS, N, K).bfloat16()
A8, B8 = A.to(torch.float8_e4m3fn), B.to(torch.float8_e4m3fn)
INDEX = torch.zeros(128, dtype=torch.int32)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "tensors, mode, message",
    [
        ((A, B, INDEX), "sorted", "not one of contiguous"),
        ((A, B, INDEX), "masked", r"\[groups, M, K\]"),
        ((A, B.mT, INDEX), "contiguous", r"\[groups, N, K\]"),
        ((A, B, INDEX), " Offsets", "one entry for each group"),
        ((A, B, INDEX.long()), "contiguous", "must be torch.int32"),
        ((A8, B8, INDEX), "contiguous", "Pass both"),
        ((A, B, INDEX, torch.ones(128, 2), torch.ones(GROUPS, 1, 2)), "contiguous", "Scales are for"),
        ((A8, B8, INDEX, torch.ones(128), torch.ones(GROUPS, 1)), "contiguous", "each column of each group"),
        ((A8, B8, INDEX, torch.ones(128, 1), torch.ones(GROUPS, 1, 2)), "contiguous", "a_scales has shape"),
    ],
)
def test_bad_arguments_are_refused(tensors, mode, message, device):
    with pytest.raises(tirlower.TirlowerError, match=message):
        grouped_gemm(*(tensor.to(device) for tensor in tensors), mode=mode)
