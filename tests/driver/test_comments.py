import numpy as np
import pytest
import tvm
from tvm import tirx
from tvm.script import tirx as T
from tvm_ffi import structural_map

import tirlower
from tests.driver import kernels
from tirlower import schedules
from tirlower.ir.syncs import SOURCE


def renamed(func, names):
    fresh = {}

    def rename(var):
        return fresh.setdefault(var, tirx.Var(names[var.name], var.ty)) if var.name in names else var

    return structural_map(func, (tirx.Var, rename))


def test_each_sync_of_a_matmul_is_a_comment_in_its_cuda():
    kernel = tirlower.build(schedules.matmul(256, 256, 256))
    assert {"barrier", "proxy_fence", "store_wait", "channel_wait"} <= {sync.kind for sync in kernel.syncs}
    for sync in kernel.syncs:
        assert sync.inserted_by != SOURCE
        assert f"// {sync.kind}: {sync.reason} [{sync.inserted_by}]\n" in kernel.source
    assert "tirlower_reason" not in kernel.source


def test_a_barrier_that_the_user_wrote_is_listed_too():
    @T.prim_func(s_tir=True)
    def by_hand(X: T.Buffer((128,), "float32"), Y: T.Buffer((128,), "float32")):
        for tx in T.thread_binding(128, "threadIdx.x"):
            tile = T.alloc_buffer((128,), "float32", scope="shared")
            tile[tx] = X[tx]
            T.tvm_storage_sync("shared")
            Y[tx] = tile[127 - tx]

    kernel = tirlower.build(by_hand)
    assert [(sync.kind, sync.inserted_by) for sync in kernel.syncs] == [("barrier", SOURCE)]
    assert kernel.source.count("__syncthreads();") == 1


@pytest.mark.parametrize(
    "name", ["a\n#error injected", "a */ b /*", "ends\\", "x[0]", "2nd", "class", "threadIdx", "tuile é\r", "a\0b"]
)
def test_any_name_stays_text(name):
    func = renamed(kernels.reverse(), {"tile": name, "X": name})
    kernel = tirlower.build(func)
    assert name in kernel.syncs[0].reason
    lines = [line.strip() for line in kernel.source.splitlines()]
    comment = lines[lines.index("__syncthreads();") - 1]
    assert comment.startswith("// barrier: ")
    assert comment.endswith("[ThreadSync]")
    assert "*/" not in comment


@pytest.mark.parametrize("name", ["my kernel", "3d.scale", "__scale"])
def test_a_function_may_have_any_name(name):
    kernel, x = tirlower.build(tvm.IRModule({name: kernels.scale(name)})), np.ones((1, 128), "float32")
    (function,) = kernel.program.functions
    assert function.name.isidentifier()
    assert function.name.encode() in kernel.cubin
    assert f'c"{function.name}\\00"' in kernel.program.host_ir
    kernel.simulate(x, 2.0, x)
    assert (x == 2).all()
