"""`doctor` and `caches`: whether this host can serve a bundle, and what the bundle keeps on it."""

import platform
from collections.abc import Mapping, Sequence
from pathlib import Path

from ttbundle.runtime import control
from ttbundle.runtime.base.console import size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import free_space
from ttbundle.runtime.base.host import host_root, memory_in
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.lockfile import Lock, read_lock
from ttbundle.runtime.launch.host import lay_out
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import launch_of, preview, without_overrides
from ttbundle.runtime.packages.install import require_platform
from ttbundle.runtime.targets import TARGETS, target_for
from ttbundle.runtime.targets.interface import Finding, StoredCache
from ttbundle.spec.catalog import CATALOG

_SERVER_BYTES = 2 * 10**9
"""What vLLM's processes take before any weights."""
_STATE_BYTES = 10**8


def examine_host(environ: Mapping[str, str]) -> list[Finding]:
    """Check that this host could serve a bundle of the catalog on the devices that it has."""
    # If no target is present, check them all, so that each says what is missing.
    targets = [target for target in TARGETS.values() if target.is_present(environ)] or [*TARGETS.values()]
    locks = [
        lock for lock in map(read_lock, CATALOG.glob("*.lock")) if TARGETS[lock.request.target] in targets
    ]
    strictest = max(locks, key=lambda lock: [*map(int, lock.request.glibc.split("."))])
    return [
        Finding.of("platform", _platform, strictest),
        Finding.of("memory", _memory, host_root(environ), 0),
        Finding.of("disk", _disk, Path.cwd(), min(target.stack.installed_bytes for target in targets)),
        *(finding for target in targets for finding in target.check_host(environ)),
    ]


def examine_bundle(bundle: Bundle, environ: Mapping[str, str], options: Options) -> list[Finding]:
    """Check that this host can serve a bundle with these options of run.sh."""
    launch, target = launch_of(bundle, environ, options), target_for(bundle.plan.kind)
    fetched, model_dir = launch.weights.fetched, launch.weights.model_dir
    weights = sum(shard.stat().st_size for shard in model_dir.glob("*.safetensors")) if fetched else 0
    room = (bundle.state, _STATE_BYTES) if bundle.installed else (bundle.root, target.stack.installed_bytes)
    later = "not yet; ./run.sh does that first"
    findings = [
        Finding.of("platform", _platform, bundle.lock),
        Finding.of("memory", _memory, host_root(environ), weights),
        Finding.of("disk", _disk, *room),
        Finding("installed", str(bundle.venv) if bundle.installed else f"{later}, and no device was opened"),
        Finding("weights", f"{size(weights)} in {model_dir}" if fetched else later),
        *target.check(launch),
    ]
    if bundle.installed and not any(finding.failure for finding in findings):
        plan = preview(launch, options)
        # Create only the plan's links and files, so that `doctor` leaves no empty cache folders behind.
        lay_out(plan._replace(directories=()))
        findings += target.diagnose(launch, plan.env)
    return findings


def _platform(lock: Lock) -> str:
    require_platform(lock)
    return f"{platform.system()} on {platform.machine()}, {' '.join(platform.libc_ver())}"


def _memory(root: Path, weights: int) -> str:
    free, needed = memory_in(root / "proc/meminfo", "MemAvailable", "SwapFree"), _SERVER_BYTES + weights
    if free is not None and free < needed:
        message = f"{size(free)} of memory is free, and loading the model takes about {size(needed)}"
        raise Failure(message, "Stop other programs, or add swap.")
    return "not reported" if free is None else f"{size(free)} free"


def _disk(folder: Path, needed: int) -> str:
    if (free := free_space(folder)) < needed:
        message = f"{folder} has {size(free)} free, and needs {size(needed)} besides the weights"
        raise Failure(message, "Free some with `ttbundle cache prune` or `ttbundle caches BUNDLE --prune`.")
    return f"{size(free)} free at {folder}"


def caches_of(bundle: Bundle, environ: Mapping[str, str], *, prune: bool) -> Sequence[StoredCache]:
    """List a bundle's caches. `prune` removes the unused ones, and the versions kept for a rollback."""
    if prune and not bundle.installed:
        raise Failure(
            "which caches the profiles use depends on the installed code, and the install is not current",
            "Run ./install.sh, then prune.",
        )
    if prune:
        control.forget_previous(bundle)
    # An override that happens to be exported must not make the spec's own caches look unused.
    launch = launch_of(bundle, without_overrides(bundle, environ), Options())
    return target_for(bundle.plan.kind).list_caches(launch, prune=prune)
