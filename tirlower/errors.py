"""Every error that tirlower raises on purpose."""

import tvm_ffi


class TirlowerError(Exception):
    """The base of every error. Its message names the cause and, where there is one, the remedy."""

    def __init_subclass__(cls) -> None:
        # Unless it is registered, an error that crosses TVM's C++ (out of a pass, say) comes back as a RuntimeError.
        # The prefix keeps our ScheduleError from taking the place of TVM's.
        tvm_ffi.register_error(f"tirlower.{cls.__name__}", cls)


tvm_ffi.register_error("tirlower.TirlowerError", TirlowerError)


class ScheduleError(TirlowerError):
    """The schedule asks for something that cannot be lowered safely."""


class PassOrderError(TirlowerError):
    """A pipeline lists its passes in an unsound order."""


class SimulationError(TirlowerError):
    """The simulator met a fault in the kernel, or something that it cannot run."""


class RaceError(SimulationError):
    """A barrier, fence or wait is missing."""


class DeadlockError(SimulationError):
    """Some threads wait for something that will never happen."""


class TirlowerWarning(UserWarning):
    """Something was asked for and not obtained."""


class TargetError(TirlowerError):
    """The target is misspelt, or is not a Hopper GPU."""


class PassError(TirlowerError):
    """A pass crashed."""


class CompileError(TirlowerError):
    """Code generation, NVRTC or the linker failed."""


class StrictError(TirlowerError):
    """Under `strict=True`, something was asked for and not obtained."""


class ArgumentError(TirlowerError):
    """A kernel was called with arguments that it does not take."""


class DeviceError(TirlowerError):
    """There is no usable GPU, or it refused a launch."""


class FileError(TirlowerError):
    """An exported kernel or a dump cannot be read or written."""


def message_of(error: Exception) -> str:
    """Without the listing of the module that TVM appends to an error out of a pass."""
    return str(error).partition("\n\nError in pass:")[0].strip()
