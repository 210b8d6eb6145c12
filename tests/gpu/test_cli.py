import pytest

from tirlower.cli import measuring
from tirlower.cli.jobs import find_job

pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("words", "options", "timed"),
    [("matmul 512 384 256", {}, {"tirlower", "cuBLAS"}), ("grouped_gemm 2 256 256", {"dtype": "fp8"}, {"tirlower"})],
)
def test_bench_checks_and_times(words, options, timed):
    result = measuring.bench(find_job([words], options), {}, seed=0, samples=3)
    assert result.checked
    assert set(result.microseconds) == set(result.tflops) == timed
    assert all(0 < time < 1e4 for time in result.microseconds.values())


def test_tune_stays_within_the_config():
    result = measuring.tune(find_job(["matmul 512 384 256"], {"config": "stages=2"}), {}, seed=0, top=2, record=None)
    assert [(each.config.stages, each.failure) for each in result.measurements] == [(2, None)] * 2
