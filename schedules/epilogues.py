"""A user's epilogue on a built-in product. It is written in TE, and fused as `auto` would fuse it.

    def gated(product, bias, group):
        rows, half = product.shape[0], product.shape[1] // 2
        value = te.compute(product.shape, lambda i, j: product[i, j] + bias[group, j])
        return te.compute((rows, half), lambda i, j: te.sigmoid(value[i, j]) * value[i, j + half])

The product is handed over as a matched stage, so its operands and scales stay as the schedule wrote them.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import s_tir, te, tirx

from tirlower.errors import ScheduleError
from tirlower.ir.nodes import dtype_of, substitute, variables
from tirlower.schedules.config import Config
from tirlower.schedules.dtypes import FLOAT32
from tirlower.schedules.gemm.formats import Format
from tirlower.schedules.gemm.spec import Product, strided_tensor, tensor
from tirlower.schedules.matching.assembly import Assembly, Tiler
from tirlower.schedules.matching.matmul import Matmul
from tirlower.schedules.matching.partition import Fusions, partition
from tirlower.schedules.matching.signature import Declined, Signature
from tirlower.schedules.matching.stages import Graph, Opaque, Reduction, Stage, new_stage, read_function
from tirlower.schedules.tiles.arguments import described, parameter

Epilogue = Callable[..., te.Tensor | Sequence[te.Tensor]]
Inputs = Mapping[str, Any] | None


@dataclass(frozen=True, eq=False)
class UserEpilogue:
    """Its methods take a product that stores its scaled sum, unrounded, to its last parameter."""

    function: Epilogue
    inputs: Mapping[str, Any]
    out_dtype: str  # of the results that are float32

    @staticmethod
    def of(function: Epilogue | None, inputs: Inputs, form: Format, out_dtype: Any) -> "UserEpilogue | None":
        if function is None and inputs is None:
            return None
        if not callable(function):
            raise ScheduleError(f"epilogue={function!r} must be a function of the product and of each of `inputs`.")
        inputs = {} if inputs is None else inputs
        if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
            raise ScheduleError("`inputs` maps the epilogue's parameters to tensors: {'bias': tiles.tensor(N)}.")
        return UserEpilogue(function, inputs, form.float_result(out_dtype))

    def on_dense(self, product: Product, config: Config, tiler: Tiler, expected_m: int | None) -> s_tir.Schedule:
        signature, graph = self._read(product, None)
        return Assembly(signature, product.attrs, config, tiler).with_most_fused([graph], expected_m)

    def on_grouped(self, product: Product, config: Config, tiler: Tiler, group: tirx.Var) -> s_tir.Schedule:
        """Only the product's own kernel knows which rows are real, and their `group`. So all of it must fuse."""
        signature, graph = self._read(product, group)
        part, weights = partition(graph, Fusions.COLUMNS), signature.renamed(product.b.source)
        for kernel in part.groups:
            is_ours = kernel.products and all(each.b.source.same_as(weights) for each in kernel.products)
            if not is_ours:
                raise ScheduleError(
                    f"The epilogue of a grouped product must fit in its kernel, and {kernel.root.name} does not: "
                    f"{kernel.why or 'it is another product'}. Compute that afterwards."
                )
        return Assembly(signature, product.attrs, config, tiler).schedule([part])

    def _read(self, product: Product, group: tirx.Var | None) -> tuple[Signature, Graph]:
        func = self._function(product, group)
        signature = Signature(func)
        stand_in = signature.params.pop(len(product.params) - 1)
        try:
            graph, *others = read_function(func, signature)
            if others or isinstance(graph, Opaque):
                raise Declined(next(part.why for part in (graph, *others) if isinstance(part, Opaque)))
        except Declined as why:
            raise ScheduleError(f"The epilogue cannot be fused, because {why}. Write it with te.compute.") from None
        if stand_in not in variables([stage.value for stage in graph.stages]):
            raise ScheduleError("No result of the epilogue depends on the product.")
        sums, scaled = _stages(product, signature)
        stages = [replace(stage, value=substitute(stage.value, {stand_in: scaled.buffer})) for stage in graph.stages]
        return signature, Graph([sums, scaled, *stages], graph.results)

    def _function(self, product: Product, group: tirx.Var | None) -> tirx.PrimFunc:
        """Of the product's parameters, the inputs and the results. It reads the product's output, and holds no sum."""
        place, sizes = product.outputs[0].buffer, {"M": product.m}
        declared = [parameter(name, _described(name, each), sizes) for name, each in self.inputs.items()]
        given = [
            te.placeholder(list(each.shape), dtype_of(each), name) if tirx.is_buffer_var(each) else each
            for name, each in zip(("product", *self.inputs), (place, *declared), strict=True)
        ]
        named, takes = dict(zip(self.inputs, given[1:], strict=True)), inspect.signature(self.function)
        if group is not None and group.name in takes.parameters:
            named.setdefault(group.name, group)
        try:
            takes.bind(given[0], **named)
        except TypeError as error:
            raise ScheduleError(f"The epilogue is given the product, and by name {list(named)}: {error}.") from None
        results = self._results(self.function(given[0], **named), given)

        traced = te.create_prim_func([*given, *results, *([] if group is None else [group])])
        declare = strided_tensor if len(place.strides) else tensor
        own = [place, *declared, *(declare(each.name, list(each.shape), str(each.dtype)) for each in results)]
        body = substitute(traced.body, dict(zip(traced.params, own, strict=False)))
        return tirx.PrimFunc([*product.params[:-1], *own], body)

    def _results(self, returned: Any, given: list[Any]) -> list[te.Tensor]:
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        if not results or not all(isinstance(each, te.Tensor) and len(each.shape) for each in results):
            raise ScheduleError(f"An epilogue returns one te.Tensor or several, and this returned {returned!r}.")
        known, waiting = {each.op for each in given if isinstance(each, te.Tensor)}, [each.op for each in results]
        while waiting:
            if (op := waiting.pop()) in known:
                continue
            if isinstance(op, te.PlaceholderOp):
                raise ScheduleError(f"The epilogue reads {op.name}, which is none of its `inputs`. Declare it there.")
            known.add(op)
            waiting += [each.op for each in op.input_tensors]

        def stored(result: te.Tensor, name: str) -> te.Tensor:
            dtype = self.out_dtype if result.dtype == FLOAT32 else result.dtype
            return te.compute(result.shape, lambda *at: result[at].astype(dtype), name)

        return [stored(each, f"C{at or ''}") for at, each in enumerate(results)]


def _described(name: str, given: Any) -> Any:
    if (found := described(given)) is None:
        raise ScheduleError(f"inputs[{name!r}] is {given!r}, and must be an array, a tiles.tensor or a tiles.scalar.")
    return found


def _stages(product: Product, signature: Signature) -> tuple[Matmul, Stage]:
    """The sum, and the sum with its scales, in the signature's tensors."""
    axes, (store, term, a, b) = product.axes, signature.renamed([*product.outputs, product.term, product.a, product.b])
    extents, zero = dict(zip(store.indices, store.buffer.shape, strict=True)), tirx.const(0, dtype_of(axes.total))
    sums = Matmul(
        new_stage("product", extents, zero).buffer,
        list(extents),
        term,
        Reduction({axes.depth: product.k}, tirx.Add, zero),
        a=a,
        b=b,
        row=axes.row,
        column=axes.column,
        block_scales=product.block_scales and tuple(signature.renamed(list(product.block_scales))),
    )
    return sums, new_stage("scaled", extents, substitute(store.value, {axes.total: sums.element}))
