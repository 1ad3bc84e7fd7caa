"""python -m benchmarks"""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.results import Results
from benchmarks.rows import PLUGIN, RELEASED, ROWS, select
from benchmarks.stages import run_stages
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, exit_code_of

_INPUTS = {PLUGIN: "a wheel of tenstorrent/vllm-tt-plugin", RELEASED: "the command of ttbundle 0.1.0"}
_MARK = ".ttbundle-benchmarks"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Run ttbundle and today's way in turn, and print medians and ratios.",
        epilog=f"Rows: {', '.join(row.name for row in ROWS)}.",
    )
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="ROW", help="rows, or their first words: install, scale")
    add("--runs", type=int, default=3, metavar="N", help="runs of every row but short commands (default: 3)")
    add("--minutes", type=float, default=math.inf, help="leave out the repeats that would end later")
    add("--work", type=Path, metavar="DIR", help="keep the installs here, and reuse them next time")
    add("--output", type=Path, metavar="DIR", help="for results.json and results.md (default: --work, or .)")
    args = parser.parse_args()
    if unknown := [word for word in args.only if not select([word])]:
        parser.error(f"no row is called {unknown[0]}; --help lists them")
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    return args


def _claim(work: Path) -> None:
    """Refuse a folder with other files, since stages overwrite whatever has their names."""
    work.mkdir(parents=True, exist_ok=True)
    if any(work.iterdir()) and not (work / _MARK).exists():
        raise BadUsage(f"{work} holds files that are not the benchmark's", "Give --work a new folder.")
    (work / _MARK).touch()


def main() -> int:
    """Run the chosen rows, print the table, and return the exit code."""
    args = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a server is stopped too.
    given = {name: Path(os.environ[name]).resolve(strict=True) for name in _INPUTS if os.environ.get(name)}
    results = Results(select(args.only) or ROWS, args.output or args.work or Path())
    for name in _INPUTS.keys() - given:
        why = f"skipped: {name} must name {_INPUTS[name]}"
        results.notes |= {row.name: why for row in results.rows if name in row.needs}
    with tempfile.TemporaryDirectory() as temporary:
        work = (args.work or Path(temporary)).resolve()
        _claim(work)
        results.save()
        try:
            bench = Bench(work, given.get(PLUGIN), given.get(RELEASED), results)
            run_stages(bench, args.runs, args.minutes * 60)
            return int(results.failed)
        finally:
            print(results.markdown(), end="", flush=True)
            say(f"Every sample is in {results.folder / 'results.json'}")


sys.exit(exit_code_of(main))
