"""What every operator of the layer takes, and the checks of it. They also run on fake tensors."""

from typing import Any

import torch
from torch import Tensor

from tirlower.errors import ArgumentError
from tirlower.schedules.planner.problem import SCALE_BLOCK
from tirlower.torch.operators import FP8, HALF_TYPES, blocks, check_shape

INPUTS = "Tensor x, Tensor gate_up, Tensor down, Tensor expert_ids, Tensor weights"


def is_empty(*tensors: Tensor) -> bool:
    return not all(each.numel() for each in tensors)


def check(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, scales: tuple[Any, ...] = ()) -> None:
    if x.dtype not in HALF_TYPES or not gate_up.dtype == down.dtype == (FP8 if scales else x.dtype):
        raise ArgumentError(
            f"x, gate_up and down are {x.dtype}, {gate_up.dtype} and {down.dtype}. Make all bfloat16 or all float16, "
            f"or give a 16-bit x with weights of {FP8} and their scales."
        )
    if x.ndim != 2 or down.ndim != 3 or ids.ndim != 2:
        raise ArgumentError(
            f"x, down and expert_ids have shapes {tuple(x.shape)}, {tuple(down.shape)} and {tuple(ids.shape)}, but "
            "must be [tokens, hidden], [experts, hidden, intermediate] and [tokens, top k]."
        )
    (count, _, inner), hidden = down.shape, x.shape[1]
    check_shape("down", down.shape, (count, hidden, inner), "[experts, the width of x, intermediate]")
    check_shape("gate_up", gate_up.shape, (count, 2 * inner, hidden), "each expert's gate rows, and then its up rows")
    check_shape("expert_ids", ids.shape, (x.shape[0], ids.shape[1]), "a row for each token")
    check_shape("weights", weights.shape, ids.shape, "one for each of expert_ids")
    if ids.dtype not in (torch.int32, torch.int64) or weights.dtype not in (*HALF_TYPES, torch.float32):
        raise ArgumentError(
            f"expert_ids is {ids.dtype} and weights is {weights.dtype}. The first must be int32 or int64, and the "
            "second float32, bfloat16 or float16."
        )
    if scales and inner % SCALE_BLOCK:
        raise ArgumentError(f"In FP8 the intermediate size must be a multiple of {SCALE_BLOCK}, and it is {inner}.")
    for name, given, values in zip(("gate_up_scales", "down_scales"), scales, (gate_up, down), strict=False):
        if given is None or given.dtype != torch.float32:
            raise ArgumentError(f"With weights of {FP8}, {name} must be a float32 tensor.")
        check_shape(name, given.shape, (count, *map(blocks, values.shape[1:])), "one scale for each 128 x 128 block")
