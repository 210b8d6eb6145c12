"""The whole lowering, from top to bottom."""

import functools

from tirlower import passes
from tirlower.driver.pipeline import Pipeline
from tirlower.passes import stock


@functools.cache
def default_pipeline() -> Pipeline:
    """Takes any CUDA schedule to race-free kernels. In one without tile annotations, the tile passes do nothing."""
    steps = [
        # Blocks become loops.
        *stock.front_passes(),
        # Tiles: each operation is on a whole tile, and belongs to the whole CTA.
        # Threads: memory is placed first, and only then synchronised.
        *stock.middle_passes(),
        passes.RecordSignature(),
        passes.HoistResidentCtas(),
        passes.SplitHostDevice(),
        # PTX and the packed API.
        passes.SkipEmptyLaunches(),
        *stock.back_passes(),
    ]
    return Pipeline._vouched_for(steps)
