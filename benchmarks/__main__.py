"""Measure every published kernel figure, and write it into docs/performance.md. It takes about two minutes.

python -m benchmarks
python -m benchmarks --save times.json     # measure, and leave the docs alone
python -m benchmarks --load times.json     # write the docs; needs no GPU
"""

import argparse
import dataclasses
import importlib.metadata
import json
import re
import subprocess
from pathlib import Path
from typing import Any

from benchmarks import suites, tables
from benchmarks.runner import Result, run

_PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
_GENERATED = re.compile(r"(?<=<!-- measured -->\n).*(?=<!-- /measured -->)", re.DOTALL)
_PACKAGES = ("torch", "sgl-deep-gemm", "apache-tvm", "nvidia-cuda-nvrtc", "nvidia-cublas")


def measure() -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    card, driver = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    installed = {each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    results = []
    for result in run(suites.jobs()):
        print(result.workload, *result.failures.values(), flush=True)
        results.append(dataclasses.asdict(result))
    return {"setting": f"{card}, driver {driver}, {versions}.", "results": results}


def publish(record: dict[str, Any]) -> None:
    results = {fields["workload"]: Result(**fields) for fields in record["results"]}
    text = f"{record['setting']}\n\n{tables.markdown(results)}\n"
    _PAGE.write_text(_GENERATED.sub(lambda _: text, _PAGE.read_text()))
    tables.plot(results, _PAGE.with_suffix(".png"))
    print(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=Path)
    files.add_argument("--load", type=Path)
    options = parser.parse_args()
    record = json.loads(options.load.read_text()) if options.load else measure()
    if options.save:
        options.save.write_text(json.dumps(record))
    else:
        publish(record)


if __name__ == "__main__":
    main()
