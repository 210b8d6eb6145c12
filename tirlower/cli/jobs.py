"""Turn the words of a command line into a Job."""

import difflib
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tirlower.cli import products
from tirlower.cli.arrays import DEFAULT_SIZE, random_inputs
from tirlower.cli.job import Job
from tirlower.cli.user_file import file_job
from tirlower.driver.source import as_module, is_text_dump
from tirlower.errors import TirlowerError

_SHARED = ("dtype", "out_dtype", "expected_m", "config", "scaling")
_BUILT_INS = {
    "matmul": (products.matmul, (*_SHARED, "layout", "batch", "strided")),
    "grouped_gemm": (products.grouped_gemm, (*_SHARED, "mode")),
}
_PYTHON_FILE = re.compile(r"(.+\.py)(?:\s*::?\s*(\w*)(?:\(\))?)?", re.IGNORECASE | re.DOTALL)


def find_job(words: Sequence[str], options: Mapping[str, Any]) -> Job:
    """`options` holds only what was given. One that does not apply is an error, because it would do nothing."""
    text = " ".join(words).strip()
    first, *sizes = text.split() or [""]
    if stray := [word for word in sizes if re.fullmatch(r"[\w-]*=\w*", word)]:
        raise TirlowerError(f"{stray[0]!r} belongs to no option. Put the whole config in quotes, after --config.")
    name = first.lower().replace("-", "_")
    if (text.lower().endswith(".json") or is_text_dump(Path(text).expanduser())) and name not in _BUILT_INS:
        _only(options, (), "a dump")
        path = Path(text).expanduser()
        mod = as_module(path)
        return Job(text, mod, lambda rng, given: random_inputs(mod, rng, given, DEFAULT_SIZE), path=path)
    if file := _PYTHON_FILE.fullmatch(text):
        _only(options, ("auto", "config", "expected_m"), "a file")
        job = file_job(Path(file[1]).expanduser(), file[2] or "", options)
    elif name in _BUILT_INS:
        make, allowed = _BUILT_INS[name]
        _only(options, allowed, name)
        job = make(sizes, options)
    else:
        close = difflib.get_close_matches(name, _BUILT_INS, n=1)
        raise TirlowerError(
            f"Cannot tell what {text!r} is. {f'Did you mean {close[0]}? ' if close else ''}"
            "Give `matmul M N K`, `grouped_gemm GROUPS N K`, `file.py:function` or a file of a dump."
        )
    typed = [_flag(key) + ("" if value is True else f" {shlex.quote(str(value))}") for key, value in options.items()]
    return job.replace(title=" ".join([job.title, *typed]))


def named_sizes(typed: Sequence[str]) -> dict[str, int]:
    """Reads `n=37`, and lists of those."""
    sizes: dict[str, int] = {}
    for pair in re.sub(r"\s*=\s*", "=", " ".join(typed)).replace(",", " ").split():
        name, _, value = pair.partition("=")
        if not name or not re.fullmatch(r"[0-9]{1,10}", value) or int(value) >= 2**31:
            raise TirlowerError(f"Cannot read {pair!r} as a size. Write a name and a whole number, as in --size M=300.")
        if sizes.setdefault(name, int(value)) != int(value):
            raise TirlowerError(f"--size gives {name} twice. Keep one.")
    return sizes


def _only(options: Mapping[str, Any], allowed: Sequence[str], subject: str) -> None:
    for key in options:
        if key not in allowed:
            raise TirlowerError(f"{_flag(key)} does not apply to {subject}. Leave it out.")


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
