"""Matrix operations of one warp: ldmatrix, stmatrix, mma and wmma."""

import re
from typing import Any

import numpy as np

from tirlower.simulator import buffers, memory
from tirlower.simulator.buffers import InRegisters
from tirlower.simulator.instructions.arithmetic import PTX_TYPES, ptx_type
from tirlower.simulator.instructions.table import Call, instruction
from tirlower.simulator.reports import Site
from tirlower.simulator.scope import callee
from tirlower.simulator.shadow import Access
from tirlower.simulator.threads import Closure, Group, Lanes
from tirlower.simulator.values import (
    ADDRESS,
    FLOAT,
    UNSIGNED,
    WORD,
    Type,
    Value,
    at,
    is_float,
    parse_type,
    spread,
    stack,
)

_HALF = UNSIGNED[2]


def _by_warp(group: Group, values: list[Value], dtype: np.dtype) -> np.ndarray:
    """The active threads' values, indexed by warp, register and lane."""
    registers = spread(stack(values, dtype), dtype, group.block.threads)[:, group.lanes.index]
    return registers.reshape(len(values), -1, 32).transpose(1, 0, 2)


def _by_thread(group: Group, by_warp: np.ndarray) -> np.ndarray:
    """The inverse of `_by_warp`."""
    registers = np.zeros((by_warp.shape[1], group.block.threads), by_warp.dtype)
    registers[:, group.lanes.index] = by_warp.transpose(1, 0, 2).reshape(len(registers), -1)
    return registers


def _require_full_warps(group: Group, site: Site) -> None:
    group.require_whole_warps(site)
    if group.lanes.count % 32:
        raise group.fault(site, "a matrix operation needs a warp of 32 threads")


def _row_lanes(group: Group, count: int, site: Site) -> Lanes:
    """The lanes that give the address of a row of one of `count` matrices."""
    _require_full_warps(group, site)
    return group.lanes if count == 4 else group.where(np.arange(group.block.threads) & 31 < 8 * count)


def load_matrices(group: Group, address: Value, count: int, is_transposed: bool, site: Site) -> np.ndarray:
    lanes, address = _row_lanes(group, count, site), spread(address, ADDRESS, group.block.threads)
    rows = group.under(lanes, lambda group: memory.load(group, address, _HALF, 8, 16, site))
    matrices = rows[:, lanes.index].T.reshape(-1, count, 8, 8)
    matrices = np.ascontiguousarray(matrices.swapaxes(2, 3) if is_transposed else matrices)
    return _by_thread(group, matrices.view(WORD).reshape(-1, count, 32))


@instruction("ptx.ldmatrix")
def _ldmatrix(call: Call) -> Closure:
    site, address, stores = call.site("ldmatrix read", "p"), call.address("p"), call.destinations("r")

    def load(group: Group) -> None:
        registers = load_matrices(group, address(group), len(stores), bool(call.modifiers["trans"]), site)
        for store, register in zip(stores, registers, strict=True):
            store(group, register)

    return load


@instruction("ptx.stmatrix")
def _stmatrix(call: Call) -> Closure:
    site, address, registers = call.site("stmatrix write", "p"), call.address("p"), call.operands("r", WORD)

    def store(group: Group) -> None:
        lanes, where = _row_lanes(group, len(registers), site), spread(address(group), ADDRESS, group.block.threads)
        words = np.ascontiguousarray(_by_warp(group, [register(group) for register in registers], WORD))
        matrices = words.view(_HALF).reshape(-1, 8, 8)
        shared, offsets = group.under(lanes, lambda group: memory.locate(group, where, 16, 16, site))
        rows = np.ascontiguousarray(matrices.swapaxes(1, 2) if call.modifiers["trans"] else matrices)
        memory.write(group, shared, Access(offsets, 16, 16, lanes.agents, site), rows)

    return store


def multiply_fragments(group: Group, a: list[Value], b: list[Value], c: list[Value], types: list[np.dtype]) -> Any:
    """mma.m16n8: `a` and `b` are 32-bit registers, and `c` is four elements. Lane 4r + t holds word t of row r."""
    exact = FLOAT if is_float(types[2]) else ADDRESS
    left = _by_warp(group, a, WORD).reshape(-1, len(a) // 2, 2, 8, 4).transpose(0, 2, 3, 1, 4)
    right = _by_warp(group, b, WORD).reshape(-1, len(b), 8, 4).transpose(0, 2, 1, 3)
    rows = np.ascontiguousarray(left).reshape(len(left), 16, -1).view(types[0]).astype(exact)
    columns = np.ascontiguousarray(right).reshape(len(right), 8, -1).view(types[1]).astype(exact)
    product = (rows @ columns.swapaxes(1, 2)).reshape(-1, 2, 8, 4, 2).transpose(0, 1, 4, 2, 3).reshape(-1, 4, 32)
    return _by_thread(group, (product + _by_warp(group, c, types[2])).astype(types[2]))


@instruction("ptx.mma")
def _mma(call: Call) -> Closure:
    call.only(alayout=("row",), blayout=("col",), dtype=("f32",), ctype=("f32",))
    if not call.modifiers["shape"].startswith("m16n8"):
        raise call.scope.unknown(f"the mma shape {call.modifiers['shape']}")
    types, site = [ptx_type(call, "atype"), ptx_type(call, "btype"), FLOAT], call.site("mma")
    operands = call.operands("a", WORD), call.operands("b", WORD), call.operands("c", FLOAT)
    stores = call.destinations("d", FLOAT)

    def multiply(group: Group) -> None:
        _require_full_warps(group, site)
        a, b, c = ([register(group) for register in operand] for operand in operands)
        for store, register in zip(stores, multiply_fragments(group, a, b, c, types), strict=True):
            store(group, register)

    return multiply


def _registers_at(call: Call, position: int, size: int | None = None) -> InRegisters:
    """The local buffer that an argument points to, moved on by the element offset that follows it."""
    place = buffers.register_pointer(call.scope, call.args[position])
    if place is None:
        raise call.scope.unknown(f"{call.name} on a buffer that is not in registers")
    return buffers.moved(place, call.scope.expression(call.args[position + 1]), size or place.registers.dtype.itemsize)


def _fragment(call: Call, position: int) -> tuple[Any, Closure]:
    """A wmma fragment's layout is opaque. Here one element of its buffer holds it, in row-major order over lanes."""
    place = _registers_at(call, position, size=1)
    return place.registers, lambda group: at(place.offset(group), group.lanes.first)


def _fragment_shape(call: Call) -> tuple[int, int]:
    m, n, k = (int(extent) for extent in call.args[1:4])
    pointer = call.args[0]
    storage = str(pointer.args[0].ty.storage_scope if callee(pointer) == "buffer_data" else pointer.ty.storage_scope)
    return {"wmma.matrix_a": (m, k), "wmma.matrix_b": (k, n)}.get(storage, (m, n))


def _indexed_fragment(call: Call) -> tuple[Any, Closure]:
    place = buffers.register_pointer(call.scope, call.args[0])
    if place is None:
        raise call.scope.unknown(f"{call.name} on a buffer that is not a fragment")
    return place.registers, call.scope.expression(call.args[4])


@instruction("tvm_fill_fragment")
def _fill_fragment(call: Call) -> Closure:
    (registers, index), (rows, columns) = _indexed_fragment(call), _fragment_shape(call)
    site, value = call.site("wmma fill"), call.scope.expression(call.args[5])

    def fill(group: Group) -> None:
        fragment = np.full((rows * columns // 32, group.block.threads), value(group), registers.dtype)
        registers.store(group, index(group), fragment, site)

    return fill


@instruction("tvm_load_matrix_sync", "tvm_store_matrix_sync")
def _move_fragment(call: Call) -> Closure:
    (registers, index), (rows, columns) = _indexed_fragment(call), _fragment_shape(call)
    is_load, dtype = call.name == "tvm_load_matrix_sync", registers.dtype
    site = call.site("wmma read" if is_load else "wmma write", call.args[5])
    address, stride = map(call.scope.expression, call.args[5:7])
    row, column = np.divmod(np.arange(rows * columns).reshape(-1, 32), columns)
    major, minor = (row, column) if call.args[7].value == "row_major" else (column, row)

    def move(group: Group) -> None:
        _require_full_warps(group, site)
        lanes, size, cluster = group.lanes, dtype.itemsize, group.block.cluster
        start, pitch = spread(address(group), ADDRESS, group.block.threads), at(stride(group), lanes.first)
        region, starts = memory.locate(group, start, (int(major.max()) * pitch + int(minor.max()) + 1) * size, 16, site)
        if pitch * size % 16:
            raise group.fault(site, f"rows of {pitch * size} bytes are misaligned: wmma needs a multiple of 16")
        offsets = starts[::32, None, None] + (major * pitch + minor) * size
        agents = np.broadcast_to(lanes.agents.reshape(-1, 1, 32), offsets.shape)
        access = Access(offsets.ravel(), size, size, agents.ravel(), site)
        if is_load:
            region.shadow.read(cluster, access)
            registers.store(group, index(group), _by_thread(group, region.view(dtype)[offsets // size]), site)
        else:
            fragment = np.broadcast_to(registers.load(group, index(group), site), (len(major), group.block.threads))
            memory.write(group, region, access, np.ascontiguousarray(_by_warp(group, list(fragment), dtype)))

    return move


@instruction("tvm_mma_sync")
def _multiply_wmma(call: Call) -> Closure:
    (result, place), *operands = (_fragment(call, position) for position in (0, 2, 4, 6))
    site, exact = call.site("wmma"), FLOAT if is_float(result.dtype) else ADDRESS

    def multiply(group: Group) -> None:
        _require_full_warps(group, site)
        fragments = [(registers.load(group, index(group), site), registers.dtype) for registers, index in operands]
        if any(np.ndim(fragment) < 2 for fragment, _ in fragments):
            raise group.fault(site, "an uninitialised wmma fragment is used")
        a, b, c = (_by_warp(group, list(fragment), dtype).astype(exact) for fragment, dtype in fragments)
        # The three sizes are m * k, k * n and m * n.
        m = round((a[0].size * c[0].size / b[0].size) ** 0.5)
        product = a.reshape(len(a), m, -1) @ b.reshape(len(b), a[0].size // m, -1)
        result.store(group, place(group), _by_thread(group, (product.reshape(c.shape) + c).astype(result.dtype)), site)

    return multiply


@instruction("ptx_legacy.ldmatrix")
def _legacy_ldmatrix(call: Call) -> Closure:
    is_transposed, count, dtype = bool(call.args[0].value), int(call.args[1]), call.type.element
    if is_transposed and dtype.itemsize != 2:
        raise call.scope.unknown("a transposed ldmatrix of bytes")
    place, site = _registers_at(call, 3), call.site("ldmatrix read", call.args[5])
    base, index = map(call.scope.expression, call.args[5:7])

    def load(group: Group) -> None:
        address = buffers.advance(base(group), index(group), dtype.itemsize)
        words = load_matrices(group, address, count, is_transposed, site)
        given = parse_type(f"uint32x{count}")
        place.registers.store_as(group, place.offset(group), words if count > 1 else words[0], given, site)

    return load


@instruction("ptx_legacy.mma")
def _legacy_mma(call: Call) -> Closure:
    shape, *layouts = (str(argument.value) for argument in call.args[:3])
    names = [
        re.sub("^fp", "f", str(argument.value)).replace("uint", "u").replace("int", "s") for argument in call.args[3:6]
    ]
    if not shape.startswith("m16n8k") or layouts != ["row", "col"] or not set(names) <= set(PTX_TYPES):
        raise call.scope.unknown(f"the mma {shape} of {', '.join(names)}")
    types, site = [PTX_TYPES[name] for name in names], call.site("mma")
    words = int(shape[6:]) * types[0].itemsize // 16
    a, b, c = (_registers_at(call, position) for position in (6, 8, 10))

    def read(group: Group, place: InRegisters, dtype: np.dtype, count: int) -> list[Value]:
        first, scalar = place.offset(group), parse_type(dtype.name)
        return [place.registers.load_as(group, first + i * dtype.itemsize, scalar, site) for i in range(count)]

    def multiply(group: Group) -> None:
        _require_full_warps(group, site)
        operands = read(group, a, WORD, 2 * words), read(group, b, WORD, words), read(group, c, types[2], 4)
        result = multiply_fragments(group, *operands, types)
        c.registers.store_as(group, c.offset(group), result, parse_type(f"{types[2].name}x4"), site)

    return multiply


@instruction("mma_fill", "mma_fill_legacy")
def _legacy_fill(call: Call) -> Closure:
    count, place, site = int(call.args[0]), _registers_at(call, 1), call.site("mma fill")
    dtype = place.registers.dtype

    def fill(group: Group) -> None:
        place.registers.store_as(group, place.offset(group), np.zeros((count, 1), dtype), Type(dtype, count), site)

    return fill


@instruction("mma_store", "mma_store_legacy")
def _legacy_store(call: Call) -> Closure:
    """Two m16n8 accumulators, side by side."""
    if (int(call.args[0]), int(call.args[1])) != (16, 16):
        raise call.scope.unknown("an mma_store that is not 16 by 16")
    place, site = _registers_at(call, 3), call.site("mma store", call.args[2])
    address, stride, dtype = call.pointer(call.args[2]), call.scope.expression(call.args[5]), place.registers.dtype

    def store(group: Group) -> None:
        lane = np.arange(group.block.threads) & 31
        for i, value in enumerate(place.registers.load_as(group, place.offset(group), Type(dtype, 8), site)):
            index = (lane // 4 + i % 4 // 2 * 8) * stride(group) + i // 4 * 8 + lane % 4 * 2 + i % 2
            where = buffers.advance(address(group), index, dtype.itemsize)
            memory.store(group, where, value, dtype, 1, dtype.itemsize, site)

    return store
