import json
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import tirlower
from tests.driver import kernels


@pytest.fixture
def exported(tmp_path):
    tirlower.build(kernels.reverse()).export(tmp_path / "reverse.kernel")
    return tmp_path / "reverse.kernel"


def test_a_loaded_or_unpickled_kernel_is_whole(exported):
    built, x = tirlower.build(kernels.reverse()), np.arange(128, dtype="float32")
    for kernel in (tirlower.load(exported), pickle.loads(pickle.dumps(built))):
        assert (kernel.source, kernel.program, kernel.syncs) == (built.source, built.program, built.syncs)
        y = np.zeros_like(x)
        kernel.simulate(x, y)
        np.testing.assert_array_equal(y, x[::-1])
    assert list(exported.parent.iterdir()) == [exported]


def test_no_flipped_byte_goes_unnoticed(exported):
    data, sound = exported.read_bytes(), tirlower.load(exported)
    refused = 0
    for at in range(0, len(data), 53):
        exported.write_bytes(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        try:
            assert tirlower.load(exported)._archive == sound._archive  # some bytes of a zip file mean nothing
        except tirlower.FileError:
            refused += 1
    assert refused > 0.9 * len(data) / 53


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version 2 of the format, which is newer.*Upgrade"),
        ({"tvm": "0.99"}, r"built for tvm 0\.99"),
        ({"format": "other"}, "not an exported kernel"),
    ],
)
def test_a_file_from_elsewhere_says_why_it_does_not_load(exported, change, cause):
    with zipfile.ZipFile(exported) as file:
        manifest = json.loads(file.read("manifest.json"))
    with zipfile.ZipFile(exported, "w") as file:
        file.writestr("manifest.json", json.dumps({**manifest, **change}))
    with pytest.raises(tirlower.FileError, match=cause):
        tirlower.load(exported)


def test_bad_paths_are_named(exported):
    with pytest.raises(tirlower.FileError, match=r"Cannot read .*absent"):
        tirlower.load(exported.parent / "absent")
    with pytest.raises(tirlower.FileError, match="Cannot write"):
        tirlower.load(exported).export(exported.parent)


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_a_library_loads_and_checks_its_arguments_with_tvm_ffi_alone(tmp_path):
    tirlower.build(kernels.reverse()).export_library(tmp_path / "reverse.so")
    script = "import sys, tvm_ffi; sys.modules['tvm'] = None; tvm_ffi.load_module('./reverse.so').reverse(1)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "Expected 2 arguments" in done.stderr
    with pytest.raises(tirlower.FileError, match=r"tvm_ffi\.load_module"):
        tirlower.load(tmp_path / "reverse.so")


def test_a_library_needs_a_c_compiler(exported, monkeypatch):
    monkeypatch.setenv("CC", "absent-cc")
    with pytest.raises(tirlower.CompileError, match="absent-cc is missing"):
        tirlower.load(exported).export_library(exported.with_suffix(".so"))
