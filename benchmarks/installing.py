"""The Tenstorrent stack: installing it, starting it on the mock mesh, and changing it."""

from __future__ import annotations

import subprocess
import time
from typing import TypeVar

from benchmarks.baseline import Baseline
from benchmarks.bench import Bench
from benchmarks.bundles import Ours
from benchmarks.processes import Sample, warm_page_cache
from benchmarks.rows import BASELINE, OURS
from benchmarks.servers import serving
from ttbundle.runtime.base.files import remove_tree

Side = TypeVar("Side", Ours, Baseline)


def cold(bench: Bench) -> None:
    ours, venv = _sides(bench)
    results = bench.results
    if results.wants("fresh-host"):
        remove_tree(ours.folder / "model-dir")
        with serving(_emptied(ours).command()) as server:
            results.add("fresh-host", OURS, server.first_answer())
    # This comes second, as it leaves all the bytecode in the store for the warm installs.
    results.add("install-cold", OURS, _emptied(ours).install())
    results.add("install-cold", BASELINE, install := _emptied(venv).install())
    if results.wants("fresh-host"):
        results.add(
            "fresh-host", BASELINE, install + venv.download_weights(bench.scratch) + _start(bench, venv)
        )


def _emptied(side: Side) -> Side:
    side.uninstall()
    for cache in side.caches:
        remove_tree(cache)
    warm_page_cache()
    return side


def warm(bench: Bench) -> None:
    """Each side starts straight after its own install, so that each finds its files in memory."""
    results = bench.results
    if not (bench.tenstorrent.folder / "model-dir").exists():
        bench.tenstorrent.prepared()
    sides: tuple[Ours | Baseline, ...] = _sides(bench)
    for side in bench.in_turn(*sides):
        results.add("install-warm", side.name, _warm_install(side))
        if results.wants("start-first", "start-later", "size"):
            results.add("start-first", side.name, _start(bench, side))
        if results.wants("start-later"):
            results.add("start-later", side.name, _start(bench, side))
        if results.wants("size"):
            usage = subprocess.check_output(["du", "--summarize", "--block-size=1", side.venv])
            results.add("size", side.name, Sample(int(usage.split()[0]) / 1e9))
        side.uninstall()


def rebuild(bench: Bench) -> None:
    ours = bench.tenstorrent
    ours.write_recipe()
    install = _warm_install(ours)
    # The store remembers the code that it has checked, so the edit must be new each time.
    novel = time.time_ns() % 2**31
    for name, path, addition in (
        ("rebuild-setting", ours.spec, f"[serve]\nmax_model_len = {1024 + novel % 1000}\n"),
        ("rebuild-adapter", next(ours.adapter.glob("*.py")), f"EDITED = {novel}\n"),
    ):
        if bench.results.wants(name):
            path.write_text(path.read_text() + addition)
            warm_page_cache()
            bench.results.add(name, OURS, ours.build("--install"))
            bench.results.add(name, BASELINE, install)


def _sides(bench: Bench) -> tuple[Ours, Baseline]:
    """Return both sides, with neither installed."""
    sides = bench.tenstorrent, Baseline(bench.tenstorrent, bench.work / "downloads")
    for side in sides:
        side.write_recipe()
        side.uninstall()
    return sides


def _warm_install(side: Ours | Baseline) -> Sample:
    side.uninstall()
    if not side.cached:
        side.install()
        side.uninstall()
    warm_page_cache(*side.caches)
    return side.install()


def _start(bench: Bench, side: Ours | Baseline) -> Sample:
    command = side.command()
    warm_page_cache(bench.tenstorrent.folder / "model-dir")
    with serving(command) as server:
        return server.first_answer()
