import functools

import numpy as np
import pytest

import tirlower
from tests.passes.tiles.helpers import lowered, remarks
from tests.schedules.attention_cases import CASES, Case
from tirlower import schedules
from tirlower.simulator import simulate
from tirlower.testing import assert_every_sync_needed

SMALL = Case(64, [(1, 390, 390)], {"causal": True, "tile": (128, 128)}, heads=1)


@pytest.mark.parametrize("name", CASES)
def test_right_and_clean_with_several_tiles_for_each_cta(name):
    mod = lowered(CASES[name].schedule())
    assert remarks(mod) == ""
    CASES[name].check(functools.partial(simulate, mod, sm_count=2))


def test_right_without_any_one_optimising_pass():
    pipeline, steps = tirlower.default_pipeline(), tirlower.trace(SMALL.schedule()).steps
    names = [step.name for step in steps[1:] if step.changed and pipeline[step.name].optional]
    names = [name for name in names if ".stock" not in type(pipeline[name]).__module__]
    assert len(names) > 10
    for name in names:
        SMALL.check(functools.partial(simulate, lowered(SMALL.schedule(), pipeline=pipeline.without(name)), sm_count=2))


def test_the_widest_tile_neither_spills_nor_serialises_and_its_output_takes_the_queries_bytes():
    kernel = tirlower.build(CASES["wide"].schedule(), strict=True)
    assert " 0 bytes spill stores" in kernel.compiler_log
    assert kernel.shared_memory.nbytes < (128 + 4 * 80) * 256 * 2 + 1024


def test_every_wait_fence_and_barrier_is_needed():
    # These lengths put trips in the masked loop too, and leave some tiles with no keys.
    q, k = (np.random.default_rng(0).normal(size=(1, n, 1, 64)).astype("float16") for n in (700, 330))
    assert assert_every_sync_needed(lowered(SMALL.schedule()), q, k, k, np.empty_like(q), sm_count=1) > 20


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((4, 72), {}, "head_dim=72"),
        ((4, 64), {"kv_heads": 3}, "multiple of kv_heads"),
        ((4, 64, "float32"), {}, "dtype"),
        ((4, 64), {"window": 0}, "window"),
        ((4, 64), {"scale": float("nan")}, "scale"),
    ],
)
def test_what_is_not_supported_is_named(arguments, options, cause):
    with pytest.raises(tirlower.ScheduleError, match=cause):
        schedules.attention(*arguments, **options)
