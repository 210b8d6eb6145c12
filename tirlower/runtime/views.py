"""Let a kernel see its tensors with other shapes and strides, without the cost of making views of them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from tirlower.runtime.host_code import array_at, call_packed, compiled

# TVM's numbers for a DLTensor itself, and for its fields.
_TENSOR, _SHAPE, _STRIDES, _RANK = 0, 2, 3, 4
_OTHER_FIELDS = {1: "handle", 5: "uint8", 6: "uint8", 7: "uint16", 8: "uint64", 9: "int32", 10: "int32"}


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def contiguous(*shape: int) -> "View":
        return View(shape, tuple(math.prod(shape[axis + 1 :]) or 1 for axis in range(len(shape))))

    def transposed(self) -> "View":
        return View(*((*each[:-2], each[-1], each[-2]) for each in self))


def viewed(function: tvm_ffi.Function, views: Sequence[View | None]) -> functools.partial[None]:
    """`function`, of tensors that it sees through `views`. A view is trusted to lie within its tensor's memory."""
    numbers = np.array([number for view in views if view for part in view for number in part], np.int64)
    front = _front(function, tuple(view and len(view.shape) for view in views))
    call = functools.partial(front, numbers.ctypes.data)
    vars(call)["numbers"] = numbers  # which must live as long
    return call


@functools.cache
def _front(function: tvm_ffi.Function, ranks: tuple[int | None, ...]) -> tvm_ffi.Function:
    """main(the address of each view's sizes and then strides, *tensors). A tensor with no rank is passed as it is."""
    name = f"tirlower.viewed.{id(function)}"
    tvm_ffi.register_global_func(name, function, override=True)
    address, tensors = tirx.Var("address", "int64"), [tirx.Var(f"tensor{at}", "handle") for at in range(len(ranks))]
    numbers, declare = array_at(address.astype("uint64"), 2 * sum(rank or 0 for rank in ranks))
    copies = tirx.Var("copies", "handle")
    body, start = [declare, tirx.Bind(copies, tirx.tvm_stack_alloca("array", len(ranks)))], 0
    for at, (tensor, rank) in enumerate(zip(tensors, ranks, strict=True)):
        fields: dict[int, ir.Expr] = {}
        if rank is not None:
            shape, strides = (tirx.address_of(numbers[first]) for first in (start, start + rank))
            fields, start = {_SHAPE: shape, _STRIDES: strides, _RANK: tirx.const(rank, "int32")}, start + 2 * rank
        kept = {_SHAPE: "handle", _STRIDES: "handle", _RANK: "int32"} | _OTHER_FIELDS
        fields = {field: tirx.tvm_struct_get(tensor, 0, field, dtype) for field, dtype in kept.items()} | fields
        body += [tirx.Evaluate(tirx.tvm_struct_set(copies, at, field, value)) for field, value in fields.items()]
    arguments = [tirx.tvm_struct_get(copies, at, _TENSOR, "handle") for at in range(len(ranks))]
    return compiled([address, *tensors], [*body, tirx.Evaluate(call_packed(name, *arguments))])["main"]
