"""Schedule and build one function of a Relax module. The work can be sent to another process."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm import ir, s_tir, tirx
from tvm.ir.transform import PassContext
from tvm.s_tir import dlight

from tirlower import schedules
from tirlower.driver.build import build
from tirlower.driver.kernel import Kernel
from tirlower.driver.lowering import message_of
from tirlower.driver.pipeline import Pipeline
from tirlower.driver.target import parse_target
from tirlower.errors import ScheduleError, TirlowerError, TirlowerWarning
from tirlower.ir.nodes import constant, find, variables

# Those of TVM's own CUDA pipeline.
_DLIGHT_RULES = ("Matmul", "GEMV", "Reduction", "GeneralReduction", "Fallback")
_STATIC_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class Builder:
    target: str  # as JSON
    expected_m: int | None
    pipeline: Pipeline | None
    dump_dir: Path | None
    nvrtc_options: tuple[str, ...]

    def build(self, name: str, func: tirx.PrimFunc) -> Kernel:
        """Remarks stay on the kernel, for the caller to report."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", TirlowerWarning)
                return build(
                    self.schedule(func).with_attr("global_symbol", name),
                    self.target,
                    pipeline=self.pipeline,
                    dump_dir=self.dump_dir and self.dump_dir / name,
                    nvrtc_options=self.nvrtc_options,
                )
        except TirlowerError as error:
            error.args = (f"In {name}: {error}",)
            raise

    def build_under(self, context: dict[str, Any], name: str, func: tirx.PrimFunc) -> Kernel:
        """For another thread or process, which the caller's PassContext does not reach."""
        with PassContext(**context):
            return self.build(name, func)

    def schedule(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        if _is_scheduled(func):
            return func
        if any(map(_is_matrix_product, find(func.body, s_tir.SBlock))):
            return schedules.auto(func, expected_m=self.expected_m).mod["main"]
        return self._by_dlight(func)

    def _by_dlight(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        # Without the limit, dlight assumes the same one, and logs a warning each time.
        target = parse_target({"max_shared_memory_per_block": _STATIC_SHARED_BYTES, **json.loads(self.target)})
        failure = "no rule applies"
        for name in _DLIGHT_RULES:
            try:
                with target:
                    sch = getattr(dlight.gpu, name)().apply(func, target, False)
            except (s_tir.ScheduleError, AssertionError, RuntimeError, ValueError) as error:
                failure = f"its rule {name} says: {message_of(error)}"  # a rule may accept a function, and then fail
            else:
                if sch is not None:
                    return sch.mod["main"]
        raise ScheduleError(f"dlight cannot schedule the function; {failure}. Bind its loops to threads yourself.")


def current_context() -> dict[str, Any]:
    """The ambient PassContext as keywords that can be pickled. That leaves its instruments out."""
    context = PassContext.current()
    return {
        "opt_level": context.opt_level,
        "required_pass": list(map(str, context.required_pass)),
        "disabled_pass": list(map(str, context.disabled_pass)),
        "config": {str(key): value for key, value in context.config.items()},
    }


def _is_scheduled(func: tirx.PrimFunc) -> bool:
    return (
        bool(func.attrs.get("tirx.is_scheduled"))
        or any(loop.thread_binding is not None for loop in find(func.body, tirx.For))
        or any(attribute.attr_key == "thread_extent" for attribute in find(func.body, tirx.AttrStmt))
    )


def _is_matrix_product(block: s_tir.SBlock) -> bool:
    """Whether the block sums products, and each factor has an axis that the other lacks.

    With a single row there is nothing for the tensor cores to reuse, and dlight's GEMV streams the weights as well.
    """
    if not any(axis.iter_type == tirx.IterVar.CommReduce for axis in block.iter_vars):
        return False
    spatial = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.DataPar]
    long_axes = {axis.var for axis in spatial if constant(axis.dom.extent) != 1}

    def walked(factor: ir.Expr) -> set[tirx.Var]:
        return variables([list(load.indices) for load in find(factor, ir.TensorLoad)]) & long_axes

    return any(
        walked(term.a) - walked(term.b) and walked(term.b) - walked(term.a) for term in find(block.body, tirx.Mul)
    )
