"""Rows that share their installs and boots make a stage. The stages that matter most come first."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from benchmarks import downloading, installing, overhead, scaling, serving, shipping, updating
from benchmarks.bench import Bench
from benchmarks.rows import select
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import remove_tree

Stage = Callable[[Bench], None]
STAGES: dict[Stage, Sequence[str]] = {
    installing.install: ("fresh-host", "install", "start-first", "size", "package", "rebuild"),
    updating.update: ("start-later", "reload", "restart", "stop"),
    downloading.download: ("weights",),
    overhead.crowd: ("ps", "status", "exec"),
    overhead.commands: ("build", "help"),
    serving.cpu: ("cpu", "load"),
    overhead.launcher: ("launcher",),
    shipping.verify: ("verify",),
    shipping.archive: ("pack", "unpack"),
    scaling.scale: ("scale",),
}
_SHORT = (overhead.crowd, overhead.commands, overhead.launcher)
"""These take several samples in one run, so they are not repeated."""


def run_stages(bench: Bench, runs: int, seconds: float) -> None:
    """Run every stage once, and then repeat each in turn, unless by its last run it would end too late."""
    deadline, took = time.monotonic() + seconds, dict[Stage, float]()
    repeats = [(stage, number) for stage in STAGES if stage not in _SHORT for number in range(1, runs)]
    for stage, bench.round in [*((stage, 0) for stage in STAGES), *repeats]:
        started = time.monotonic()
        if bench.results.wants(*STAGES[stage]) and not (bench.round and started + took[stage] > deadline):
            say(f"Run {bench.round + 1} of {', '.join(STAGES[stage])}")
            _run(bench, stage)
            took[stage] = time.monotonic() - started
            say(f"  That took {took[stage]:.0f} s")


def _run(bench: Bench, stage: Stage) -> None:
    results = bench.results
    remove_tree(bench.scratch)
    bench.scratch.mkdir()
    try:
        stage(bench)
    except (Failure, OSError) as failure:
        say(f"error: {failure}")
        names = [row.name for row in select(STAGES[stage]) if results.wants(row.name)]
        results.notes |= dict.fromkeys(names, f"failed: {str(failure).splitlines()[0]}")
        results.failed = True
        results.save()
    finally:
        remove_tree(bench.scratch)
