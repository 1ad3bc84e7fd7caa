"""A launch's work on the host: the checks, CPU priority and affinity, and the files that the plan needs."""

import os
from collections.abc import Set

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.files import make_private, remove_tree, temporary_name, write_atomic
from ttbundle.runtime.base.hashes import copy_hashed
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine import COMPILE_CACHES
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import LaunchPlan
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
    """Apply `--nice`, and refuse `--cpus` now if it names a core that this process may not use."""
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
    """Pin this process to `--cpus`, or else to its devices' NUMA cores. Return those cores, if any."""
    if cores := options.cpus or os.sched_getaffinity(0).intersection(claim.cpus):
        os.sched_setaffinity(0, cores)
    return cores


def lay_out(plan: LaunchPlan) -> None:
    """Make the plan's folders, links and files, and leave those that are already right."""
    make_private(plan.private_dir)
    for folder in plan.directories:
        folder.mkdir(parents=True, exist_ok=True)
    for link, target in plan.links.items():
        if not link.is_symlink() or link.readlink() != target:
            link.parent.mkdir(parents=True, exist_ok=True)
            new = temporary_name(link)
            new.symlink_to(target)
            new.replace(link)
    for path, text in plan.files.items():
        program = text.startswith("#!")
        if not os.access(path, os.X_OK if program else os.R_OK) or path.read_bytes() != text.encode():
            write_atomic(path, text.encode(), 0o755 if program else 0o666)


def seed_caches(bundle: Bundle) -> None:
    """Copy the compile caches that came with the bundle into a separate state folder that lacks them."""
    for name in COMPILE_CACHES:
        source, target = bundle.root / name, bundle.state / name
        if source.is_dir() and not target.exists():
            new = temporary_name(target)
            try:
                # copytree would bring along the modes of a read-only folder.
                for file, entry in walk(source):
                    (new / file).parent.mkdir(parents=True, exist_ok=True)
                    copy_hashed(entry.path, new / file)
                new.rename(target)
            except OSError:
                # Another start got there first, or the seed is unreadable: a cache can be made again.
                remove_tree(new)
