"""The options that every command shares, and the frame in which each runs."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from tirlower.cli import terminal
from tirlower.cli.job import Job
from tirlower.cli.jobs import find_job
from tirlower.driver.default_pipeline import default_pipeline
from tirlower.errors import TirlowerError, TirlowerWarning
from tirlower.target import DEFAULT_TARGET, parse_target


def _schedule_option(flag: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(flag, help=text, metavar=metavar, rich_help_panel="Schedule", show_default=False)


Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Sizes = Annotated[
    list[str] | None, typer.Option("--size", metavar="NAME=N", help="The value of a symbolic size in the inputs.")
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="Seeds the inputs.")]
Without = Annotated[
    list[str] | None, typer.Option("--without", metavar="PASS", help="Leave a pass out, to see what it does.")
]
_SOURCE_HELP = "matmul M N K, grouped_gemm GROUPS N K, file.py:function, or a .json or .py file of a dump."


def _job(
    source: Annotated[list[str], typer.Argument(metavar="SOURCE", help=_SOURCE_HELP, show_default=False)],
    config: Annotated[
        list[str] | None, _schedule_option("--config", "As in 'tile=128x256x64 stages=4'.", "TEXT")
    ] = None,
    dtype: Annotated[
        str | None, _schedule_option("--dtype", "bf16 (the default), fp16, fp8, e5m2 or int8.", "TYPE")
    ] = None,
    out_dtype: Annotated[str | None, _schedule_option("--out-dtype", "bf16, fp16 or fp32.", "TYPE")] = None,
    layout: Annotated[str | None, _schedule_option("--layout", "matmul: NT (default), NN, TN or TT.", "XX")] = None,
    batch: Annotated[int | None, _schedule_option("--batch", "matmul: a leading axis of this size.", "N")] = None,
    scaling: Annotated[
        str | None, _schedule_option("--scaling", "For 8 bits: tensor, rowwise or block.", "KIND")
    ] = None,
    strided: Annotated[bool, _schedule_option("--strided", "matmul: read the strides at each call.")] = False,
    mode: Annotated[
        str | None, _schedule_option("--mode", "grouped_gemm: contiguous (the default), masked or offsets.", "MODE")
    ] = None,
    expected_m: Annotated[
        int | None, _schedule_option("--expected-m", "The usual rows of a group, or of a dynamic M.", "N")
    ] = None,
    auto: Annotated[bool, _schedule_option("--auto", "A file: schedule its function with schedules.auto.")] = False,
    target: Annotated[str, _schedule_option("--target", f"{DEFAULT_TARGET} is the default.", "TEXT")] = DEFAULT_TARGET,
) -> Job:
    parse_target(target)
    given = {"dtype": dtype, "out_dtype": out_dtype, "layout": layout, "batch": batch, "scaling": scaling}
    given |= {"strided": strided or None, "mode": mode, "expected_m": expected_m, "auto": auto or None}
    given |= {"config": " ".join(config) if config else None}
    return find_job(source, {key: value for key, value in given.items() if value is not None}).replace(target=target)


def takes_job(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, the Job, by the options that describe one, and report its errors."""
    shared = inspect.signature(_job).parameters
    source, *schedule = shared.values()
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        with _plain_messages(given.get("as_json", False)):
            job = _job(**{name: given.pop(name) for name in shared})
            if dropped := " ".join(given.get("without") or []).replace(",", " ").split():
                job = job.replace(pipeline=(job.pipeline or default_pipeline()).without(*dropped))
            with job.context():
                command(job, **given)

    parameters = [source, *own, *schedule]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


@contextlib.contextmanager
def _plain_messages(as_json: bool) -> Iterator[None]:
    """Our errors and warnings become lines of text. Anything else is a bug of ours, and keeps its traceback."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", TirlowerWarning)
        warnings.showwarning = lambda message, *_, **__: terminal.complain("warning", str(message))
        try:
            yield
        except TirlowerError as error:
            if as_json:
                terminal.print_json({"error": str(error)})
            terminal.complain("error", str(error))
            raise typer.Exit(1) from None
