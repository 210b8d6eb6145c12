"""The published measurements."""

from benchmarks.runner import Job, Variant
from benchmarks.workloads import FP8, Dense, Fused, Grouped, Workload

DENSE = [
    Dense(*shape)
    for shape in (
        (1024, 1024, 1024),
        (2048, 2048, 2048),
        (4096, 4096, 4096),
        (8192, 8192, 8192),
        (128, 7168, 4096),
        (4096, 4096, 512),
        (4096, 7168, 16384),
    )
]
RAGGED = [
    Dense(1300, 1800, 3000, "float16", "NN"),
    Dense(800, 30000, 10000, "float16", "TT"),
    Dense(1800, 10000, 15000, "float16", "TT"),
]
# None of these went into the planner's calibration.
HELD_OUT_NAME = "Held-out dense shapes"
HELD_OUT = [
    Dense(8, 6144, 5120),
    Dense(96, 14336, 4096),
    Dense(384, 5120, 13824),
    Dense(768, 768, 3072),
    Dense(2000, 8192, 3584),
    Dense(6144, 2304, 768),
    Dense(12288, 1280, 5120),
    Dense(3584, 3584, 3584, "bfloat16", "NN"),
    Dense(4096, 1024, 8192, "bfloat16", "TN"),
    Dense(2504, 3000, 1208, "float16", "NT"),
]
_CONTIGUOUS = [
    (groups, rows, n, k) for groups, rows in ((4, 8192), (8, 4096), (32, 256)) for n, k in ((4096, 7168), (7168, 2048))
]
CONTIGUOUS_FP8 = [Grouped(*shape) for shape in _CONTIGUOUS]

# Each is measured with the planner alone, against the fastest of its peers.
FAMILIES: dict[str, list[Workload]] = {
    "Dense bf16": [*DENSE],
    "Ragged fp16": [*RAGGED],
    HELD_OUT_NAME: [*HELD_OUT],
    "Rows that TMA cannot address": [Dense(4096, 4096, 4095), Dense(4096, 4095, 4096), Dense(511, 511, 511)],
    "Fused epilogues": [
        Fused(*shape, epilogue)
        for epilogue in ("residual", "bias + GELU")
        for shape in ((8192, 8192, 1024), (4096, 4096, 4096))
    ],
    "Dense block-scaled FP8": [Dense(4096, 4096, 4096, FP8), Dense(4096, 7168, 16384, FP8)],
    "Grouped contiguous FP8": [*CONTIGUOUS_FP8],
    "Grouped contiguous FP8, row-major scales": [Grouped(*shape, row_major_scales=True) for shape in _CONTIGUOUS],
    "Grouped masked FP8": [
        Grouped(groups, rows, n, k, mode="masked")
        for groups, rows in ((1, 1024), (2, 512), (4, 256))
        for n, k in ((4096, 7168), (7168, 2048))
    ],
    "Grouped contiguous bf16": [Grouped(*shape, "bfloat16") for shape in _CONTIGUOUS],
    "Grouped offsets bf16": [Grouped(*shape, "bfloat16", "offsets") for shape in _CONTIGUOUS],
    "Grouped FP8, uneven and decoding": [
        Grouped(32, 512, 4096, 7168, routing="skewed"),
        Grouped(8, 512, 4096, 7168, routing="padded"),
        *(Grouped(32, rows, 4096, 7168, mode=mode) for mode in ("contiguous", "masked") for rows in (4, 16, 64)),
    ],
}

DYNAMIC = Variant("dynamic M", dynamic=True)
DYNAMIC_ROWS = [Dense(rows, 7168, 4096) for rows in (1, 16, 128, 1024, 8192)]


def _clusters(*splits: str) -> list[Variant]:
    return [Variant(split, f"cluster={split}") for split in splits]


CLUSTER_SPLITS = _clusters("1x1", "2x1", "1x2", "4x1", "2x2", "1x4", "8x1", "4x2", "2x4", "1x8")
GROUPED_CLUSTERS = _clusters("1x1", "1x2")

# Each optimising pass, on work that gives it something to do. Where a config is given, the baseline has it too.
ABLATIONS: list[tuple[str, Workload, str | None]] = [
    ("ApproximateMath", Fused(8192, 8192, 1024, "bias + GELU"), None),
    ("PersistTiles", Dense(4096, 4096, 512), None),
    ("PersistTiles", Dense(8192, 8192, 8192), None),
    ("MulticastLoads", RAGGED[2], None),
    ("AliasEpilogueInput", Fused(8192, 8192, 1024, "residual"), "tile=128x128 defer_stores=no ping_pong=no stages=5"),
    ("PipelineLoads", Dense(4096, 4096, 4096), None),
    ("PipelineMmas", Dense(4096, 4096, 4096), None),
    ("DeferStores", Dense(4096, 4096, 512), None),
    ("DeferStores", Fused(8192, 8192, 1024, "residual"), None),
    ("SpecializeWarps", Dense(4096, 4096, 4096), None),
    ("RotateMainLoops", CONTIGUOUS_FP8[0], None),
    ("StaggerWarpgroups", CONTIGUOUS_FP8[0], None),
    ("PipelineTmaStores", Dense(4096, 4096, 512), None),
    ("PipelineTmaStores", Dense(8192, 8192, 256), "tile=128x256 defer_stores=no"),
]


def ablation(name: str, config: str | None) -> tuple[Variant, Variant]:
    """With the pass, and without."""
    return Variant(config, config) if config else Variant(), Variant(f"without {name}", config, (name,))


def jobs() -> list[Job]:
    """Each workload once, with every variant that some table needs."""
    wanted: list[tuple[Workload, list[Variant]]] = [(each, []) for family in FAMILIES.values() for each in family]
    wanted += [(each, [DYNAMIC]) for each in DYNAMIC_ROWS]
    wanted += [(each, CLUSTER_SPLITS) for each in RAGGED]
    wanted += [(each, GROUPED_CLUSTERS) for each in CONTIGUOUS_FP8]
    wanted += [(each, list(ablation(name, config))) for name, each, config in ABLATIONS]
    merged: dict[Workload, list[Variant]] = {}
    for workload, variants in wanted:
        merged[workload] = list(dict.fromkeys([*merged.get(workload, [Variant()]), *variants]))
    return list(merged.items())
