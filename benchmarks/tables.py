"""Turn measurements into the tables and the plot of docs/performance.md."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks import suites
from benchmarks.runner import OURS, Result, Variant
from benchmarks.workloads import FP8, Workload

_PEAK_TFLOPS = {False: 989, True: 1979}  # an H100 SXM's datasheet, by whether the operands are FP8
_PLOT_LIMIT = 1.7  # larger gains are written in the margin, so that small losses stay visible

Results = dict[str, Result]


def speedup(result: Result) -> float:
    """Against the fastest peer."""
    return min(result.seconds[peer] for peer in result.peers) / result.seconds[OURS]


def _measured(results: Results, workloads: Iterable[Workload]) -> list[tuple[Workload, Result]]:
    found = [(workload, results[str(workload)]) for workload in workloads]
    return [(workload, result) for workload, result in found if OURS in result.seconds and result.peers]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def _microseconds(result: Result, variant: Variant) -> str:
    return f"{result.seconds[variant.label] * 1e6:.1f}" if variant.label in result.seconds else "failed"


def _ratio(result: Result, over: Variant, under: Variant) -> str:
    is_known = {over.label, under.label} <= set(result.seconds)
    return f"{result.seconds[over.label] / result.seconds[under.label]:.3f}" if is_known else "failed"


def _summary(results: Results) -> str:
    rows = []
    for name, workloads in suites.FAMILIES.items():
        if measured := _measured(results, workloads):
            ratios = [speedup(result) for _, result in measured]
            peers = " or ".join(dict.fromkeys(peer for _, result in measured for peer in result.peers))
            figures = (statistics.geometric_mean(ratios), min(ratios), max(ratios))
            rows.append([name, peers, *(f"{figure:.3f}" for figure in figures)])
    return _table(["Work", "Against", "Geometric mean", "Worst", "Best"], rows)


def _family(results: Results, workloads: Sequence[Workload]) -> str:
    measured = _measured(results, workloads)
    peers = list(dict.fromkeys(peer for _, result in measured for peer in result.peers))
    rows = []
    for workload, result in measured:
        rates = {name: result.flops / seconds / 1e12 for name, seconds in result.seconds.items()}
        share = rates[OURS] / _PEAK_TFLOPS[workload.dtype == FP8]
        theirs = [f"{rates[peer]:.0f}" if peer in rates else "" for peer in peers]
        figures = [
            _microseconds(result, Variant()),
            f"{rates[OURS]:.0f}",
            *theirs,
            f"{speedup(result):.3f}",
            f"{share:.0%}",
        ]
        rows.append([str(workload), *figures])
    return _table(["Shape", "µs", "TFLOPS", *peers, "Speedup", "Share of peak"], rows)


def _choices(results: Results, workloads: Sequence[Workload], variants: Sequence[Variant]) -> str:
    rows = []
    for workload, result in _measured(results, workloads):
        best = min([Variant(), *variants], key=lambda variant: result.seconds.get(variant.label, float("inf")))
        chosen = result.configs[OURS].partition("cluster=")[2].split()[0]
        times = [_microseconds(result, variant) for variant in variants]
        rows.append(
            [str(workload), *times, f"{_microseconds(result, Variant())} ({chosen})", _ratio(result, Variant(), best)]
        )
    return _table(["Shape", *(variant.label for variant in variants), "Planner", "Planner / best"], rows)


def _sections(results: Results) -> Iterator[tuple[str, str]]:
    yield "Summary", _summary(results)
    for name, workloads in suites.FAMILIES.items():
        yield name, _family(results, workloads)

    dynamic = [
        [
            str(workload),
            _microseconds(result, Variant()),
            _microseconds(result, suites.DYNAMIC),
            _ratio(result, suites.DYNAMIC, Variant()),
        ]
        for workload, result in _measured(results, suites.DYNAMIC_ROWS)
    ]
    yield "One kernel for any M", _table(["Shape", "Static, µs", "Dynamic, µs", "Dynamic / static"], dynamic)
    yield "Cluster splits, in µs", _choices(results, suites.RAGGED, suites.CLUSTER_SPLITS)
    yield "Multicast in grouped FP8, in µs", _choices(results, suites.CONTIGUOUS_FP8, suites.GROUPED_CLUSTERS)

    worth = []
    for name, workload, config in suites.ABLATIONS:
        result, (full, reduced) = results[str(workload)], suites.ablation(name, config)
        measured_on = f"{workload}, `{config}`" if config else str(workload)
        worth.append(
            [
                f"`{name}`",
                measured_on,
                _microseconds(result, full),
                _microseconds(result, reduced),
                _ratio(result, reduced, full),
            ]
        )
    yield "What each pass is worth", _table(["Pass", "Measured on", "With, µs", "Without, µs", "Without / with"], worth)

    failures = [[result.workload, label, why] for result in results.values() for label, why in result.failures.items()]
    if failures:
        yield "Failures", _table(["Shape", "Kernel", "Why"], ([*row[:2], row[2].splitlines()[0]] for row in failures))


def markdown(results: Results) -> str:
    return "\n\n".join(f"### {title}\n\n{table}" for title, table in _sections(results))


def plot(results: Results, path: Path) -> None:
    """One dot a shape, and a bar at each family's geometric mean."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for row, workloads in enumerate(suites.FAMILIES.values()):
        if ratios := [speedup(result) for _, result in _measured(results, workloads)]:
            shown = [ratio for ratio in ratios if ratio <= _PLOT_LIMIT]
            colours = ["#1b7f5c" if ratio >= 1 else "#c2452d" for ratio in shown]
            axes.scatter(shown, [row] * len(shown), c=colours, s=22, zorder=2)
            if beyond := [f"{ratio:.1f}" for ratio in sorted(ratios) if ratio > _PLOT_LIMIT]:
                axes.text(_PLOT_LIMIT, row, f"→ {', '.join(beyond)}", va="center", color="#1b7f5c")
            axes.vlines(statistics.geometric_mean(ratios), row - 0.35, row + 0.35, color="black", zorder=3)
    axes.set_xlim(right=_PLOT_LIMIT)
    axes.set_xlim(left=min(0.9, axes.dataLim.xmin - 0.02))
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_yticks(range(len(suites.FAMILIES)), list(suites.FAMILIES))
    axes.invert_yaxis()
    axes.grid(axis="y", color="#eeeeee")
    axes.set_xlabel("Speed against the fastest peer (dot: a shape; bar: geometric mean)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
