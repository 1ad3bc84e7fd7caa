"""The usual size and ten times it, one dimension at a time, on the tests' tiny stack on loopback."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.downloading import write_model
from benchmarks.processes import REPOSITORY, TTBUNDLE, Sample, run, support
from benchmarks.rows import BASELINE, OURS, USUAL
from ttbundle.runtime.base.files import remove_tree

_MESH = 'kind = "tenstorrent"\narch = "blackhole"\nmesh = "P150x2"'
_ADAPTER = '[adapter]\narch = "LlamaForCausalLM"\nmain_class = "part0:Model"\ncode = "adapter"\n'
_MODULE = "class Model:\n" + "".join(f"    def step{n}(self):\n        return {n}\n" for n in range(100))
# A child's peak starts at its parent's size, so the parent has to be small.
_PEAK = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
print(usage.ru_maxrss, file=open(sys.argv[1], "a"), flush=True)
sys.exit(os.waitstatus_to_exitcode(status))
"""
# install.sh would ask the tiny index for these.
_FETCH_TOOLS = """
import sys
sys.path.insert(0, sys.argv[1])
from ttbundle.runtime.packages import store, tools
for group in ("uv", "conda"):
    tools.require(store.open_store({"TTBUNDLE_CACHE_DIR": sys.argv[2]}), group)
"""


def scale(bench: Bench) -> None:
    """Measure both sizes of each dimension."""
    tools = bench.work / "installer-tools"
    run(sys.executable, "-I", "-S", "-c", _FETCH_TOOLS, REPOSITORY, tools)
    for what, count in USUAL.items():
        if bench.results.wants(f"scale-{what}"):
            for side, factor in bench.in_turn((BASELINE, 1), (OURS, 10)):
                seconds, megabytes = _life(bench.scratch, tools, what, count * factor)
                bench.results.add(f"scale-{what}-time", side, seconds)
                bench.results.add(f"scale-{what}-memory", side, megabytes)


def _life(scratch: Path, tools: Path, what: str, count: int) -> tuple[Sample, Sample]:
    """Return the seconds from a spec to an unpacked archive, and the peak memory of the largest process."""
    with (
        tempfile.TemporaryDirectory(dir=scratch) as name,
        support("mirror").Mirror(Path(name, "m")) as mirror,
    ):
        folder = Path(name)
        bundle, peaks = folder / "tiny", folder / "peaks"
        env = {
            "TTBUNDLE_CACHE_DIR": folder / "store",
            "UV_DEFAULT_INDEX": f"{mirror.url}/simple",
            "CONDA_CHANNEL_ALIAS": mirror.url,
            "TTBUNDLE_SFPI_SOURCE": folder / "no-sfpi",
        }
        (folder / "store/tools").mkdir(parents=True)
        for group in tools.glob("tools/*-cpython-*"):
            (folder / "store/tools" / group.name).symlink_to(group)
        steps = (
            (TTBUNDLE, "build", _spec(mirror, folder, what, count), "-o", bundle),
            (bundle / "install.sh",),
            (bundle / "prepare_model_dir.py",),
            (bundle / "run.sh", "--print"),
            (TTBUNDLE, "verify", bundle),
            (TTBUNDLE, "pack", bundle, "--weights", "-o", folder / "tiny.tar.zst"),
            (TTBUNDLE, "unpack", folder / "tiny.tar.zst", "-o", folder / "unpacked"),
        )
        spent = [run(sys.executable, "-S", "-c", _PEAK, peaks, *step, env=env) for step in steps]
        return sum(spent, Sample(0)), Sample(max(map(int, peaks.read_text().split())) * 1024 / 1e6)


def _spec(mirror: Any, folder: Path, what: str, count: int) -> Path:
    tiny_spec = support("mirror").tiny_spec
    if what == "wheels":
        names = [f"tiny{n}" for n in range(count)]
        for name in names:
            mirror.add_wheel(name, "1.0", {f"{name}.py": _MODULE})
        return Path(tiny_spec(folder, packages=f"requirements = {json.dumps(names)}"))
    if what == "adapter-files":
        (folder / "adapter").mkdir()
        for n in range(count):
            (folder / f"adapter/part{n}.py").write_text(_MODULE)
        return Path(tiny_spec(folder, target=_MESH, rest=_ADAPTER))
    if what == "profiles":
        profiles = "".join(f"[profiles.p{n}]\nserve.max_num_seqs = {n + 1}\n" for n in range(count))
        return Path(tiny_spec(folder, rest=profiles))
    spec = Path(tiny_spec(folder))
    remove_tree(folder / "model")
    write_model(folder / "model", count, 2_000_000)
    return spec
