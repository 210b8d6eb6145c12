"""Data lands where the PTX ISA says that it does."""

import numpy as np
import pytest
from tvm.script import tirx as T

from tests.simulator.kernels import tiles
from tests.simulator.support import BF16, run
from tirlower.errors import SimulationError


@pytest.mark.parametrize("span", tiles.SPANS)
@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True)])
def test_wgmma_follows_its_descriptors(span, transposed):
    kernel, arrays, expected = tiles.one_product(128, span=span, transposed=transposed)
    run(kernel, *arrays)
    np.testing.assert_array_equal(arrays[-1], expected)


@pytest.mark.parametrize(("n", "dtype"), [(8, "float16"), (24, "float8_e4m3fn"), (200, "bfloat16"), (256, "float16")])
def test_wgmma_widths_and_types(n, dtype):
    kernel, arrays, expected = tiles.one_product(n, dtype)
    run(kernel, *arrays)
    np.testing.assert_array_equal(arrays[-1], expected)


def test_swapped_descriptor_offsets_are_noticed():
    kernel, arrays, _ = tiles.one_product(128, transposed=(False, True), swap_offsets=True)
    with pytest.raises(SimulationError, match=r"descriptor .* is out of bounds"):
        run(kernel, *arrays)


@pytest.mark.parametrize("rank", range(1, 6))
def test_tma_fills_with_zeros_and_clips(rank):
    shape, box, corner = [12, 3, 3, 2, 2][:rank], [8, 2, 2, 1, 2][:rank], [8, 2, 0, 1, 1][:rank]
    kernel, (source, target, dump) = tiles.copy_box(shape, box, corner)
    run(kernel, source, target, dump)
    window = tuple(slice(start, start + side) for start, side in zip(corner[::-1], box[::-1], strict=True))
    np.testing.assert_array_equal(dump, np.pad(source, (0, 8))[window].ravel())
    expected = np.zeros_like(source)
    expected[window] = source[window]
    np.testing.assert_array_equal(target, expected)


def test_a_tma_store_clips_rows_to_whole_16_bytes():
    kernel, (source, target, dump) = tiles.copy_box([12, 2], [12, 2], [0, 0], edge=5)
    run(kernel, source, target, dump)
    np.testing.assert_array_equal(target, source * (np.arange(12) < 8))
    kernel, arrays = tiles.copy_box([5], [8], [0])
    with pytest.raises(SimulationError, match="writes 12 bytes past the 20 of each row of Y"):
        run(kernel, *arrays)


@pytest.mark.parametrize(
    ("span", "first_chunks"), [(32, [0, 0, 0, 0, 1, 1, 1, 1]), (64, [0, 0, 1, 1, 2, 2, 3, 3]), (128, list(range(8)))]
)
def test_tma_swizzles(span, first_chunks):
    kernel, (source, target, dump) = tiles.copy_box([span // 4, 8], [span // 4, 8], [0, 0], span)
    run(kernel, source, target, dump)
    assert ((dump.reshape(8, -1)[:, 0] - source[:, 0]) // 4).tolist() == first_chunks
    np.testing.assert_array_equal(target, source)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("load_transposed", [False, True])
def test_ldmatrix_and_stmatrix(count, load_transposed):
    kernel, (source, held, stored) = tiles.move_matrices(count, load_transposed, not load_transposed)
    run(kernel, source, held, stored)
    matrices = source.reshape(4, 8, 8)[:count]
    loaded = matrices.swapaxes(1, 2) if load_transposed else matrices
    np.testing.assert_array_equal(held.view("uint16").ravel(), loaded.ravel())
    np.testing.assert_array_equal(stored[: 64 * count], matrices.swapaxes(1, 2).ravel())


def test_mma():
    kernel, arrays, expected = tiles.warp_product()
    run(kernel, *arrays)
    np.testing.assert_array_equal(arrays[-1], expected)


def test_the_mma_intrinsics_of_tvms_schedules():
    form = "m16n8k16", "row", "col", "fp16", "fp16", "fp32"

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((256,), "float16"), B: T.Buffer((256,), "float16"), C: T.Buffer((256,), "float32")):
        _ = T.launch_thread("blockIdx.x", 1)
        staged = T.alloc_buffer((512,), "float16", scope="shared")
        c = T.alloc_buffer((256,), "float32", scope="warp")
        a = T.alloc_buffer((256,), "float16", scope="warp")
        b = T.alloc_buffer((256,), "float16", scope="warp")
        tx = T.launch_thread("threadIdx.x", 32)
        for i in range(8):
            staged[i * 32 + tx] = A[i * 32 + tx]
            staged[i * 32 + tx + 256] = B[i * 32 + tx]
        T.cuda.warp_sync()
        row: T.let[T.int32] = tx % 16 * 16 + tx // 16 * 8
        T.cuda.mma_fill_legacy(8, c.data, 0, dtype="float32")
        T.ptx_legacy.ldmatrix(False, 4, ".b16", a.data, tx * 8, staged.data, row, dtype="float16")
        T.ptx_legacy.ldmatrix(True, 4, ".b16", b.data, tx * 8, staged.data, row + 256, dtype="float16")
        T.ptx_legacy.mma(*form, a.data, tx * 8, b.data, tx * 8, c.data, tx * 8, False, dtype="float32")
        T.ptx_legacy.mma(*form, a.data, tx * 8, b.data, tx * 8 + 4, c.data, tx * 8 + 4, False, dtype="float32")
        T.cuda.mma_store_legacy(16, 16, C.data, c.data, 0, 16, dtype="float32")

    left, right = np.random.default_rng(0).integers(-3, 4, (2, 16, 16)).astype("float16")
    product = np.zeros(256, "float32")
    run(main, left.ravel(), right.ravel(), product)
    np.testing.assert_array_equal(product, (left @ right).ravel())


def test_warp_operations():
    kernel, (x, results) = tiles.warp_operations()
    run(kernel, x, results)
    for thread, value in enumerate(x.tolist()):
        lane, warp = thread % 32, x[thread // 32 * 32 :][:32].tolist()
        upwards = [bit for bit in range(4, 32) if value >> bit & 1] + [0xFFFFFFFF] * 2
        downwards = [bit for bit in range(20, -1, -1) if value >> bit & 1] + [0xFFFFFFFF] * 3
        assert results[:, thread].tolist() == [
            sum((other % 3 == 0) << bit for bit, other in enumerate(warp)),
            value.bit_count(),
            32 - value.bit_length(),
            upwards[1],
            downwards[2],
            warp[lane // 8 * 8 + 3],
            warp[lane - 2] if lane % 16 >= 2 else value,
            warp[lane + 5] if lane < 27 else value,
            warp[lane ^ 1],
            lane == 0,
            np.array([1, np.float32(value)], BF16).view("uint32").item(),
            np.array([value % 5000, -2], "float16").view("uint32").item(),
        ]
