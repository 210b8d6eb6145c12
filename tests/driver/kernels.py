"""Small kernels, written out thread by thread, that each lean on one part of the driver or the runtime."""

from tvm.script import tirx as T

from tirlower.ir.ops import ResidentCtas


def scale(name="scale"):
    """Y = factor * X, on any number of rows, with 16-byte accesses."""

    @T.prim_func(s_tir=True)
    def func(x: T.handle, factor: T.float32, y: T.handle):
        T.func_attr({"global_symbol": name})
        rows = T.int32()
        X = T.match_buffer(x, (rows, 128), "float32")
        Y = T.match_buffer(y, (rows, 128), "float32")
        for row in T.thread_binding(rows, "blockIdx.x"):
            for tx in T.thread_binding(32, "threadIdx.x"):
                for lane in T.vectorized(4):
                    Y[row, tx * 4 + lane] = X[row, tx * 4 + lane] * factor

    return func


def reverse():
    """Y = X reversed, through shared memory, with no barrier written."""

    @T.prim_func(s_tir=True)
    def reverse(X: T.Buffer((128,), "float32"), Y: T.Buffer((128,), "float32")):
        for bx in T.thread_binding(1, "blockIdx.x"):
            for tx in T.thread_binding(128, "threadIdx.x"):
                tile = T.alloc_buffer((128,), "float32", scope="shared")
                tile[tx] = X[tx]
                Y[tx] = tile[127 - tx]

    return reverse


def two_steps():
    """Y = X reversed, plus one, by two kernels with a temporary in global memory between them."""

    @T.prim_func(s_tir=True)
    def two_steps(X: T.Buffer((4096,), "float32"), Y: T.Buffer((4096,), "float32")):
        middle = T.alloc_buffer((4096,), "float32")
        for bx in T.thread_binding(32, "blockIdx.x"):
            for tx in T.thread_binding(128, "threadIdx.x"):
                middle[bx * 128 + tx] = X[bx * 128 + tx] + T.float32(1)
        for bx in T.thread_binding(32, "blockIdx.x"):
            for tx in T.thread_binding(128, "threadIdx.x"):
                Y[bx * 128 + tx] = middle[4095 - bx * 128 - tx]

    return two_steps


def count_ctas(cluster):
    """A persistent grid, in which each CTA writes down the grid's size."""

    @T.prim_func(s_tir=True)
    def count_ctas(Seen: T.Buffer((256,), "int32")):
        bx = T.launch_thread("blockIdx.x", ResidentCtas(cluster).expr())
        T.launch_thread("clusterCtaIdx.x", cluster)
        tx = T.launch_thread("threadIdx.x", 32)
        if tx == 0:
            Seen[bx] = ResidentCtas(cluster).expr()

    return count_ctas


def prefetch_map():
    """Encodes a tensor map for X, and passes it to a kernel."""

    @T.prim_func(s_tir=True)
    def prefetch_map(x: T.handle, Done: T.Buffer((1,), "int32")):
        rows = T.int32()
        X = T.match_buffer(x, (rows, 64), "float16")
        tensor_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        T.tensormap_encode_tiled(
            tensor_map, X.data, 64, rows, 128, 64, 8, 1, 1, descriptor_dtype="float16", rank=2, swizzle=3
        )
        T.launch_thread("blockIdx.x", 1)
        tx = T.launch_thread("threadIdx.x", 32)
        if tx == 0:
            T.ptx.prefetch.tensormap(T.address_of(tensor_map))
            Done[0] = rows

    return prefetch_map
