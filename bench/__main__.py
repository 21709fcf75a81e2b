"""Measure onnxc, and write the tables of README.md and docs/performance.md, and the chart.

    make bench
    make bench BENCH="models cores --only resnet50 minilm"

Each result is saved at once, so a run that was cut off goes on where it stopped. Results of other
code, or of another machine, are kept apart. It needs Linux, and a machine that is otherwise idle.
"""

import argparse
import json
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))  # the sweep builds its models with the tests' helpers

from suite import pages  # noqa: E402
from suite.results import Results  # noqa: E402
from suite.sections import SECTIONS, method_of  # noqa: E402
from suite.workbench import Workbench  # noqa: E402


def measure(name: str, bench: Workbench, only: list[str] | None, again: bool) -> list[str]:
    """Measure what is missing from a section, and return what went wrong."""
    faults = []
    if not (items := SECTIONS[name].items(bench)):
        print(f"{name}: its models or samples are not there")
    for item, run in items.items():
        if only and item not in only and item.partition(",")[0] not in only:
            continue
        if again or item not in bench.results[name]:
            start = time.monotonic()
            try:
                bench.results.record(name, item, run())
            except Exception as error:
                traceback.print_exc()
                faults.append(f"{name}, {item}: {type(error).__name__}")
                continue
            print(f"{name}, {item}: measured in {time.monotonic() - start:.1f} s", flush=True)
        if fault := bench.results[name][item].get("fault"):
            faults.append(f"{name}, {item}: {fault}")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(
        "bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, cache = parser.add_argument, Path.home() / ".cache"
    add("sections", nargs="*", metavar="SECTION", help=f"by default all: {', '.join(SECTIONS)}")
    add("--only", nargs="+", metavar="NAME", help="the models or cases to measure")
    add("--again", action="store_true", help="replace the results that there are")
    add("--models", type=Path, default=cache / "onnxc-models", help="from `make models`")
    add("--generators", type=Path, default=cache / "onnxc-generators", help="exported folders")
    add("--results", type=Path, default=ROOT / ".benchmarks", help="where results are kept")
    add("--rewrite", type=Path, metavar="FILE", help="only write the docs, from earlier results")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()!r}: choose from {', '.join(SECTIONS)}")
    if arguments.rewrite:
        pages.write(ROOT, json.loads(arguments.rewrite.read_text()))
        return 0

    results = Results(arguments.results, {name: method_of(name) for name in SECTIONS})
    bench, faults = Workbench(arguments.models, arguments.generators, results), []
    print(f"The results are in {results.path}")
    for name in arguments.sections or SECTIONS:
        faults += measure(name, bench, arguments.only, arguments.again)
    pages.write(ROOT, results.contents)
    for fault in faults:
        print(f"failed: {fault}", file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    raise SystemExit(main())
