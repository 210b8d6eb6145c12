"""Tile schedules that a user might write, and that no built-in schedule does. See helpers.py for the notation."""

import re
import textwrap

from tests.schedules import epilogue_cases, grouped_cases, matmul_cases

DECLARATIONS = """
A = float16(192, 192)
B = float16(192, 192)
R = float16(192, 192)
I = int32(192)
C = float16(192, 192)
a = shared.float16(64, 64)
b = shared.float16(64, 64)
c = shared.float16(64, 64)
d = shared.float16(64, 64)
r = shared.float16(64, 64)
v = shared.int32(64)
acc = local.float32(64, 64)
two = local.float32(64, 64)
p = local.float16(64, 64)
row = local.float32(64)
n = local.int32(1)
for y in blocks(3):
    for x in blocks(3):
"""
HERE = "[y * 64 + i, x * 64 + j]"
CLEAR = "each i, j in 64, 64: acc[i, j] = T.float32(0)"
LOAD_A = "copy i, j in 64, 64: a[i, j] = A[y * 64 + i, k * 64 + j]"
LOAD_B = "copy i, j in 64, 64: b[i, j] = B[x * 64 + i, k * 64 + j]"
LOAD_R = f"copy i, j in 64, 64: r[i, j] = R{HERE}"
MMA = "mma i, j, l in 64, 64, 64: acc[i, j] += f32(a[i, l]) * f32(b[j, l])"
ROUND = "each i, j in 64, 64: c[i, j] = f16(acc[i, j])"
ADD_R = "each i, j in 64, 64: c[i, j] = f16(acc[i, j] + f32(r[i, j]))"
FIRST_ROW = "each i in 64: row[i] = T.float32(1)"
REDUCE = "reduce i, j in 64, 64:"
STORE = f"copy i, j in 64, 64: C{HERE} = c[i, j]"


def under(header, *lines):
    return "\n".join([header, textwrap.indent("\n".join(lines), "    ")])


def k_loop(*lines, trips=3):
    return under(f"for k in range({trips}):", *lines)


def each(statement):
    return f"each i, j in 64, 64: {statement}"


def copy(statement):
    return f"copy i, j in 64, 64: {statement}"


def program(*lines):
    """A grid of 3 x 3 tiles with this body. Tiles that it does not name are not declared."""
    body = "\n".join(lines)
    named = set(re.findall(r"(\w+)\[", body))
    kept = [line for line in DECLARATIONS.splitlines() if "." not in line or line.split()[0] in named]
    return "\n".join([*kept, textwrap.indent(body, " " * 8)])


def taller(text):
    """With tiles of 128 rows, for two warpgroups. Only for programs that keep rows and columns apart."""
    for name in "acr":
        text = text.replace(f"{name} = shared.float16(64,", f"{name} = shared.float16(128,")
    for name in "ARC":
        text = text.replace(f"{name} = float16(192,", f"{name} = float16(384,")
    lines = text.replace("local.float32(64", "local.float32(128").replace("y * 64", "y * 128").splitlines()
    return "\n".join(s if ": b[" in s or ": d[" in s else s.replace(" in 64", " in 128") for s in lines)


MAIN = k_loop(LOAD_A, LOAD_B, MMA)
PRODUCT = f"{CLEAR}\n{MAIN}"
LOAD_D = copy("d[i, j] = R[x * 64 + i, k * 64 + j]")
MATMUL = program(PRODUCT, ROUND, STORE)
RESIDUAL = program(PRODUCT, LOAD_R, ADD_R, STORE)
PROMOTED = program(
    each("two[i, j] = T.float32(0)"),
    k_loop(LOAD_A, LOAD_B, CLEAR, MMA, each("two[i, j] += acc[i, j] * T.float32(2)")),
    each("c[i, j] = f16(two[i, j])"),
    STORE,
)
DYNAMIC = (
    program(
        CLEAR,
        k_loop(
            copy("a[i, j] = pad(A, y * 64 + i, k * 64 + j)"),
            copy("b[i, j] = pad(B, x * 64 + i, k * 64 + j)"),
            MMA,
            trips="T.ceildiv(K, 64)",
        ),
        ROUND,
        copy(f"if y * 64 + i < M: C{HERE} = c[i, j]"),
    )
    .replace("A = float16(192, 192)", "A = float16(M, K)")
    .replace("B = float16(192, 192)", "B = float16(192, K)")
    .replace("C = float16(192,", "C = float16(M,")
    .replace("y in blocks(3)", "y in blocks(T.ceildiv(M, 64))")
)
BATCHED = (
    MATMUL.replace("A = float16(", "A = float16(3, ")
    .replace("C = float16(", "C = float16(3, ")
    .replace("A[y * 64", "A[z, y * 64")
    .replace("C[y * 64", "C[z, y * 64")
    .replace(
        "for y in blocks(3):\n    for x in blocks(3):",
        "for z in blocks(3):\n  for y in blocks(1):\n    for x in blocks(3):",
    )
)

RIGHT = {
    "matmul": MATMUL,
    "residual": RESIDUAL,
    "promoted": PROMOTED,
    "dynamic": DYNAMIC,
    "batched": BATCHED,
    "elementwise only": program(each(f"C{HERE} = A{HERE} + B{HERE}")),
    "elementwise through tiles": program(LOAD_R, each("c[i, j] = r[i, j] * r[i, j]"), STORE),
    "copy only": program(copy(f"c[i, j] = A{HERE}"), STORE),
    "copy only in a loop": program(
        k_loop(copy("c[i, j] = A[y * 64 + i, k * 64 + j]"), copy("C[y * 64 + i, k * 64 + j] = c[i, j]"))
    ).replace("x in blocks(3)", "x in blocks(1)"),
    "transpose only": program(copy("r[i, j] = R[x * 64 + i, y * 64 + j]"), each("c[i, j] = r[j, i]"), STORE),
    "two mmas into one accumulator": program(
        CLEAR, k_loop(LOAD_A, LOAD_B, LOAD_D, MMA, MMA.replace("b[", "d[")), ROUND, STORE
    ),
    "two accumulators": taller(
        program(
            CLEAR,
            each("two[i, j] = T.float32(0)"),
            k_loop(LOAD_A, LOAD_B, MMA, LOAD_D, MMA.replace("b[", "d[").replace("acc", "two")),
            each("c[i, j] = f16(acc[i, j] - two[i, j])"),
            STORE,
        )
    ),
    "back to back": program(
        PRODUCT,
        each("r[i, j] = f16(T.min(T.max(acc[i, j], T.float32(-4)), T.float32(4)))"),
        copy("d[i, j] = R[i, x * 64 + j]"),
        each("two[i, j] = T.float32(0)"),
        "mma i, j, l in 64, 64, 64: two[i, j] += f32(r[i, l]) * f32(d[l, j])",
        each("c[i, j] = f16(two[i, j])"),
        STORE,
    ),
    "back to back in the loop": taller(
        program(
            each("two[i, j] = T.float32(0)"),
            k_loop(
                LOAD_A,
                LOAD_B,
                LOAD_D,
                CLEAR,
                MMA,
                each("r[i, j] = f16(T.min(T.max(acc[i, j], T.float32(-4)), T.float32(4)))"),
                "mma i, j, l in 64, 64, 64: two[i, j] += f32(r[i, l]) * f32(d[l, j])",
            ),
            each("c[i, j] = f16(two[i, j])"),
            STORE,
        )
    ),
    "an operand in registers": taller(
        program(
            each("two[i, j] = T.float32(0)"),
            k_loop(
                LOAD_A,
                LOAD_B,
                LOAD_D,
                CLEAR,
                MMA,
                each("p[i, j] = f16(T.min(T.max(acc[i, j], T.float32(-4)), T.float32(4)))"),
                "mma i, j, l in 64, 64, 64: two[i, j] += f32(p[i, l]) * f32(d[l, j])",
            ),
            each("c[i, j] = f16(two[i, j])"),
            STORE,
        ).replace("p = local.float16(64,", "p = local.float16(128,")
    ),
    "operands edited in place": taller(
        program(
            CLEAR,
            k_loop(
                LOAD_A,
                LOAD_B,
                each("a[i, j] = a[i, j] + a[i, j]"),
                each("b[i, j] = T.max(b[i, j], f16(T.float32(0)))"),
                MMA,
            ),
            ROUND,
            STORE,
        )
    ),
    "one operand loaded once": program(CLEAR, copy("a[i, j] = A[y * 64 + i, j]"), k_loop(LOAD_B, MMA), ROUND, STORE),
    "a tile times itself": program(CLEAR, k_loop(LOAD_A, MMA.replace("b[", "a[")), ROUND, STORE),
    "no k loop": program(CLEAR, LOAD_A.replace("k * 64 + ", ""), LOAD_B.replace("k * 64 + ", ""), MMA, ROUND, STORE),
    "a vectorised k loop": MATMUL.replace("k in range(3)", "k in T.vectorized(3)"),
    "zero k": program(CLEAR, k_loop(LOAD_A, LOAD_B, MMA, trips=0), ROUND, STORE),
    "k from data": program(CLEAR, k_loop(LOAD_A, LOAD_B, MMA, trips="I[y]"), ROUND, STORE),
    "k from the column": program(CLEAR, k_loop(LOAD_A, LOAD_B, MMA, trips="x + 1"), ROUND, STORE),
    "k does not start at zero": program(CLEAR, k_loop(LOAD_A, LOAD_B, MMA, trips="y, 3"), ROUND, STORE),
    "nested k loops": program(
        CLEAR, k_loop(under("for h in range(2):", LOAD_A, LOAD_B.replace("k *", "h *"), MMA)), ROUND, STORE
    ),
    "loads at two depths": program(
        CLEAR, k_loop(LOAD_A, under("for h in range(2):", LOAD_B.replace("k *", "h *"), MMA)), ROUND, STORE
    ),
    "an uneven loop before the last": program(
        CLEAR,
        under("for h in range(y + 1):", *(s.replace("k *", "h *") for s in (LOAD_A, LOAD_D)), MMA.replace("b[", "d[")),
        k_loop(LOAD_A.replace(" a[", " r["), LOAD_B, MMA.replace("(a[", "(r[")),
        ROUND,
        STORE,
    ),
    "skipped k tiles": program(CLEAR, k_loop(under("if I[y + k] > 0:", LOAD_A, LOAD_B, MMA)), ROUND, STORE),
    "skipped mmas": program(CLEAR, k_loop(LOAD_A, LOAD_B, under("if I[x + k] > 0:", MMA)), ROUND, STORE),
    "guard on the column": program(under("if x <= y:", PRODUCT, ROUND, STORE)),
    "guard on data": program(under("if I[y] != 2 and I[x] > 0:", PRODUCT, ROUND, STORE)),
    "guard with an else": program(
        under("if I[y] > 0:", PRODUCT, ROUND, STORE), under("else:", each(f"C{HERE} = R{HERE}"))
    ),
    "guard on the product alone": program(CLEAR, under("if I[x] > 0:", MAIN), ROUND, STORE),
    "guard on the store alone": program(PRODUCT, ROUND, under("if I[x + y] > 0:", STORE)),
    "a scalar walks k": program(
        CLEAR,
        "n[0] = I[y]",
        k_loop(LOAD_A.replace("k *", "n[0] *"), LOAD_B, MMA, "n[0] = (n[0] + 1) % 3"),
        LOAD_R.replace("x *", "n[0] *"),
        ADD_R,
        STORE,
    ),
    "a scalar changes before the residual": program(
        CLEAR, "n[0] = 0", k_loop(LOAD_A, LOAD_B, MMA, "n[0] = k"), LOAD_R.replace("x *", "n[0] *"), ADD_R, STORE
    ),
    "a scalar carried between tiles": program(
        "n[0] = 0",
        under("for t in range(3):", PRODUCT, ROUND, STORE.replace("x *", "(2 - t) *"), "n[0] = n[0] + 1").replace(
            "B[x *", "B[n[0] *"
        ),
    ).replace("x in blocks(3)", "x in blocks(1)"),
    "a while loop": program(
        CLEAR,
        "n[0] = 0",
        under("while n[0] < I[x]:", *(s.replace("k *", "n[0] *") for s in (LOAD_A, LOAD_B)), MMA, "n[0] = n[0] + 1"),
        ROUND,
        STORE,
    ),
    "transposed through shared": program(
        PRODUCT, each("c[j, i] = f16(acc[i, j])"), copy("C[x * 64 + i, y * 64 + j] = c[i, j]")
    ),
    "transposed from registers": program(PRODUCT, each("C[x * 64 + j, y * 64 + i] = f16(acc[i, j])")),
    "transposed residual": program(PRODUCT, LOAD_R, ADD_R.replace("r[i, j]", "r[j, i]"), STORE),
    "other rows and columns through shared": taller(
        program(
            PRODUCT,
            ROUND.replace("c[i, j] =", "r[i, j] ="),
            each("c[i, j] = r[(i + 70) % 128, 63 - j] - r[0, j]"),
            STORE,
        )
    ),
    "a row vector": program(
        PRODUCT, "each i in 64: row[i] = f32(R[y * 64 + i, 0])", each("c[i, j] = f16(acc[i, j] * row[i])"), STORE
    ),
    "chunks placed by data": program(
        PRODUCT,
        under(
            "for h in range(2):",
            "at: T.let = (I[0] + h) % 2",
            "each i, j in 64, 32: c[i, j] = f16(acc[i, h * 32 + j])",
            "copy i, j in 64, 32: C[y * 64 + i, x * 64 + at * 32 + j] = c[i, j]",
        ),
    ).replace("c = shared.float16(64, 64)", "c = shared.float16(64, 32)"),
    "two halves stored apart": program(
        PRODUCT,
        "each i, j in 64, 32: C[y * 64 + i, x * 64 + j] = f16(acc[i, j])",
        "each i, j in 64, 32: C[y * 64 + i, x * 64 + 32 + j] = f16(acc[i, 32 + j])",
    ),
    "a store that starts before the tensor": program(
        PRODUCT, ROUND, copy("if 0 <= y * 64 + i - 8: C[y * 64 + i - 8, x * 64 + j] = c[i, j]")
    ),
    "gathered rows": program(CLEAR, k_loop(LOAD_A.replace("y * 64 + i", "I[y * 64 + i]"), LOAD_B, MMA), ROUND, STORE),
    "rows gathered along the depth": program(
        CLEAR,
        k_loop(copy("a[i, j] = A[I[k * 64 + i], y * 64 + j]"), LOAD_B, MMA.replace("a[i, l]", "a[l, i]"), trips="I[y]"),
        ROUND,
        STORE,
    ),
    "gathered rows and a residual": program(
        CLEAR,
        k_loop(LOAD_A.replace("y * 64 + i", "I[y * 64 + i]"), LOAD_B, MMA),
        LOAD_R,
        each("two[i, j] = acc[i, j] + f32(r[i, j])"),
        each(f"C{HERE} = f16(two[i, j])"),
    ),
    "rows gathered through a tile": program(
        CLEAR,
        k_loop("copy i in 64: v[i] = I[k * 64 + i]", LOAD_A.replace("y * 64 + i", "y * 64 + v[i]"), LOAD_B, MMA),
        ROUND,
        STORE,
    ),
    "a box placed by a tile operation": program(
        CLEAR,
        k_loop(LOAD_B, "each i in 1: n[i] = I[k + i]", LOAD_A.replace("k *", "n[0] *"), MMA),
        ROUND,
        STORE,
    ),
    "a residual that the peers have in common": program(LOAD_R.replace("y * 64 + ", ""), PRODUCT, ADD_R, STORE),
    "in place by tma": program(PRODUCT, LOAD_R.replace("R[", "C["), ADD_R, STORE),
    "in place and transposed": program(LOAD_R.replace("R[", "C["), each("c[i, j] = r[j, i]"), STORE),
    "in place through the accumulator": program(each(f"acc[i, j] = f32(C{HERE})"), MAIN, ROUND, STORE),
    "summed in the tensor": program(k_loop(LOAD_A, LOAD_B, CLEAR, MMA, each(f"C{HERE} += f16(acc[i, j])"))),
    "a load that nothing reads": program(LOAD_R, PRODUCT, ROUND, STORE),
    "another thread's row": program(PRODUCT, each("c[i, j] = f16(acc[63 - i, j])"), STORE),
    "another thread's column": program(PRODUCT, each("c[i, j] = f16(acc[i, 0])"), STORE),
    "a vector read by row and by column": program(
        PRODUCT, "each i in 64: row[i] = f32(R[i, 0])", each("c[i, j] = f16(acc[i, j] * row[i] + row[j])"), STORE
    ),
    "a zeroed operand": program(
        each("b[i, j] = T.float16(0)"), each("acc[i, j] = T.float32(5)"), k_loop(LOAD_A, MMA), ROUND, STORE
    ),
    "two accumulators on two channels": program(
        CLEAR,
        each("two[i, j] = T.float32(0)"),
        k_loop(
            LOAD_A,
            LOAD_B,
            LOAD_A.replace(" a[", " r["),
            LOAD_D,
            MMA,
            MMA.replace("(a[", "(r[").replace("b[", "d[").replace("acc", "two"),
        ),
        each("c[i, j] = f16(acc[i, j] - two[i, j])"),
        STORE,
    ),
    "a row's maximum, stored": program(
        PRODUCT,
        FIRST_ROW,
        f"{REDUCE} row[i] = T.max(row[i], acc[i, j])",
        "each i in 64: C[y * 64 + i, x] = f16(row[i])",
    ),
    "a row's sum over the trips": program(
        FIRST_ROW.replace("(1)", "(0)"),
        k_loop(
            LOAD_A, LOAD_B, CLEAR, MMA, "each i in 64: row[i] = row[i] * T.float32(2)", f"{REDUCE} row[i] += acc[i, j]"
        ),
        each(f"C{HERE} = f16(row[i])"),
    ),
    "a row's sum of a shared tile": program(
        LOAD_R, FIRST_ROW, f"{REDUCE} row[i] -= f32(r[i, j])", each(f"C{HERE} = f16(row[i]) * r[i, j]")
    ),
    "a column's minimum": program(
        PRODUCT, FIRST_ROW, f"{REDUCE} row[j] = T.min(row[j], acc[i, j])", each(f"C{HERE} = f16(acc[i, j] - row[j])")
    ),
    "a sum of few, ragged rows": program(
        "each i in 5: row[i] = T.float32(1)",
        "reduce i, j in 5, 50: row[i] += f32(R[y * 64 + i, x * 64 + j])",
        "each i in 5: C[y * 64 + i, x] = f16(row[i])",
    ),
    "a bias that TMA loads": "S = float16(192)\ns = shared.float16(64)"
    + program(PRODUCT, "copy i in 64: s[i] = S[x * 64 + i]", ADD_R.replace("r[i, j]", "s[j]"), STORE),
    "an 8-bit tile taken both ways round": program(
        CLEAR, k_loop(LOAD_A, MMA.replace("b[j, l]", "a[l, j]")), ROUND, STORE
    )
    .replace("A = float16", "A = float8_e4m3fn")
    .replace("a = shared.float16", "a = shared.float8_e4m3fn"),
    "indices that exist only under a guard": program(
        copy("r[i, j] = T.if_then_else(y < 2, A[I[y * 96] * 64 + i, j], T.float16(0))"),
        copy("d[i, j] = T.if_then_else(y < 2, A[I[y * 96] + 2 * i, j], T.float16(0))"),
        each(f"C{HERE} = r[i, j] + d[i, j]"),
    ),
    "columns that exist only under a guard": program(
        LOAD_R,
        PRODUCT,
        each(f"C{HERE} = T.if_then_else(j >= 8, r[i, j - 8], f16(acc[i, j + 56]))"),
    ),
    "an operand decoded by a difference that wraps": "W = uint8(64, 64)"
    + program(
        CLEAR,
        each("p[i, j] = f16((W[i, j] & T.uint8(15)) - T.uint8(8))"),
        k_loop(LOAD_B, MMA.replace("(a[", "(p["), trips=1),
        each(f"C{HERE} = f16(acc[i, j])"),
    ),
    "a mask with a name in it": program(
        PRODUCT,
        "end = T.int32()",
        each("two[i, j] = T.Let(T.Select(j < end, acc[i, j], T.float32(0)), where={end: I[i] + 9})"),
        each(f"C{HERE} = f16(two[i, j])"),
    ),
    "two kernels": MATMUL
    + "\nfor y2 in blocks(3):\n    for x2 in blocks(3):\n"
    + textwrap.indent(each("R[y2 * 64 + i, x2 * 64 + j] = C[x2 * 64 + j, y2 * 64 + i]"), " " * 8),
}

# Each with what its refusal must say.
REFUSED = {
    "an accumulator written at another thread's element": (
        program(each("acc[63 - i, j] = f32(i)"), MAIN, ROUND, STORE),
        "must stay in registers",
    ),
    "an atomic": (
        program(LOAD_R, each(f"T.evaluate(T.cuda.atomic_add(T.address_of(C{HERE}), r[i, j]))")),
        "atomic_add",
    ),
    "an atomic's result": (program(each(f"C{HERE} = T.cuda.atomic_add(T.address_of(R[0, 0]), A[i, j])")), "atomic_add"),
    "a call for its effect": (
        program(PRODUCT, each('T.evaluate(T.call_extern("int32", "log", i))'), ROUND, STORE),
        "log",
    ),
    "a product of rows": (
        program(PRODUCT, FIRST_ROW, f"{REDUCE} row[i] = row[i] * acc[i, j]", each(f"C{HERE} = f16(row[i])")),
        "max or min",
    ),
    "a shift within a tile": (
        program(LOAD_R, each("r[i, j] = r[i, (j + 1) % 64]"), each(f"C{HERE} = r[i, j]")),
        "second tile",
    ),
    "a row sum": (
        program(
            PRODUCT, "each i in 64: row[i] = T.float32(0)", each("row[i] += acc[i, j]"), each(f"C{HERE} = f16(row[i])")
        ),
        "one element in several iterations",
    ),
    "an unmarked nest": (
        program(PRODUCT, under("for i, j in T.grid(64, 64):", "c[i, j] = f16(acc[i, j])"), STORE),
        "Mark its",
    ),
    "a copy that computes": (program(copy(f"c[i, j] = A{HERE} + B{HERE}"), STORE), "Mark it 'elementwise'"),
    "a tile loaded twice": (program(CLEAR, k_loop(LOAD_A, LOAD_B, MMA, LOAD_A, MMA), ROUND, STORE), "loaded twice"),
    "a branch on a shared tile": (
        program(LOAD_R, under("if f32(r[0, 0]) > T.float32(0):", PRODUCT, ADD_R, STORE)),
        "reads r",
    ),
    "a branch on a local tile": (program(PRODUCT, ROUND, under("if acc[0, 0] > T.float32(0):", STORE)), "reads acc"),
    "read back after the store": (program(PRODUCT, ROUND, STORE, each(f"R{HERE} = C{HERE}")), "touches C again"),
    "one box stored in every trip": (program(CLEAR, k_loop(LOAD_A, LOAD_B, MMA, ROUND, STORE)), "touches C again"),
    "in place at a neighbour's tile": (
        program(copy("c[i, j] = C[y * 64 + i, (x + 1) % 3 * 64 + j]"), STORE),
        "another tile may write",
    ),
    "in place at another thread's element": (
        program(each("acc[i, j] = f32(C[y * 64 + j, x * 64 + i])"), each(f"C{HERE} = f16(acc[i, j])")),
        "overwrite",
    ),
    "overwritten before its load is awaited": (
        program(LOAD_R.replace("R[", "C["), each(f"C{HERE} = A{HERE}"), each(f"R{HERE} = r[i, j]")),
        "overwrite",
    ),
    "a guard on what the tile overwrites": (
        program(under("if f32(C[y * 64, x * 64]) > T.float32(0):", PRODUCT, ROUND, STORE)),
        "overwrite",
    ),
    "an accumulator that is never cleared": (program(MAIN, ROUND, STORE), "acc is read before it is written"),
    "a tile from the trip before": (
        program(
            CLEAR,
            k_loop(LOAD_A, under("if k > 0:", each("acc[i, j] += f32(r[j, i])")), each("r[i, j] = a[i, j]")),
            ROUND,
            STORE,
        ),
        "r is read before it is written",
    ),
    "a scalar carried across the grid": (
        program(each(f"C{HERE} = f16(n[0])"), "n[0] = n[0] + 1").replace("for y in", "n[0] = 0\nfor y in"),
        "outside",
    ),
}

REQUESTS = {
    "plain": {},
    "specialised": {"pipeline": {"k": 2}, "specialize": 1, "cluster": {"y": 2, "z": 2}},
    "deferred": {"pipeline": {"k": 3}, "specialize": 1, "persist": {"y": 2}, "cluster": {"y": 2}, "defer_stores": True},
    "ping-pong": {"pipeline": {"k": 2}, "specialize": 2, "persist": {"x": 2}, "cluster": {"x": 2}},
    "one role": {"pipeline": {"k": 2}, "persist": {"y": 1}, "cluster": {"x": 2, "y": 2}},
}


def _residual(name, config):
    return epilogue_cases.case(name, (300, 256, 320), [epilogue_cases.RESIDUAL], lambda x, r: x + r, config=config)


# Built-in schedules on which every optimising pass has something to do.
LEFT_OUT = {
    "residual": _residual("residual", "tile=128x256x64 cluster=2x1 stages=3 store_columns=256 defer_stores=false"),
    "deferred": _residual("deferred", "tile=128x256x64 cluster=2x1 defer_stores"),
    "fp8": matmul_cases.case(
        "fp8", 300, 128, 400, matmul_cases.FP8, scaling="block", config="tile=128x128 cluster=2x1"
    ),
    "grouped": grouped_cases.case(
        "grouped",
        256,
        272,
        matmul_cases.FP8,
        "contiguous",
        grouped_cases.ROUTINGS[:1],
        config="tile=128x128 cluster=1x2",
    ),
}
