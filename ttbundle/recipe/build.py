"""`ttbundle build`: spec -> lock -> recipe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttbundle.packages import pin
from ttbundle.packages.store import Store
from ttbundle.recipe import locking, writer
from ttbundle.recipe.card import licence_notice
from ttbundle.recipe.render import render
from ttbundle.runtime.bundle import LOCAL_WEIGHTS, LOCK, WHEELS
from ttbundle.runtime.errors import Failure
from ttbundle.runtime.files import sha256_file
from ttbundle.runtime.lock import Lock, read_lock
from ttbundle.runtime.report import say
from ttbundle.spec.load import LoadedSpec
from ttbundle.spec.resolve import pinned, to_plan


@dataclass(frozen=True)
class Built:
    folder: Path
    lock: Lock
    landed: writer.Landed


def build(
    loaded: LoadedSpec, folder: Path, store: Store, wheels: Sequence[Path] = (), *, upgrade: bool = False
) -> Built:
    with writer.opened(folder):
        lock, files = _lock_for(loaded, folder, store, wheels, None if upgrade else _lock_in(folder))
        spec, digests = pinned(loaded.spec, lock.revisions), {}
        if spec.weights.path:
            from ttbundle.runtime.weights.local import copy_local

            digests = copy_local(Path(spec.weights.path), folder / LOCAL_WEIGHTS)
        plan = to_plan(spec, digests)
        landed = writer.update(render(spec, plan, lock, files), folder)
    if notice := licence_notice(plan):
        say(notice)
    locking.say_unpinned(lock)
    return Built(folder, lock, landed)


def _lock_in(folder: Path) -> Lock | None:
    try:
        return read_lock(folder / LOCK)
    except (FileNotFoundError, Failure):
        return None  # A rebuild is how a damaged bundle is mended.


def _lock_for(
    loaded: LoadedSpec, folder: Path, store: Store, given: Sequence[Path], built: Lock | None
) -> tuple[Lock, dict[str, Path]]:
    """The bundle's lock, and the files of its local wheels. `built` is the lock of the last build."""
    spec, own = loaded.spec, locking.own_lock(loaded)
    request = locking.request_of(spec)
    alike = built and (built.request.python, built.request.glibc) == (request.python, request.glibc)
    kept = [each for each in built.packages if each.given] if built and alike else []
    wheels = locking.local_wheels(spec, request, given, kept)
    for package in kept:
        if all(package.distribution != each.distribution for each in wheels):
            path = folder / WHEELS / package.file
            if not path.is_file() or sha256_file(path) != package.sha256:
                raise Failure(
                    f"{path}, which an earlier --wheel gave, is missing or has changed",
                    "Give it again with --wheel, or drop it with --upgrade.",
                )
            say(f"Keeping {package.file} from an earlier --wheel; --upgrade drops it")
            wheels[package] = path
    earlier = [lock for lock in (own, built) if lock]
    names = {package.distribution for package in wheels}
    pins = [package for name, package in pin.hub_pins(earlier, request).items() if name not in names]
    base = own or locking.catalog_lock(request)
    # What the last build and its install pinned holds until the lock that they started from changes.
    previous = built if built and base and base.digest in (built.based_on, built.digest) else base
    lock = pin.settle(store, request, previous, [*wheels, *pins])
    lock = replace(lock, revisions=locking.pin_revisions(spec, earlier))
    if base and base.digest != lock.digest:
        lock = replace(lock, based_on=base.digest)
    unlocked = lock.revisions.keys() - (own.revisions.keys() if own else set())
    if unlocked or not base or base.request != request:
        say(
            "This build pinned what the spec's lock does not; `ttbundle lock` makes that hold for every build"
        )
    return lock, {package.file: path for package, path in wheels.items()}
