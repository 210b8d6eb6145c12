"""What a function assumes of its arguments' contents. A GPU call cannot afford to look; a simulation can."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tirlower.errors import SimulationError

_ALIGNED_GROUPS = "tirlower.aligned_groups"


def aligned_groups(position: int, name: str, alignment: int) -> dict[str, Any]:
    """PrimFunc attributes: the argument at `position` gives each row a group, and groups start on aligned rows."""
    return {_ALIGNED_GROUPS: [position, name, alignment]}


def check_preconditions(func: tirx.PrimFunc, arguments: Sequence[Any]) -> None:
    if _ALIGNED_GROUPS not in func.attrs:
        return
    position, name, alignment = func.attrs[_ALIGNED_GROUPS]
    if complaint := misalignment(np.asarray(arguments[int(position)]).ravel(), str(name), int(alignment)):
        raise SimulationError(complaint)


def misalignment(groups: np.ndarray, name: str, alignment: int) -> str | None:
    """Except at an aligned row, a real row must follow a row of its own group. Negative entries are padding."""
    unaligned = np.arange(len(groups)) % alignment != 0
    wrong = np.flatnonzero((groups >= 0) & (groups != np.roll(groups, 1)) & unaligned)
    if not len(wrong):
        return None
    return (
        f"Group {groups[wrong[0]]} is misaligned in {name}: it starts at row {wrong[0]}, which is no multiple of "
        f"{alignment}, so its rows would be skipped or get another group's weights. Pad with -1, or use mode='offsets'."
    )
