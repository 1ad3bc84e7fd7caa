"""The Tenstorrent stack: installing it, starting it on the mock mesh, and changing it."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Sequence

from benchmarks.baseline import Baseline
from benchmarks.bench import Bench
from benchmarks.bundles import Ours
from benchmarks.processes import Sample, settle
from benchmarks.rows import BASELINE, CPU_TORCH, OURS
from benchmarks.servers import serving
from ttbundle.runtime.base.files import remove_tree


def cold(bench: Bench) -> None:
    # The largest download comes last, and stays for the warm installs.
    for side in _sides(bench):
        for cache in side.caches:
            remove_tree(cache)
        settle()
        bench.results.add("install-cold", side.name, side.install())
        side.uninstall()


def warm(bench: Bench) -> None:
    """Each side starts straight after its own install, so that each finds its files in memory."""
    results = bench.results
    if not (bench.tenstorrent.folder / "model-dir").exists():
        bench.tenstorrent.prepared()
    for side in bench.in_turn(*_sides(bench)):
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
            settle()
            bench.results.add(name, OURS, ours.build("--install"))
            bench.results.add(name, BASELINE, install)


def _sides(bench: Bench) -> Sequence[Ours | Baseline]:
    """None is installed. One at a time is, as together they would take 12 GB."""
    ours, downloads = bench.tenstorrent, bench.work / "downloads"
    sides: list[Ours | Baseline] = [
        ours,
        *(Baseline(name, ours, downloads) for name in (CPU_TORCH, BASELINE)),
    ]
    for side in sides:
        side.write_recipe()
        side.uninstall()
    return sides


def _warm_install(side: Ours | Baseline) -> Sample:
    side.uninstall()
    if not side.cached:
        side.install()
        side.uninstall()
    settle(*side.caches)
    return side.install()


def _start(bench: Bench, side: Ours | Baseline) -> Sample:
    command = side.command()
    settle(bench.tenstorrent.folder / "model-dir")
    with serving(command) as server:
        return server.first_answer()
