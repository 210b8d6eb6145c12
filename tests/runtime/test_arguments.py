import numpy as np
import pytest
import tvm

import tirlower
from tirlower.runtime.arguments import check_arguments
from tirlower.runtime.signature import Parameter, Signature

SIGNATURE = Signature(
    "f",
    (
        Parameter("A", "float32", ("M", 8)),
        Parameter("count", "int32"),
        Parameter("C", "float32", ("M", 8), ("pitch", 1)),
    ),
)
A = np.zeros((4, 8), "float32")


@pytest.mark.parametrize(
    "arguments",
    [
        (A, 1, A),
        (A, np.int64(1), np.zeros((4, 20), "float32")[:, :8]),
        (tvm.runtime.tensor(A), 1, A),
        (np.zeros((1, 20), "float32")[:, :8], 1, A[:1]),
        (np.zeros((8, 0), "float32").T, 1, A[:0]),
    ],
    ids=["plain", "padded rows", "tvm", "one row", "no rows"],
)
def test_arguments_that_fit_pass(arguments):
    check_arguments(SIGNATURE, arguments, on_gpu=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((A, 1), r"f\(A: float32\[M, 8\], count: int32, C: float32\[M, 8\]\) takes 3 arguments, but got 2"),
        ((A.astype("float64"), 1, A), r"Argument 0 \(A\) has dtype float64, but must have float32\. Convert"),
        ((A[0], 1, A), "must have 2 dimensions"),
        ((A[:, :4], 1, A), "dimension 1 must be 8"),
        ((A, 1, A[:3]), r"Argument 2 \(C\) has shape \(3, 8\), but dimension 0 must be M = 4, as in A"),
        ((np.zeros((8, 4), "float32").T, 1, A), r"strides \(1, 4\), but stride 0 must be 8"),
        ((A, 1, np.zeros((4, 16), "float32")[:, ::2]), "stride 1 must be 1"),
        ((A, 1.5, A), "must be an integer"),
        ((A, 2**31, A), "does not fit int32"),
        ((A.tolist(), 1, A), "is a list, but must be a tensor"),
    ],
)
def test_the_first_misfit_is_named(arguments, message):
    with pytest.raises(tirlower.ArgumentError, match=message):
        check_arguments(SIGNATURE, arguments, on_gpu=False)


def test_a_signature_survives_as_json():
    assert Signature.from_json(SIGNATURE.to_json()) == SIGNATURE
