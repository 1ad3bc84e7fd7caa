"""Bring into the store the packages that it lacks.

Each kind of source downloads in a process of its own, which an error or Ctrl-C can end at once. A thread
cannot be stopped, and rattler's threads do not survive a fork.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.workers import end_with
from ttbundle.runtime.bundle.lockfile import Package
from ttbundle.runtime.packages import layout
from ttbundle.runtime.packages.sources import Sources
from ttbundle.runtime.packages.store import Entry

_Arrived = Mapping[Package, layout.Moves]
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve_parent; serve_parent()"


def start_fetching(
    sources: Sources,
    packages: Sequence[Package],
    local: Path,
    threads: Executor,
    pool: Executor,
    running: ExitStack,
) -> list[Future[None]]:
    """`threads` wait for the downloads, `pool` hashes what arrives, and closing `running` ends them."""
    store, python, site = sources.store, sources.request.python, sources.request.site_packages
    conda = [package for package in packages if package.origin == "conda"]
    sdists = [package for package in packages if package.file.endswith(".tar.gz")]
    wheels = [package for package in packages if package.file.endswith(".whl")]
    jobs: list[Callable[[], _Arrived]] = []
    if conda:
        jobs.append(partial(_conda, sources, conda))
    if sdists:
        jobs.append(partial(_sdists, sources, sdists))
    if wheels:
        jobs.append(partial(sources.wheels, wheels, local))

    def receive(child: subprocess.Popen[bytes], job: Callable[[], _Arrived]) -> None:
        answer, _ = child.communicate(pickle.dumps(job))
        if child.returncode:
            raise Failure(f"a download ended with status {child.returncode}", "Run it again.")
        if isinstance(arrived := pickle.loads(answer), Exception):
            raise arrived
        adding = [
            pool.submit(_add, store.unpacked(each, python), each, moves, site, sources.scratch)
            for each, moves in arrived.items()
        ]
        for task in adding:
            task.result()

    return [threads.submit(receive, _start_child(running), job) for job in jobs]


def _start_child(running: ExitStack) -> subprocess.Popen[bytes]:
    path = [str(Path(__file__).parents[3]), *sys.path]
    child = subprocess.Popen(
        [sys.executable, "-I", "-S", "-B", "-c", _START, str(os.getpid()), *path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is the parent's to report.
    )

    @running.callback
    def end() -> None:
        with suppress(ProcessLookupError):
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
        child.wait()

    return child


def serve_parent() -> None:
    end_with(int(sys.argv[1]))
    try:
        answer = pickle.load(sys.stdin.buffer)()
    except (Failure, OSError) as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.buffer.flush()
    os._exit(0)  # After a failure rattler's threads may still be reading.


def _conda(sources: Sources, packages: Sequence[Package]) -> _Arrived:
    site = sources.request.site_packages
    return {each: layout.conda_moves(raw, site) for each, raw in sources.conda(packages).items()}


def _sdists(sources: Sources, packages: Sequence[Package]) -> _Arrived:
    return {each: sources.vllm_sdist(each) for each in packages}


def _add(entry: Entry, package: Package, moves: layout.Moves, site: str, scratch: Path) -> None:
    staging = scratch / os.urandom(8).hex()
    (staging / "files").mkdir(parents=True)
    layout.lay_out(moves, package, site, staging / "files")
    entry.commit(staging)
