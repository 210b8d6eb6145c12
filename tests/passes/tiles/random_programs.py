"""Seeded random tile programs, with random requests and passes left out. See helpers.py for the notation.

Every value is a small whole number, so that any order of a sum gives the same bits. To run many:

    python -m tests.passes.tiles.random_programs 0 5000
"""

import gc
import random
import re
import sys
import textwrap
import warnings

import tirlower
from tests.passes.tiles.helpers import assert_keeps_its_meaning, schedule

OPTIONAL = [
    "StreamK",
    "SkipAbsentRows",
    "OrderTiles",
    "SplitMaskedLoops",
    "FoldScales",
    "PersistTiles",
    "MulticastLoads",
    "HoldOperands",
    "AliasEpilogueInput",
    "PipelineLoads",
    "PipelineMmas",
    "DeferStores",
    "SpecializeWarps",
    "RotateMainLoops",
    "StaggerWarpgroups",
    "PipelineTmaStores",
]
WIDTH, MOST_TRIPS = 16, 3  # narrow tiles, so that the simulator has few registers to go through


def clamp(value, bound=2):
    return f"T.min(T.max({value}, T.float32({-bound})), T.float32({bound}))"


class Program:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.rows, self.grid = rng.choice([64, 128]), rng.choice([(1, 1), (2, 1), (3, 1), (1, 3), (2, 2)])
        self.tensors = [
            f"A = float16({3 * self.rows}, {3 * WIDTH})",
            f"B = float16({3 * WIDTH}, {3 * WIDTH})",
            "I = int32(16)",
        ]
        self.tiles, self.loops, self.count, self.budget = [], [], 0, rng.choice([2, 2, 3, 3, 4, 8])
        self.sums = [f"acc{n}" for n in range(rng.choice([1, 1, 2, 2, 3]))]
        self.shape = f"{self.rows}, {WIDTH}"
        self.rounds_first = seed % 10 == 9
        if self.rounds_first:
            body = self.rounded_and_stored()
        else:
            body = self.block([], [])
            body += [line for tile in self.sums if rng.random() < 0.8 for line in self.store([], f"{tile}[i, j]")]
        if not any("O" in line for line in self.tensors):
            body += self.store([], "acc0[i, j]")
        if any("v0" in line or "v1" in line for line in body):
            body += self.store([], "v0[i] + v1[i]")
        self.body = "\n".join([*self.first_values("\n".join(body)), *body])

    @property
    def text(self):
        grid = f"for y in blocks({self.grid[0]}):\n    for x in blocks({self.grid[1]}):"
        return "\n".join([*self.tensors, *self.tiles, grid, textwrap.indent(self.body, " " * 8)])

    def first_values(self, body):
        """Of the tiles that are carried through the whole program, if it uses them."""
        kinds = dict.fromkeys(self.sums, "local.float32") | {"p": "local.float16", "scratch": "shared.float16"}
        for name in (name for name in kinds if re.search(rf"\b{name}\[", body)):
            self.tiles.append(f"{name} = {kinds[name]}({self.shape})")
            yield self.each(f"{name}[i, j] = T.{kinds[name].split('.')[1]}({self.rng.choice([0, 0, 1])})")
        for name in (name for name in ("v0", "v1") if name in body):
            self.tiles.append(f"{name} = local.float32({self.rows})")
            yield f"each i in {self.rows}: {name}[i] = T.float32({self.rng.choice([0, 0, 1])})"
        if "n[0]" in body:
            self.tiles.append("n = local.int32(1)")
            yield "n[0] = I[y]"

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def each(self, statement):
        return f"each i, j in {self.shape}: {statement}"

    def index(self, counters):
        return self.rng.choice([*counters, *counters, "x", "I[y + 1]", "n[0]", "1"])

    def load(self, side, counters, loaded, lines):
        """A tile of `side`: a new one, or one that is loaded already."""
        known = [name for name in loaded if name[0] == side]
        if known and self.rng.random() < 0.35:
            return self.rng.choice(known)
        name, rows = self.fresh(side), self.rows if side == "a" else WIDTH
        self.tiles.append(f"{name} = shared.float16({rows}, {WIDTH})")
        source = f"{side.upper()}[{'y' if side == 'a' else 'x'} * {rows} + i, {self.index(counters)} * {WIDTH} + j]"
        if (kind := self.rng.random()) < 0.15:  # gathered rows
            source = source.replace("+ i,", f"+ (I[(i + {self.index(counters)}) % 16] * 5 + i) % {rows},", 1)
        elif kind < 0.25:  # an end that is read from memory
            source = f"T.if_then_else(i < I[x] * {rows // 2 - 1}, {source}, T.float16(0))"
        stages = self.rng.choice(["", "", "", "", "*1", "*2", "*3"])
        lines.insert(
            self.rng.choice([0, 0, len(lines)]), f"copy{stages} i, j in {rows}, {WIDTH}: {name}[i, j] = {source}"
        )
        loaded.append(name)
        return name

    def product(self, counters, loaded, lines, left=None, target=None):
        rng = self.rng
        left = left or rng.choice([None, None, None, None, "p", "scratch"]) or self.load("a", counters, loaded, lines)
        right = self.load("b", counters, loaded, lines) + rng.choice(["[j, l]", "[l, j]"])
        target = target or rng.choice(self.sums)
        lines.append(f"mma i, j, l in {self.shape}, {WIDTH}: {target}[i, j] += f32({left}[i, l]) * f32({right})")

    def typed_tile(self, dtype, rows, columns, counters, lines):
        """A box of a tensor of its own."""
        tensor, tile = self.fresh("G"), self.fresh("g")
        self.tensors.append(f"{tensor} = {dtype}({3 * rows}, {3 * columns})")
        self.tiles.append(f"{tile} = shared.{dtype}({rows}, {columns})")
        source = f"{tensor}[y * {rows} + i, {self.index(counters)} * {columns} + j]"
        lines.append(f"copy i, j in {rows}, {columns}: {tile}[i, j] = {source}")
        return tile

    def decoded_product(self, counters, loaded, lines):
        """Its left operand is a field of a word, less a zero point, times a scale, and maybe masked."""
        rng = self.rng
        dtype, columns, word, shift = rng.choice(
            [
                ("uint16", 16, "j", rng.choice(["0", "1", "14"])),
                ("uint32", 4, "j // 8", "j % 8 * 4"),
                ("uint32", 4, "j % 8 // 2", "j // 8 + j % 2 * 16"),
                ("uint8", 16, "j // 4", "j % 4 * 2"),
            ]
        )
        words = self.typed_tile(dtype, self.rows, columns, counters, lines)
        zero = rng.choice(["1", f"(T.Cast('int32', {words}[i, 1]) & 1)"])
        scale = rng.choice(["T.float32(-1)", f"f32({self.load('a', counters, loaded, lines)}[i, {rng.choice('0j')}])"])
        value = f"f16(f32((T.Cast('int32', {words}[i, {word}]) >> {shift} & 3) - {zero}) * {scale})"
        masked = f"T.Select(j < I[x] * 5 + 2, {value}, T.float16(0))"
        lines.append(self.each(f"p[i, j] = {rng.choice([value, value, masked])}"))
        self.product(counters, loaded, lines, left="p")

    def byte_product(self, counters, lines, target):
        types = self.rng.choices(self.rng.choice([["int8", "uint8"], ["float8_e4m3fn", "float8_e5m2"]]), k=2)
        a, b = (self.typed_tile(t, rows, 32, counters, lines) for t, rows in zip(types, (self.rows, WIDTH)))
        sums, total = "int32" if "int" in types[0] else "float32", self.fresh("total")
        self.tiles.append(f"{total} = local.{sums}({self.shape})")
        term = f"T.Cast('{sums}', {a}[i, l]) * T.Cast('{sums}', {b}[j, l])"
        lines.append(self.each(f"{total}[i, j] = T.{sums}(0)"))
        lines.append(f"mma i, j, l in {self.shape}, 32: {total}[i, j] += {term}")
        lines.append(self.each(f"{target}[i, j] = {target}[i, j] + {clamp(f'f32({total}[i, j])', 300)}"))

    def store(self, counters, value):
        rng, output, dtype = self.rng, self.fresh("O"), self.rng.choice(["float16", "float16", "float32"])
        self.tensors.append(f"{output} = {dtype}({f'{MOST_TRIPS}, ' * len(counters)}{3 * self.rows}, {3 * WIDTH})")
        place = f"{output}[{''.join(f'{counter}, ' for counter in counters)}y * {self.rows} + i, x * {WIDTH} + j]"
        value = f"f16({value})" if dtype == "float16" else value
        if rng.random() < 0.3:
            return [self.each(f"{place} = {value}")]
        self.tiles.append(f"{(staging := self.fresh('c'))} = shared.{dtype}({self.shape})")
        cut = f"if i < I[{rng.choice(['x', 'y', *counters])}] * {self.rows // 2 + 1}: " * (rng.random() < 0.25)
        copy = f"copy i, j in {self.shape}: {cut}{place} = {staging}[i, j]"
        return [self.each(f"{staging}[i, j] = {value}"), copy]

    def rounded_and_stored(self):
        """A main loop, and then loads and stores that DeferStores can move."""
        rng, loop, trip = self.rng, self.fresh("k"), []
        self.loops.append(loop)
        self.product([loop], [], trip, left=self.load("a", [loop], [], trip), target="acc0")
        lines = [
            f"for {loop} in range({rng.choice(['3', '2', 'I[y]', 'I[x] + 1'])}):",
            *(f"    {line}" for line in trip),
        ]
        self.tiles.append(f"kept = local.float16({self.shape})")
        lines.append(self.each(f"kept[i, j] = f16({clamp('acc0[i, j]', 9)})"))
        for _ in range(rng.randint(2, 3)):
            counters, steps = [self.fresh("k")] * (rng.random() < 0.5), []
            term = f"f32({self.load('a', counters, [], steps)}[i, j])" if rng.random() < 0.5 else "T.float32(1)"
            steps += self.store(counters, f"f32(kept[i, j]) - {term}")
            self.loops += counters
            lines += [f"for {counters[0]} in range(2):", *(f"    {step}" for step in steps)] if counters else steps
        return lines

    def block(self, counters, loaded, depth=0):
        rng, lines, loaded = self.rng, [], list(loaded)
        for _ in range(rng.randint(1, 3) if depth else rng.choice([1, 1, 2, 3])):
            self.budget -= 1
            nests = depth < 2 and self.budget > 0 and rng.random() < (0.8 if depth == 0 else 0.15)
            if nests:
                lines += self.compound(counters, loaded, depth + 1)
            else:
                self.step(counters, loaded, lines)
        return lines

    def compound(self, counters, loaded, depth):
        rng, kind = self.rng, self.rng.choice(["for", "for", "for", "for", "if", "while"])

        def under(header, lines):
            return [header, *(f"    {line}" for line in lines)]

        if kind == "if":
            condition = f"({self.index(counters)} + y) % 3 {rng.choice(['>', '!='])} {rng.randrange(2)}"
            lines = under(f"if {condition}:", self.block(counters, loaded, depth))
            return lines + (under("else:", self.block(counters, loaded, depth)) if rng.random() < 0.4 else [])
        name = self.fresh("k")
        if kind == "while":
            self.tiles.append(f"{name} = local.int32(1)")
            body = [*self.block([*counters, f"{name}[0]"], loaded, depth), f"{name}[0] = {name}[0] + 1"]
            return [f"{name}[0] = 0", *under(f"while {name}[0] <= I[x]:", body)]
        self.loops.append(name)
        trips = rng.choice(["3", "3", "3", "2", "I[y]", "I[x] + 1", "y + 1", "x, 3"])
        return under(f"for {name} in range({trips}):", self.block([*counters, name], loaded, depth))

    def step(self, counters, loaded, lines):
        rng, one, other = self.rng, self.rng.choice(self.sums), self.rng.choice(self.sums)
        vector, operand = rng.choice(["v0", "v1"]), rng.choice(["p", "p", "scratch"])
        clear, convert = (
            self.each(f"{one}[i, j] = T.float32(0)"),
            self.each(f"{operand}[i, j] = f16({clamp(f'{one}[i, j]')})"),
        )
        kinds = ["product"] * 5 + ["decode", "bytes", "partner"]
        match rng.choice([*kinds, "chain", "chain", "promote", "promote", "store", "store", *range(13)]):
            case "product":
                self.product(counters, loaded, lines)
            case "decode":
                self.decoded_product(counters, loaded, lines)
            case "bytes":
                self.byte_product(counters, lines, one)
            case "partner":
                lines += self.store(counters, f"{one}[i, j] - {other}[i, j ^ {rng.choice([1, 1, 8, 9, 2])}]")
            case "chain":
                lines.append(clear)
                self.product(counters, loaded, lines, target=one)
                lines.append(convert)
                self.product(counters, loaded, lines, left=operand, target=other)
            case "promote":
                lines.append(clear)
                self.product(counters, loaded, lines, target=one)
                lines.append(
                    self.each(f"{other}[i, j] = {other}[i, j] + {one}[i, j] * f32({self.index(counters)} + y)")
                )
            case "store":
                lines += self.store(counters, f"{one}[i, j]")
            case 0:
                lines.append(rng.choice([clear, convert, self.each(f"{operand}[i, j] = T.float16(0)")]))
            case 1:
                lines.append(
                    self.each(f"{one}[i, j] = {other}[i, j] - f32({self.load('a', counters, loaded, lines)}[i, j])")
                )
            case 2:
                tile = self.load("a", counters, loaded, lines)
                lines.append(self.each(f"{tile}[i, j] = T.max({tile}[i, j], T.float16(0))"))
            case 3:
                lines.append(self.each(f"{self.fresh('unread')}[i, j] = {one}[i, j]"))
                self.tiles.append(f"unread{self.count} = {rng.choice(['local', 'shared'])}.float32({self.shape})")
            case 4 | 5:
                term = rng.choice([f"{one}[i, j]", f"{one}[i, j] * T.float32({rng.choice([2, 0, -1])})"])
                combined = rng.choice(
                    [f"{vector}[i] + {term}", f"T.max({vector}[i], {term})", f"T.min({term}, {vector}[i])"]
                )
                lines.append(f"reduce i, j in {self.shape}: {vector}[i] = {combined}")
            case 6:
                lines.append(self.each(f"{one}[i, j] = {one}[i, j] * {clamp(f'{vector}[i]', 1)}"))
            case 7:
                value = rng.choice([f"v0[i] * {clamp('v1[i]', 1)}", "v0[i] + v1[i]", "v1[i]"])
                lines.append(f"each i in {self.rows}: {vector}[i] = {value}")
            case 8:
                lines.append("n[0] = (n[0] + 1) % 3")
            case 9:
                edge = f"{self.index(counters)} * {WIDTH} + j {rng.choice(['<=', '>='])} i + {rng.randrange(-8, 24)}"
                kept = f"{one}[i, j] * T.float32({rng.choice([1, 2, -1])})"
                lines.append(self.each(f"{one}[i, j] = T.if_then_else({edge}, {kept}, T.float32(-3))"))
            case 10 if one != other:
                lines.append(self.each(f"{one}[i, j] = {other}[{self.rows - 1} - i, (j + 1) % {WIDTH}]"))
            case 11:
                lines.append(self.each(f"if {vector}[i] > T.float32(0): {one}[i, j] = {other}[i, j] + T.float32(1)"))
            case _:
                lines.append(self.each(f"{one}[i, j] = {one}[i, j] * T.float32({rng.choice([2, 0, -1])})"))

    def requests(self):
        rng = self.rng
        asked = {"pipeline": {loop: rng.choice([1, 2, 2, 3, 4]) for loop in self.loops if rng.random() < 0.9}}
        asked["specialize"] = rng.choice([0, 0, 1, 1, 1, 2])
        if rng.random() < 0.5:
            asked["persist"] = {rng.choice("xy"): rng.choice([1, 2])}
        if rng.random() < 0.25:
            asked["cluster"] = {rng.choice("xy"): 2}
        if self.loops and rng.random() < 0.15:
            asked["behind"] = {rng.choice(self.loops): [rng.choice([*self.sums, "v0"])]}
        if self.rounds_first:
            return asked | {"defer_stores": True, "persist": {"y": 1}, "specialize": rng.choice([0, 1, 1])}
        return asked | {"defer_stores": rng.random() < 0.2, "stream_k": rng.choice([0, 0, 3])}


def check(seed):
    program = Program(seed)
    requests, left_out = program.requests(), [name for name in OPTIONAL if program.rng.random() < 0.1]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tirlower.TirlowerWarning)
            pipeline = tirlower.default_pipeline().without(*left_out)
        assert_keeps_its_meaning(schedule(program.text, **requests), pipeline=pipeline)
    except Exception as error:
        error.add_note(f"seed {seed}, {requests}, without {left_out}:\n{program.text}")
        raise


if __name__ == "__main__":
    gc.freeze()  # or most collections go through all of TVM's modules
    seeds, failures = range(*map(int, sys.argv[1:])), 0
    for seed in seeds:
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(seed, type(error).__name__, " ".join(str(error).split())[:300], flush=True)
    print(f"{len(seeds) - failures} of {len(seeds)} right")
    sys.exit(bool(failures))
