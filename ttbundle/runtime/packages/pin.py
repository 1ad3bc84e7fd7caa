"""Bring a lock up to date with a request, changing as little as possible."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure, NeedsNetwork
from ttbundle.runtime.base.hub import HubRef, split_hub
from ttbundle.runtime.base.hub.client import list_files, resolve_commit
from ttbundle.runtime.bundle.lockfile import Lock, Package, Request
from ttbundle.runtime.packages.names import ON_NO_INDEX, name_of
from ttbundle.runtime.packages.store import Store
from ttbundle.runtime.packages.wheels import choose, describe_wheel


def update_lock(
    store: Store,
    request: Request,
    previous: Lock | None,
    wheels: Sequence[Package],
    spare: Sequence[Package] = (),
) -> Lock:
    """Resolve `request` with `wheels` fixed. The network is needed only for what `previous` does not pin.

    A package that `previous` lacks keeps its version in `spare` where it can.
    """
    local = {package.distribution for package in wheels if package.origin == "local"}
    request = replace(request, hub_wheels={k: v for k, v in request.hub_wheels.items() if k not in local})
    if previous and needs_no_resolving(previous, request, wheels):
        packages = _with(previous, wheels)
    else:
        from ttbundle.runtime.packages.resolve import resolve

        packages = resolve(store, request, previous, wheels, spare)
    return Lock(replace(request, glibc=_glibc(request, wheels)), packages)


def _with(lock: Lock, wheels: Sequence[Package]) -> tuple[Package, ...]:
    names = {package.distribution for package in wheels}
    return (*(each for each in lock.packages if each.distribution not in names), *wheels)


def _glibc(request: Request, wheels: Sequence[Package]) -> str:
    """Return the target's oldest glibc, unless a wheel needs a newer one, as vLLM's own CPU wheels do."""
    tags = (re.findall(r"manylinux_2_(\d+)_x86_64", each.file.rpartition("/")[2]) for each in wheels)
    minors = [min(map(int, found)) for found in tags if found]
    return f"2.{max([int(request.glibc.partition('.')[2]), *minors])}"


def asks_the_same(one: Request, other: Request) -> bool:
    """Return whether two requests are equal apart from `hub_wheels` and `glibc`, which wheels can change."""
    return replace(one, hub_wheels=other.hub_wheels, glibc=other.glibc) == other


def needs_no_resolving(previous: Lock, request: Request, wheels: Sequence[Package]) -> bool:
    """Return whether `wheels` can take their places in `previous` with no new resolution."""
    names = {package.distribution for package in wheels}
    unpinned = request.hub_wheels.keys() - names
    if (
        not asks_the_same(previous.request, request)
        or previous.unpinned.keys() - names != unpinned
        or any(package.distribution not in names for package in previous.wheels)
    ):
        return False
    pinned = {package.sha256 for package in previous.packages}
    new = [package for package in wheels if package.sha256 not in pinned]
    packages, changed = _with(previous, wheels), {package.distribution for package in new}
    # Check the new wheels' own requirements, and all requirements and constraints on those wheels.
    demands = [*request.constraints, *(text for package in packages for text in package.requires)]
    needs = [text for package in new for text in package.requires]
    needs += [text for text in demands if name_of(text) in changed]
    versions = {package.distribution: package.version for package in packages}
    waived = {*request.excludes, *unpinned, *ON_NO_INDEX, *map(name_of, request.overrides)} - names
    return all(_met(text, versions, request.python) for text in needs if name_of(text) not in waived)


def _met(text: str, versions: Mapping[str | None, str], python: str) -> bool:
    from packaging.requirements import Requirement

    need = Requirement(text)
    host = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    host |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    if need.marker and not need.marker.evaluate(host):
        return True
    version = versions.get(name_of(text))
    # A requirement with extras counts as unmet, since only the index knows what they need.
    return version is not None and not need.extras and need.specifier.contains(version, prereleases=True)


def hub_pins(previous: Iterable[Lock], request: Request) -> dict[str, Package]:
    """Return the Hub wheels that earlier locks pinned from the same sources. The first to have one wins."""
    pins: dict[str, Package] = {}
    for lock in previous:
        for name, source in request.hub_wheels.items():
            package = lock.find(name)
            same = lock.request.hub_wheels.get(name) == source and lock.request.python == request.python
            if package and package.origin == "hub" and same:
                pins.setdefault(name, package)
    return pins


def reach_hub(
    store: Store, request: Request, names: Iterable[str], optional: Collection[str]
) -> list[Package]:
    """Pin these wheel sources to a commit and a hash. The `optional` ones may be out of reach."""
    from ttbundle.runtime.packages import sources, tools

    pins, missed, failures = [], list[str](), dict[str, Failure]()
    commit_of = cache(resolve_commit)  # Wheels of one repo come from one commit.
    with store.in_use() as scratch:
        tools.require(store, "pinning")
        origin = sources.Sources(store, request, scratch)
        for name in names:
            if (source := request.hub_wheels[name]) not in failures:
                try:
                    ref, file = _find_on_hub(name, request, commit_of)
                    say(f"Pinning {file} from {ref.repo}")
                    pins.append(describe_wheel(origin.from_hub(ref, file), "hub", f"{ref}/{file}", request))
                    continue
                except Failure as failure:
                    failures[source] = failure
            missed.append(name)
    lines = []
    for source, why in failures.items():
        wanted = ", ".join(name for name in missed if request.hub_wheels[name] == source)
        lines.append(f"cannot get {wanted} from {source}: {why.message}")
    for name in missed:
        if not isinstance(why := failures[request.hub_wheels[name]], NeedsNetwork) or name not in optional:
            flags = " ".join(f"--wheel {each.replace('-', '_')}-*.whl" for each in missed)
            hint = f"{why.hint}\nOr supply the files yourself: ttbundle build SPEC {flags}"
            raise type(why)("\n".join(lines), hint.strip())
    for line in lines:
        say(line)
    return pins


def _find_on_hub(name: str, request: Request, commit_of: Callable[[HubRef], str]) -> tuple[HubRef, str]:
    source = request.hub_wheels[name]
    try:
        repo, revision, path = split_hub(source)
    except ValueError:
        raise Failure(f"{source} is not of the form hf://org/repo/path") from None
    ref, path = HubRef(repo, commit_of(HubRef(repo, revision or "main"))), path.lstrip("/")
    files = [path] if path.endswith(".whl") else [file.path for file in list_files(ref, path)]
    return ref, choose(name, files, source, request)
