"""What `auto` fuses and splits is right on a GPU."""

import runpy
import warnings
from pathlib import Path

import pytest

import tirlower
from tests.schedules.fusion_cases import FUSED, MORE_FUSED, SPLIT, assert_right, function
from tests.schedules.trials import on_gpu
from tirlower import schedules

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


@pytest.mark.parametrize("expected_m", [150, 4096])
@pytest.mark.parametrize("write", [*FUSED, *MORE_FUSED, *SPLIT])
def test_against_the_function_itself(write, expected_m):
    func = function(write)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tirlower.TirlowerWarning)
        kernel = tirlower.build(schedules.auto(func, expected_m=expected_m), strict=write not in SPLIT)
    for rows in (1, 150, 1100):
        assert_right(func, on_gpu(kernel, torch), rows)


@pytest.mark.parametrize(("expected_m", "depth"), [(1, 4096), (16, 2176), (None, 2048)])
def test_long_rows_of_packed_weights(expected_m, depth):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quantised_weights.py"))
    kernel = tirlower.build(schedules.auto(example["linear"](8200, depth), expected_m=expected_m), strict=True)
    levels, scales = torch.randint(0, 16, (8200, depth)), torch.randn(depth // 128, 8200).bfloat16().cuda()
    words = torch.from_numpy(example["pack"](levels.numpy())).cuda()
    weights = ((levels.cuda() - 8) * scales.T.repeat_interleave(128, 1)).float()
    for rows in (1, 13, 70, 150, 300, 1100):
        x, out = torch.randn(rows, depth).bfloat16().cuda(), torch.empty(rows, 8200).bfloat16().cuda()
        kernel(x, words, scales, out)
        torch.testing.assert_close(out.float(), x.float() @ weights.T, rtol=2**-7, atol=0.05)
