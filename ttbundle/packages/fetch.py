"""Bring into the store the packages that it lacks."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path

from ttbundle.packages import layout, tools
from ttbundle.packages.sources import Sources
from ttbundle.packages.store import Entry
from ttbundle.runtime.lock import Package

_Job = Callable[[], Mapping[Package, layout.Moves]]


def start_fetching(
    sources: Sources, packages: Sequence[Package], local: Path, threads: Executor, pool: Executor
) -> list[Future[None]]:
    """Each kind of source downloads in a thread, and `pool` hashes what arrives."""
    store, python, site = sources.store, sources.request.python, sources.request.site_packages
    conda = [package for package in packages if package.origin == "conda"]
    sdists = [package for package in packages if package.file.endswith(".tar.gz")]
    wheels = [package for package in packages if package.file.endswith(".whl")]
    jobs: list[_Job] = []
    if conda:
        jobs.append(
            lambda: {each: layout.conda_moves(raw, site) for each, raw in sources.conda(conda).items()}
        )
    if sdists:
        jobs.append(lambda: {each: sources.vllm_sdist(each) for each in sdists})
    if wheels:
        jobs.append(lambda: sources.wheels(wheels, local))

    def fetch(job: _Job) -> None:
        adding = [
            pool.submit(_add, store.unpacked(each, python), each, moves, site, sources.scratch)
            for each, moves in job().items()
        ]
        for task in adding:
            task.result()

    tools.require(store, "conda" if conda or sdists else "uv")
    return [threads.submit(fetch, job) for job in jobs]


def _add(entry: Entry, package: Package, moves: layout.Moves, site: str, scratch: Path) -> None:
    staging = scratch / os.urandom(8).hex()
    (staging / "files").mkdir(parents=True)
    layout.lay_out(moves, package, site, staging / "files")
    entry.land(staging)
