"""Whether this host can serve a bundle, and if not, what mends it."""

from __future__ import annotations

import platform
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ttbundle.runtime.base.console import size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.lockfile import Lock, read_lock
from ttbundle.runtime.launch.layout import lay_out
from ttbundle.runtime.launch.options import parse_options
from ttbundle.runtime.launch.plan import launch_of, prepare_launch
from ttbundle.runtime.packages.install import require_platform
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Finding
from ttbundle.runtime.weights import locate
from ttbundle.spec.catalog import CATALOG

_KINDS = ("cpu", "tenstorrent")
_INSTALL_BYTES = 3 * 10**9
_SERVER_BYTES = 2 * 10**9
"""What vLLM's processes take before any weights."""
_STATE_BYTES = 10**8


def examine_host(environ: Mapping[str, str]) -> list[Finding]:
    root = Path(environ.get("TTBUNDLE_HOST_ROOT") or "/")
    return [
        _platform(read_lock(CATALOG / "smollm2-tt.lock")),
        _memory(root, 0),
        _disk(Path.cwd(), _INSTALL_BYTES),
        *(finding for kind in _KINDS for finding in target_for(kind).survey(root)),
    ]


def examine_bundle(bundle: Bundle, environ: Mapping[str, str], argv: Sequence[str]) -> list[Finding]:
    """`argv` is what run.sh would be given."""
    launch, target = launch_of(bundle, environ, parse_options(argv, environ)), target_for(bundle.plan.kind)
    fetched = locate(bundle, launch.profile, environ).fetched
    weights = sum(shard.stat().st_size for shard in launch.model_dir.glob("*.safetensors")) if fetched else 0
    later = "not yet; ./run.sh does that first"
    findings = [
        _platform(bundle.lock),
        _memory(launch.host_root, weights),
        _disk(bundle.state, _STATE_BYTES) if bundle.installed else _disk(bundle.root, _INSTALL_BYTES),
        Finding("installed", str(bundle.venv) if bundle.installed else f"{later}, and no device was opened"),
        Finding("weights", f"{size(weights)} in {launch.model_dir}" if fetched else later),
        *target.check(launch),
    ]
    if bundle.installed and not any(finding.failure for finding in findings):
        launch, plan = prepare_launch(bundle, environ, argv)
        # Only what ttnn is reached through: a check leaves no empty caches behind.
        lay_out(plan._replace(directories=()))
        findings += target.diagnose(launch, plan.env)
    return findings


def _platform(lock: Lock) -> Finding:
    try:
        require_platform(lock)
    except Failure as failure:
        return Finding.failed("platform", failure)
    return Finding(
        "platform", f"{platform.system()} on {platform.machine()}, {' '.join(platform.libc_ver())}"
    )


def _memory(root: Path, weights: int) -> Finding:
    path = root / "proc/meminfo"
    rows = re.findall(r"^(?:MemAvailable|SwapFree): +(\d+)", path.read_text() if path.exists() else "", re.M)
    free, needed = 1024 * sum(map(int, rows)), _SERVER_BYTES + weights
    if rows and free < needed:
        message = f"{size(free)} of memory is free, and loading the model takes about {size(needed)}"
        return Finding.failed("memory", Failure(message, "Stop other programs, or add swap."))
    return Finding("memory", f"{size(free)} free" if rows else "not reported")


def _disk(folder: Path, needed: int) -> Finding:
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if free < needed:
        message = f"{folder} has {size(free)} free, and needs {size(needed)} besides the weights"
        hint = "Free some with `ttbundle cache prune` or `ttbundle caches BUNDLE --prune`."
        return Finding.failed("disk", Failure(message, hint))
    return Finding("disk", f"{size(free)} free at {folder}")
