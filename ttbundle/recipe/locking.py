"""Which lock a spec starts from, and what has to be pinned on top of it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure, NeedsNetwork
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.bundle import LOCK, WHEELS
from ttbundle.runtime.bundle.lockfile import Lock, Package, Request, read_lock
from ttbundle.runtime.packages import pin
from ttbundle.runtime.packages.stacks import request_for
from ttbundle.runtime.packages.store import Store
from ttbundle.spec.catalog import CATALOG
from ttbundle.spec.load import LoadedSpec
from ttbundle.spec.resolve import hub_refs
from ttbundle.spec.schema import Spec

Wheels = dict[Package, Path]


@dataclass(frozen=True)
class Locked:
    path: Path
    lock: Lock
    changes: list[str]


def request_of(spec: Spec) -> Request:
    packages = spec.packages
    return request_for(
        spec.target.kind,
        python=packages.python,
        vllm=packages.vllm,
        torch=packages.torch,
        requirements=packages.requirements,
        hub_wheels={name: source for name, source in packages.wheels.items() if source.startswith("hf://")},
    )


def own_lock(loaded: LoadedSpec) -> Lock | None:
    """The lock beside the spec, or beside the nearest spec that it extends."""
    paths = (path.with_suffix(".lock") for path in loaded.lineage)
    return next((read_lock(path) for path in paths if path.exists()), None)


def starting_lock(loaded: LoadedSpec, request: Request) -> Lock | None:
    """The spec's lock, or else the nearest of its parent's and the catalog's, which are known to work."""

    def alike(lock: Lock | None) -> bool:
        return lock is not None and lock.request.vllm_from_sdist == request.vllm_from_sdist

    own = own_lock(loaded)
    if alike(own) and loaded.lineage[0].with_suffix(".lock").exists():
        return own

    def nearness(lock: Lock) -> tuple[bool, ...]:
        same = pin.asks_the_same(lock.request, request)
        return same, lock is own, lock.request == request, lock.request.vllm == request.vllm

    locks = [own, *map(read_lock, sorted(CATALOG.glob("*.lock")))]
    return max((lock for lock in locks if lock and alike(lock)), key=nearness, default=None)


def local_wheels(
    spec: Spec, request: Request, given: Sequence[Path] = (), skip: Sequence[Package] = ()
) -> Wheels:
    """The wheels given by `--wheel`, and the spec's own that neither those nor `skip` replace."""
    sources = {
        name: Path(path) for name, path in spec.packages.wheels.items() if name not in request.hub_wheels
    }
    if not sources and not given:
        return {}
    from ttbundle.runtime.packages.wheels import choose, describe

    wheels = {replace(describe(path, "local", path.name, request), given=True): path for path in given}
    names = [package.distribution for package in wheels]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise BadUsage(f"--wheel gives {twice} twice", "Give one wheel for each package.")
    for name, source in sources.items():
        if name not in (*names, *(package.distribution for package in skip)):
            files = source.iterdir() if source.is_dir() else [source]
            path = Path(choose(name, map(str, files), str(source), request))
            wheels[describe(path, "local", path.name, request)] = path
    return wheels


def pin_revisions(spec: Spec, earlier: Sequence[Lock]) -> dict[str, str]:
    """A commit for each branch or tag that the spec names. The first lock to have one wins."""
    from ttbundle.runtime.base.hub import is_commit, resolve_commit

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
    spec = loaded.spec
    request, own = request_of(spec), own_lock(loaded)
    earlier = [own] if own and not upgrade else []
    wheels = [*local_wheels(spec, request), *_hub_wheels(store, request, own, upgrade=upgrade)]
    lock = pin.settle(store, request, None if upgrade else starting_lock(loaded, request), wheels)
    lock = replace(lock, revisions=pin_revisions(spec, earlier))
    path = loaded.lineage[0].with_suffix(".lock")
    write_atomic(path, lock.to_bytes())
    say_unpinned(lock)
    return Locked(path, lock, changes_between(own, lock) if own else [])


def _hub_wheels(store: Store, request: Request, own: Lock | None, *, upgrade: bool) -> list[Package]:
    """Pin each `hf://` source. One that is out of reach stays unpinned, unless that would lose a pin."""
    kept = pin.hub_pins([own] if own and not upgrade else [], request)
    if not (names := [name for name in request.hub_wheels if name not in kept]):
        return list(kept.values())
    reached, failures = pin.reach_hub(store, request, names)
    had = {package.distribution for package in own.wheels} if own else set()
    if fatal := {
        name: why for name, why in failures.items() if name in had or not isinstance(why, NeedsNetwork)
    }:
        raise pin.out_of_reach(request, fatal)
    if failures:
        say(pin.out_of_reach(request, failures).message)
    return [*kept.values(), *reached]


def _copy_out(loaded: LoadedSpec) -> LoadedSpec:
    original = loaded.lineage[0]
    copy, text = Path.cwd() / original.name, original.read_text(encoding="utf-8")
    code = loaded.spec.adapter and loaded.spec.adapter.code
    if code:  # It is named relative to the catalog.
        text = text.replace(f'"{os.path.relpath(code, original.parent)}"', f'"{loaded.spec.name}-adapter"')
    if copy.exists() and copy.read_text(encoding="utf-8") != text:
        raise BadUsage(f"{copy} exists and is not the catalog's", f"To lock yours: ttbundle lock {copy.name}")
    if code and not (folder := copy.with_name(f"{loaded.spec.name}-adapter")).exists():
        shutil.copytree(code, folder, ignore=shutil.ignore_patterns("__pycache__"))
    write_atomic(copy, text.encode())
    return replace(loaded, lineage=(copy, *loaded.lineage))


def say_unpinned(lock: Lock) -> None:
    for source in sorted(set(lock.unpinned.values())):
        names = ", ".join(name for name, each in lock.unpinned.items() if each == source)
        say(f"Not pinned yet: {names}, from {source}. The first install or `lock` to reach it pins them.")


def changes_between(old: Lock, new: Lock) -> list[str]:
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


def lock_for_build(
    loaded: LoadedSpec, folder: Path, store: Store, given: Sequence[str | Path], *, upgrade: bool
) -> tuple[Lock, dict[str, Path]]:
    """The bundle's lock, and the files of its local wheels."""
    built = None if upgrade else _lock_in(folder)
    spec, own = loaded.spec, own_lock(loaded)
    request = request_of(spec)
    base, earlier = starting_lock(loaded, request), [lock for lock in (own, built) if lock]

    kept = [each for each in built.wheels if each.given] if built else []
    files = local_wheels(spec, request, [*map(Path, given)], kept)
    for package in kept:
        if built and all(package.distribution != each.distribution for each in files):
            files[package] = _kept_wheel(folder / WHEELS / package.file, package, built.request, request)
    names = {package.distribution for package in files}
    wheels = [*files, *(each for name, each in pin.hub_pins(earlier, request).items() if name not in names)]

    # The spec's lock rules. Where it falls short, what the last build and its install added to it holds.
    extends_base = base and built and built.lineage == base.lineage
    previous = built if base and extends_base and not pin.still_holds(base, request, wheels) else base
    lock = pin.settle(store, request, previous, wheels, built.packages if built else ())
    revisions = pin_revisions(spec, earlier)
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
