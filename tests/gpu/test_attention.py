"""Attention on the GPU. As a program, it runs each case once, for compute-sanitizer to watch."""

import functools

import numpy as np
import pytest

import tirlower
from tests.schedules.attention_cases import CASES, reference
from tests.schedules.trials import on_gpu

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


@pytest.mark.parametrize("name", CASES)
def test_right_with_several_tiles_for_each_cta(name):
    kernel = tirlower.build(CASES[name].schedule(), strict=True)
    CASES[name].check(on_gpu(functools.partial(kernel, sm_count=2), torch))


@pytest.mark.parametrize("spread", [1, 30])
def test_the_error_is_no_worse_than_cudnn_s_and_the_bits_never_change(spread):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from tirlower.torch import attention

    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 1025, 16, 128, device="cuda", dtype=torch.bfloat16)
    q = q * spread
    want, _ = reference(*(each.float().cpu().numpy() for each in (q, k, v)), causal=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        heads_first = (each.transpose(1, 2) for each in (q, k, v))
        theirs = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
    ours = attention(q, k, v, causal=True)
    mine, cudnn_s = (np.linalg.norm(each.float().cpu().numpy() - want) for each in (ours, theirs))
    print(f"error {mine / np.linalg.norm(want):.3e}, {mine / cudnn_s:.4f} of cuDNN's")
    assert mine <= 1.01 * cudnn_s
    assert all(torch.equal(attention(q, k, v, causal=True), ours) for _ in range(200))


@pytest.mark.parametrize(("batch", "keys"), [(1, 3000), (3, 129)])
def test_decoding_is_right_whether_or_not_the_keys_are_shared_out(batch, keys):
    from tirlower.torch import attention

    q, k, v = (torch.randn(batch, *shape, 128).half() for shape in [(1, 6), (keys, 2), (keys, 2)])
    out, lse = attention(q.cuda(), k.cuda(), v.cuda(), return_lse=True)
    want, want_lse = reference(q.numpy(), k.numpy(), v.numpy())
    np.testing.assert_allclose(out.cpu(), want, atol=1e-3)
    np.testing.assert_allclose(lse.cpu(), want_lse, atol=1e-4)


if __name__ == "__main__":
    test_decoding_is_right_whether_or_not_the_keys_are_shared_out(1, 3000)
    for case in CASES:
        test_right_with_several_tiles_for_each_cta(case)
    print("all ran")
