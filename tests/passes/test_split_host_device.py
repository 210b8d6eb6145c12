import pytest
from tvm import tirx
from tvm.script import tirx as T

from tests.cases.hazards import abc_reuse_dyn
from tests.passes.memory_helpers import flatten, kernels, run
from tirlower.errors import ScheduleError
from tirlower.ir.annotations import TILED
from tirlower.ir.nodes import find, is_shared
from tirlower.passes import SplitHostDevice


def shared_buffers(func):
    return sorted(stmt.buffer.name for stmt in find(func.body, tirx.AllocBuffer) if is_shared(stmt.buffer))


def two_kernels(second_uses_p):
    @T.prim_func(s_tir=True)
    def main(X: T.Buffer((32,), "float32")):
        T.func_attr({TILED: True})
        P = T.alloc_buffer((32,), "float32", scope="shared")
        with T.attr(0, "hand_threaded", 0), T.launch_thread("threadIdx.x", 32) as tx:
            P[tx] = X[tx]
        with T.launch_thread("threadIdx.x", 32) as tx:
            if second_uses_p:
                X[tx] = P[tx]
            else:
                X[tx] = T.float32(0)

    return main


def test_several_dynamic_buffers_come_through_apart():
    (kernel,) = kernels(SplitHostDevice()(flatten(abc_reuse_dyn.make())))
    assert shared_buffers(kernel) == ["A_shared.dyn", "B_shared.dyn", "C_shared.dyn"]


def test_what_the_host_says_of_a_kernel_moves_into_it():
    mod = run(two_kernels(False), [SplitHostDevice()])
    first, second = kernels(mod)
    assert [shared_buffers(func) for func in (mod["main"], first, second)] == [[], ["P"], []]
    assert ["hand_threaded" in func.script() for func in (first, second)] == [True, False]
    assert TILED in first.attrs


def test_a_shared_buffer_cannot_pass_between_kernels():
    with pytest.raises(ScheduleError, match="Two kernels use the shared buffer P"):
        run(two_kernels(True), [SplitHostDevice()])
