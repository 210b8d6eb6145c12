import numpy as np
import pytest

from tirlower.cli.arrays import mismatch


@pytest.mark.parametrize(
    ("got", "want", "dtype", "agrees"),
    [
        ([1, 2.001], [1, 2], "float32", True),
        ([1, 2.02], [1, 2], "float32", False),
        ([1, 2.02], [1, 2], "float16", True),
        ([0, 0], [1e-6, 2e-6], "float32", False),
        ([1, np.nan], [1, 2], "float32", False),
        ([1, 99], [1, np.nan], "float32", True),
        ([1, -np.inf], [1, -np.inf], "float32", True),
        ([2**40], [2**40 + 1], "int64", False),
    ],
)
def test_mismatch(got, want, dtype, agrees):
    assert (mismatch([np.array(got, dtype)], [np.array(want)], None) is None) == agrees
