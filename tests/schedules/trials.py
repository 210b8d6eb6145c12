"""One call of a kernel with what it must produce, and the three ways to make it: sequentially, simulated, on a GPU."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from tvm import s_tir

import tirlower
from tirlower.driver.source import as_module
from tirlower.errors import TirlowerWarning
from tirlower.testing.sequential import entry_function, run_sequentially

TARGET = "cuda -arch=sm_90a"
POISON = -768.0  # exact in every output type, and far from any result
_HALF_ULP = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-20, "int32": 0}


def numpy_type(dtype):
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def normal(rng, shape, dtype, scale=1.0):
    return (rng.standard_normal(shape, np.float32) * scale).astype(numpy_type(dtype))


def poisoned(shape, dtype):
    return np.full(shape, POISON, numpy_type(dtype))


def f32(array):
    return array.astype(np.float32)


@dataclass
class Trial:
    """`expected` pairs arrays with their final contents. NaN there means that any value will do."""

    arguments: list
    expected: list[tuple[np.ndarray, np.ndarray]]
    noise: float = 1e-4  # of the sum, whose results are of the order of one

    def check(self):
        for array, want in self.expected:
            specified = ~np.isnan(want)
            rounding = 1.01 * _HALF_ULP[array.dtype.name]
            np.testing.assert_allclose(f32(array)[specified], want[specified], rtol=rounding, atol=self.noise)


@dataclass
class Case:
    name: str
    schedule: Callable[[], s_tir.Schedule]
    trials: Callable[[np.random.Generator], Iterable[Trial]]
    remarks: bool = field(default=False, kw_only=True)  # whether a slow path is expected; if not, the build is strict

    def __str__(self):
        return self.name

    def build(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TirlowerWarning)
            return tirlower.build(self.schedule(), TARGET, strict=not self.remarks)

    def check(self, call):
        trials = list(self.trials(np.random.default_rng(0)))
        assert trials
        for trial in trials:
            call(*trial.arguments)
            trial.check()


def sequential(sch):
    """The schedule's plain meaning, on the CPU."""
    func = entry_function(as_module(sch))
    return lambda *arguments: run_sequentially(func, arguments)


def on_gpu(kernel, torch):
    """Calls `kernel` on device copies of NumPy arrays, keeping views and aliases, and copies everything back."""

    def call(*arguments):
        owners = {id(_owner(x)): _owner(x) for x in arguments if isinstance(x, np.ndarray)}
        memory = {key: torch.from_numpy(_bytes(owner)).cuda() for key, owner in owners.items()}

        def view(x):
            dtype = getattr(torch, x.dtype.name)
            if x.size == 0:
                return torch.empty(x.shape, dtype=dtype, device="cuda")
            offset = (x.ctypes.data - _owner(x).ctypes.data) // x.itemsize
            strides = [stride // x.itemsize for stride in x.strides]
            return memory[id(_owner(x))].view(dtype).as_strided(x.shape, strides, offset)

        kernel(*(view(x) if isinstance(x, np.ndarray) else x for x in arguments))
        for key, owner in owners.items():
            _bytes(owner)[:] = memory[key].cpu().numpy()

    return call


def _owner(array):
    return array if array.base is None else array.base


def _bytes(owner):
    return owner.ravel(order="K").view(np.uint8)
