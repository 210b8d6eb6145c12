import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.op import matmul, permute_dims

from tests.relax.models import function_of
from tirlower.ir.nodes import callee, find
from tirlower.relax.transposes import fold_transposes


def swap(x):
    return permute_dims(x, [0, -1, -2])


def shared(x, w):
    transposed = permute_dims(w)
    return matmul(x, transposed) + relax.op.sum(transposed, 0)


CASES = {
    "weights": (lambda x, w: matmul(x, permute_dims(w)), [(2, 3, 4), (5, 4)], 0),
    "both": (lambda x, w: matmul(permute_dims(x), permute_dims(w)), [(4, 3), (5, 4)], 0),
    "twice": (lambda x, w: matmul(x, permute_dims(permute_dims(w))), [(3, 4), (4, 5)], 0),
    "broadcast": (lambda x, w: matmul(x, swap(w)), [(2, 1, 3, 4), (6, 5, 4)], 0),
    "broadcast weights": (lambda x, w: matmul(swap(x), w), [(1, 4, 3), (2, 6, 4, 5)], 0),
    "one tensor": (lambda x: matmul(x, permute_dims(x)), [(3, 4)], 0),
    "used elsewhere": (shared, [(3, 4), (5, 4)], 1),
    "other axes": (lambda x, w: matmul(x, permute_dims(w)), [(2, 3, 4), (5, 4, 2)], 1),
    "a vector": (lambda x, w: matmul(x, permute_dims(w)), [(4,), (5, 4)], 0),
    "by a vector": (lambda w, x: matmul(permute_dims(w), x), [(2, 4), (2,)], 0),
}


def run(mod, arrays):
    machine = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    return machine["main"](*map(tvm.runtime.tensor, arrays)).numpy()


@pytest.mark.parametrize("compute, shapes, transposes_left", CASES.values(), ids=CASES)
def test_the_result_is_the_same(compute, shapes, transposes_left):
    mod = function_of(compute, shapes, "int32")
    folded = fold_transposes(mod.clone())
    assert [callee(call) for call in find(folded["main"].body, tvm.ir.Call)].count(
        "relax.permute_dims"
    ) == transposes_left
    arrays = [np.random.default_rng(0).integers(-9, 9, shape, "int32") for shape in shapes]
    np.testing.assert_array_equal(run(folded, arrays), run(mod, arrays), strict=True)
