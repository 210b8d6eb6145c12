import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import tirlower.relax
from tests.relax.models import function_of
from tirlower.relax.splits import separate_splits


@pytest.mark.parametrize(("rows", "kernels", "products"), [(9, 1, 1), (1, 2, 0)], ids=["wgmma", "GEMV"])
def test_a_gated_unit_is_its_products_and_no_more(rows, kernels, products):
    def gated(x, w, bias):
        parts = op.split(op.linear(x, w, bias), 2, -1)
        return op.multiply(op.nn.relu(parts[0]), parts[1])

    shapes = [(rows, 32), (48, 32), (48,)]
    model = tirlower.relax.build(function_of(gated, shapes, "float16"), strict=True)
    x, w, bias = (np.random.default_rng(0).integers(-1, 2, shape).astype("float16") for shape in shapes)
    gate, up = np.split(x @ w.T + bias, 2, -1)
    np.testing.assert_array_equal(model.simulate(x, w, bias), np.maximum(gate, 0) * up)
    assert (len(model.kernels), sum("wgmma" in kernel.source for kernel in model.kernels.values())) == (
        kernels,
        products,
    )


@pytest.mark.parametrize(
    "rest",
    [
        lambda y: op.split(y, 2, 0)[1],
        lambda y: op.split(y, [4], -1)[1],
        lambda y: op.add(op.split(y, 2, -1)[1], op.sum(y)),
    ],
    ids=["by rows", "where TMA cannot start", "used whole too"],
)
def test_other_splits_stay(rest):
    def function(x, w):
        return rest(relax.BlockBuilder.current().emit(op.linear(x, w)))

    assert "R.split" in separate_splits(function_of(function, [(16, 32), (48, 32)], "float16")).script()
