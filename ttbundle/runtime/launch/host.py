"""What a launch asks of its host: that it is fit, and which of its cores to run on."""

from __future__ import annotations

import os
from collections.abc import Set

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Claim, Launch


def require_host(launch: Launch) -> None:
    """Refuse a host that fails the target's cheap checks, and name each that it fails."""
    findings = target_for(launch.bundle.plan.kind).check(launch)
    if failures := [finding.failure for finding in findings if finding.failure]:
        first, *rest = failures
        raise type(first)(
            first.message, "\n".join([first.hint, *(f"error: {each}" for each in rest)]).strip()
        )


def take_priority(options: Options) -> None:
    """Apply `--nice`, and refuse `--cpus` that `pin` could not give."""
    if missing := options.cpus - os.sched_getaffinity(0):
        raise BadUsage(f"--cpus names core {min(missing)}, which this process may not use", "See `nproc`.")
    if options.nice is not None:
        try:
            os.setpriority(os.PRIO_PROCESS, 0, options.nice)
        except PermissionError:
            raise BadUsage(
                f"only root may lower the niceness to {options.nice}", "Give a higher --nice."
            ) from None


def pin(options: Options, claim: Claim) -> Set[int]:
    """Keep this process to `--cpus`, or else to the cores next to its devices, and return them if any."""
    if cores := options.cpus or os.sched_getaffinity(0).intersection(claim.cpus):
        os.sched_setaffinity(0, cores)
    return cores
