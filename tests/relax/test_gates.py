import numpy as np
import pytest
from tvm.relax import op

import tirlower.relax
from tests.relax.models import function_of
from tirlower.relax import compiler
from tirlower.target import DEFAULT_TARGET, parse_target

SHAPES = [(9, 32), (32, 32), (32, 32)]


def gated(x, w, v):
    return op.multiply(op.linear(x, v), op.nn.relu(op.linear(x, w)))


def test_two_weights_of_a_gated_unit_share_a_kernel():
    model = tirlower.relax.build(function_of(gated, SHAPES, "float16"), strict=True)
    x, w, v = (np.random.default_rng(at).integers(-1, 2, shape).astype("float16") for at, shape in enumerate(SHAPES))
    np.testing.assert_array_equal(model.simulate(x, w, v), np.maximum(x @ w.T, 0) * (x @ v.T))
    (kernel,) = model.kernels.values()
    assert len(kernel.arenas) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, v: op.add(op.linear(op.nn.relu(op.linear(x, w)), v), x),
        lambda x, w, v: op.multiply(op.nn.relu(op.linear(x, w)), op.linear(op.linear(x, w), v)),
    ],
    ids=["one after the other", "of other operands"],
)
def test_other_products_stay_apart(function):
    with parse_target(DEFAULT_TARGET) as target:
        graph = compiler._graph_passes(target)(function_of(function, SHAPES, "float16"))
    assert max(var.name_hint.count("matmul") for var in graph.functions) == 1
