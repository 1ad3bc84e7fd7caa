"""`ttbundle build`: spec -> lock -> recipe."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttbundle.recipe import locking, writer
from ttbundle.recipe.card import licence_notice
from ttbundle.recipe.render import render
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.bundle import LOCAL_WEIGHTS, LOCK, WHEELS
from ttbundle.runtime.bundle.lockfile import Lock, Package, Request, read_lock
from ttbundle.runtime.packages import pin
from ttbundle.runtime.packages.store import Store
from ttbundle.runtime.weights.marker import MARKER
from ttbundle.runtime.weights.selection import require_config
from ttbundle.spec.load import LoadedSpec
from ttbundle.spec.resolve import pinned, to_plan
from ttbundle.spec.schema import Spec


@dataclass(frozen=True)
class Built:
    folder: Path
    lock: Lock
    landed: writer.Landed


def build(
    loaded: LoadedSpec,
    output: Path | None,
    store: Store,
    wheels: Sequence[Path] = (),
    *,
    upgrade: bool = False,
) -> Built:
    """By default a bundle's own spec is built in place, and any other in ./<name>."""
    folder = output or loaded.bundle or Path(loaded.spec.name)
    _require_writable(folder)
    with writer.opened(folder):
        lock, files = _lock_for(loaded, folder, store, wheels, None if upgrade else _lock_in(folder))
        spec = pinned(loaded.spec, lock.revisions)
        plan = to_plan(spec, _local_weights(spec, folder / LOCAL_WEIGHTS))
        landed = writer.update(render(spec, plan, lock, files), folder)
    if notice := licence_notice(plan):
        say(notice)
    locking.say_unpinned(lock)
    return Built(folder, lock, landed)


def _local_weights(spec: Spec, target: Path) -> dict[str, str]:
    """Copy in the spec's local weights, if it has any, and return each file's sha256."""
    if not spec.weights.path:
        if (target / MARKER).exists():  # It may be the only copy, so it stays.
            say(f"{target} holds the weights of an earlier build, no longer served; you can delete it")
        return {}
    from ttbundle.runtime.weights.local import copy_local, local_files

    source = Path(spec.weights.path)
    if not spec.weights.config_from:
        require_config(local_files(source), source)
    return copy_local(source, target)


def _require_writable(folder: Path) -> None:
    place = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if place.is_dir() and not os.access(place, os.W_OK):
        raise Failure(f"cannot build {folder}: {place} is read-only", "Name another folder with --output.")


def _lock_in(folder: Path) -> Lock | None:
    """The lock of the last build. A rebuild mends a damaged one, unless that could lose a wheel."""
    try:
        return read_lock(folder / LOCK)
    except (FileNotFoundError, Failure):
        if any((folder / WHEELS).glob("*.whl")):
            raise Failure(
                f"{folder / LOCK} is missing or damaged, and only it tells which wheels came by --wheel",
                f"Build with --upgrade, and give again with --wheel those in {folder / WHEELS} to keep.",
            ) from None
        return None


def _lock_for(
    loaded: LoadedSpec, folder: Path, store: Store, given: Sequence[Path], built: Lock | None
) -> tuple[Lock, dict[str, Path]]:
    """The bundle's lock, and the files of its local wheels. `built` is the lock of the last build."""
    spec, own = loaded.spec, locking.own_lock(loaded)
    request = locking.request_of(spec)
    base, earlier = locking.starting_lock(loaded, request), [lock for lock in (own, built) if lock]

    kept = [each for each in built.wheels if each.given] if built else []
    files = locking.local_wheels(spec, request, given, kept)
    for package in kept:
        if built and all(package.distribution != each.distribution for each in files):
            files[package] = _kept_wheel(folder / WHEELS / package.file, package, built.request, request)
    names = {package.distribution for package in files}
    wheels = [*files, *(each for name, each in pin.hub_pins(earlier, request).items() if name not in names)]

    # The spec's lock rules. Where it falls short, what the last build and its install added to it holds.
    extends_base = base and built and built.lineage == base.lineage
    previous = built if base and extends_base and not pin.still_holds(base, request, wheels) else base
    lock = pin.settle(store, request, previous, wheels, built.packages if built else ())
    revisions = locking.pin_revisions(spec, earlier)
    if (
        not base
        or _outgrown(base, request, wheels)
        or revisions.keys() - (own.revisions if own else {}).keys()
    ):
        say("This build pinned what the spec's lock does not; `ttbundle lock` pins it for every build")
    if own and loaded.bundle:  # bundle.toml names commits, and only its lock knows their branches.
        revisions = {**own.revisions, **revisions}
    based_on = base.lineage if base and base.lineage != lock.digest else ""
    lock = replace(lock, revisions=revisions, based_on=based_on)
    return lock, {package.file: path for package, path in files.items()}


def _kept_wheel(path: Path, package: Package, then: Request, now: Request) -> Path:
    from ttbundle.runtime.packages.wheels import fits

    if not path.is_file() or sha256_file(path) != package.sha256:
        fault = "is missing or has changed"
    elif then.vllm_from_sdist != now.vllm_from_sdist or not fits(path.name, now):
        fault = "was for another target or Python"
    else:
        say(f"Keeping {package.file} from an earlier --wheel; --upgrade drops it")
        return path
    raise Failure(
        f"{path}, which an earlier --wheel gave, {fault}",
        "Give it again with --wheel, or drop it with --upgrade.",
    )


def _outgrown(base: Lock, request: Request, wheels: Sequence[Package]) -> bool:
    """Whether the spec asks for more than `base` pins. `--wheel` is no part of the spec."""
    given = {each.distribution for each in wheels if each.given}
    old, new = (
        {each.sha256 for each in some if each.origin == "local" and each.distribution not in given}
        for some in (base.wheels, wheels)
    )
    return old != new or replace(base.request, glibc=request.glibc) != request
