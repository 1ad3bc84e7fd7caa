"""The CPU bundle against plain `vllm serve`. One boot of each gives a run of every row."""

from __future__ import annotations

from benchmarks.baseline import Baseline
from benchmarks.bench import Bench
from benchmarks.bundles import Ours
from benchmarks.servers import Server, serving
from benchmarks.updating import later_command

_LOADS = {"load-plain": False, "load-streamed": True}


def cpu(bench: Bench) -> None:
    """Boot each side, and load it."""
    plain = Baseline(bench.cpu.prepared(), bench.scratch).prepared()
    sides: tuple[Ours | Baseline, ...] = (bench.cpu, plain)
    for side in bench.in_turn(*sides):
        with serving(later_command(side, bench.cpu.weights)) as server:
            bench.results.add("cpu-start", side.name, server.first_answer())
            _generate(bench, side.name, server)


def _generate(bench: Bench, side: str, server: Server) -> None:
    results = bench.results
    if results.wants("cpu-tokens"):
        results.add("cpu-tokens", side, server.throughput(requests=1, at_once=1, tokens=64))
    if results.wants(*_LOADS):
        server.throughput(requests=16, at_once=16, tokens=2, stream=True)  # The first batch is slower.
    for name, stream in _LOADS.items():
        if results.wants(name):
            results.add(name, side, server.throughput(requests=48, at_once=16, tokens=8, stream=stream))
