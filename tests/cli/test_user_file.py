from pathlib import Path

import pytest

REVERSE = """
from tvm.script import tirx as T
print("noise")

@T.prim_func(s_tir=True)
def reverse(x: T.handle, scale: T.float32, y: T.handle):
    n = T.int32()
    X = T.match_buffer(x, (n, 64), "float32", strides=(80, 1))
    Y = T.match_buffer(y, (n, 64), "float32")
    row = T.launch_thread("blockIdx.x", n)
    tx = T.launch_thread("threadIdx.x", 64)
    tile = T.alloc_buffer((64,), "float32", scope="shared")
    tile[tx] = X[row, tx]
    Y[row, tx] = tile[63 - tx] * scale

def make():
    return reverse
"""
PRODUCT = """
from tvm import te
from tirlower import schedules

def plain():
    a, b = te.placeholder((64, 128), "float16", "A"), te.placeholder((64, 128), "float16", "B")
    k = te.reduce_axis((0, 128), "k")
    c = te.compute((64, 64), lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k), "C")
    return te.create_prim_func([a, b, c])

def tiled(config=None):
    return schedules.matmul(64, 64, 512, config=config)
"""


def write(text, name="k.py"):
    Path(name).write_text(text, encoding="utf-8")


def test_random_inputs_follow_the_signature(data):
    write(
        REVERSE + "def reference(x, scale, y):\n    assert x.shape == (3, 64) and x.std() > 0.5\n    return x[:, ::-1]"
    )
    result = data("check k.py:reverse --size 'N = 3' --pipeline tirlower")
    assert result["inputs"] == "random inputs (n=3)"
    assert result["verdicts"][0]["finding"].endswith("matches the reference.")
    assert "symbolic sizes are: n" in data("check k.py --size rows=3", status=1)["error"]


def test_wrong_result_fails_unless_the_file_tolerates_it(data):
    wrong = REVERSE + "def reference(x, scale, y):\n    return [1.05 * x[:, ::-1]]\n"
    write(wrong)
    (verdict,) = data("check k.py --size n=1 --pipeline tirlower", status=1)["verdicts"]
    assert verdict["outcome"] == "wrong"
    assert "of 64 elements of argument 2 differ" in verdict["finding"]
    write(wrong + "TOLERANCE = 0.1")
    assert data("check k.py --size n=1 --pipeline tirlower")["ok"]


def test_file_saved_on_windows_in_a_folder_with_a_space_imports_its_neighbour(data):
    Path("my kernels").mkdir()
    write(REVERSE, "my kernels/neighbour_of_k.py")
    Path("my kernels/k.py").write_bytes(b"\xef\xbb\xbffrom neighbour_of_k import reverse\r\n")
    assert data("check 'my kernels/k.py::reverse' --size n=1 --pipeline tirlower")["ok"]


def test_pass_config_is_the_files(run):
    write(REVERSE + "PASS_CONFIG = {'tirx.disable_vectorize': True}")
    run("dump k.py --passes input --stop-after CanonicalizeLoop")
    assert "tirx.disable_vectorize" in Path("ir/00_input.json").read_text()


@pytest.mark.parametrize("source", ["k.py:tiled", "k.py:plain --auto"])
def test_config_reaches_the_schedule(data, source):
    write(PRODUCT)
    assert "stages=2" in data(f"plan {source} --config stages=2")["plans"][0]["config"]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("def make():\n    return 1 / 0", "build k.py", "k.py:2: ZeroDivisionError"),
        ("def (", "build k.py", "SyntaxError"),
        ("raise SystemExit(0)", "build k.py", "k.py:1: SystemExit"),
        ("def make(n): ...", "build k.py", "missing 1 required positional argument: 'n'"),
        ("def make(): ...", "build k.py", "returned NoneType"),
        (PRODUCT, "build k.py", "one of: plain, tiled."),
        (PRODUCT, "check k.py:plain", "add --auto"),
        (PRODUCT, "build k.py:tiled --dtype fp16", "--dtype does not apply to a file"),
        (REVERSE, "build k.py --config stages=2", "no parameter called config"),
        (REVERSE, "tune k.py", "nothing to vary"),
        (REVERSE, "build k.py --cuda k.py", "named twice"),
        (REVERSE, "explain k.py --html k.py", "named twice"),
        (REVERSE + "PASS_CONFIG = {'tirx.nope': 1}", "build k.py", "Invalid config option 'tirx.nope'"),
        (REVERSE + "TOLERANCE = 'loose'", "check k.py", "must be a number"),
        (REVERSE + "def inputs(rng): return []", "check k.py", "takes 3 arguments, but got 0"),
        (REVERSE + "def reference(*_): return []", "check k.py --size n=1", "returned 0 arrays"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_mistake_in_the_file_is_named_and_the_file_kept(run, text, line, cause):
    write(text)
    assert cause in run(line, status=1).stderr
    assert Path("k.py").read_text() == text
