"""Dense matrix products."""

import functools
from typing import Any

from tvm import ir, s_tir

from tirlower.schedules.config import Config, ConfigLike, choice_of, whole_number
from tirlower.schedules.dtypes import BFLOAT16
from tirlower.schedules.epilogues import Epilogue, Inputs, UserEpilogue
from tirlower.schedules.gemm.dispatch import schedule_product
from tirlower.schedules.gemm.formats import Format, Sides
from tirlower.schedules.gemm.spec import as_expr, index_var, strided_tensor, tensor


def matmul(
    M: int | None,
    N: int,
    K: int,
    dtype: Any = BFLOAT16,
    layout: str = "NT",
    *,
    batch: int | None = None,
    scaling: str | None = None,
    strided: bool | str = False,
    expected_m: int | None = None,
    out_dtype: Any = None,
    config: ConfigLike = None,
    epilogue: Epilogue | None = None,
    inputs: Inputs = None,
) -> s_tir.Schedule:
    """Schedule c[M, N] = a @ b. The kernel takes (a, b, c), or with `scaling`, (a, a_scales, b, b_scales, c).

    M           None makes it dynamic. The kernel then holds a few configurations and picks one at each call, unless
                `expected_m` or `config` settles on one.
    dtype       Of both operands, or a pair. The two FP8 types may mix, and so may int8 and uint8.
    layout      "NN" is a[M, K] and b[K, N]. A "T" means that the operand is stored transposed.
    batch       Gives every tensor a leading axis of this extent, except per-tensor scales.
    scaling     Float32 scales for 8-bit operands. "tensor": one for each, of shape [1]. "rowwise": a_scales[M] and
                b_scales[N]. "block", for FP8: a_scales[M, ceil(K / 128)] with any strides, and
                b_scales[ceil(N / 128), ceil(K / 128)], whatever the layout.
    strided     The strides of a, b and c are read at each call, so rows may be padded. The last stride is 1.
                "aligned" leaves out the slow kernel for strides that are no multiple of 16 bytes, and refuses them.
    out_dtype   bfloat16, float16 or float32. By default it is a 16-bit `dtype`, int32 for unscaled integers, and
                otherwise bfloat16.
    config      A Config, its text or a dict. The planner fills in whatever it leaves unset.
    epilogue    A function from the unrounded product, as a `te.Tensor`, to one or several that take the place of c.
                Those that are float32 are stored as `out_dtype`.
    inputs      The epilogue's other parameters by name, each an array, a `tiles.tensor` or a `tiles.scalar`. The
                kernel takes them before its results. The size "M" is the product's.
    """
    form, layout = Format.of(dtype, scaling), choice_of(layout, ("NN", "NT", "TN", "TT"), "layout")
    only_aligned = isinstance(strided, str) and choice_of(strided, ("aligned",), "strided")
    fused = UserEpilogue.of(epilogue, inputs, form, out_dtype)
    expected_m = None if expected_m is None else whole_number(expected_m, "expected_m")

    axes = form.axes()
    m = index_var("M") if M is None else as_expr(whole_number(M, "M"))
    n, k = as_expr(whole_number(N, "N")), as_expr(whole_number(K, "K"))
    batches = as_expr(1 if batch is None else whole_number(batch, "batch"))
    lead = [] if batch is None else [(axes.batch, batches)]
    rows, columns, depth = (axes.row, m), (axes.column, n), (axes.depth, k)

    def element(name: str, sides: Sides, element_type: str) -> ir.TensorLoad:
        indices, shape = zip(*lead, *sides, strict=True)
        return (strided_tensor if strided else tensor)(name, shape, element_type)[indices]

    a = element("A", [rows, depth] if layout[0] == "N" else [depth, rows], form.a)
    b = element("B", [depth, columns] if layout[1] == "N" else [columns, depth], form.b)
    c = element("C", [rows, columns], form.unrounded if fused else form.result(out_dtype))
    scales = form.scales(axes, [*lead, rows], lead, n, k, for_each_choice=False)
    product = form.product(axes, (batches, m, n, k), (a, b), scales, c)
    tiler = functools.partial(schedule_product, expected_m=expected_m, any_stride=not only_aligned)
    return fused.on_dense(product, Config.of(config), tiler, expected_m) if fused else tiler(product, config)
