import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tirlower
from tests.driver import kernels
from tirlower.driver.nvrtc import include_folders
from tirlower.runtime.device import why_no_gpu

HERE = pathlib.Path(__file__).parent


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_launches_against_a_fake_driver(tmp_path):
    """A process has one CUDA driver for life, so these run in another."""
    (tmp_path / "versions").write_text("libcudart.so.13 { global: cuda*; };")
    libraries = {"libcuda.so.1": "-DDRIVER", "libcudart.so.13": "-Wl,--version-script=versions"}
    for name, option in libraries.items():
        command = ["cc", "-shared", "-fPIC", option, f"-Wl,-soname,{name}", "-o", name, HERE / "fake_cuda.c"]
        subprocess.run([*command, *(f"-I{folder}" for folder in include_folders())], cwd=tmp_path, check=True)
    environment = {**os.environ, "LD_PRELOAD": ":".join(str(tmp_path / name) for name in libraries)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "on_fake_driver.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(why_no_gpu() is None, reason="needs a machine without a GPU")
def test_a_call_without_a_gpu_says_so_and_points_to_the_simulator():
    x = np.zeros((2, 128), "float32")
    with pytest.raises(tirlower.DeviceError, match=r"no GPU.*kernel\.simulate"):
        tirlower.build(kernels.scale())(x, 2.0, x.copy())
