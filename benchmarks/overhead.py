"""Short commands against `python -c pass`, under the interpreter that each of them runs on."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.bundles import Ours
from benchmarks.processes import TTBUNDLE, Sample, family, run, support, warm_page_cache
from benchmarks.rows import BASELINE, OURS
from benchmarks.servers import Command, serving
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import remove_tree

_REPEATS = 7
_NAME = "benchmarked"
_EVERYDAY = {"ps": (), "status": (_NAME,), "exec": (_NAME, "--", "true")}
_SPEC = 'name = "{}"\nweights.path = "model"\n'


def commands(bench: Bench) -> None:
    """Time the commands that need no server."""

    def build() -> Sample:
        remove_tree(bench.scratch / "qwen36")
        return run(TTBUNDLE, "build", "qwen36", env={"TTBUNDLE_CACHE_DIR": bench.scratch}, cwd=bench.scratch)

    for name, measure in (("build", build), ("help", lambda: run(TTBUNDLE, "--help"))):
        if bench.results.wants(name):
            _compare(bench, name, measure, Path(sys.executable))


def crowd(bench: Bench) -> None:
    """Time the everyday commands while 1 bundle serves, and then 50. They serve the tests' stand-in vLLM."""
    env, build = {"TTBUNDLE_CACHE_DIR": bench.scratch / "store"}, support("stand_in").stand_in_bundle
    first, other = (build(bench.scratch / name, _SPEC.format(name)) for name in (_NAME, "other"))
    run(sys.executable, "-m", "compileall", first / ".ttbundle", other / ".ttbundle")  # As an install does.
    others = 49 if bench.results.wants("ps-50", "status-50", "exec-50") else 0
    copies = (Path(shutil.copytree(other, f"{other}{n}", symlinks=True)) for n in range(others))
    # The inner stack signals every server before the outer one waits for each.
    with ExitStack() as servers, ExitStack() as signals:
        for count, folders in ((1, [first]), (50, copies)):
            for folder in folders:
                server = servers.enter_context(serving(Command([folder / "run.sh"], env, folder)))
                signals.callback(server.process.terminate)
                server.first_answer()
            for name, words in _EVERYDAY.items():
                if bench.results.wants(row := f"{name}-{count}"):
                    _compare(bench, row, partial(run, TTBUNDLE, name, *words, env=env), Path(sys.executable))


def launcher(bench: Bench) -> None:
    """Time the way from run.sh to vLLM's process."""
    for name in ("launcher-cpu", "launcher-mesh"):
        if bench.results.wants(name):
            ours = (bench.cpu if name == "launcher-cpu" else bench.tenstorrent).prepared()
            program = "\0".join(ours.launch_plan()["argv"][:3]).encode()
            _compare(bench, name, partial(_launch, ours, program), ours.bundle.python)


def _compare(bench: Bench, name: str, measure: Callable[[], Sample], python: Path) -> None:
    # Without -B it would write into a bundle's venv/.
    nothing = partial(run, python, "-B", "-c", "pass")
    warm_page_cache()
    measure()
    nothing()
    for _ in range(_REPEATS):
        bench.results.add(name, OURS, measure())
        bench.results.add(name, BASELINE, nothing())


def _launch(ours: Ours, program: bytes) -> Sample:
    with serving(ours.command()) as server:
        while server.process.poll() is None:
            for folder in family(server.process.pid):
                with suppress(OSError):
                    if (folder / "cmdline").read_bytes().startswith(program):
                        return Sample(time.perf_counter() - server.started)
            time.sleep(0.001)
        raise Failure("run.sh ended before it started vLLM")
