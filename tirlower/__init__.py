"""Lowers TVM schedules to race-free Hopper kernels, and explains every barrier."""

from tirlower import passes, schedules
from tirlower.driver.build import build, lower, trace
from tirlower.driver.default_pipeline import default_pipeline
from tirlower.driver.kernel import Kernel, load
from tirlower.driver.pipeline import Pipeline
from tirlower.driver.tvm_compile import register_pipeline
from tirlower.errors import (
    ArgumentError,
    CompileError,
    DeadlockError,
    DeviceError,
    FileError,
    PassError,
    PassOrderError,
    RaceError,
    ScheduleError,
    SimulationError,
    StrictError,
    TargetError,
    TirlowerError,
    TirlowerWarning,
)
from tirlower.simulator import check
from tirlower.tuning import tune

__all__ = [
    "ArgumentError",
    "CompileError",
    "DeadlockError",
    "DeviceError",
    "FileError",
    "Kernel",
    "PassError",
    "PassOrderError",
    "Pipeline",
    "RaceError",
    "ScheduleError",
    "SimulationError",
    "StrictError",
    "TargetError",
    "TirlowerError",
    "TirlowerWarning",
    "build",
    "check",
    "default_pipeline",
    "load",
    "lower",
    "passes",
    "register_pipeline",
    "schedules",
    "trace",
    "tune",
]

register_pipeline("tirlower")
