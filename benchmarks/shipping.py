"""Packing, unpacking and verifying the installed Tenstorrent bundle. Both sides get the same files."""

from __future__ import annotations

import tempfile
from pathlib import Path

from benchmarks.baseline import tools
from benchmarks.bench import Bench
from benchmarks.processes import run, warm_page_cache
from benchmarks.rows import BASELINE, OURS
from ttbundle.runtime.base.files import remove_tree, write_atomic


def archive(bench: Bench) -> None:
    """Time each side's packing, and its unpacking of its own archive."""
    ours = bench.tenstorrent.prepared()
    conda_pack = tools(bench.work, ours.bundle.lock.request.python) / "conda-pack"
    for side in bench.in_turn(OURS, BASELINE):
        with tempfile.TemporaryDirectory(dir=bench.scratch) as scratch:
            prefix, target = Path(scratch, "prefix"), Path(scratch, "unpacked")
            warm_page_cache(ours.venv)
            if side == OURS:
                file = Path(scratch, "bundle.tar.zst")
                packed = ours.ttbundle("pack", ours.folder, "-o", file)
            else:
                file = Path(scratch, "prefix.tar.gz")
                run("cp", "--archive", "--link", ours.venv, prefix)
                write_atomic(prefix / "conda-meta/history", b"")  # By this it knows an environment.
                packed = run(conda_pack, "--prefix", prefix, "--output", file, "--n-threads", "-1", "--quiet")
                remove_tree(prefix)
            bench.results.add("pack", side, packed)
            if bench.results.wants("unpack"):
                warm_page_cache()
                if side == OURS:
                    unpacked = ours.ttbundle("unpack", file, "-o", target)
                else:
                    target.mkdir()
                    unpacked = run("tar", "-xzf", file, "-C", target)
                bench.results.add("unpack", side, unpacked)


def verify(bench: Bench) -> None:
    """Time each side's hashing of the packages and the weights."""
    ours = bench.tenstorrent.prepared()
    folders = (ours.venv, ours.weights)
    summing = 'find -H "$1" -type f -exec sha256sum {} + >/dev/null && sha256sum "$2"/* >/dev/null'
    warm_page_cache(*folders)
    for side in bench.in_turn(OURS, BASELINE):
        sample = (
            ours.ttbundle("verify", ours.folder) if side == OURS else run("sh", "-c", summing, "sh", *folders)
        )
        bench.results.add("verify", side, sample)
