"""Measured figures go into the manual between two markers, under a line that says what they were measured on."""

import argparse
import importlib.metadata
import json
import platform
import re
import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
_PACKAGES = (
    "torch",
    "apache-tvm",
    "nvidia-cuda-nvrtc",
    "nvidia-cublas",
    "nvidia-cudnn-cu13",
    "sgl-deep-gemm",
    "flash-attn-4",
    "sonic-moe",
    "quack-kernels",
)


def setting() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    card, driver = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    installed = {each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return f"{card}, driver {driver}, {versions}."


def processor() -> str:
    """The setting of a figure that needs no GPU."""
    (name, *_) = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return f"One core of {name}, Python {platform.python_version()}."


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def publish(page: Path, text: str, marker: str = "measured") -> None:
    between = re.compile(f"(?<=<!-- {marker} -->\n).*?(?=<!-- /{marker} -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: f"{text}\n", page.read_text(encoding="utf-8")), encoding="utf-8")
    print(text)


def main(usage: str, page: Path, measure: Callable[[], Any], markdown: Callable[[Any], str]) -> None:
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawDescriptionHelpFormatter)
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=Path)
    files.add_argument("--load", type=Path)
    options = parser.parse_args()
    record = json.loads(options.load.read_text()) if options.load else {"setting": setting(), "results": measure()}
    if options.save:
        options.save.write_text(json.dumps(record))
    else:
        publish(page, f"{record['setting']}\n\n{markdown(record['results'])}")
