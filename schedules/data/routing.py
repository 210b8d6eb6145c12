"""Lay routed tokens out for `grouped_gemm`, and check an index that was made elsewhere.

Both read the routing on the host, so with tensors on the GPU they wait for it. The kernels themselves never do.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tirlower.errors import TirlowerError
from tirlower.ir.preconditions import misalignment
from tirlower.schedules.config import choice_of, whole_number
from tirlower.schedules.data.arrays import beside, to_numpy, zeros
from tirlower.schedules.grouped import MODES
from tirlower.schedules.planner.problem import GROUP_ALIGNMENT


@dataclass(frozen=True, eq=False)
class PackedTokens:
    rows: Any  # the kernel's `a`, with zeros as padding
    index: Any  # the kernel's `index`
    positions: Any  # for each entry of `experts`, its row, counting through all groups

    def unpack(self, out: Any) -> Any:
        """The rows of a kernel's output in the order of `experts`: [tokens, N], or [tokens, top_k, N]."""
        return out.reshape(-1, out.shape[-1])[self.positions]


def pack_tokens(
    tokens: Any, experts: Any, groups: int, *, mode: str = "contiguous", capacity: int | None = None
) -> PackedTokens:
    """Sort tokens[T, K] by experts[T] or experts[T, top_k], copying a token once for each of its experts.

    `capacity` fixes the number of rows (for each group, in masked mode), as a CUDA graph needs.
    """
    mode, groups = choice_of(mode, MODES, "mode"), whole_number(groups, "groups", least=1)
    choices = _integers(experts, "experts")
    if len(tokens.shape) != 2 or choices.ndim not in (1, 2) or len(choices) != len(tokens):
        raise TirlowerError(
            f"tokens has shape {tuple(tokens.shape)} and experts {choices.shape}. "
            "They must be [T, K], and [T] or [T, top_k]."
        )
    flat = choices.ravel()
    _require((flat >= 0) & (flat < groups), flat, "experts", f"is not one of the {groups} groups")
    counts = np.bincount(flat, minlength=groups)
    spans = -(-counts // GROUP_ALIGNMENT) * GROUP_ALIGNMENT if mode == "contiguous" else counts
    needed = int(spans.max() if mode == "masked" else spans.sum())
    capacity = needed if capacity is None else whole_number(capacity, "capacity")
    if capacity < needed:
        raise TirlowerError(f"This routing needs {needed} rows, and capacity is {capacity}. Raise the capacity.")

    starts = np.arange(groups) * capacity if mode == "masked" else np.cumsum(spans) - spans
    order = np.argsort(flat, kind="stable")
    positions = np.empty_like(flat)
    positions[order] = np.arange(len(flat)) + (starts - np.cumsum(counts) + counts)[flat[order]]
    if mode == "contiguous":
        index = np.full(capacity, -1)
        index[positions] = flat
    else:
        index = counts if mode == "masked" else np.cumsum(counts)

    lead, width = (groups, capacity) if mode == "masked" else (capacity,), tokens.shape[1]
    rows = zeros(tokens, (int(np.prod(lead)), width))
    places = beside(tokens, positions.reshape(choices.shape))
    rows[places] = tokens if choices.ndim == 1 else tokens[:, None]
    return PackedTokens(rows.reshape(*lead, width), beside(tokens, index.astype(np.int32)), places)


def validate_routing(index: Any, groups: int, *, mode: str = "contiguous", rows: int | None = None) -> None:
    """Raise a TirlowerError that names the first entry of `index` that `grouped_gemm` would not honour.

    `rows` is M: the capacity of a group in masked mode, and otherwise all the rows of `a`.
    """
    mode, groups = choice_of(mode, MODES, "mode"), whole_number(groups, "groups", least=1)
    name = {"contiguous": "m_indices", "masked": "masked_m", "offsets": "offsets"}[mode]
    values = _integers(index, name)
    length = groups if mode != "contiguous" else values.size if rows is None else rows
    if values.shape != (length,):
        raise TirlowerError(f"{name} has shape {values.shape}, and must have shape ({length},).")
    if mode == "contiguous":
        _require((values >= -1) & (values < groups), values, name, f"is neither -1 nor one of the {groups} groups")
        if complaint := misalignment(values, name, GROUP_ALIGNMENT):
            raise TirlowerError(complaint)
        return
    _require(values >= 0, values, name, "is negative")
    if rows is not None:
        _require(values <= rows, values, name, f"is more than the {rows} rows that there are")
    if mode == "offsets":
        _require(np.diff(values, prepend=0) >= 0, values, name, "is before the end of the previous group")


def _integers(array: Any, name: str) -> np.ndarray:
    values = to_numpy(array)
    if values.size and values.dtype.kind not in "iu":
        raise TirlowerError(f"{name} must hold integers, and holds {values.dtype}.")
    return values.astype(np.int64)


def _require(holds: np.ndarray, values: np.ndarray, name: str, otherwise: str) -> None:
    if len(wrong := np.flatnonzero(~holds)):
        raise TirlowerError(f"{name}[{wrong[0]}] = {values[wrong[0]]} {otherwise}.")
