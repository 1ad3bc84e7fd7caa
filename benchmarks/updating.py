"""A running server on the mock mesh: a later start, a restart, a stop, and a reload."""

from __future__ import annotations

import shutil
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.baseline import Baseline
from benchmarks.bench import Bench
from benchmarks.bundles import Ours
from benchmarks.hub import Hub, hub_of
from benchmarks.processes import TTBUNDLE, Sample, warm_page_cache
from benchmarks.rows import BASELINE, OURS
from benchmarks.servers import Command, Server, serving
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import remove_tree, write_atomic

_THINKING_SECONDS = 12
"""How long the author takes over an edit. The standby does its imports meanwhile."""


def update(bench: Bench) -> None:
    """Boot each side as few times as the rows allow."""
    weights = _fine_tune(bench.tenstorrent.prepared().weights, bench.scratch / "model")
    with hub_of(weights) as hub:
        for measure in bench.in_turn(_ours, _theirs, _released):
            measure(bench, hub)


def _fine_tune(weights: Path, folder: Path) -> Path:
    """Copy a model, and change the lowest bit of one weight."""
    shutil.copytree(weights, folder, ignore=shutil.ignore_patterns(".*"))
    with (folder / "model.safetensors").open("r+b") as shard:
        position = shard.seek(-2, 2)
        low = shard.read(1)[0]
        shard.seek(position)
        shard.write(bytes([low ^ 1]))
    return folder


def _ours(bench: Bench, hub: Hub) -> None:
    results = bench.results
    if results.wants("start-later", "restart", "stop"):
        # Mock chips never run out. A host with no spare memory makes a restart go the same way.
        write_atomic(bench.scratch / "host/proc/meminfo", b"MemAvailable: 1 kB\n")
        ours = replace(bench.tenstorrent, extra_env={**hub.env, "TTBUNDLE_HOST_ROOT": bench.scratch / "host"})
        with serving(later_command(ours, ours.weights)) as server:
            results.add("start-later", OURS, server.first_answer())
            if results.wants("restart"):
                results.add("restart", OURS, _restart(ours, server, hub))
            stop = server.stop()
        for name in ("stop-venv", "stop-released"):
            results.add(name, OURS, stop)
        for folder in ours.folder.glob("model-dir-*"):
            remove_tree(folder)
        ours.write_recipe()
    if results.wants("reload"):
        results.add("reload", OURS, _reload(bench.tenstorrent))
        bench.tenstorrent.write_recipe()  # The other sides copy its adapter.


def _theirs(bench: Bench, hub: Hub) -> None:
    """Time the venv's start and stop. Its reload and restart are sums of those, with no time between."""
    results = bench.results
    if not results.wants("start-later", "stop-venv", "reload", "restart"):
        return
    with serving(later_command(bench.venv.prepared(), bench.tenstorrent.weights)) as server:
        results.add("start-later", BASELINE, start := server.first_answer())
        results.add("stop-venv", BASELINE, stop := server.stop())
    results.add("reload", BASELINE, stop + start)
    if results.wants("restart"):
        results.add("restart", BASELINE, stop + hub.hf_download(bench.scratch / "hf") + start)


def _released(bench: Bench, _: Hub) -> None:
    if bench.results.wants("stop-released"):
        released = bench.released.prepared()
        with serving(released.command()) as server:
            server.first_answer()
            bench.results.add("stop-released", BASELINE, server.stop())


def later_command(side: Ours | Baseline, weights: Path) -> Command:
    """Return the command of a side that has served before, with its files in memory."""
    if not side.has_served:
        with serving(side.command()) as server:
            server.first_answer()
    warm_page_cache(side.venv, weights)
    return side.command()


def _restart(ours: Ours, server: Server, hub: Hub) -> Sample:
    ours.write_recipe(hub.spec_table)
    wait = server.longest_wait(lambda: ours.ttbundle("restart", ours.folder))
    if "no room for both" not in server.log.read_text(errors="replace"):
        raise Failure("the new version started beside the old, so this is not the row's restart")
    return wait


def _reload(ours: Ours) -> Sample:
    """Return the seconds from an edit that turns the model's answers into nonsense, to such an answer."""
    command = (TTBUNDLE, "serve", ours.spec, "--output", ours.folder, "--reload", "--mock-mesh")
    with serving(Command(command, ours.env, ours.work)) as server:
        server.first_answer()
        time.sleep(_THINKING_SECONDS)
        text = ours.adapter.read_text()
        ours.adapter.write_text(text.replace("return output.logits", "return -output.logits"))
        edited = time.perf_counter()
        # Requests would take cores from the new version, so there are none until it serves.
        for _ in server.patience():
            if "Restarted in" in server.log.read_text(errors="replace") and "Paris" not in server.ask():
                break
        return Sample(time.perf_counter() - edited)
