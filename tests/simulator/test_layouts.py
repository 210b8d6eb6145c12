"""Data lands where the PTX ISA says that it does."""

import numpy as np
import pytest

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
