"""Rows that share their installs and boots make a stage. Each round runs every stage once."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks import installing, overhead, scaling, serving, shipping
from benchmarks.bench import Bench
from benchmarks.rows import select
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import remove_tree


@dataclass(frozen=True)
class Stage:
    measure: Callable[[Bench], None]
    rows: Sequence[str]
    runs: int


STAGES = (
    Stage(installing.cold, ("install-cold", "fresh-host"), 1),
    Stage(installing.warm, ("install-warm", "start", "size"), 3),
    Stage(serving.cpu, ("cpu", "load"), 3),
    Stage(overhead.commands, ("build", "help"), 3),
    Stage(installing.rebuild, ("rebuild",), 3),
    Stage(overhead.launcher, ("launcher",), 1),
    Stage(shipping.verify, ("verify",), 3),
    Stage(shipping.archive, ("pack", "unpack"), 3),
    Stage(scaling.scale, ("scale",), 1),
)


def run_stages(bench: Bench, runs: int | None, seconds: float) -> bool:
    """Whether all went well. A stage is not repeated if, going by its last run, it would end too late."""
    results, deadline, took, well = bench.results, time.monotonic() + seconds, dict[Stage, float](), True
    for bench.round in range(runs or max(stage.runs for stage in STAGES)):
        for stage in STAGES:
            names = [row.name for row in select(stage.rows) if results.wants(row.name)]
            late = stage in took and time.monotonic() + took[stage] > deadline
            if not names or late or bench.round >= (runs or stage.runs):
                continue
            say(f"Run {bench.round + 1} of {', '.join(stage.rows)}")
            started = time.monotonic()
            bench.scratch.mkdir(exist_ok=True)
            try:
                stage.measure(bench)
            except (Failure, OSError) as failure:
                say(f"error: {failure}")
                results.notes |= dict.fromkeys(names, f"failed: {str(failure).splitlines()[0]}")
                results.save()
                well = False
            finally:
                remove_tree(bench.scratch)
            took[stage] = time.monotonic() - started
            say(f"  That took {took[stage]:.0f} s")
    return well
