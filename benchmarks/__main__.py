"""Measure every published figure that needs a GPU, and write it into the docs.

python -m benchmarks                                 # the products of docs/performance.md, and then the other pages
python -m benchmarks bf16 fp8 --save times.jsonl     # measure these sections of the products, and leave the docs alone
python -m benchmarks --load times.jsonl              # write docs/performance.md; needs no GPU

A saved file is added to, and a later measurement of a point replaces an earlier one.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import pages, suites, tables
from benchmarks.runner import Result, run

_PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
_OTHER_PAGES = ("attention", "own_kernels", "experts", "models", "llama_block", "overheads", "dlight_kernels")


def measure(sections: Iterable[str]) -> Iterator[dict[str, Any]]:
    setting = pages.setting()
    for _, result in run([job for name in sections for job in suites.SECTIONS[name]()]):
        print(result.job, *result.failures.values(), flush=True)
        yield {"setting": setting, "result": vars(result)}


def publish(records: list[dict[str, Any]]) -> None:
    latest = {record["result"]["job"]: record for record in records}
    results = {job: Result(**record["result"]) for job, record in latest.items()}
    settings = "\n".join(dict.fromkeys(record["setting"] for record in latest.values()))
    pages.publish(_PAGE, f"{settings}\n\n{tables.markdown(results)}")
    tables.plot(results, _PAGE.with_suffix(".png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(suites.SECTIONS)}; needs --save")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=Path)
    files.add_argument("--load", type=Path)
    options = parser.parse_args()
    if set(options.sections) - set(suites.SECTIONS) or (options.sections and not options.save):
        parser.error(f"the sections are {', '.join(suites.SECTIONS)}, and choosing some needs --save")
    if options.save:
        with options.save.open("a") as file:
            for record in measure(options.sections or suites.SECTIONS):
                print(json.dumps(record), file=file, flush=True)
    elif options.load:
        publish([json.loads(line) for line in options.load.read_text().splitlines()])
    else:
        publish(list(measure(suites.SECTIONS)))
        failed = [name for name in _OTHER_PAGES if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])]
        sys.exit(f"These benchmarks failed, so their figures are as they were: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
