"""The whole launch path, down to the driver's door. test_launcher.py runs this file with fake_cuda.c preloaded."""

import contextlib
import ctypes
import gc
import struct
import sys
import threading

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import te
from tvm.script import tirx as T

import tirlower
from tests.driver import kernels
from tests.passes.shared_memory.memory_helpers import sized_at_launch
from tirlower import schedules
from tirlower.driver.nvrtc import compile_cuda
from tirlower.runtime.call import CALL
from tirlower.runtime.device import capped_ctas
from tirlower.runtime.launcher import viewing
from tirlower.runtime.views import View

DRIVER = ctypes.CDLL("libcuda.so.1")
LOG = (ctypes.c_char * 2**16).in_dll(DRIVER, "fake_log")
LOGGED_ARGUMENTS = ctypes.c_int.in_dll(DRIVER, "fake_argument_count")
PRIMARY, GREEN = 13200, 1600  # contexts of device 0; add 1 for device 1


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


def on_gpu(shape, dtype="float32", *, address=0x1000, strides=None, device=0):
    """A tensor that claims to be on a GPU. Nothing ever reads its elements."""
    tensor = tvm_ffi.from_dlpack(np.empty([1] * len(shape), dtype))
    fields = DLTensor.from_address(tensor.__chandle__() + 24)
    fields.data, fields.device_type, fields.device = address, 2, device
    for axis, size in enumerate(shape):
        fields.shape[axis] = size
        fields.strides[axis] = strides[axis] if strides else int(np.prod(shape[axis + 1 :]))
    return tensor


def driver_calls(function, *arguments, logged=0, **options):
    LOG.value = b""
    LOGGED_ARGUMENTS.value = logged
    try:
        function(*arguments, **options)
    finally:
        LOGGED_ARGUMENTS.value = 0
    return LOG.value.decode().splitlines()


def grid(function, *arguments, **options):
    return int(driver_calls(function, *arguments, **options)[-1].split("grid=")[1].split()[0])


def as_library(kernel, folder):
    kernel.export_library(folder / "kernel.so")
    return tvm_ffi.load_module(str(folder / "kernel.so"))


@contextlib.contextmanager
def driver_with(name, value):
    setting = ctypes.c_int.in_dll(DRIVER, f"fake_{name}")
    before, setting.value = setting.value, value
    try:
        yield
    finally:
        setting.value = before


@pytest.fixture(autouse=True)
def primary_context():
    DRIVER.cuCtxSetCurrent(ctypes.c_void_p(PRIMARY))


@pytest.fixture(params=["kernel", "library"])
def route(request, tmp_path):
    return lambda kernel: kernel if request.param == "kernel" else as_library(kernel, tmp_path).main


@pytest.fixture(scope="module")
def scale():
    return tirlower.build(kernels.scale())


def test_arguments_and_grid_reach_the_driver(scale):
    x, y = on_gpu((5, 128), address=0x1000), on_gpu((5, 128), address=0x2010)
    for _ in range(2):  # the second call takes the direct path
        (launch,) = driver_calls(scale, x, 1.5, y, logged=4)
        assert launch.startswith("launch scale_kernel grid=5 block=32 cluster=1 shared=0 stream=0 ")
        assert {"1000", "2010", "5", struct.pack(">f", 1.5).hex()} == set(launch.split()[-4:])


def test_the_current_stream_is_used(scale):
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 1), 77):
        x = on_gpu((5, 128), device=1)
        assert "stream=77" in driver_calls(scale, x, 1.5, x)[0]


@pytest.mark.parametrize("strides", [(128, 1), (1, 1), (0, 0)])
def test_an_empty_grid_launches_nothing_whatever_the_strides(scale, strides):
    x = on_gpu((0, 128), address=0, strides=strides)
    assert driver_calls(scale, x, 1.5, x) == []


@pytest.mark.parametrize(("m", "k", "launches"), [(0, 64, False), (None, 64, False), (8, 0, True)])
def test_a_matmul_takes_empty_tensors(m, k, launches):
    kernel = tirlower.build(schedules.matmul(m, 64, k, "float16", config="tile=64x64x64"))
    shapes = [(m or 0, k), (64, k), (m or 0, 64)]
    tensors = [
        on_gpu(shape, "float16", **({"address": 0, "strides": (1, 1)} if 0 in shape else {})) for shape in shapes
    ]
    assert bool(driver_calls(kernel, *tensors)) == launches


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (on_gpu((5, 128), "float16"), "dtype float16, but must have float32. Convert"),
        (on_gpu((4, 128)), "dimension 0 must be rows = 5, as in X"),
        (on_gpu((5, 128), strides=(256, 1)), "stride 0 must be 128. Pass a contiguous copy"),
        (on_gpu((5, 128), address=0x1008), "alignment of 16 bytes"),
        (on_gpu((5, 128), device=1), "on the device cuda:1, but X is on cuda:0"),
        (np.zeros((5, 128), "float32"), "on the device cpu"),
        (None, "is a NoneType, but must be a tensor"),
    ],
)
def test_a_wrong_tensor_is_named_and_nothing_is_launched(scale, y, cause):
    with pytest.raises(tirlower.ArgumentError, match=rf"Argument 2 \(Y\).*{cause}"):
        driver_calls(scale, on_gpu((5, 128)), 1.5, y)
    assert LOG.value == b""


@pytest.mark.parametrize("rows", [2**32 + 5, 2**31 - 2**20 + 1])
def test_a_size_must_fit_32_bits_even_when_it_is_rounded_up(scale, rows):
    x, largest = on_gpu((rows, 128)), on_gpu((2**31 - 2**20, 128))
    with pytest.raises(tirlower.ArgumentError, match="rows does not fit 32 bits"):
        driver_calls(scale, x, 1.5, x)
    assert grid(scale, largest, 1.5, largest) == 2**31 - 2**20


def test_auto_limits_a_64_bit_extent_too():
    rows, k = tvm.tirx.Var("rows", "int64"), te.reduce_axis((0, 64))
    A, B = te.placeholder((rows, 64), "float16"), te.placeholder((64, 64), "float16")
    C = te.compute((rows, 64), lambda i, j: te.sum(A[i, k] * B[j, k], k))
    kernel = tirlower.build(schedules.auto(te.create_prim_func([A, B, C]), expected_m=64))
    a = on_gpu((2**31 - 1, 64), "float16")
    with pytest.raises(tirlower.ArgumentError, match=f"rows .* at most {2**31 - 2**20}"):
        kernel(a, on_gpu((64, 64), "float16"), a)


def test_a_grid_that_is_too_tall_is_named():
    kernel = tirlower.build(
        schedules.matmul(None, 128, 64, "float16", config="tile=64x64x64 persistent=no band_axis=n")
    )
    a, b, c = (on_gpu(shape, "float16") for shape in [(2**22, 64), (128, 64), (2**22, 128)])
    with pytest.raises(tirlower.ArgumentError, match=r"65536.* at most 65535 .* persistent"):
        kernel(a, b, c)


def test_tma_takes_16_byte_alignment_and_no_less():
    kernel, done = tirlower.build(kernels.prefetch_map()), on_gpu((1,), "int32", address=0x2004)
    encode, launch = driver_calls(kernel, on_gpu((24, 64), "float16", address=0x1010), done, logged=3)
    assert encode == "map type=6 data=0x1010 enums=0,3,0,0 64/0/64/1 24/128/8/1"
    assert f"{1000 + 24:x}" in launch.split()  # the map itself is passed, not its address
    with pytest.raises(tirlower.ArgumentError, match="alignment of 16 bytes"):
        kernel(on_gpu((24, 64), "float16", address=0x1008), done)


@pytest.mark.parametrize(("cluster", "resident"), [(1, 132), (2, 132), (4, 116), (8, 112)])
def test_a_persistent_grid_holds_the_clusters_that_fit(cluster, resident):
    kernel, seen = tirlower.build(kernels.count_ctas(cluster)), on_gpu((256,), "int32")
    assert grid(kernel, seen) == resident
    assert driver_calls(kernel, seen) == [
        f"launch count_ctas_kernel grid={resident} block=32 cluster={cluster} shared=0 stream=0"
    ]
    limited = [grid(kernel, seen, sm_count=count) for count in (1, 23, 1000)]
    assert limited == [cluster, 23 // cluster * cluster, resident]
    assert grid(kernel, seen) == resident


def test_one_thread_s_sm_count_does_not_reach_another(monkeypatch):
    answers = []
    monkeypatch.setattr(CALL, "sm_count", 8)

    def ask():
        DRIVER.cuCtxSetCurrent(ctypes.c_void_p(PRIMARY))
        CALL.sm_count = 24
        answers.append(capped_ctas(0, 1))

    other = threading.Thread(target=ask)
    other.start()
    other.join()
    assert [capped_ctas(0, 1), *answers] == [8, 24]


def test_a_repeated_call_asks_python_nothing():
    kernel = tirlower.build(schedules.matmul(1024, 1024, 64, "float16", config="tile=64x64x64 persistent"))
    tensors, asked = [on_gpu(shape, "float16") for shape in [(1024, 64), (1024, 64), (1024, 1024)]], []
    DRIVER.cuCtxSetCurrent(ctypes.c_void_p(PRIMARY))
    kernel(*tensors)
    gc.collect()
    sys.setprofile(lambda frame, event, _: asked.append(frame.f_code.co_name) if event == "call" else None)
    kernel(*tensors)
    sys.setprofile(None)
    assert asked == ["__call__", "_run"]


def test_a_kernel_sees_tensors_through_views():
    kernel = tirlower.build(schedules.matmul(None, 128, 64, "float16", config="tile=64x64x64"))
    a, b, c = (on_gpu(shape, "float16", address=at << 12) for at, shape in enumerate([(6, 64), (128, 64), (6, 128)], 1))
    launch = viewing(kernel, [View.contiguous(6, 64), View((64, 128), (1, 64)).transposed(), None])
    stacked, turned = on_gpu((2, 3, 64), "float16"), on_gpu((64, 128), "float16", address=0x2000, strides=(1, 64))
    driver_calls(kernel, a, b, c)
    assert driver_calls(launch, stacked, turned, c) == driver_calls(kernel, a, b, c)
    with pytest.raises(tirlower.ArgumentError, match=r"Argument 1 .* is on the device cuda:1"):
        launch(stacked, on_gpu((64, 128), "float16", strides=(1, 64), device=1), c)


@pytest.mark.parametrize("sm_count", [0, -4, 2.5, "8"])
def test_a_bad_sm_count_is_refused(scale, sm_count):
    with pytest.raises(tirlower.ArgumentError, match="sm_count"):
        scale(on_gpu((5, 128)), 1.5, on_gpu((5, 128)), sm_count=sm_count)


def test_tvm_s_own_routes_size_the_grid_by_the_sm_count(tmp_path):
    # TVM's own route to NVRTC needs a system toolkit.
    tvm_ffi.register_global_func("tvm_callback_cuda_compile", lambda source: compile_cuda(source)[0], override=True)
    seen, func = on_gpu((256,), "int32"), kernels.count_ctas(8)
    module = tirlower.build(func).module
    assert grid(module["count_ctas"], seen) == 128
    assert "tirlower" not in module.inspect_source("ll")
    compiled = tvm.compile(func, tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}), tir_pipeline="tirlower")
    assert grid(compiled["count_ctas"], seen) == 128
    module.export_library(str(tmp_path / "module.so"))
    assert grid(tvm.runtime.load_module(str(tmp_path / "module.so"))["count_ctas"], seen) == 128


def test_scratch_is_allocated_and_freed_in_stream_order():
    kernel, x = tirlower.build(kernels.two_steps()), on_gpu((4096,))
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), 77):
        allocate, first, second, free = driver_calls(kernel, x, x, logged=2)
    assert (allocate, free) == ("allocate 16384 stream=77", "free 7f0000001000 stream=77")
    assert first.startswith("launch")
    assert second.startswith("launch")


def test_code_stays_loaded_for_graphs_that_outlive_their_kernel():
    def launch_and_forget():
        tirlower.build(kernels.scale("forgotten"))(on_gpu((5, 128)), 1.5, on_gpu((5, 128)))
        gc.collect()

    gc.collect()
    assert [call.split()[0] for call in driver_calls(launch_and_forget)] == ["launch"]


def test_another_gpu_architecture_is_named():
    with driver_with("load_status", 209), pytest.raises(tirlower.DeviceError, match="another architecture"):
        tirlower.build(kernels.scale("elsewhere"))(on_gpu((5, 128)), 1.5, on_gpu((5, 128)))


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("version", 12080, "driver is too old: it supports CUDA 12.8"),
        ("init_status", 2, "fails to start, with CUDA_ERROR_OUT_OF_MEMORY"),
        ("init_status", 100, "shows no GPU"),
        ("allocation_status", 2, "The GPU is out of memory"),
    ],
)
def test_what_stops_a_launch_is_named(setting, value, cause):
    with driver_with(setting, value), pytest.raises(tirlower.DeviceError, match=cause):
        tirlower.build(kernels.two_steps())(on_gpu((4096,)), on_gpu((4096,)))


def test_a_library_names_an_old_driver(scale, tmp_path):
    with driver_with("version", 12080), pytest.raises(RuntimeError, match="driver is too old"):
        as_library(scale, tmp_path).main(on_gpu((5, 128)), 1.5, on_gpu((5, 128)))


def test_a_call_runs_in_the_caller_s_context_if_it_can_and_leaves_it_current(route):
    function, now = route(tirlower.build(kernels.count_ctas(1))), ctypes.c_size_t()
    cases = [(GREEN, 0, GREEN), (PRIMARY, 0, PRIMARY), (GREEN, 1, PRIMARY + 1), (0, 0, PRIMARY), (GREEN, 0, GREEN)]
    for found, device, used in cases:
        DRIVER.cuCtxSetCurrent(ctypes.c_void_p(found))
        assert grid(function, on_gpu((256,), "int32", device=device)) == used // 100
        DRIVER.cuCtxGetCurrent(ctypes.byref(now))
        assert (ctypes.c_size_t.in_dll(DRIVER, "fake_launch_context").value, now.value) == (used, found)


def test_a_refused_call_frees_its_scratch(route):
    sch = schedules.matmul(None, 128, 512, "float16", config="tile=64x64x64 persistent=no band_axis=n split_k=2")
    with pytest.raises((tirlower.ArgumentError, RuntimeError)):  # its grid is too tall
        driver_calls(
            route(tirlower.build(sch)),
            *(on_gpu(shape, "float16") for shape in [(2**22, 512), (128, 512), (2**22, 128)]),
        )
    assert [call.split()[0] for call in LOG.value.decode().splitlines() if call[:3] != "map"] == ["allocate", "free"]


def test_stream_k_gets_counters_for_each_stream_and_each_graph(route):
    kernel = tirlower.build(schedules.matmul(128, 64, 512, "float16", config="tile=64x64x64 stream_k split_k=2"))
    function, tensors = route(kernel), [on_gpu(shape, "float16") for shape in [(128, 512), (64, 512), (128, 64)]]
    product = max(kernel.lowered.functions.values(), key=lambda func: len(func.params))
    (at,) = (at for at, param in enumerate(product.params) if param.name.startswith("arrivals"))

    def counters(stream, capture=0):
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), stream), driver_with("capture", capture):
            calls = driver_calls(function, *tensors, logged=at + 1)
        assert f"memset stream={stream}" not in calls
        (launch,) = (call for call in calls if call.startswith("launch"))  # nothing clears them
        return launch.removesuffix(" overlaps").split()[-1]

    assert counters(77) == counters(77)
    assert len({counters(77), counters(78), counters(77, capture=1), counters(77, capture=2), counters(78, 2)}) == 5


def test_shared_memory_grows_from_call_to_call(route):
    function = route(tirlower.build(sized_at_launch))
    for length in (100, 20_000, 8_000, 25_000, 20_000):
        (launch,) = driver_calls(function, on_gpu((length,)), on_gpu((length,)))
        assert 8 * length <= int(launch.split("shared=")[1].split()[0]) < 8 * length + 256


@pytest.mark.parametrize(
    ("func", "arguments", "logged"),
    [
        (kernels.scale(), (on_gpu((5, 128)), 1.5, on_gpu((5, 128), address=0x2000)), 4),
        (kernels.reverse(), (on_gpu((128,)), on_gpu((128,))), 2),
        (kernels.two_steps(), (on_gpu((4096,)), on_gpu((4096,))), 2),
        (kernels.count_ctas(4), (on_gpu((256,), "int32"),), 2),
        (kernels.prefetch_map(), (on_gpu((24, 64), "float16"), on_gpu((1,), "int32")), 3),
    ],
    ids=lambda value: str(value.attrs["global_symbol"]) if hasattr(value, "attrs") else "",
)
def test_exports_make_the_same_driver_calls_as_the_kernel(func, arguments, logged, tmp_path):
    kernel = tirlower.build(func)
    kernel.export(tmp_path / "exported")
    calls = []
    for function in (kernel, tirlower.load(tmp_path / "exported"), as_library(kernel, tmp_path).main):
        driver_calls(function, *arguments)
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), 77):
            calls.append(driver_calls(function, *arguments, logged=logged))
    assert calls[0]
    assert calls[0] == calls[1] == calls[2]


@pytest.mark.parametrize(("k", "config", "copies"), [(512, "split_k=2", 1), (100, "repack split_k=1", 2)])
@pytest.mark.filterwarnings("ignore:.*scratch memory")
def test_a_product_with_scratch_takes_every_route(k, config, copies, tmp_path):
    kernel = tirlower.build(schedules.matmul(None, 64, k, "float16", config=f"tile=64x64x64 {config}"))
    kernel.export(tmp_path / "exported")
    tensors = [on_gpu(shape, "float16") for shape in [(70, k), (64, k), (70, 64)]]
    routes = (kernel, tirlower.load(tmp_path / "exported"), as_library(kernel, tmp_path).main, kernel.module["main"])
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), 77):
        ours, loaded, library, portable = (driver_calls(route, *tensors) for route in routes)

    def only(word, calls):
        return [call for call in calls if call.startswith(word)]

    assert ours == loaded == library
    assert len(only("allocate", ours)) == len(only("free", ours)) == copies
    assert all("stream=77" in call for call in ours if not call.startswith("map"))
    assert ours[-1].startswith("free")
    assert len(only("launch", ours)) == copies + 1
    assert all(call.endswith("overlaps") for call in only("launch", ours))
    assert only("launch", portable) == only("launch", ours)


def test_the_host_s_own_scalars_are_not_on_the_gpu(tmp_path):
    @T.prim_func(s_tir=True)
    def main(rows: T.int32, Y: T.Buffer((32,), "int32")):
        count = T.alloc_buffer((1,), "int32", scope="local")
        count[0] = 0
        while count[0] * count[0] < rows:
            count[0] += 1
        if count[0] == 3:
            tx = T.launch_thread("threadIdx.x", 32)
            Y[tx] = tx

    kernel, y = tirlower.build(main), on_gpu((32,), "int32")
    for function in (kernel, as_library(kernel, tmp_path).main, kernel.module["main"]):
        assert [len(driver_calls(function, rows, y)) for rows in (4, 5, 9, 10)] == [0, 1, 1, 0]


def test_a_library_takes_an_sm_count_and_checks_its_arguments(tmp_path):
    library, seen = as_library(tirlower.build(kernels.count_ctas(4)), tmp_path), on_gpu((256,), "int32")
    library.set_sm_count(23)
    assert grid(library.count_ctas, seen) == 20
    library.set_sm_count(0)
    assert grid(library.count_ctas, seen) == 116
    with pytest.raises(ValueError, match="alignment of 4 bytes"):
        library.count_ctas(on_gpu((256,), "int32", address=0x1002))
