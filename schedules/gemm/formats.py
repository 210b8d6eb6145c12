"""The types and scales of a built-in product, from the arguments of `matmul` and `grouped_gemm`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from tirlower.errors import ScheduleError
from tirlower.ir.limits import accumulator_type
from tirlower.ir.nodes import dtype_of
from tirlower.schedules.config import choice_of
from tirlower.schedules.dtypes import BFLOAT16, FLOAT32, HALF_TYPES, OPERAND_TYPES, OUTPUT_TYPES, canonical_dtype
from tirlower.schedules.gemm.spec import Axes, Product, index_var, tensor
from tirlower.schedules.planner.problem import SCALE_BLOCK

ENTRY = {"global_symbol": "main", "tirx.noalias": True}
SCALINGS = ("tensor", "rowwise", "block")

Sides = Sequence[tuple[Any, Any]]  # the index and the extent of each of a tensor's axes


@dataclass(frozen=True)
class Format:
    a: str
    b: str
    scaling: str | None
    sums: str

    @staticmethod
    def of(dtype: Any, scaling: str | None) -> "Format":
        pair = dtype if isinstance(dtype, list | tuple) and len(dtype) == 2 else (dtype, dtype)
        a, b = (canonical_dtype(each, OPERAND_TYPES, "dtype") for each in pair)
        if (sums := accumulator_type(a, b)) is None:
            raise ScheduleError(f"The tensor cores cannot multiply {a} by {b}. Only FP8 types mix, and 8-bit integers.")
        scaling = None if scaling is None else choice_of(scaling, SCALINGS, "scaling")
        if scaling and (a in HALF_TYPES or (scaling == "block" and sums != FLOAT32)):
            takers = "FP8" if scaling == "block" else "FP8 and int8"
            raise ScheduleError(
                f"scaling={scaling!r} is for {takers}, and dtype is {a}. Use dtype='fp8', or no scaling."
            )
        return Format(a, b, scaling, sums)

    @property
    def unrounded(self) -> str:
        """The type of the sum with its scales."""
        return FLOAT32 if self.scaling else self.sums

    def float_result(self, out_dtype: Any) -> str:
        default = self.a if self.a in HALF_TYPES else BFLOAT16
        return default if out_dtype is None else canonical_dtype(out_dtype, OUTPUT_TYPES, "out_dtype")

    def result(self, out_dtype: Any) -> str:
        if self.unrounded == FLOAT32:
            return self.float_result(out_dtype)
        return self.sums if out_dtype is None else canonical_dtype(out_dtype, (self.sums, *OUTPUT_TYPES), "out_dtype")

    def axes(self) -> Axes:
        return Axes(total=tirx.Var("total", self.sums))

    def scales(
        self, axes: Axes, rows: Sides, choice: Sides, n: ir.Expr, k: ir.Expr, *, for_each_choice: bool
    ) -> tuple[ir.TensorLoad, ir.TensorLoad] | None:
        """Those of one term. `choice` picks B's matrix, each of which may have its own scale even under "tensor"."""
        k_block, single = (axes.depth // SCALE_BLOCK, tirx.ceildiv(k, SCALE_BLOCK)), [(0, 1)]
        match self.scaling:
            case "tensor":
                return _scale("SA", single), _scale("SB", choice if for_each_choice else single)
            case "rowwise":
                return _scale("SA", rows), _scale("SB", [*choice, (axes.column, n)])
            case "block":  # A's strides are symbolic, so that either layout serves
                n_block = (axes.column // SCALE_BLOCK, tirx.ceildiv(n, SCALE_BLOCK))
                strides = [index_var(f"SA_stride{axis}") for axis in range(len(rows) + 1)]
                return _scale("SA", [*rows, k_block], strides), _scale("SB", [*choice, n_block, k_block])
        return None

    def product(
        self,
        axes: Axes,
        sizes: Sequence[ir.Expr],
        operands: tuple[ir.TensorLoad, ir.TensorLoad],
        scales: tuple[ir.TensorLoad, ir.TensorLoad] | None,
        out: ir.TensorLoad,
        routing_params: Sequence[tirx.Buffer] = (),
    ) -> Product:
        """`sizes` are the batches, M, N and K. Scales that are the same for all terms leave the sum."""
        (a, b), value, per_block = operands, axes.total, scales if self.scaling == "block" else None
        if scales and not per_block:
            value = value.astype(FLOAT32) * (scales[0] * scales[1])
        tensors = [load.source for load in ([a, scales[0], b, scales[1]] if scales else [a, b])]
        store = tirx.BufferStore(out.source, value.astype(dtype_of(out)), out.indices)
        batches, m, n, k = sizes
        params = [*tensors, *routing_params, out.source]
        return Product(params, axes, batches, m, n, k, a, b, [store], per_block, attrs=ENTRY)


def _scale(name: str, sides: Sides, strides: Sequence[tirx.Var] = ()) -> ir.TensorLoad:
    indices, shape = zip(*sides, strict=True)
    return tensor(name, shape, FLOAT32, strides)[indices]
