"""Hopper operations at the level of threads: what LowerTiles writes and LowerToPtx reads.

A pointer is always `address_of(buffer[index])`, so every operation names the buffer that it touches.
"""

from tvm.ir import Expr

from tirlower.ir.operation import Operation

# Values.


class ResidentCtas(Operation, result="int32"):
    """On the host: how many CTAs, one to an SM, can run at once in clusters of this size. At least one cluster."""

    cluster: int


class OnHost(Operation, result="int32"):
    """Its argument. Bound before a launch, it stays there: the simplifier would paste a plain value into the kernel."""

    value: Expr


class WarpId(Operation, result="int32"):
    """threadIdx.x // 32, in a form that the assembler knows to be the same across a warp."""

    thread: Expr


class Elect(Operation, result="bool"):
    """True in lane 0 alone. The whole warp must evaluate it."""


class Ballot(Operation, result="uint32"):
    """One bit for each lane in which the condition holds. The whole warp must evaluate it."""

    condition: Expr


class NthSetBit(Operation, result="int32", pure=True):
    """The position of a mask's n-th set bit, counting from zero."""

    mask: Expr
    n: Expr


class RoundPair(Operation, result="uint32", pure=True):
    """Two float32 values, rounded to a 16-bit `dtype` and packed."""

    low: Expr
    high: Expr
    dtype: str


class PairArithmetic(Operation, result="uint32", pure=True):
    """One of add, sub and mul, on two packed pairs of a 16-bit `dtype`. It is never fused with another."""

    operation: str
    a: Expr
    b: Expr
    dtype: str


class MaskAndFlip(Operation, result="uint32", pure=True):
    """`word & mask ^ flipped`. With two constants, the assembler would make two instructions of it."""

    word: Expr
    mask: Expr
    flipped: Expr


class PermuteBytes(Operation, result="uint32", pure=True):
    """Each hexadecimal digit of `selector` chooses one of the eight bytes of `low` and `high`."""

    low: Expr
    high: Expr
    selector: Expr


class RingSlot(Operation, result="int32", pure=True):
    """The value of `cursor`, with the promise that it lies in [0, slots)."""

    cursor: Expr
    slots: int


# Barriers and fences. The barrier of a whole CTA is TVM's own `tvm_storage_sync`.


class WarpBarrier(Operation):
    """Among the 32 lanes of a warp."""


class NamedBarrier(Operation):
    """Among the `threads` threads that give the same id, from 1 to 15."""

    barrier_id: Expr
    threads: int


class ClusterBarrier(Operation):
    """Among all threads of a cluster. It publishes what a ChannelInitFence has fenced, and no other write."""


class ProxyFence(Operation):
    """Orders this thread's view of generic accesses to shared memory before later asynchronous ones."""


class AwaitEarlierLaunch(Operation):
    """griddepcontrol.wait: until the kernel before this one in the stream has ended, and its writes are visible."""


class AllowNextLaunch(Operation):
    """griddepcontrol.launch_dependents: the next kernel may start once every CTA has said so. It orders no memory."""


# Channels. A channel is a ring of slots with a full and an empty mbarrier each. `tiles` points to the start of each
# buffer that rides in it. The channel orders the producer's writes to those buffers against every other access.


class ChannelInit(Operation):
    barrier: Expr
    arrivals: int


class ChannelInitFence(Operation):
    """Publishes initialised mbarriers to the cluster. TMA needs no fence: it signals through the generic proxy."""


class ChannelAcquire(Operation):
    """The producer waits until a slot is empty."""

    empty: Expr
    parity: Expr
    tiles: tuple[Expr, ...]


class ChannelExpect(Operation):
    """The producer arrives, and announces the bytes that TMA will deliver."""

    full: Expr
    nbytes: Expr


class ChannelCommit(Operation):
    """This thread has written its share of a slot: now, or if `after_copies`, once its CopyAsyncs have landed."""

    full: Expr
    after_copies: bool
    tiles: tuple[Expr, ...]


class ChannelWait(Operation):
    """A consumer waits until a slot is full."""

    full: Expr
    parity: Expr
    tiles: tuple[Expr, ...]


class ChannelRelease(Operation):
    """A consumer gives a slot back to the producer in CTA `peer` of the cluster, or in its own CTA if that is -1."""

    empty: Expr
    peer: Expr
    tiles: tuple[Expr, ...]


# Copies.


class PrefetchTensorMap(Operation):
    tensor_map: Expr


class PrefetchBox(Operation):
    """Asks L2 for what a TmaLoad would read."""

    evict: str
    tensor_map: Expr
    coordinates: tuple[Expr, ...]


class TmaLoad(Operation):
    """Writes `nbytes` from `destination` on, in each CTA of the `multicast` mask (0: this CTA alone)."""

    destination: Expr
    nbytes: int
    full: Expr
    multicast: Expr
    evict: str
    tensor_map: Expr
    coordinates: tuple[Expr, ...]


class TmaStore(Operation):
    """Reads `nbytes` from `source` on, until a StoreWait in the same thread covers its group."""

    source: Expr
    nbytes: int
    evict: str
    tensor_map: Expr
    coordinates: tuple[Expr, ...]


class StoreCommit(Operation):
    """Closes this thread's group of TMA stores."""


class StoreWait(Operation):
    """Until all but this thread's last `pending` groups have read their sources; if `drain`, until they are written."""

    pending: int
    drain: bool


class CopyAsync(Operation):
    """A cp.async (generic proxy) of `nbytes` into a channel's slot, or of zeros unless `valid`."""

    destination: Expr
    source: Expr
    nbytes: int
    valid: Expr


class StoreMatrix(Operation):
    """stmatrix: 16 bytes at each lane's `row`. For each 8x8 matrix, a packed pair or two float32s to round."""

    row: Expr
    values: tuple[Expr, ...]


class StoreMatrixTransposed(StoreMatrix):
    """Each lane's `row` receives a column of its matrix."""


class LoadMatrix(Operation):
    """ldmatrix: 16 bytes at each lane's `row`. Gives two 16-bit values for each 8x8 matrix, from `registers` on."""

    row: Expr
    registers: Expr
    matrices: int


# Tensor cores. The whole warpgroup runs each of these.


class MmaFence(Operation):
    """Orders earlier accesses to accumulator registers before the Wgmmas that follow."""


class Wgmma(Operation):
    """One m64 instruction. It reads within `a_nbytes` of `a` and `b_nbytes` of `b` until an MmaWait covers it.

    `a` and `b` point to the start of a tile's slot. The offsets, in bytes, find this instruction's part, and the
    layouts are the constant bits of the descriptors. `a` may instead point to four registers of packed pairs.
    """

    accumulator: Expr
    columns: int
    accumulate: Expr
    a: Expr
    a_nbytes: int
    a_offset: Expr
    a_layout: Expr
    a_transposed: bool
    b: Expr
    b_nbytes: int
    b_offset: Expr
    b_layout: Expr
    b_transposed: bool


class MmaCommit(Operation):
    """Closes the warpgroup's group of Wgmmas."""


class MmaWait(Operation):
    """Until all but the last `pending` groups have finished."""

    pending: int


class AwaitTurn(Operation):
    """A warpgroup waits, on a named barrier, for another's PassTurn."""

    barrier_id: Expr


class PassTurn(Operation):
    barrier_id: Expr


class PinRegisters(Operation):
    """Keeps the compiler from moving accesses to `count` accumulator registers across this point."""

    first: Expr
    count: int


class EndBasicBlock(Operation):
    """Does nothing, but the assembler schedules no instruction across it, and computes these words before it."""

    values: tuple[Expr, ...] = ()


class SetRegisters(Operation):
    """setmaxnreg: the warpgroup gives registers up, or with `increase` waits for more."""

    count: int
    increase: bool
