"""Writing lock files: the one beside a spec for `ttbundle lock`, and bundle.lock for `ttbundle build`.

A build keeps as many pins as it can. It takes them from the spec's lock first, and then from the previous
build's, which also has the pins that `--wheel` and the install added.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttbundle.recipe.local_wheels import (
    WheelFinder,
    Wheels,
    distributions,
    require_model_code,
    with_host_sources,
)
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.hub import is_commit
from ttbundle.runtime.base.hub.client import resolve_commit
from ttbundle.runtime.bundle import LOCK, WHEELS
from ttbundle.runtime.bundle.lockfile import Lock, Package, Request, read_lock
from ttbundle.runtime.engine.tasks import TASKS
from ttbundle.runtime.packages import pin
from ttbundle.runtime.packages.names import name_of
from ttbundle.runtime.packages.store import Store
from ttbundle.runtime.packages.wheels import fits
from ttbundle.runtime.targets import target_for
from ttbundle.spec.catalog import CATALOG
from ttbundle.spec.load import LoadedSpec
from ttbundle.spec.resolve import hub_refs
from ttbundle.spec.schema import Spec
from ttbundle.spec.task import with_needed_task


@dataclass(frozen=True)
class Locked:
    """The lock that `ttbundle lock` wrote, and a line for each pin that it changed."""

    path: Path
    lock: Lock
    changes: list[str]


def request_of(spec: Spec) -> Request:
    """Return what a spec asks of the resolvers."""
    packages = spec.packages
    named = {*map(name_of, packages.requirements), *packages.wheels}
    for_task = [name for name in TASKS[spec.task].requirements if name not in named] if spec.task else []
    return target_for(spec.target.kind).stack.request(
        spec.target.kind,
        python=packages.python,
        vllm=packages.vllm,
        torch=packages.torch,
        requirements=[*for_task, *packages.requirements],
        hub_wheels={name: source for name, source in packages.wheels.items() if source.startswith("hf://")},
    )


def own_lock(loaded: LoadedSpec) -> Lock | None:
    """Return the lock beside the spec, or beside the nearest spec that it extends."""
    paths = (path.with_suffix(".lock") for path in loaded.lineage)
    return next((read_lock(path) for path in paths if path.exists()), None)


def starting_lock(loaded: LoadedSpec, request: Request) -> Lock | None:
    """Return the lock to resolve from: the spec's own, or else the closest inherited or catalog lock."""

    def alike(lock: Lock | None) -> bool:
        return lock is not None and lock.request.target == request.target

    own = own_lock(loaded)
    if alike(own) and loaded.lineage[0].with_suffix(".lock").exists():
        return own

    def nearness(lock: Lock) -> tuple[bool, ...]:
        same = pin.asks_the_same(lock.request, request)
        return same, lock is own, lock.request == request, lock.request.vllm == request.vllm

    locks = [own, *map(read_lock, sorted(CATALOG.glob("*.lock")))]
    return max((lock for lock in locks if lock and alike(lock)), key=nearness, default=None)


def pin_revisions(spec: Spec, earlier: Sequence[Lock]) -> dict[str, str]:
    """Return a commit for each branch or tag that the spec names. The first lock to have one wins."""
    known: Mapping[str, str] = {ref: sha for lock in reversed(earlier) for ref, sha in lock.revisions.items()}
    floating = [ref for ref in hub_refs(spec) if not is_commit(ref.revision)]
    return dict(sorted((str(ref), known.get(str(ref)) or resolve_commit(ref)) for ref in floating))


def lock_spec(loaded: LoadedSpec, store: Store, *, upgrade: bool) -> Locked:
    """Write the lock beside the spec. A catalog spec is copied to the current directory with it."""
    if folder := loaded.bundle:
        raise BadUsage(
            f"the lock in {folder} is part of that bundle, and only `build` changes it",
            f"Lock the spec that it came from, or a new one that extends {loaded.lineage[0]}.",
        )
    if loaded.in_catalog and loaded.lineage[0].parent != Path.cwd():
        loaded = _copy_out(loaded)
    spec = with_needed_task(loaded, Path(loaded.spec.name), ask_hub=False).spec
    request, own = request_of(spec), own_lock(loaded)
    earlier = [own] if own and not upgrade else []
    finder = WheelFinder(store, request, [package for lock in earlier for package in lock.wheels])
    spec, files = _with_named_wheels(spec, finder, {})
    request = request_of(spec)
    wheels = [*files, *_hub_wheels(store, request, own, upgrade=upgrade)]
    lock = pin.update_lock(store, request, None if upgrade else starting_lock(loaded, request), wheels)
    lock = replace(lock, revisions=pin_revisions(spec, earlier))
    path = loaded.lineage[0].with_suffix(".lock")
    write_atomic(path, lock.to_bytes())
    say_unpinned(lock)
    return Locked(path, lock, changes_between(own, lock) if own else [])


def _hub_wheels(store: Store, request: Request, own: Lock | None, *, upgrade: bool) -> list[Package]:
    """Pin each `hf://` source. An unreachable one stays unpinned, but is an error if `own` had pinned it."""
    kept = pin.hub_pins([own] if own and not upgrade else [], request)
    if not (names := [name for name in request.hub_wheels if name not in kept]):
        return list(kept.values())
    had = distributions(own.wheels) if own else set()
    return [*kept.values(), *pin.reach_hub(store, request, names, optional={*names} - had)]


def _copy_out(loaded: LoadedSpec) -> LoadedSpec:
    original = loaded.lineage[0]
    copy, text = Path.cwd() / original.name, original.read_text(encoding="utf-8")
    code = loaded.spec.adapter and loaded.spec.adapter.code
    if code:  # The spec gives this path relative to the catalog, so point it at the copy.
        text = text.replace(f'"{os.path.relpath(code, original.parent)}"', f'"{loaded.spec.name}-adapter"')
    if copy.exists() and copy.read_text(encoding="utf-8") != text:
        raise BadUsage(f"{copy} exists and is not the catalog's", f"To lock yours: ttbundle lock {copy.name}")
    if code and not (folder := copy.with_name(f"{loaded.spec.name}-adapter")).exists():
        shutil.copytree(code, folder, ignore=shutil.ignore_patterns("__pycache__"))
    write_atomic(copy, text.encode())
    return replace(loaded, lineage=(copy, *loaded.lineage))


def say_unpinned(lock: Lock) -> None:
    """Tell the user which Hub wheel sources are not pinned yet."""
    for source in sorted(set(lock.unpinned.values())):
        names = ", ".join(name for name, each in lock.unpinned.items() if each == source)
        say(f"Not pinned yet: {names}, from {source}. The first install or `lock` to reach it pins them.")


def changes_between(old: Lock, new: Lock) -> list[str]:
    """Return a line for each package or revision that differs."""

    def versions(lock: Lock) -> dict[str, str]:
        return {each.name: f"{each.version} ({each.sha256[:8]})" for each in lock.packages} | {
            **lock.revisions
        }

    before, after = versions(old), versions(new)
    return [
        f"{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}"
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]


def lock_for_build(
    loaded: LoadedSpec, folder: Path, store: Store, given: Sequence[str | Path], *, upgrade: bool
) -> tuple[Lock, dict[str, Path]]:
    """Return the lock for `folder`, and its local wheels by file name. `given` came by `--wheel`."""
    spec, request = loaded.spec, request_of(loaded.spec)
    own, last = own_lock(loaded), None if upgrade else _last_lock(folder)
    earlier = [lock for lock in (own, last) if lock]

    finder = WheelFinder(store, request, [package for lock in earlier for package in lock.wheels])
    files = finder.given(map(str, given))
    files |= _still_given(last, folder, request, distributions(files))
    extra = distributions(files)
    spec, files = _with_named_wheels(spec, finder, files)
    require_model_code(spec, files)
    extra |= spec.packages.wheels.keys() - loaded.spec.packages.wheels.keys()
    request = request_of(spec)  # The host may have named a source on the Hub.
    on_hub = [
        each for name, each in pin.hub_pins(earlier, request).items() if name not in distributions(files)
    ]

    base = starting_lock(loaded, request)
    lock = _pin_packages(store, request, [*files, *on_hub], base, last)
    revisions, locked_revisions = pin_revisions(spec, earlier), own.revisions if own else {}
    if not base or _asks_for_more(base, request, files, extra) or revisions.keys() - locked_revisions.keys():
        say("This build pinned what the spec's lock does not; `ttbundle lock` pins it for every build")
    if loaded.bundle:  # bundle.toml has only commits, so keep its lock's record of their branches.
        revisions = {**locked_revisions, **revisions}
    return replace(lock, revisions=revisions), {package.file: path for package, path in files.items()}


def _with_named_wheels(spec: Spec, finder: WheelFinder, files: Wheels) -> tuple[Spec, Wheels]:
    """Add to `files` the wheels that the spec names, and then those from the host's config.toml."""
    files = files | finder.named(spec.packages.wheels, distributions(files))
    spec = with_host_sources(spec, files)
    return spec, files | finder.named(spec.packages.wheels, distributions(files))


def _pin_packages(
    store: Store, request: Request, wheels: Sequence[Package], base: Lock | None, last: Lock | None
) -> Lock:
    """Pin the packages, starting from `base`, or from `last` if that has already re-resolved `base`."""
    start = base
    if base and last and last.lineage == base.lineage and not pin.needs_no_resolving(base, request, wheels):
        start = last
    lock = pin.update_lock(store, request, start, wheels, last.packages if last else ())
    return replace(lock, based_on=base.lineage if base and base.lineage != lock.digest else "")


def _last_lock(folder: Path) -> Lock | None:
    """Read the previous bundle.lock. A missing or damaged one is ignored, unless the folder has wheels."""
    try:
        return read_lock(folder / LOCK)
    except (FileNotFoundError, Failure):
        if any((folder / WHEELS).glob("*.whl")):
            raise Failure(
                f"{folder / LOCK} is missing or damaged, and only it tells which wheels came by --wheel",
                f"Build with --upgrade, and give again with --wheel those in {folder / WHEELS} to keep.",
            ) from None
        return None


def _still_given(last: Lock | None, folder: Path, request: Request, replaced: set[str]) -> Wheels:
    """Return the wheels that an earlier `--wheel` gave, and that this build does not replace."""
    if not last:
        return {}
    return {
        package: _kept_wheel(folder / WHEELS / package.file, package, last.request, request)
        for package in last.wheels
        if package.given and package.distribution not in replaced
    }


def _kept_wheel(path: Path, package: Package, then: Request, now: Request) -> Path:
    if not path.is_file() or sha256_file(path) != package.sha256:
        fault = "is missing or has changed"
    elif then.target != now.target or not fits(path.name, now):
        fault = "was for another target or Python"
    else:
        say(f"Keeping {package.file} from an earlier --wheel; --upgrade drops it")
        return path
    raise Failure(
        f"{path}, which an earlier --wheel gave, {fault}",
        "Give it again with --wheel, or drop it with --upgrade.",
    )


def _asks_for_more(base: Lock, request: Request, files: Wheels, extra: set[str]) -> bool:
    """Return whether the spec asks for more than `base` pins, leaving out the packages in `extra`."""
    old, new = (
        {each.sha256 for each in some if each.origin == "local" and each.distribution not in extra}
        for some in (base.wheels, files)
    )
    return old != new or replace(base.request, glibc=request.glibc) != request
