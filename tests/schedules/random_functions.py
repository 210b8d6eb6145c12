"""Random unscheduled functions for `auto`. The text of each is read twice: by TVMScript, and with NumPy's meaning.

Every value is a small whole number, so every type holds it exactly and results must be equal.

    python -m tests.schedules.random_functions FIRST COUNT
"""

import contextlib
import random
import sys
import types
import warnings

import numpy as np
import tvm
from tvm.script import tirx as T

import tirlower
from tests.schedules.trials import numpy_type
from tirlower import schedules

F32 = "float32"
TYPES = (F32, F32, "float16", "bfloat16", "int32", "int8", "int64")
CONFIGS = (
    *["tile=64x32 split_k=1"] * 3,
    "tile=64x16 split_k=1 specialize=false",
    "tile=64x64 split_k=1 store_columns=16 store_slots=2",
    "tile=128x32 split_k=1 persistent",
    "tile=64x32 split_k=1 ping_pong",
    "tile=64x32x16 split_k=2",
    *["tile_m=64 split_k=1"] * 2,
)
THEMES = ("packed", "packed", "two_layers", "heads", "neighbours", "scaled_gate")


class Function:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.sizes = {
            "M": rng.choice([1, 3, 40, 64, 70]),
            "N": rng.choice([8, 16, 24, 32, 32, 40, 10]),
            "K": rng.choice([16, 32, 32, 48, 20]),
            "L": 2,
        }
        self.sizes["W"] = 2 * self.sizes["N"]
        self.symbolic = [name for name, odds in (("M", 0.3), ("N", 0.04)) if rng.random() < odds]
        self.lead = ["L"] if rng.random() < 0.15 else []
        self.index_type = rng.choice(["int32", "int32", "int64"])
        self.operand_type = rng.choice(["float16", "bfloat16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8"])
        self.config = rng.choice(CONFIGS)
        if "split_k=2" in self.config and ("8" in self.operand_type or "N" in self.symbolic):
            self.config = CONFIGS[0]
        self.params, self.temporaries, self.blocks = {}, {}, []
        self.whole = []  # the elements, at [vi, vj], of the tensors that have the output's shape
        self.rows = []
        # From a generator of its own, so that the other seeds keep their functions.
        self.theme = random.Random(f"theme {seed}").choice([*THEMES, *[None] * 7])
        getattr(self, self.theme or "first_product")()
        for _ in range(rng.choice([0, 0, 1, 1, 2][: 3 if self.theme else 5])):
            rng.choices(
                [self.stage, self.chain, self.reduction, self.second_product, self.gate, self.rotation],
                [4, 1, 2, 1, 1.5, 1.5 * (self.sizes["N"] == 32)],
            )[0]()
        if self.config.startswith("tile_k") and sum(depth is not None for _, depth, _ in self.blocks) > 1:
            self.config = "split_k=1"  # what suits the packed weights may not suit another product
        self.outputs()
        if any(shape[-2:] == ["N", "M"] for shape, _, _ in self.params.values()):  # it may be a full-tile input
            self.config = self.config.replace("stream_k", "split_k=1")

    # Tensors

    def declare(self, table, shape, dtype, values=(-3, 3)):
        name = f"{'P' if table is self.params else 'S'}{len(table)}"
        table[name] = (shape, dtype, values)
        return name

    def element(self, table, axes, dtype, values=(-3, 3), batched=True):
        """A new tensor's element. Each of `axes` is an index and an extent."""
        axes = [*[("vb", "L")] * (batched and bool(self.lead)), *axes]
        name = self.declare(table, [extent for _, extent in axes], dtype, values)
        return f"{name}[{', '.join(index for index, _ in axes)}]"

    def load(self, *axes, values=(-3, 3), dtype=None, batched=None):
        batched = self.rng.random() < 0.5 if batched is None else batched
        return self.element(self.params, axes, dtype or self.rng.choice(TYPES), values, batched)

    def dtype_of(self, element):
        return (self.params | self.temporaries)[element.partition("[")[0]][1]

    # Expressions, all in float32

    def leaf(self, names):
        rng, i, j = self.rng, ("vi", "M"), ("vj", "N")

        def ids(*axes, values):
            return self.load(*axes, values=values, dtype=rng.choice(["int32", "int64"]))

        def guarded(condition, element):
            select = rng.choice(["T.if_then_else", "T.if_then_else", "T.Select"])
            return f"{select}({condition}, {wide(element)}, T.float32({rng.randint(-1, 1)}))"

        def looked_up():
            index = ids(rng.choice([i, j]), values=(-2, 2))
            return guarded(f"{index} >= 0", self.load((index, 3), j))

        def shifted_result():
            old, new, condition = rng.choice([("vi", "vi - 1", "vi > 0"), ("vj", "vj + 1", "vj + 1 < N")])
            return guarded(condition, rng.choice(self.others).replace(old, new))

        def only_zero_is_unsafe():
            step = ids(i, values=(1, 2))
            return guarded(f"{step} < 2", self.load((f"{step} - 1", 1), j))

        kinds = [
            (6, lambda: rng.choice(names)),
            (3, lambda: self.load(*rng.choice([[i], [j], [i, j], [i, j], [j, i], [("0", 1)]]))),
            (1, lambda: f"T.float32({rng.randint(-3, 3)})"),
            (1, lambda: f"({rng.choice(['vi', 'vj'])} % 3)"),
            (1, lambda: self.load((f"{ids(*rng.choice([[i], [j], [i, j]]), values=(1, 3))} - 1", 3), j)),
            (0.5, lambda: self.load((f"{self.load(i, values=(2**33, 2**40), dtype='int64')} % 7", 7), j)),
            (0.5, lambda: self.load((f"T.Cast('int32', {wide(rng.choice(names))}) % 3", 3))),
            (0.5, lambda: f"(6 // {ids(i, values=(1, 3))})"),
            (1, lambda: guarded("vi > 0", self.load(("vi - 1", "M"), j))),
            (0.5, lambda: guarded("vj + 2 < N", self.load(i, ("vj + 2", "N")))),
            (0.5, lambda: guarded("vj < 5", self.load(("vj", 5)))),
            (bool(self.lead) * 2, lambda: guarded("vb > 0", self.load(("vb - 1", "L"), i, j, batched=False))),
            (0.5, looked_up),
            (0.5, only_zero_is_unsafe),
            (0.3, shifted_result),
            (0.3, lambda: rng.choice(self.others).replace("vj", rng.choice(["N - 1 - vj", "(vj + N // 2) % N"]))),
            (0.2, lambda: rng.choice(self.others).replace("vj", "vj + 1 - vj % 2 * 2")),
            (bool(self.rows) * 8, lambda: rng.choice(self.rows)),
        ]
        return wide(rng.choices([make for _, make in kinds], [weight for weight, _ in kinds])[0]())

    def value(self, names, depth=2):
        a = wide(names[-1])
        for _ in range(self.rng.randint(1, depth)):
            b = self.leaf(names)
            form = self.rng.choice(["({} + {})", "({} - {})", "({} + {})", "T.max({}, {})", "({} * {})", None])
            a = form.format(a, b) if form else f"T.if_then_else({b} > 0, {a}, {self.leaf(names)})"
        return clamped(a)

    # Blocks

    def operand(self, own, extent):
        rng, dtype, axes = self.rng, self.operand_type, [(own, extent), ("vk", "K")]
        kind = rng.choices(["plain", "transposed", "computed", "gathered", "narrow"], [16, 3, 1, 0.5, 0.5])[0]
        if kind == "gathered":
            axes[0] = (self.load((own, extent), values=(0, 4), dtype="int32", batched=False), 5)
        stored = "int8" if kind in ("computed", "narrow") else dtype
        element = self.load(*axes[:: -1 if kind == "transposed" else 1], values=(-1, 1), dtype=stored)
        return f"T.Cast('float16', T.max({element}, T.int8(0)))" if kind == "computed" else element

    def product(self, a, depth):
        rng, kind = self.rng, self.rng.random()
        if depth == "N" or kind < 0.06:
            choice = [(self.load(("vi // 64", 2), values=(0, 2), dtype="int32", batched=False), 3)] * (kind < 0.06)
            self.config = CONFIGS[0] if choice else self.config
            dtype = self.operand_type if depth == "K" else "bfloat16"
            b = self.load(*choice, ("vj", "N"), ("vk", depth), values=(-1, 1), dtype=dtype)
        else:
            b = self.operand("vj", "N")
        factors = [a, b, *[self.load(rng.choice([("vi", "M"), ("vj", "N")]), values=(-1, 2))] * (rng.random() < 0.1)]
        if depth == "K" and "split_k=2" not in self.config and rng.random() < 0.06:
            across = rng.choice([("vj", "N"), ("vj // 128", 1)])
            blocks = max(-(-self.sizes["K"] // 32), 2)
            factors += [self.load(side, ("vk // 32", blocks), values=(-1, 2)) for side in (("vi", "M"), across)]
        rng.shuffle(factors)
        accumulates = rng.random() < 0.08
        total = self.element(self.params if accumulates else self.temporaries, [("vi", "M"), ("vj", "N")], F32)
        if [self.dtype_of(x) for x in factors if not x.startswith("T.")] == ["int8"] * len(factors) and not accumulates:
            total = self.element(self.temporaries, [("vi", "M"), ("vj", "N")], "int32")
        term = " * ".join(f"T.Cast('{self.dtype_of(total)}', {factor})" for factor in factors)
        self.blocks.append(("MN", depth, [("+", total, term, not accumulates)]))
        self.whole.append(total)

    def first_product(self):
        self.product(self.operand("vi", "M"), "K")

    def packed(self):
        """Weights of 2, 4 or 8 bits, in either layout, with a zero point, a scale or a table."""
        rng, dtype = self.rng, self.rng.choice(["float16", "bfloat16"])
        self.sizes["K"], self.operand_type = rng.choice([64, 64, 96, 160]), dtype
        tile = rng.choice(["tile_k=64", "tile_k=64", "tile_k=64 warpgroups=2", "tile_k=128"])
        self.symbolic = [name for name in self.symbolic if name != "N"]
        self.config = f"{tile} {rng.choice(['split_k=1', 'split_k=1', 'split_k=2', 'stream_k'])}"
        choice = [(self.load(("vi // 64", 2), values=(0, 2), dtype="int32", batched=False), 3)] * (rng.random() < 0.15)
        self.config = f"{tile} split_k=1" if choice else self.config

        width = rng.choice("NNNW")  # twice as wide, for a gate

        def weights(run, **options):
            axes = [("vj", width), (f"vk // {run}", -(-self.sizes["K"] // run))]
            return self.load(*choice, *axes[:: rng.choice([1, 1, -1])], **options)

        word, bits = rng.choice([("int32", 4), ("int32", 4), ("int16", 4), ("int8", 4), ("int8", 2), ("int8", 8)])
        size = int(word[3:])
        words = weights(size // bits, dtype=word, values=(-(2 ** (size - 1)), 2 ** (size - 1) - 1))
        pitch = self.params[words.partition("[")[0]][0][-1]
        if self.sizes.get(pitch, pitch) * size % 128:  # it will not be decoded, and that config may not suit it
            self.config = "split_k=1"
        level = f"(T.Cast('int32', {words}) >> T.Cast('int32', vk % {size // bits} * {bits}) & 3)"
        zero = rng.choice(["1", f"(T.Cast('int32', {weights(32, dtype='int8')}) & 1)"])
        level = rng.choice([*[f"T.Cast('{dtype}', {level} - {zero})"] * 3, self.load((level, 4), dtype=dtype)])
        scale = weights(rng.choice([32, 64, 128]), dtype=dtype, values=(-1, 2))
        b = rng.choice([wide(level), wide(f"{level} * {scale}"), f"({wide(level)} * {wide(scale)})"])
        total = self.element(self.temporaries, [("vi", "M"), ("vj", width)], F32)
        x = self.load(*[("vi", "M"), ("vk", "K")][:: rng.choice([1, 1, 1, -1])], values=(-1, 1), dtype=dtype)
        self.blocks.append((f"M{width}", "K", [("+", total, f"{wide(x)} * {b}", True)]))
        if width == "W":
            return self.define(f"T.max({total}, T.float32(0)) * {total.replace('vj', 'vj + N')}")
        return self.whole.append(total)

    def two_layers(self):
        """The second is all that the first is needed for."""
        self.operand_type = self.rng.choice(["float16", "bfloat16"])
        self.config = self.rng.choice(["tile_m=64 split_k=1", "tile=64x48x16 split_k=1", "tile_m=128 split_k=1"])
        self.first_product()
        self.rng.choice([self.gate, self.reduction, self.chain, self.swap_neighbours, lambda: None])()
        self.stage("bfloat16")
        self.product(self.whole[-1].replace("vj", "vk"), "N")
        self.whole, self.rows = self.whole[-1:], []

    def heads(self):
        """A reduction of each head, and an output with an axis for them."""
        rng, self.config = self.rng, "tile_m=64 split_k=1"
        self.sizes |= {"H": rng.choice([2, 3, 5]), "D": rng.choice([8, 16])}
        self.sizes |= {"N": self.sizes["H"] * self.sizes["D"], "W": 2 * self.sizes["H"] * self.sizes["D"]}
        self.symbolic = [name for name in self.symbolic if name != "N"]
        rng.choice([self.first_product, self.first_product, self.gate])()
        head = self.element(self.params if rng.random() < 0.3 else self.temporaries, [("vi", "M"), ("vj", "H")], F32)
        term = clamped(wide(self.whole[-1].replace("vj", "(vj * D + vk)")))
        self.blocks.append(("MH", "D", [(rng.choice(["+", "max", "min"]), head, term, True)]))
        self.define(f"{wide(self.whole[-1])} - {clamped(head.replace('vj', 'vj // D'))}")
        if rng.random() < 0.6:
            target = self.load(("vi", "M"), ("vj", "H"), ("vl", "D"), batched=True)
            own, other = (self.whole[-1].replace("vj", f"vj * D + {at}") for at in ("vl", "(vl + D // 2) % D"))
            value = rng.choice([own, f"{own} + {other}", f"{own} + {wide(self.load(('vl', 'D')))}"])
            self.blocks.append(("MHD", None, [self.store(target, value)]))

    def neighbours(self):
        self.first_product()
        self.swap_neighbours()

    def swap_neighbours(self):
        x, table = self.whole[-1], self.load(("vi", "M"), ("vj % 8 // 2", 4))
        right, left = (wide(x.replace("vj", column)) for column in ("vj + 1", "vj - 1"))
        self.define(f"{wide(x)} + T.if_then_else(vj % 2 == 0, -{right}, {left}) * {wide(table)}")

    def scaled_gate(self):
        self.operand_type, self.config = self.rng.choice(["float8_e4m3fn", "bfloat16"]), "tile_m=64 split_k=1"
        self.gate(has_scales=True)

    def second_product(self):
        if self.rng.random() < 0.5:
            return self.product(self.operand("vi", "M"), "K")
        self.stage("bfloat16")
        return self.product(self.whole[-1].replace("vj", "vk"), "N")

    def gate(self, has_scales=False):
        """Two columns of a product that is twice as wide, or two products of one A."""
        a, kind = self.operand("vi", "M"), self.rng.choice(["halves", "interleaved", "two"])
        if kind == "two" or "N" in self.symbolic:
            self.product(a, "K")
            self.product(a, "K")
            gate, value = self.whole.pop(), self.whole.pop()
        else:
            total = self.element(self.temporaries, [("vi", "M"), ("vj", "W")], F32)
            factors = [a, self.operand("vj", "W")]
            for side in [("vi", "M"), self.rng.choice([("vj", "W"), ("vj // 128", 1)])] if has_scales else ():
                factors.append(self.load(side, ("vk // 32", 2), values=(-1, 2), dtype=F32))
            self.blocks.append(("MW", "K", [("+", total, " * ".join(map(wide, factors)), True)]))
            columns = ("vj", "vj + N") if kind == "halves" else ("2 * vj", "2 * vj + 1")
            bias = self.load(("vj", "W"))
            gate, value = (f"({total} + {wide(bias)})".replace("vj", column) for column in columns)
        self.define(f"T.max({wide(gate)}, T.float32(0)) * {wide(value)}")

    def rotation(self):
        x, table = self.whole[-1], self.load(("vi", "M"), ("vj % 16", 16))
        wrapped, right, left = (wide(x.replace("vj", column)) for column in ("(vj + 16) % 32", "vj + 16", "vj - 16"))
        partner = self.rng.choice([wrapped, f"T.if_then_else(vj < 16, -{right}, {left})"])
        self.define(f"{wide(x)} + {partner} * {wide(table)}")

    def define(self, value):
        target = self.element(self.temporaries, [("vi", "M"), ("vj", "N")], F32)
        self.blocks.append(("MN", None, [self.store(target, clamped(value))]))
        self.whole.append(target)

    def reduction(self):
        row = self.element(self.params if self.rng.random() < 0.3 else self.temporaries, [("vi", "M")], F32)
        term = clamped(wide(self.whole[-1].replace("vj", "vk")))
        self.blocks.append(("M", "N", [(self.rng.choice(["+", "max", "min"]), row, term, True)]))
        self.rows.append(clamped(row))

    def stage(self, dtype=None):
        self.others = list(self.whole)
        target = self.element(self.temporaries, [("vi", "M"), ("vj", "N")], dtype or self.rng.choice(TYPES))
        self.blocks.append(("MN", None, [self.store(target, self.value(self.whole))]))
        self.whole.append(target)

    def chain(self):
        """Each link reads the last one twice."""
        for _ in range(self.rng.randint(3, 8)):
            x = wide(self.whole[-1])
            self.define(f"{x} + T.max({x}, T.float32(2)) - 3")

    def store(self, target, value):
        return "=", target, f"T.Cast('{self.dtype_of(target)}', {value})"

    def outputs(self):
        """Stores and named values, in one block or several, to tensors that may also be read."""
        rng, axes = self.rng, [("vi", "M"), ("vj", "N")]
        self.others = list(self.whole)
        targets = [
            self.load(*axes[:: rng.choice([1] * 9 + [-1])], batched=True) for _ in range(rng.choice([1, 1, 2, 2, 3]))
        ]
        names, steps = [*(target for target in targets if rng.random() < 0.4), *self.whole], []
        for target in [*targets, *rng.sample(targets, rng.random() < 0.15)]:
            if rng.random() < 0.3:
                name = f"x{len(self.blocks)}_{len(steps)}"
                steps.append(("let", name, wide(rng.choice(targets)) if rng.random() < 0.6 else self.value(names)))
                names.insert(-1, name)
            step = self.store(target, self.value(names, 3))
            steps.append(("if", f"{self.leaf(names)} > 0", step) if rng.random() < 0.08 else step)
            if rng.random() < 0.3:
                self.blocks.append(("MN", None, steps))
                names, steps = [name for name in names if "[" in name], []
        self.blocks += [("MN", None, steps)] * bool(steps)

    # The two readings

    def text(self):
        def shape(extents):
            return "(" + "".join(f"{e if isinstance(e, str) else f'T.{self.index_type}({e})'}, " for e in extents) + ")"

        def lines(step):
            kind, target, value, *starts = step
            if kind == "if":
                return [f"if {target}:", *(f"    {line}" for line in lines(value))]
            if kind in ("=", "let"):
                return [f"{target}{': T.let[T.float32]' * (kind == 'let')} = {value}"]
            start = {"+": 0, "max": -1000, "min": 1000}[kind]
            update = f"{target} + {value}" if kind == "+" else f"T.{kind}({target}, {value})"
            return [
                *["with T.init():", f"    {target} = T.{self.dtype_of(target)}({start})"] * starts[0],
                f"{target} = {update}",
            ]

        body = [f"{name} = T.{self.index_type}()" for name in self.symbolic]
        body += [f"{p} = T.match_buffer({p}_, {shape(s)}, '{dtype}')" for p, (s, dtype, _) in self.params.items()]
        body += [f"{t} = T.sblock_alloc_buffer({shape(s)}, '{dtype}')" for t, (s, dtype, _) in self.temporaries.items()]
        for number, (spatial, depth, steps) in enumerate(self.blocks):
            axes = self.axes(spatial, depth)
            loops, kinds = ", ".join(axes), "".join("R" if axis == "k" else "S" for axis in axes)
            body += [f"for {loops} in T.grid({', '.join(axes.values())}):", f"    with T.sblock('block{number}'):"]
            body += [f"        {', '.join('v' + axis for axis in axes)} = T.axis.remap('{kinds}', [{loops}])"]
            body += [f"        {line}" for step in steps for line in lines(step)]
        head = f"@T.prim_func(s_tir=True)\ndef main({', '.join(f'{name}_: T.handle' for name in self.params)}):\n"
        return head + "".join(f"    {line}\n" for line in body)

    def axes(self, spatial, depth):
        named = [("b", "L")] * len(self.lead) + list(zip("ijl", spatial)) + [("k", depth)] * bool(depth)
        return dict(named)

    def func(self):
        constants = {name: tvm.tirx.const(n, self.index_type) for name, n in self.sizes.items()}
        static = {name: n for name, n in constants.items() if name not in self.symbolic}
        return tvm.script.from_source(self.text(), {"T": T, **static})

    def arguments(self):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        return [
            rng.integers(low, high + 1, [self.sizes.get(e, e) for e in shape]).astype(numpy_type(dtype))
            for shape, dtype, (low, high) in self.params.values()
        ]

    def reference(self, arguments):
        scope = {name: Tensor(array) for name, array in zip(self.params, arguments)}
        for name, (shape, _, _) in self.temporaries.items():
            scope[name] = Tensor(np.zeros([self.sizes[extent] for extent in shape]))
        scope |= {"T": NUMPY, **self.sizes}

        def run(step, taken=True):
            kind, target, value, *starts = step
            if kind == "if":
                return run(value, eval(target, scope))
            result = np.broadcast_to(eval(value, scope), shape)
            if starts:
                result = {"+": np.sum, "max": np.max, "min": np.min}[kind](result, axis=-1, keepdims=True)
                result = result if starts[0] else result + eval(target, scope)
            scope["result"] = result if kind == "let" else np.where(taken, result, eval(target, scope))
            return exec(f"{target} = result", scope)

        for spatial, depth, steps in self.blocks:
            axes = self.axes(spatial, depth)
            shape = [self.sizes[extent] for extent in axes.values()]
            scope |= {f"v{axis}": index for axis, index in zip(axes, np.indices(shape, sparse=True))}
            for step in steps:
                run(step)
        return [scope[name].array for name in self.params]


class Tensor:
    """NumPy evaluates both arms of a condition, so an index that is out of range reads the nearest element."""

    def __init__(self, array):
        self.array = array.astype(np.float64).astype(np.int64)

    def __getitem__(self, indices):
        indices = indices if isinstance(indices, tuple) else (indices,)
        return self.array[tuple(np.clip(index, 0, size - 1) for index, size in zip(indices, self.array.shape))]

    def __setitem__(self, indices, value):
        self.array[indices] = value


NUMPY = types.SimpleNamespace(
    Cast=lambda _, x: x, float32=int, int8=int, max=np.maximum, min=np.minimum, if_then_else=np.where, Select=np.where
)


def wide(text):
    return f"T.Cast('float32', {text})"


def clamped(text):
    return f"T.min(T.max({text}, T.float32(-40)), T.float32(40))"


def check(seed):
    """Returns the lowered module."""
    function = Function(seed)
    arguments = function.arguments()
    expected = function.reference(arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tirlower.TirlowerWarning)
        lowered = tirlower.lower(schedules.auto(function.func(), config=function.config))
    tirlower.simulator.simulate(lowered, *arguments, sm_count=2, progress=lambda *_: None)
    for name, got, want in zip(function.params, arguments, expected):
        np.testing.assert_array_equal(got.astype(np.float64), want, f"{name} of\n{function.text()}")
    return lowered


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    right = wrong = 0
    with contextlib.suppress(KeyboardInterrupt):
        for seed in range(first, first + count):
            try:
                check(seed)
                right += 1
            except Exception as error:
                wrong += 1
                print(f"{seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{right} of {right + wrong} right")
    sys.exit(bool(wrong))
