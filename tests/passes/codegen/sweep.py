"""Every operation and cast, on every type and vector width, on all pairs of edge values, with NumPy's answers."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
from tvm import ir, tirx

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
FLOATS = ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"]
TYPES = ["bool", *INTEGERS, *FLOATS]
WIDTHS = range(1, 17)
PAIRS = 256
_LENGTH = PAIRS + max(WIDTHS)


class Case(NamedTuple):
    name: str
    build: Callable  # of two operands
    expect: Callable  # of two arrays
    ulps: int = 0
    defined: Callable = lambda a, b: True


def edges(dtype):
    if dtype == "bool":
        return np.resize([False, True, True], 16)
    if dtype in INTEGERS:
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
        values = [0, 1, 2, 3, 7, bits - 1, 100, -1, -2, -7, low, low + 1, high, high - 1, high // 2 + 1, high // 3]
        return np.array([value % 2**bits for value in values], f"uint{bits}").view(dtype)
    info = ml_dtypes.finfo(dtype)
    values = [0.0, -0.0, 1, -1, 0.3, -0.75, 1 + float(info.eps), 2.5, -3.5, 200.5, math.nan, math.inf, -math.inf]
    values += [float(info.smallest_subnormal), float(info.max), -float(info.max) / 4]
    return np.array(values).astype(dtype)


def converted(values, dtype):
    """Floats saturate on the way to integers and to FP8, and only float64 has a direct way to float16."""
    if dtype in INTEGERS and values.dtype.name in FLOATS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([0 if x != x else int(min(max(x, low), high)) for x in values.astype(float).tolist()], dtype)
    if dtype.startswith("float8") and values.dtype != dtype:
        largest = float(ml_dtypes.finfo(dtype).max)
        return np.clip(values.astype("float32"), -largest, largest).astype(dtype)
    return (values.astype("float32") if dtype == "bfloat16" else values).astype(dtype)


def _call(name, *arguments, dtype=None):
    prefix = "prim" if name in ("ceil", "log2", "clz") else "tirx"
    return ir.Call(f"{prefix}.{name}", arguments, ret_ty=dtype or arguments[0].ty)


def _bits(values):
    return values.view(f"uint{8 * values.itemsize}")


def _common_cases(dtype):
    compare = {tirx.EQ: np.equal, tirx.NE: np.not_equal, tirx.LT: np.less, tirx.LE: np.less_equal}
    compare |= {tirx.GT: np.greater, tirx.GE: np.greater_equal}
    yield from (Case(kind.__name__, kind, expect) for kind, expect in compare.items())
    for target in TYPES:
        yield Case(f"to {target}", lambda a, b, t=target: tirx.Cast(t, a), lambda a, b, t=target: converted(a, t))
    smaller = lambda a, b: np.where(a < b, a, b)  # noqa: E731
    yield Case("select", lambda a, b: tirx.Select(tirx.LT(a, b), a, b), smaller)
    yield Case("branch", lambda a, b: tirx.if_then_else(tirx.LT(a, b), a, b), smaller)
    yield Case("fill", lambda a, b: a.source[3], lambda a, b: np.full_like(a, a[3]))
    yield Case("gather", lambda a, b: a.source[_LENGTH - 1 - a.indices[0]], lambda a, b: a[::-1])
    yield Case("shifted", lambda a, b: a.source[tirx.min(a.indices[0] + 1, PAIRS)], lambda a, b: np.roll(a, -1))
    for value in edges(dtype)[[1, 4, 10, 11, 12]]:
        number = float(value) if dtype in FLOATS else int(value)
        yield Case(
            f"literal {number}", lambda a, b, n=number: tirx.const(n, dtype), lambda a, b, v=value: np.full_like(a, v)
        )


def _logical_cases():
    for kinds, expect in [
        ((tirx.And, tirx.BitwiseAnd, tirx.Min, tirx.Mul), np.logical_and),
        ((tirx.Or, tirx.BitwiseOr, tirx.Max, tirx.Add), np.logical_or),
        ((tirx.BitwiseXor,), np.logical_xor),
    ]:
        yield from (Case(kind.__name__, kind, expect) for kind in kinds)
    for kind in (tirx.Not, tirx.BitwiseNot):
        yield Case(kind.__name__, lambda a, b, kind=kind: kind(a), lambda a, b: ~a)


def _integer_cases(dtype):
    bits = np.iinfo(dtype).bits

    plain = {tirx.Add: np.add, tirx.Sub: np.subtract, tirx.Mul: np.multiply, tirx.Min: np.minimum, tirx.Max: np.maximum}
    plain |= {tirx.BitwiseAnd: np.bitwise_and, tirx.BitwiseOr: np.bitwise_or, tirx.BitwiseXor: np.bitwise_xor}
    divisions = {tirx.FloorDiv: np.floor_divide, tirx.FloorMod: np.mod, tirx.Mod: np.fmod}
    divisions[tirx.Div] = lambda a, b: (a - np.fmod(a, b)) // b
    yield from (Case(kind.__name__, kind, expect) for kind, expect in plain.items())
    yield from (Case(kind.__name__, kind, expect) for kind, expect in divisions.items())
    yield Case("LShift", tirx.LShift, np.left_shift)
    yield Case("RShift", tirx.RShift, np.right_shift)
    yield Case("BitwiseNot", lambda a, b: tirx.BitwiseNot(a), lambda a, b: ~a)
    yield Case("popcount", lambda a, b: _call("popcount", a), lambda a, b: np.bitwise_count(_bits(a)))
    yield Case(
        "clz", lambda a, b: _call("clz", a, dtype="int32"), lambda a, b: [bits - int(x).bit_length() for x in _bits(a)]
    )
    # A value that has wrapped is used again.
    four, three = tirx.const(4, dtype), tirx.const(3, dtype)
    yield Case("unpack", lambda a, b: (a << four >> four).astype("float64"), lambda a, b: a << 4 >> 4)
    yield Case("sign by cast", lambda a, b: tirx.Cast("int8", a) < 0, lambda a, b: a.astype("int8") < 0)
    yield Case("floor of cast", lambda a, b: tirx.Cast("int32", a) // 3, lambda a, b: a.astype("int32") // 3)
    yield Case("wrapped sum", lambda a, b: a + three < a, lambda a, b: a + 3 < a)
    yield Case("wrapped mean", lambda a, b: (a + b) // three, lambda a, b: (a + b) // 3)
    yield Case("wrapped product", lambda a, b: (a * b).astype("float64"), np.multiply)
    yield Case("hash", lambda a, b: (a * tirx.const(103, dtype) + b) % three, lambda a, b: (a * 103 + b) % 3)
    minus_three = tirx.Cast(dtype, tirx.const(-3, "int32"))
    yield Case(
        "negative factor",
        lambda a, b: tirx.Max(tirx.Cast("float64", tirx.Mul(a, minus_three)), tirx.const(1, "float64")),
        lambda a, b: np.maximum(a * np.int32(-3).astype(dtype), 1),
    )
    yield Case("wrapped complement", lambda a, b: (~a).astype("float64"), lambda a, b: ~a)


def _float_cases(dtype):
    def once_rounded(function, wide):
        return lambda *operands: converted(function(*(x.astype(wide) for x in operands)), dtype)

    exact_in = "float64" if dtype == "float64" else "float32"
    arithmetic = {
        tirx.Add: np.add,
        tirx.Sub: np.subtract,
        tirx.Mul: np.multiply,
        tirx.Div: np.divide,
        tirx.Mod: np.fmod,
    }
    add, subtract, multiply, *_ = rounded = [once_rounded(function, exact_in) for function in arithmetic.values()]
    yield from (Case(kind.__name__, kind, expect) for kind, expect in zip(arithmetic, rounded, strict=True))
    yield Case(
        "Max", tirx.Max, lambda a, b: np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.maximum(a, b)))
    )
    yield Case(
        "Min", tirx.Min, lambda a, b: np.where((a == b) & np.signbit(b), b, np.where(a == b, a, np.minimum(a, b)))
    )
    yield Case("isnan", lambda a, b: _call("isnan", a, dtype="bool"), lambda a, b: np.isnan(a))
    yield Case("nextafter", lambda a, b: _call("nextafter", a, b), lambda a, b: np.where(a == b, b, np.nextafter(a, b)))
    bits = _bits(edges(dtype)).dtype.name
    yield Case("bits", lambda a, b: tirx.reinterpret(bits, a), lambda a, b: _bits(a))

    exact = {name: getattr(np, name) for name in ("floor", "ceil", "trunc", "fabs", "sqrt")}
    exact |= {"round": np.rint, "nearbyint": np.rint}
    names = "exp exp2 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    close = {name: getattr(np, name) for name in names.split()}
    close |= {"exp10": lambda x: 10**x, "rsqrt": lambda x: 1 / np.sqrt(x), "erf": np.vectorize(math.erf)}
    close["sigmoid"] = lambda x: 1 / (1 + np.exp(-x))
    ulps = 4 if dtype in ("float32", "float64") else 1
    for name, function in (exact | close).items():
        expect = once_rounded(function, "float64")
        yield Case(name, lambda a, b, n=name: _call(n, a), lambda a, b, f=expect: f(a), ulps * (name in close))
    copysign = once_rounded(np.copysign, "float64")
    yield Case("copysign", lambda a, b: _call("copysign", a, b), copysign, defined=lambda a, b: ~np.isnan(b))
    binary = {name: getattr(np, name) for name in ("fmod", "pow", "hypot", "atan2")}
    binary["ldexp"] = lambda a, b: np.ldexp(a, converted(b, "int32"))
    for name, function in binary.items():
        is_close = name in ("pow", "hypot", "atan2")
        yield Case(name, lambda a, b, n=name: _call(n, a, b), once_rounded(function, "float64"), ulps * is_close)

    # What a simplifier for integers would fold.
    zero, one, big = (tirx.const(value, dtype) for value in (0, 1, 192))
    same = lambda a, value: np.full_like(a, value)  # noqa: E731
    yield Case("x - x", lambda a, b: tirx.Sub(a, a), lambda a, b: subtract(a, a))
    yield Case("x + 0", lambda a, b: tirx.Add(a, zero), lambda a, b: add(a, same(a, 0)))
    yield Case("x * 0", lambda a, b: tirx.Mul(a, zero), lambda a, b: multiply(a, same(a, 0)))
    yield Case(
        "x + c - c",
        lambda a, b: tirx.Sub(tirx.Add(a, big), big),
        lambda a, b: subtract(add(a, same(a, 192)), same(a, 192)),
    )
    yield Case("x != x", lambda a, b: tirx.NE(a, a), lambda a, b: np.isnan(a))
    yield Case("not x <= 1", lambda a, b: tirx.Not(tirx.LE(a, one)), lambda a, b: ~(a <= 1))
    yield Case("x < y or x >= y", lambda a, b: tirx.Or(tirx.LT(a, b), tirx.GE(a, b)), lambda a, b: (a < b) | (a >= b))
    yield Case("x < x + 1", lambda a, b: tirx.LT(a, tirx.Add(a, one)), lambda a, b: a < add(a, same(a, 1)))
    minus_zero = tirx.const(-0.0, dtype)
    yield Case(
        "either zero",
        lambda a, b: tirx.Select(tirx.LT(a, b), minus_zero, zero),
        lambda a, b: np.where(a < b, -0.0, 0.0),
    )


def cases(dtype):
    own = _logical_cases() if dtype == "bool" else _integer_cases(dtype) if dtype in INTEGERS else _float_cases(dtype)
    return [*_common_cases(dtype), *own]


def compositions(dtype, count, seed=0):
    """Random expressions of the exact cases, for what goes wrong only when one operation meets another."""
    rng = random.Random(f"{dtype} {seed}")
    leaves = [Case("a", lambda a, b: a, lambda a, b: a), Case("b", lambda a, b: b, lambda a, b: b)]
    grown = {dtype: leaves}

    def compose(outer, left, right, result):
        def operands(a, b):
            return left.expect(a, b), right.expect(a, b)

        return Case(
            f"{outer.name}({left.name}, {right.name})",
            lambda a, b: outer.build(left.build(a, b), right.build(a, b)),
            lambda a, b: np.asarray(outer.expect(*operands(a, b))).astype(result),
        )

    # These need a load or a literal for an operand, or show a NaN's bits. And a float product may fuse with a sum.
    unfit = ("fill", "gather", "shifted", "literal", "bits", "copysign")
    for _ in range(count):
        kind = rng.choice([dtype, rng.choice(list(grown))])
        fit = [case for case in cases(kind) if not case.ulps and not case.name.startswith(unfit)]
        outer = rng.choice([case for case in fit if kind not in FLOATS or case.name != "Mul"])
        small = [case for case in grown[kind] if len(case.name) < 60] or grown[kind][:1]
        result = str(outer.build(tirx.Var("a", kind), tirx.Var("b", kind)).ty.dtype)
        grown.setdefault(result, []).append(case := compose(outer, rng.choice(small), rng.choice(small), result))
        yield case, rng.choice([1, 1, 2, 4, 8])


def scalar_arguments():
    """A function with a scalar argument of each type, which stores them all as float64, and values for it."""
    scalars, out = [tirx.Var(dtype, dtype) for dtype in TYPES], tirx.decl_buffer((len(TYPES),), "float64", "out")
    stores = tirx.stmt_seq(*(tirx.BufferStore(out, tirx.Cast("float64", x), [at]) for at, x in enumerate(scalars)))
    axis = tirx.IterVar(None, tirx.Var("x", "int32"), tirx.IterVar.ThreadIndex, "threadIdx.x")
    body = tirx.For(tirx.Var("thread", "int32"), 0, 1, tirx.ForKind.THREAD_BINDING, stores, axis)
    values = [True, *(200 if dtype.startswith("u") else -100 for dtype in INTEGERS), *[0.3] * len(FLOATS)]
    expected = [float(np.array(value).astype(dtype)) for value, dtype in zip(values, TYPES)]
    return tirx.PrimFunc([out, *scalars], body), values, expected


class Sweep:
    """One kernel for one type of operand. Each case is a vectorised loop, which fills a row of a buffer of results."""

    def __init__(self, dtype, runs):
        """`runs` lists pairs of a case and a width."""
        values = edges(dtype)
        self.operands = [np.resize(column, _LENGTH) for column in (np.tile(values, 16), np.repeat(values, 16))]
        self._buffers = [tirx.decl_buffer((_LENGTH,), dtype, name) for name in "AB"]
        self._rows, self._sizes = [], {}
        for case, lanes in runs:
            result = str(case.build(*(buffer[0] for buffer in self._buffers)).ty.dtype)
            start = -(-self._sizes.get(result, 0) // lanes) * lanes
            self._rows.append((case, lanes, result, start))
            self._sizes[result] = start + _LENGTH

    def function(self, on_gpu=True):
        results = {dtype: tirx.decl_buffer((size,), dtype, f"{dtype}_results") for dtype, size in self._sizes.items()}
        thread, by_width = tirx.Var("thread", "int32"), {}
        for case, lanes, result, start in self._rows:
            lane = tirx.Var("lane", "int32")
            at = thread * lanes + lane
            store = tirx.BufferStore(results[result], case.build(*(x[at] for x in self._buffers)), [start + at])
            kind = tirx.ForKind.VECTORIZED if on_gpu else tirx.ForKind.SERIAL
            by_width.setdefault(lanes, []).append(tirx.For(lane, 0, lanes, kind, store))
        body = tirx.stmt_seq(
            *(tirx.IfThenElse(thread * lanes < PAIRS, tirx.stmt_seq(*loops), None) for lanes, loops in by_width.items())
        )
        axis = tirx.IterVar(None, tirx.Var("x", "int32"), tirx.IterVar.ThreadIndex, "threadIdx.x") if on_gpu else None
        loop = tirx.For(thread, 0, PAIRS, tirx.ForKind.THREAD_BINDING if on_gpu else tirx.ForKind.SERIAL, body, axis)
        attributes = {"global_symbol": "main", "s_tir": True, "tirx.noalias": True}
        return tirx.PrimFunc([*self._buffers, *results.values()], loop).with_attr(attributes)

    def arrays(self):
        return [*self.operands, *(np.zeros(size, dtype) for dtype, size in self._sizes.items())]

    def mistakes(self, arrays):
        results, found = dict(zip(self._sizes, arrays[2:], strict=True)), []
        for case, lanes, result, start in self._rows:
            with np.errstate(all="ignore"):
                want = np.asarray(case.expect(*self.operands)).astype(result)[:PAIRS]
                defined = np.broadcast_to(case.defined(*self.operands), _LENGTH)[:PAIRS]
                got = results[result][start : start + PAIRS]
                wrong = defined & ~_agree(got, want, case.ulps)
            if wrong.any():
                a, b, got, want = (column[wrong.argmax()] for column in (*self.operands, got, want))
                found.append(f"{case.name} of {a!r}, {b!r} in {lanes} lanes is {got!r}, not {want!r}")
        return found


def _agree(got, want, ulps):
    if want.dtype.name not in FLOATS:
        return got == want
    distance = np.maximum(_bits(got), _bits(want)) - np.minimum(_bits(got), _bits(want))
    return np.where(np.isnan(want) | np.isnan(got), np.isnan(want) & np.isnan(got), distance <= ulps)
