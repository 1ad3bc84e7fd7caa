"""The CPU bundle against plain `vllm serve`. One boot of each gives a run of every row."""

from __future__ import annotations

from benchmarks.baseline import Baseline
from benchmarks.bench import Bench
from benchmarks.bundles import Ours
from benchmarks.processes import warm_page_cache
from benchmarks.rows import BASELINE, OURS
from benchmarks.servers import Server, serving

_LOADS = {"load-plain": False, "load-streamed": True}


def cpu(bench: Bench) -> None:
    plain = Baseline(bench.cpu.prepared(), bench.scratch)
    plain.write_recipe()
    if not plain.installed:
        plain.uninstall()
        plain.install()
    sides: dict[str, Ours | Baseline] = {OURS: bench.cpu, BASELINE: plain}
    for name, side in bench.in_turn(*sides.items()):
        if not side.has_served:
            with serving(side.command()) as server:
                server.first_answer()
        warm_page_cache(side.venv, bench.cpu.folder / "model-dir")
        with serving(side.command()) as server:
            bench.results.add("cpu-start", name, server.first_answer())
            _generate(bench, name, server)


def _generate(bench: Bench, side: str, server: Server) -> None:
    results = bench.results
    if results.wants("cpu-tokens"):
        results.add("cpu-tokens", side, server.throughput(requests=1, at_once=1, tokens=64))
    if results.wants(*_LOADS):
        server.throughput(requests=16, at_once=16, tokens=2, stream=True)  # The first batch is slower.
    for name, stream in _LOADS.items():
        if results.wants(name):
            results.add(name, side, server.throughput(requests=200, at_once=16, tokens=8, stream=stream))
