"""The checks of a host and a bundle, for a start and for `doctor`. Each failure carries its remedy."""

import sys
from collections.abc import Mapping
from pathlib import Path

from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.base.programs import ProgramFailed, run
from ttbundle.runtime.engine.diagnosis import meaning_of
from ttbundle.runtime.targets.cuda import gpus
from ttbundle.runtime.targets.cuda.host import Gpu, Host
from ttbundle.runtime.targets.cuda.settings import GRANT, KNOWN_FAILURES, START_HINT, gpu_count
from ttbundle.runtime.targets.cuda.wheels import STOCK, needs_of
from ttbundle.runtime.targets.interface import Finding, Launch

_PROBE = Path(__file__).with_name("probe.py")
_PROBE_SECONDS = 300


def for_launch(launch: Launch) -> list[Finding]:
    """Run the cheap checks of the driver and the GPUs that a launch needs."""
    host, needs, count = Host(launch.environ), needs_of(launch.bundle), gpu_count(launch.profile)
    findings = []
    try:
        findings.append(Finding("driver", gpus.require_driver(host, needs)))
        offered = gpus.candidates(host, needs, count)
        chosen = offered if launch.wait else gpus.pick(host, offered, count)
    except NoDevices as failure:
        return [*findings, Finding.failed("GPUs" if findings else "driver", failure)]
    unread = "not read until it is installed" if not launch.bundle.installed else "not known"
    return [
        *findings,
        Finding("GPUs", ", ".join(map(str, chosen)) + (" to wait for" if launch.wait else ", free")),
        *(Finding("code", f"{wheel}: {code or unread}") for wheel, code in needs.code.items()),
    ]


def for_host(environ: Mapping[str, str]) -> list[Finding]:
    """Check every granted GPU of a host against the catalog's wheels, and try each one that is free."""
    if not (host := Host(environ)).has_card():
        return []
    findings = []
    try:
        findings.append(Finding("driver", gpus.require_driver(host, STOCK)))
        present, taken = host.gpus(), gpus.busy(host)
        allowed = gpus.allowed(host, present)
    except NoDevices as failure:
        return [*findings, Finding.failed("GPUs" if findings else "driver", failure)]
    env = {"LD_LIBRARY_PATH": str(host.libraries()[0].parent)}
    for gpu in sorted(allowed, key=present.index):
        subject = f"GPU {present.index(gpu)}"
        if refusal := gpus.refusal(gpu, STOCK):
            findings.append(Finding.failed(subject, refusal))
            continue
        state = taken.get(gpu.uuid, "free")
        findings.append(Finding(subject, f"{gpu}, {size(gpu.total_bytes)}, {gpu.uuid}, {state}"))
        if gpu.uuid not in taken:
            with gpus.lock(host, [gpu], 1, 0, say):
                findings.append(_probe(gpu, Path(sys.executable), "libcuda", env))
    return findings


def try_bundle(launch: Launch, env: Mapping[str, str]) -> list[Finding]:
    """Have the bundle's own torch compute on each GPU that a start would take."""
    host, count = Host(launch.environ), gpu_count(launch.profile)
    offered = gpus.candidates(host, needs_of(launch.bundle), count)
    with gpus.lock(host, offered, count, launch.wait, say) as chosen:
        return [_probe(gpu, launch.bundle.python, "torch", env) for gpu in chosen]


def _probe(gpu: Gpu, python: Path, way: str, env: Mapping[str, str]) -> Finding:
    try:
        run([python, "-IB", _PROBE, way], env={**env, GRANT: gpu.uuid}, timeout=_PROBE_SECONDS)
    except ProgramFailed as failure:
        hint = known.hint if (known := meaning_of(failure.output, KNOWN_FAILURES)) else START_HINT
        return Finding.failed("copy", NoDevices(f"{gpu} does not work: {failure.message}", hint))
    return Finding("copy", f"data went to {gpu} and came back right, by {way}")
