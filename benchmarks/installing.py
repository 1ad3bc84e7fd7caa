"""The Tenstorrent stack: installing it, its first start on the mock mesh, and installing a change."""

from __future__ import annotations

import subprocess
import time

from benchmarks.baseline import Baseline
from benchmarks.bench import Bench
from benchmarks.bundles import Ours
from benchmarks.processes import Sample, warm_page_cache
from benchmarks.rows import BASELINE, OURS
from benchmarks.servers import serving
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.packages.store import Store

_REQUIREMENT = '[packages]\nrequirements = ["iniconfig=={}"]\n'


def install(bench: Bench) -> None:
    """Take each side from nothing to its first start. It is left installed, for the stages that follow."""
    bench.tenstorrent.write_recipe()
    bench.venv.write_recipe()
    for measure in bench.in_turn(_ours, _theirs):
        measure(bench)


def _ours(bench: Bench) -> None:
    ours, results = bench.tenstorrent, bench.results
    if results.wants("fresh-host"):
        for name in ("model-dir", ".hf"):
            remove_tree(ours.folder / name)
        _empty(ours)
        with serving(ours.command()) as server:
            results.add("fresh-host", OURS, server.first_answer())
    if results.wants("install-cold"):
        _empty(ours)
        results.add("install-cold", OURS, ours.install())
    if results.wants("install-warm", "start-first", "size", "package", "rebuild"):
        ours.prepared()  # The store then has all that a first start leaves to the background.
        warm = _warm_install(bench, ours)
        if results.wants("start-first", "size"):
            _first_start(bench, ours)
        _changes(bench, warm)


def _theirs(bench: Bench) -> None:
    venv, results = bench.venv, bench.results
    cold = Sample(0)
    if results.wants("fresh-host", "install-cold"):
        _empty(venv)
        results.add("install-cold", BASELINE, cold := venv.install())
    if results.wants("install-warm") or (results.wants("start-first", "size") and not cold.value):
        _warm_install(bench, venv)
    if results.wants("fresh-host", "start-first", "size"):
        first = _first_start(bench, venv)
        if results.wants("fresh-host"):
            results.add("fresh-host", BASELINE, cold + venv.download_weights(bench.scratch) + first)


def _empty(side: Ours | Baseline) -> None:
    side.uninstall()
    for cache in side.caches:
        remove_tree(cache)
    warm_page_cache()


def _warm_install(bench: Bench, side: Ours | Baseline) -> Sample:
    side.uninstall()
    if not side.cached:
        side.install()
        side.uninstall()
    warm_page_cache(*side.caches)
    bench.results.add("install-warm", side.name, sample := side.install())
    return sample


def _first_start(bench: Bench, side: Ours | Baseline) -> Sample:
    """Start a side straight after its own install, so that it finds its files in memory."""
    bench.tenstorrent.prepare_weights()
    command = side.command()
    warm_page_cache(bench.tenstorrent.weights)
    with serving(command) as server:
        bench.results.add("start-first", side.name, sample := server.first_answer())
    usage = subprocess.check_output(["du", "--summarize", "--block-size=1", side.venv])
    bench.results.add("size", side.name, Sample(int(usage.split()[0]) / 1e9))
    return sample


def _changes(bench: Bench, warm_install: Sample) -> None:
    """Time each change of the installed bundle, and then undo them all."""
    ours, results = bench.tenstorrent, bench.results
    # The store remembers the import checks that have passed, which would spare the next run its own.
    checks = Store(ours.store).import_checks
    known = set(checks.rglob("*"))
    novel = time.time_ns() % 2**31
    for name, path, addition in (
        ("rebuild-setting", ours.spec, f"[serve]\nmax_model_len = {1024 + novel % 1000}\n"),
        ("rebuild-adapter", ours.adapter, f"EDITED = {novel}\n"),
    ):
        if results.wants(name):
            path.write_text(path.read_text() + addition)
            warm_page_cache()
            results.add(name, OURS, ours.build("--install"))
            results.add(name, BASELINE, warm_install)
    if results.wants("package"):
        for name, version in (("package-add", "2.0.0"), ("package-change", "2.1.0")):
            ours.write_recipe(_REQUIREMENT.format(version))
            warm_page_cache()
            results.add(name, OURS, ours.install())
            results.add(name, BASELINE, warm_install)
    for check in set(checks.rglob("*")) - known:
        remove_tree(check)
    ours.write_recipe()
