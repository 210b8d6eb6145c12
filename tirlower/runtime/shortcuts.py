"""Compiled functions that stand in front of the services, and pass on to Python only what it has not yet answered."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, tirx

from tirlower.runtime.counters import COUNTERS, counters
from tirlower.runtime.device import ENTER_DEVICE, RESIDENT_CTAS, resident_ctas
from tirlower.runtime.host_code import array_at, call_packed, compiled, slot

_CUDA = 2  # DLPack's device type
_NONE = -1  # no scope, argument or answer has this value
_REMEMBERED = 256  # questions past so many go to Python each time
_lock = threading.Lock()

# From a device, a slot and a statement: code that runs the statement if it can put the scope into the slot.
Scope = Callable[[ir.Expr, Any, tirx.Stmt], tirx.Stmt]


def shortcuts() -> dict[str, str]:
    """For each service, the name of a global function that host code may call in its place."""
    with _lock:  # a second registration would free a table that the first's code still reads
        return _register()


@functools.cache
def _register() -> dict[str, str]:
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # they call the driver by name
    modules = {
        ENTER_DEVICE: _enter_device(),
        RESIDENT_CTAS: _remembering(RESIDENT_CTAS, resident_ctas, _context),
        COUNTERS: _remembering(COUNTERS, counters, _stream),
    }
    for service, module in modules.items():
        tvm_ffi.register_global_func(f"{service}.shortcut", module["main"], override=True)
    return {service: f"{service}.shortcut" for service in modules}


def _driver(function: str, *arguments: Any) -> ir.Expr:
    """Whether the call succeeds."""
    return tirx.EQ(tirx.call_extern("int32", function, *arguments), 0)


def _if(condition: ir.Expr, stmt: tirx.Stmt) -> tirx.Stmt:
    return tirx.IfThenElse(condition, stmt, None)


def _enter_device() -> tvm.runtime.Module:
    """Nothing is to be done if the device is current."""
    device_type, device, (current, declare) = tirx.Var("type", "int32"), tirx.Var("device", "int32"), slot("int32")
    leave = _if(_driver("cuCtxGetDevice", current.data), _if(current[0] == device, tirx.Return(tirx.const(0))))
    return compiled(
        [device_type, device], [declare, leave, tirx.Evaluate(call_packed(ENTER_DEVICE, device_type, device))]
    )


def _context(_device: ir.Expr, scope: Any, then: tirx.Stmt) -> tirx.Stmt:
    return _if(_driver("cuCtxGetCurrent", scope.data), then)


def _stream(device: ir.Expr, scope: Any, then: tirx.Stmt) -> tirx.Stmt:
    """The id of the device's current stream, unless that is recording a graph."""
    stream = tirx.call_extern("handle", "TVMFFIEnvGetStream", _CUDA, device.astype("int32"))
    capturing, declare = slot("int32")
    identify = _if(capturing[0] == 0, _if(_driver("cuStreamGetId", stream, scope.data), then))
    return tirx.SeqStmt([declare, _if(_driver("cuStreamIsCapturing", stream, capturing.data), identify)])


def _remembering(service: str, answer_of: Callable[[int, int], int], find_scope: Scope) -> tvm.runtime.Module:
    """`answer_of(device, size)`, which must always answer the same within a scope. Outside any, it is always asked.

    Each word of the table is written once, and a row counts only when all four have been, so readers need no lock.
    """
    name = f"{service}.remember"
    rows, unused = np.full((_REMEMBERED + 1, 4), _NONE, np.int64), itertools.count()  # a last row ends the search

    @tvm_ffi.register_global_func(name, override=True)
    def remember(scope: int, device: int, size: int) -> int:
        answer = answer_of(device, size)
        if scope != _NONE and (row := next(unused)) < _REMEMBERED:
            rows[row] = scope, device, size, answer
        return answer

    device, size = tirx.Var("device", "int64"), tirx.Var("size", "int64")
    (scope, declare_scope), (row, declare_row) = slot("int64"), slot("int32")
    table, declare_table = array_at(tirx.const(rows.ctypes.data, "uint64"), rows.size)
    *key, answer = (table[4 * row[0] + column] for column in range(4))
    is_found = tirx.all(*(word == wanted for word, wanted in zip(key, (scope[0], device, size), strict=True)))
    step = tirx.SeqStmt([_if(is_found, tirx.Return(answer)), tirx.BufferStore(row, row[0] + 1, [0])])
    search = [declare_row, tirx.BufferStore(row, 0, [0]), tirx.While(answer != _NONE, step)]
    in_scope, outside = (tirx.Return(call_packed(name, each, device, size)) for each in (scope[0], _NONE))
    scoped = find_scope(device, scope, tirx.SeqStmt([*search, in_scope]))
    return compiled([device, size], [declare_scope, declare_table, scoped, outside])
