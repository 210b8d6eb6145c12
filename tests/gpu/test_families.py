"""Each family of kernels under compute-sanitizer, and under load."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.gpu.families import FAMILIES, SM_COUNT, build

pytestmark = pytest.mark.gpu
RUNS = 1000


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["racecheck", "memcheck", "synccheck"])
def test_the_sanitizer_finds_nothing(tool):
    pytest.importorskip("torch")
    command = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=main_kernel"]
    if tool == "memcheck":  # torch and TVM probe the driver with calls that are meant to fail
        command += ["--report-api-errors", "no"]
    done = subprocess.run([*command, sys.executable, "-m", "tests.gpu.families"], capture_output=True, text=True)
    assert "all ran" in done.stdout and re.search(r"SUMMARY: 0 (hazards|errors)", done.stdout), (
        done.stdout + done.stderr
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_the_same_bits_every_time_while_another_stream_is_busy(name):
    torch = pytest.importorskip("torch")
    kernel, case = build(name), FAMILIES[name][0].case()
    output, noise = case.arguments[-1], torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    other, differing = torch.cuda.Stream(), torch.zeros((), device="cuda", dtype=torch.int64)

    def run(sm_count):
        output.fill_(float("nan"))
        kernel(*case.arguments, sm_count=sm_count)
        return output.view(torch.int16)

    first = run(SM_COUNT).clone()
    assert case.error() < 4e-3
    for number in range(RUNS):
        with torch.cuda.stream(other):
            noise @ noise
            noise @ noise
        differing += (run(SM_COUNT if number % 2 else None) != first).any()
    assert int(differing) == 0
