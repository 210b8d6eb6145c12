"""Compile on every core, and then time with the card to itself.

Compiling takes far longer than timing, and much of it is kept only in memory: FlashAttention's kernels, cuDNN's plans,
Dynamo's guards. So each point is set up twice in one process. All are first rehearsed at once, untimed. Then they are
set up again, one at a time, and timed.
"""

import faulthandler
import gc
import multiprocessing.util
import os
import queue
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any, Self

Timing = Callable[[], Any]  # gives the figures
Point = Callable[[], Timing]  # makes its tensors, and runs and checks every side; it must pickle

SPAWN = multiprocessing.get_context("spawn")  # once TVM is imported, CUDA does not survive a fork
_MOST_WORKERS = 16  # each keeps a context on the card
_WAITS_FOR_MEMORY, _WAIT_SECONDS = 10, 2


class Failure(Exception):
    """Why a point has no figure, in one line."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Points that share kernels, and so a process."""

    points: dict[str, Point]
    patience: float = 90  # the seconds after which a point has hung; the most patient batches are rehearsed first


class Workers:
    def __init__(self) -> None:
        self._all = [_Worker() for _ in range(min(len(os.sched_getaffinity(0)), _MOST_WORKERS))]
        self._homes: dict[Batch, _Worker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._all:
            worker.stop()

    def rehearse(self, batches: Iterable[Batch]) -> None:
        idle: queue.Queue[_Worker] = queue.LifoQueue()
        for worker in self._all:
            idle.put(worker)

        def on_an_idle_worker(batch: Batch) -> None:
            self._homes[batch] = worker = idle.get()
            for name, point in batch.points.items():
                worker.rehearse(name, point, batch.patience)
            idle.put(worker)

        with ThreadPoolExecutor(len(self._all)) as threads:
            list(threads.map(on_an_idle_worker, sorted(batches, key=lambda batch: -batch.patience)))

    def measure(self, batch: Batch) -> Iterator[tuple[str, Any]]:
        """Each point's figures, or its Failure."""
        for name, point in batch.points.items():
            try:
                yield name, self._homes[batch].attempt(point, batch.patience, is_timed=True)
            except Failure as failure:
                yield name, failure


class _Worker:
    """A process, which is replaced if it dies or a kernel spoils its context."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._process = ProcessPoolExecutor(1, SPAWN, _set_up)

    def stop(self) -> None:
        self._process.shutdown(wait=False)

    def rehearse(self, name: str, point: Point, patience: float) -> None:
        """A failure costs no figure yet: the point is tried again when it has the card to itself."""
        for _ in range(_WAITS_FOR_MEMORY):
            try:
                return self.attempt(point, patience, is_timed=False)
            except Failure as failure:
                print(f"In rehearsal, {name}: {failure}", flush=True)
                if "out of memory" not in str(failure):
                    return
                time.sleep(_WAIT_SECONDS)

    def attempt(self, point: Point, patience: float, is_timed: bool) -> Any:
        try:
            return self._process.submit(_attempt, point, patience, is_timed).result()
        except BrokenProcessPool:
            raise Failure("Its process died or hung.") from None
        finally:
            try:
                self._process.submit(_free_the_card).result()
            except RuntimeError:  # a broken pool, or CUDA's
                self.stop()
                self._start()


def _set_up() -> None:
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")  # the other cores have workers too
    import tirlower.torch  # noqa: F401, I001
    import torch._dynamo

    torch._dynamo.config.recompile_limit = 64  # a peer is one function, compiled for each of many shapes
    multiprocessing.util.Finalize(None, _end_children, exitpriority=0)


def _end_children() -> None:
    """A worker waits for its children before `atexit`, which is where a peer closes the pool that it compiles in."""
    for child in multiprocessing.active_children():
        child.kill()


def _attempt(point: Point, patience: float, is_timed: bool) -> Any:
    import torch

    faulthandler.dump_traceback_later(patience, exit=True)
    try:
        torch.manual_seed(0)
        timing = point()
        figures = timing() if is_timed else None
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # so that a fault or a hang is charged to this point
        return figures
    except Exception as error:  # a peer may raise anything, and not every error pickles
        traceback.print_exc()
        raise Failure(f"{type(error).__name__}: {error}".splitlines()[0]) from None
    finally:
        faulthandler.cancel_dump_traceback_later()


def _free_the_card() -> None:
    import torch

    gc.collect()
    gc.freeze()  # or each collection walks all of torch and TVM again
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
