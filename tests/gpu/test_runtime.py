import numpy as np
import pytest
import tvm
import tvm_ffi

import tirlower
from tests.driver import kernels
from tirlower import schedules

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

N, K = 256, 128
TARGET = {"kind": "cuda", "arch": "sm_90a"}


@pytest.fixture(scope="module")
def matmul():
    return tirlower.build(schedules.matmul(None, N, K))


@pytest.fixture(scope="module")
def scale():
    return tirlower.build(kernels.scale())


def operands(m):
    a, b = (torch.randn(rows, K, device="cuda", dtype=torch.bfloat16) for rows in (m, N))
    return a, b, torch.full((m, N), float("nan"), device="cuda", dtype=torch.bfloat16)


def assert_product(a, b, c):
    torch.testing.assert_close(c.float(), a.float() @ b.float().T, rtol=1e-2, atol=5e-2)


def shifted(tensor, elements):
    """A copy that starts this many elements past an aligned address."""
    return (
        torch.empty(tensor.numel() + elements, dtype=tensor.dtype, device="cuda")[elements:]
        .view_as(tensor)
        .copy_(tensor)
    )


def resident(function, **options):
    seen = torch.zeros(256, dtype=torch.int32, device="cuda")
    function(seen, **options)
    count = int(seen[0])
    assert seen.tolist() == [count] * count + [0] * (256 - count)
    return count


def test_tvm_tensors_and_scalars(scale):
    x = np.random.default_rng(0).standard_normal((5, 128)).astype("float32")
    y = tvm.runtime.tensor(np.zeros_like(x), tvm.cuda())
    scale(tvm.runtime.tensor(x, tvm.cuda()), 1.5, y)
    np.testing.assert_array_equal(y.numpy(), x * np.float32(1.5))


def test_torch_s_current_stream_is_used(scale):
    x, y, stream = torch.zeros(5, 128, device="cuda"), torch.zeros(5, 128, device="cuda"), torch.cuda.Stream()
    scale(x, 2.0, y)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # on any other stream, the kernel would overtake the fill
        x.fill_(3)
        scale(x, 2.0, y)
    torch.cuda.synchronize()
    assert (y == 6).all()


def test_cupy_s_current_stream_is_used(scale):
    cupy = pytest.importorskip("cupy")
    x, y = cupy.asarray(np.full((5, 128), 3, "float32")), cupy.asarray(np.zeros((5, 128), "float32"))
    scale(x, 1.0, y)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        scale(x, 2.0, y)
        graph = stream.end_capture()
        assert (y.get() == 3).all()  # it was captured, and so has not run
        graph.launch(stream)
        assert (y.get() == 6).all()


def test_a_graph_captures_a_matmul(matmul):
    a, b, c = operands(300)
    matmul(a, b, c)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        matmul(a, b, c)
    a.normal_()
    graph.replay()
    assert_product(a, b, c)


def test_no_rows_is_no_work(matmul, scale):
    matmul(*operands(0))
    scale(torch.empty(0, 128, device="cuda"), 2.0, torch.empty(0, 128, device="cuda"))
    tirlower.build(schedules.matmul(0, N, K))(*operands(0))
    torch.cuda.synchronize()


def test_an_alignment_of_16_bytes_is_enough(matmul):
    a, b, c = (shifted(tensor, 8) for tensor in operands(300))
    matmul(a, b, c)
    assert_product(a, b, c)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda a: a.half(), "dtype float16"),
        (lambda a: a[:, :64].contiguous(), "shape"),
        (lambda a: a.cpu(), "device cpu"),
        (lambda a: a.T.contiguous().T, "strides"),
        (lambda a: shifted(a, 4), "alignment of 16 bytes"),
    ],
)
def test_a_wrong_tensor_is_refused_and_harms_nothing(matmul, spoil, cause):
    a, b, c = operands(300)
    with pytest.raises(tirlower.ArgumentError, match=f"Argument 0 .*{cause}"):
        matmul(spoil(a), b, c)
    assert c.isnan().all()
    matmul(a, b, c)
    assert_product(a, b, c)


@pytest.mark.parametrize("cluster", [1, 2, 4, 8])
def test_resident_ctas(cluster, tmp_path):
    kernel = tirlower.build(kernels.count_ctas(cluster))
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    count = resident(kernel)
    assert count % cluster == 0
    assert sms * 3 // 4 <= count <= sms
    assert resident(kernel, sm_count=23) == 23 // cluster * cluster
    assert resident(kernel, sm_count=1) == cluster
    assert resident(kernel.module["count_ctas"]) == sms // cluster * cluster
    kernel.export_library(tmp_path / "count.so")
    assert resident(tvm_ffi.load_module(str(tmp_path / "count.so")).count_ctas) == count


@pytest.mark.parametrize("route", ["sm_count", "load", "library", "module", "tvm.compile"])
def test_every_route_multiplies(matmul, route, tmp_path):
    a, b, c = operands(3000)
    if route == "sm_count":
        matmul(a, b, c, sm_count=3)
    elif route == "load":
        matmul.export(tmp_path / "matmul.kernel")
        tirlower.load(tmp_path / "matmul.kernel")(a, b, c)
    elif route == "library":
        matmul.export_library(tmp_path / "matmul.so")
        tvm_ffi.load_module(str(tmp_path / "matmul.so")).main(a, b, c)
    elif route == "module":
        matmul.module(a, b, c)
    else:
        tvm.compile(schedules.matmul(3000, N, K).mod, tvm.target.Target(TARGET), tir_pipeline="tirlower")(a, b, c)
    assert_product(a, b, c)


def test_a_library_allocates_scratch(tmp_path):
    tirlower.build(kernels.two_steps()).export_library(tmp_path / "two_steps.so")
    x, y = torch.randn(4096, device="cuda"), torch.zeros(4096, device="cuda")
    tvm_ffi.load_module(str(tmp_path / "two_steps.so")).two_steps(x, y)
    assert torch.equal(y, x.flip(0) + 1)


def test_a_graph_captures_a_first_call_with_scratch():
    kernel = tirlower.build(kernels.two_steps())
    x, y, graph = torch.zeros(4096, device="cuda"), torch.zeros(4096, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(x, y)
    for run in (graph.replay, lambda: kernel(x, y), graph.replay):
        x.normal_()
        run()
        assert torch.equal(y, x.flip(0) + 1)
