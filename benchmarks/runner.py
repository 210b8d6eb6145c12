"""Build kernels on every core, then check and time each beside its peers, one workload at a time."""

import functools
import importlib
import multiprocessing
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import Pool
from typing import Any

import tirlower
from benchmarks.workloads import Case, Side, Workload
from tirlower.tuning import timing

OURS = "tirlower"
_TOLERANCE = 4e-3  # rounding to bfloat16 alone gives 1.7e-3
_PATIENCE_SECONDS = 60
_WARMERS = 4  # each holds one workload's tensors on the GPU
_FORK = multiprocessing.get_context("fork")  # spares the builders the imports
_SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork


@dataclass(frozen=True)
class Variant:
    """One way to build a workload. The default is the planner's choice through the default pipeline."""

    label: str = OURS
    config: str | None = None
    without: tuple[str, ...] = ()
    dynamic: bool = False  # M is left to the call
    operator: bool = False  # nothing is built here: the torch operator is called, with no hint


@dataclass(frozen=True)
class Job:
    workload: Workload
    variants: tuple[Variant, ...]
    rested: bool = False  # or in service
    with_peers: bool = True
    rounds: int = timing.ROUNDS
    turn_seconds: float = timing.TURN_SECONDS

    def __str__(self) -> str:
        notes = ["rested" if self.rested else f"turns of {self.turn_seconds * 1e3:g} ms"]
        notes += [each.label for each in self.variants[:1] if each.label != OURS]
        return ", ".join([str(self.workload), *notes])


@dataclass
class Result:
    """Kernels that failed to build or were wrong are in `failures`, and have no time."""

    job: str
    flops: int
    peers: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def run(jobs: Sequence[Job]) -> Iterator[tuple[Job, Result]]:
    """All is built first, so that the card stays hot and the host idle. A kernel that hangs costs only its own job."""
    with _FORK.Pool() as builders:
        kernels = dict.fromkeys(kernel for found in builders.map(_kernels_of, jobs) for kernel in found)
        builders.starmap(_fill_cache, kernels, chunksize=1)
    _compile_peers([job.workload for job in jobs if job.with_peers and job.workload.has_compiled_peer])
    timer = _start_timer()
    for job in jobs:
        try:
            yield job, timer.apply_async(_time, (job,)).get(_PATIENCE_SECONDS)
        except multiprocessing.TimeoutError:
            timer.terminate()
            timer = _start_timer()
            yield job, Result(str(job), job.workload.flops, failures={OURS: "its process died or hung"})
    timer.terminate()


def _start_timer() -> Pool:
    return _SPAWN.Pool(1, importlib.import_module, ("tirlower.torch",))


def _kernels_of(job: Job) -> list[tuple[Workload, Variant]]:
    """For the operator, the kernel that it will ask for."""

    def as_built(variant: Variant) -> Variant:
        if not variant.operator:
            return variant
        config = tirlower.schedules.config_for(_plans(job.workload.any_rows()), job.workload.rows_of_a)
        return Variant(config=str(config), dynamic=True)

    return [(job.workload.any_rows() if each.dynamic else job.workload, each) for each in map(as_built, job.variants)]


def _fill_cache(workload: Workload, variant: Variant) -> None:
    _build(workload, variant)


@functools.cache
def _plans(workload: Workload) -> Any:
    return workload.schedule(None, expected_m=1)


def _compile_peers(workloads: list[Workload]) -> None:
    """DeepGEMM takes seconds to compile each shape, and keeps the result on disk."""
    if workloads:
        with _SPAWN.Pool(_WARMERS) as warmers:
            warmers.map(_call_peers, workloads, chunksize=1)


def _call_peers(workload: Workload) -> None:
    import torch

    case = workload.case()
    for peer in case.peers.values():
        peer(*case.arguments)
    del case
    torch.cuda.empty_cache()


def _sides(job: Job, case: Case, failures: dict[str, str]) -> dict[str, Side]:
    sides = dict(case.peers) if job.with_peers else {}
    for variant in job.variants:
        if variant.operator and case.operator:
            sides[variant.label] = case.operator
        elif isinstance(kernel := _build(job.workload.any_rows() if variant.dynamic else job.workload, variant), str):
            failures[variant.label] = kernel
        else:
            sides[variant.label] = kernel
    return sides


@functools.cache
def _build(workload: Workload, variant: Variant) -> tirlower.Kernel | str:
    pipeline = tirlower.default_pipeline()
    for name in variant.without:
        pipeline = pipeline.without(name)
    try:
        with warnings.catch_warnings(action="ignore", category=tirlower.TirlowerWarning):
            return tirlower.build(workload.schedule(variant.config), pipeline=pipeline)
    except tirlower.TirlowerError as error:
        return str(error)


def _time(job: Job) -> Result:
    case, result = job.workload.case(), Result(str(job), job.workload.flops)
    sides = _sides(job, case, result.failures)
    for label, side in list(sides.items()):
        if not (error := case.error_of(side)) < _TOLERANCE:
            result.failures[label] = f"its relative error is {error:.2g}"
            del sides[label]
    result.peers = [name for name in case.peers if name in sides]
    if job.rested:
        result.seconds = timing.rested({name: functools.partial(side, *case.arguments) for name, side in sides.items()})
    else:
        layers = case.layers()
        calls = {name: [functools.partial(side, *layer) for layer in layers] for name, side in sides.items()}
        result.seconds = timing.in_service(calls, job.rounds, job.turn_seconds)
    return result
