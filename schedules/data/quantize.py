"""Quantise to FP8 e4m3 with the scales that the kernels take. NumPy arrays and torch tensors both serve."""

from typing import Any

import ml_dtypes
import numpy as np

from tirlower.errors import TirlowerError
from tirlower.schedules.data.arrays import array_module, as_type, zeros
from tirlower.schedules.planner.problem import SCALE_BLOCK

LARGEST = float(ml_dtypes.finfo(ml_dtypes.float8_e4m3fn).max)
SMALLEST_SCALE = float(np.finfo(np.float32).tiny)  # a block of zeros must not divide by zero


def quantize_rows(x: Any) -> tuple[Any, Any]:
    """Activations [..., M, K] -> e4m3 values and float32 scales [..., M, ceil(K / 128)]."""
    return _quantize(x, 1)


def quantize_blocks(x: Any) -> tuple[Any, Any]:
    """Weights [..., N, K] -> e4m3 values and float32 scales [..., ceil(N / 128), ceil(K / 128)]."""
    return _quantize(x, SCALE_BLOCK)


def quantize_tensor(x: Any) -> tuple[Any, Any]:
    """Any tensor -> e4m3 values and one float32 scale, of shape [1]."""
    x = as_type(x, "float32")
    scale = _scale(abs(x).max().reshape(1)) if all(x.shape) else zeros(x, (1,)) + 1
    return _round(x / scale), scale


def dequantize(values: Any, scales: Any) -> Any:
    """The float32 tensor that the result of any of the functions above stands for. A scale for each row serves too."""
    values = as_type(values, "float32")
    if tuple(scales.shape) in ((), (1,)):
        return values * scales
    if tuple(scales.shape) == tuple(values.shape[:-1]):
        return values * scales[..., None]
    for height in (1, SCALE_BLOCK) if values.ndim >= 2 else ():
        blocks = _blocks(values, height)
        if tuple(scales.shape) == (*blocks.shape[:-3], blocks.shape[-2]):
            return _unblocked(blocks * scales[..., :, None, :, None], values)
    raise TirlowerError(
        f"Scales of shape {tuple(scales.shape)} do not fit values of shape {tuple(values.shape)}. "
        "Pass the pair that quantize_rows, quantize_blocks or quantize_tensor returned."
    )


def _quantize(x: Any, height: int) -> tuple[Any, Any]:
    x = as_type(x, "float32")
    if x.ndim < 2:
        raise TirlowerError(f"Block scales need a matrix, and the shape is {tuple(x.shape)}. Add a leading axis.")
    blocks = _blocks(x, height)
    scales = _scale(array_module(x).amax(abs(blocks), (-3, -1)))
    return _round(_unblocked(blocks / scales[..., :, None, :, None], x)), scales


def _scale(largest: Any) -> Any:
    return (largest / LARGEST).clip(min=SMALLEST_SCALE)


def _round(x: Any) -> Any:
    return as_type(x.clip(-LARGEST, LARGEST), "float8_e4m3fn")


def _blocks(x: Any, height: int) -> Any:
    """[..., rows, columns] -> [..., row blocks, height, column blocks, 128], padded with zeros."""
    *lead, rows, columns = x.shape
    down, across = -(-rows // height), -(-columns // SCALE_BLOCK)
    whole = zeros(x, (*lead, down * height, across * SCALE_BLOCK))
    whole[..., :rows, :columns] = x
    return whole.reshape(*lead, down, height, across, SCALE_BLOCK)


def _unblocked(blocks: Any, like: Any) -> Any:
    *lead, down, height, across, width = blocks.shape
    return blocks.reshape(*lead, down * height, across * width)[..., : like.shape[-2], : like.shape[-1]]
