"""Small hand-written kernels that pin down data layouts. They run in the simulator and on a GPU."""

import numpy as np
from tvm.script import tirx as T

from tests.simulator.kernels.dense_bf16 import TMA_LD, fence_reg
from tests.simulator.support import BF16, FP8

SPANS = (0, 32, 64, 128)
PTX_NAMES = {"float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3"}
DTYPES = {"float16": np.float16, "bfloat16": BF16, "float8_e4m3fn": FP8}


def u32(value):
    return T.Cast("uint32", value)


class Operand:
    """`rows` by 128 bytes of K, held as panels as wide as the swizzle."""

    def __init__(self, rows, size, span, transposed, swap_offsets):
        self.span, self.width = span, max(span, 16)
        depth, self.columns = 128 // size, self.width // size
        self.shape = (depth, rows) if transposed else (rows, depth)
        self.panels = -(-self.shape[1] // self.columns)
        self.panel_bytes = self.shape[0] * self.width
        self.nbytes = self.panels * self.panel_bytes
        self.transposed = transposed
        self.offsets = (self.panel_bytes, 8 * self.width)  # Leading, then stride.
        if (transposed and not span) != swap_offsets:
            self.offsets = self.offsets[::-1]

    def descriptor(self, start, step):
        if self.transposed:
            offset = step * 16 * self.width
        else:
            offset = step * 32 // self.width * self.panel_bytes + step * 32 % self.width
        fields = (0, 128, 64, 32).index(self.span) << 30 | self.offsets[1] // 16
        low = T.shift_right(T.bitwise_and(start + u32(offset), T.uint32(0x3FFFF)), T.uint32(4))
        high = T.shift_left(T.Cast("uint64", T.uint32(fields)), T.uint64(32))
        return high + T.Cast("uint64", low + T.uint32(self.offsets[0] // 16 << 16))


def one_product(n, dtype="bfloat16", span=128, transposed=(False, False), swap_offsets=False):
    """C[64, n] = A @ B^T by TMA and wgmma. Returns the kernel, its arguments and the expected C."""
    size = np.dtype(DTYPES[dtype]).itemsize
    a, b = (Operand(rows, size, span, flag, swap_offsets) for rows, flag in zip((64, n), transposed, strict=True))
    name = PTX_NAMES[dtype]
    mma = f"wgmma.mma_async.sync.aligned.m64n{n}k{32 // size}.f32.{name}.{name}"
    tail = (1, 1, *map(int, transposed)) if size == 2 else (1, 1)

    def registers(acc):
        return [acc[i] for i in range(n // 2)]

    def encode(tensor_map, tensor, operand):
        rows, columns = operand.shape
        sizes = columns, rows, columns * size, operand.columns, rows, 1, 1
        options = {"descriptor_dtype": dtype, "rank": 2, "swizzle": SPANS.index(span)}
        return T.tensormap_encode_tiled(tensor_map, tensor.data, *sizes, **options)

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer(a.shape, dtype), B: T.Buffer(b.shape, dtype), C: T.Buffer((64, n), "float32")):
        a_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        encode(a_map, A, a)
        b_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        encode(b_map, B, b)
        tx = T.launch_thread("threadIdx.x", 128)
        arena = T.alloc_buffer((a.nbytes + b.nbytes + 8,), "uint8", scope="shared.dyn", align=1024)
        acc = T.alloc_buffer((n // 2,), "float32", scope="local")
        a_at: T.let[T.uint32] = T.cuda.cvta_generic_to_shared(T.address_of(arena[0]))
        b_at: T.let[T.uint32] = a_at + u32(a.nbytes)
        full: T.let[T.uint32] = b_at + u32(b.nbytes)
        if tx == 0:
            T.ptx.mbarrier.init.shared.b64(full, T.uint32(1))
            T.ptx["fence.proxy.async.shared::cta"]()
            T.ptx.mbarrier.arrive.expect_tx.shared.b64(full, T.uint32(a.nbytes + b.nbytes))
            for p in range(a.panels):
                T.ptx[TMA_LD](a_at + u32(p * a.panel_bytes), T.address_of(a_map), p * a.columns, 0, full)
            for p in range(b.panels):
                T.ptx[TMA_LD](b_at + u32(p * b.panel_bytes), T.address_of(b_map), p * b.columns, 0, full)
        T.tvm_storage_sync("shared")
        T.cuda.mbarrier_wait(full, 0)
        T.ptx.wgmma.fence.sync.aligned()
        for step in T.unroll(4):
            T.ptx[mma](*registers(acc), a.descriptor(a_at, step), b.descriptor(b_at, step), step > 0, *tail)
        T.ptx.wgmma.commit_group.sync.aligned()
        T.ptx.wgmma.wait_group.sync.aligned(0)
        for i in T.unroll(n // 2):
            fence_reg(acc[i])
            C[tx // 32 * 16 + tx % 32 // 4 + i % 4 // 2 * 8, i // 4 * 8 + tx % 4 * 2 + i % 2] = acc[i]

    rng = np.random.default_rng(0)
    left, right = (rng.integers(-3, 4, (rows, 128 // size)).astype("float32") for rows in (64, n))
    stored = [np.ascontiguousarray(x.T if flag else x) for x, flag in zip((left, right), transposed, strict=True)]
    return main, [*(x.astype(DTYPES[dtype]) for x in stored), np.zeros((64, n), "float32")], left @ right.T


def copy_box(shape, box, corner, span=0, edge=None):
    """Load a box of int32, dump shared memory, and store the box to a second tensor. Axes are innermost first.

    With `edge`, the second tensor's map has rows of only that many elements.
    """
    rank, count = len(shape), int(np.prod(box))
    strides = [int(4 * np.prod(shape[:axis])) for axis in range(1, rank)]
    load = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    store = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.tile.bulk_group"
    prefetch = f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global"
    whole, evict_normal = tuple(shape[::-1]), 0x1000000000000000

    def encode(tensor_map, tensor, row=None):
        options = {"descriptor_dtype": "int32", "rank": rank, "swizzle": SPANS.index(span)}
        sizes = row or shape[0], *shape[1:], *strides, *box, *[1] * rank
        return T.tensormap_encode_tiled(tensor_map, tensor.data, *sizes, **options)

    @T.prim_func(s_tir=True)
    def main(X: T.Buffer(whole, "int32"), Y: T.Buffer(whole, "int32"), Dump: T.Buffer((count,), "int32")):
        x_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        encode(x_map, X)
        y_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        encode(y_map, Y, edge)
        _ = T.launch_thread("threadIdx.x", 1)
        tile = T.alloc_buffer((count + 2,), "int32", scope="shared.dyn", align=1024)
        T.ptx.mbarrier.init.shared.b64(T.address_of(tile[count]), T.uint32(1))
        T.ptx["fence.proxy.async.shared::cta"]()
        T.ptx[prefetch](T.address_of(x_map), *corner)
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(T.address_of(tile[count]), T.uint32(4 * count))
        T.ptx[load](
            T.address_of(tile[0]), T.address_of(x_map), *corner, T.address_of(tile[count]), T.uint64(evict_normal)
        )
        T.cuda.mbarrier_wait(T.cuda.cvta_generic_to_shared(T.address_of(tile[count])), 0)
        for i in range(count):
            Dump[i] = tile[i]
        T.ptx[store](T.address_of(y_map), *corner, T.address_of(tile[0]))
        T.ptx["cp.async.bulk.commit_group"]()
        T.ptx["cp.async.bulk.wait_group"](0)

    source = np.arange(1, np.prod(shape) + 1, dtype="int32").reshape(whole)
    return main, [source, np.zeros_like(source), np.zeros(count, "int32")]


def move_matrices(count, load_transposed, store_transposed):
    """ldmatrix into registers, which are dumped, and stmatrix from them."""
    load, store = (
        f"{verb}matrix.sync.aligned.m8n8.x{count}{'.trans' * flag}.shared.b16"
        for verb, flag in (("ld", load_transposed), ("st", store_transposed))
    )

    def registers(held):
        return [held[i] for i in range(count)]

    @T.prim_func(s_tir=True)
    def main(X: T.Buffer((256,), "uint16"), Held: T.Buffer((count, 32), "uint32"), Y: T.Buffer((256,), "uint16")):
        tx = T.launch_thread("threadIdx.x", 32)
        staged = T.alloc_buffer((512,), "uint16", scope="shared")
        held = T.alloc_buffer((count,), "uint32", scope="local")
        for i in range(8):
            staged[i * 32 + tx] = X[i * 32 + tx]
        T.cuda.warp_sync()
        T.ptx[load](*registers(held), T.address_of(staged[tx * 8]))
        T.ptx[store](T.address_of(staged[256 + tx * 8]), *registers(held))
        T.cuda.warp_sync()
        for i in range(count):
            Held[i, tx] = held[i]
        for i in range(2 * count):
            Y[i * 32 + tx] = staged[256 + i * 32 + tx]

    return main, [np.arange(256, dtype="uint16"), np.zeros((count, 32), "uint32"), np.zeros(256, "uint16")]


def warp_operations():
    """One row of results for each operation, over two warps."""

    @T.prim_func(s_tir=True)
    def main(X: T.Buffer((64,), "uint32"), Y: T.Buffer((12, 64), "uint32")):
        tx = T.launch_thread("threadIdx.x", 64)
        r = T.alloc_buffer((12,), "uint32", scope="local")
        x: T.let[T.uint32] = X[tx]
        everyone: T.let[T.uint32] = T.uint32(0xFFFFFFFF)
        T.ptx["vote_sync.ballot.b32"](r[0], x % T.uint32(3) == T.uint32(0), everyone)
        T.ptx["popc.b32"](r[1], x)
        T.ptx["clz.b32"](r[2], x)
        T.ptx["fns.b32"](r[3], x, T.uint32(4), 2)
        T.ptx["fns.b32"](r[4], x, T.uint32(20), -3)
        r[5] = T.tvm_warp_shuffle(everyone, x, 3, 8, 32)
        r[6] = T.tvm_warp_shuffle_up(everyone, x, 2, 16, 32)
        r[7] = T.tvm_warp_shuffle_down(everyone, x, 5, 32, 32)
        T.ptx["shfl_sync.bfly.b32"](r[8], x, T.uint32(1), T.uint32(31), everyone)
        r[9] = T.cuda.elect_sync()
        T.ptx["cvt.rn.bf16x2.f32"](r[10], T.Cast("float32", x), T.float32(1))
        T.ptx["cvt.rn.f16x2.f32"](r[11], T.float32(-2), T.Cast("float32", x % T.uint32(5000)))
        for i in T.unroll(12):
            Y[i, tx] = r[i]

    x = np.random.default_rng(0).integers(0, 2**32, 64, "uint32") >> np.arange(64, dtype="uint32") % 33
    return main, [x, np.zeros((12, 64), "uint32")]


def warp_product():
    """C[16, 8] = A[16, 16] @ B[8, 16]^T by mma. A and B hold pairs of float16."""

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((16, 8), "uint32"), B: T.Buffer((8, 8), "uint32"), C: T.Buffer((16, 8), "float32")):
        tx = T.launch_thread("threadIdx.x", 32)
        c = T.alloc_buffer((4,), "float32", scope="local")
        row: T.let[T.int32] = tx // 4
        t: T.let[T.int32] = tx % 4
        T.ptx["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"](
            *(c[0], c[1], c[2], c[3]),
            *(A[row, t], A[row + 8, t], A[row, t + 4], A[row + 8, t + 4]),
            *(B[row, t], B[row, t + 4]),
            *(T.float32(1), T.float32(1), T.float32(1), T.float32(1)),
        )
        for i in T.unroll(4):
            C[row + i // 2 * 8, t * 2 + i % 2] = c[i]

    a, b = (np.random.default_rng(rows).integers(-3, 4, (rows, 16)).astype("float16") for rows in (16, 8))
    return main, [a.view("uint32"), b.view("uint32"), np.zeros((16, 8), "float32")], a @ b.T + 1
