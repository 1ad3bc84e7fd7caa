"""The caches on disk, as `caches`, `verify`, `pack` and `unpack` see them."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.locks import is_locked, try_lock
from ttbundle.runtime.base.ownership import SCRATCH, remove_files
from ttbundle.runtime.base.programs import run
from ttbundle.runtime.base.tree import bytes_in, statuses
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.parts import Difference, Incoming, Listing, Part, Report, folders_below
from ttbundle.runtime.targets.interface import Launch, StoredCache
from ttbundle.runtime.targets.tenstorrent import KERNEL_CACHE, MOCK_MESH, SIMULATOR, tensors
from ttbundle.runtime.targets.tenstorrent.caches import (
    OWN,
    RECORD,
    Cache,
    Pair,
    base_of,
    caches_in,
    owner_of,
    shared_base,
)
from ttbundle.runtime.targets.tenstorrent.kernels import own_kernels
from ttbundle.runtime.targets.tenstorrent.settings import can_simulate


def list_caches(launch: Launch, *, prune: bool) -> Iterator[StoredCache]:
    """Yield the caches of a launch's bundle, the mock's and the simulator's too, and prune them if asked."""
    # The simulator's caches are the same whichever library is named.
    for options, changes in (
        ((), {}),
        ((MOCK_MESH,), {"mock": True}),
        ((SIMULATOR, os.devnull), {"simulator": Path(os.devnull)}),
    ):
        each = launch._replace(settings=launch.settings._replace(**changes))
        if stored := caches_in(base_of(each)):
            used = _caches_in_use(launch.bundle, launch.environ, *options)
            yield from (_inspect(cache, each, used, prune) for cache in stored)


def _caches_in_use(bundle: Bundle, environ: Mapping[str, str], *options: str) -> dict[str, Pair]:
    """Ask the bundle's own launcher for each profile's caches, as its version may compute other keys."""
    found, command = {}, ["bash", str(bundle.root / "run.sh"), "--print-json", *options]
    for profile in bundle.plan.profiles:
        if SIMULATOR in options and not can_simulate(bundle.plan.profile(profile)):
            continue
        env = json.loads(run([*command, "--profile", profile], env=environ).stdout)["env"]
        converted = Path(env["TT_CACHE_PATH"].rpartition("/tensors")[0])
        found[profile] = Pair(Cache(converted), Cache(Path(env.get(KERNEL_CACHE, converted))))
    return found


def _inspect(cache: Cache, launch: Launch, used: Mapping[str, Pair], prune: bool) -> StoredCache:
    record, sizes = cache.record(), (bytes_in(cache.tensors), bytes_in(cache.kernels))
    key = record.get("kernels")
    profiles = [name for name, pair in used.items() if cache in pair or key == pair.kernels.folder.name]
    others = [owner for owner in record["bundles"] if owner != owner_of(launch)]
    kept_for = f"profile {', '.join(profiles)}" if profiles else ""
    # A cache from ttbundle 0.1.0 may be in use for its kernels alone. Its tensors can then be pruned.
    if not profiles or (record["tensors"] and all(cache != pair.tensors for pair in used.values())):
        with cache.open_lock("use") as lock:
            if not try_lock(lock.fileno()):
                kept_for = kept_for or "a running server"
            # Inside a bundle's own folder, any other owner is just this bundle at an earlier path.
            elif others and not cache.folder.is_relative_to(launch.bundle.root):
                if prune and not profiles:  # The last bundle to prune the cache deletes it.
                    cache.update(bundles=others)
                kept_for = kept_for or "another bundle"
            elif prune and profiles:
                remove_files(cache.tensors, tensors.own_tensors(cache))
            elif prune:
                _remove(cache)
    pruned = prune and not kept_for
    return StoredCache(
        cache.folder, record["about"], launch.settings.mock, *sizes, profiles, kept_for, pruned
    )


def _own_files(cache: Cache) -> list[str]:
    """List what ttbundle and its servers have written in a cache, the record last. The rest is the user's."""
    return [
        *(name for name in statuses(cache.folder) if name.startswith(SCRATCH)),
        *(f"tensors/{name}" for name in tensors.own_tensors(cache)),
        *own_kernels(cache),
        RECORD,
    ]


def _remove(cache: Cache) -> None:
    remove_files(cache.folder, _own_files(cache))
    for folder, _, _ in os.walk(cache.folder, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()
    if cache.folder.exists():
        say(f"{cache.folder} stays, as it has files that ttnn is not known to have made. They may be yours.")


class CachesPart(Part):
    """Each cache's tensors are compared with its record. ttnn checks the kernels itself."""

    name = "caches"
    option = "warm"

    def check(self, bundle: Bundle, environ: Mapping[str, str], *, quick: bool) -> Report:
        bases = dict.fromkeys(filter(None, (bundle.root / OWN, bundle.state / OWN, shared_base(environ))))
        checked, wrong = 0, []
        for cache in (cache for base in bases for cache in caches_in(base)):
            # The record may come from an untrusted archive, so use only those of its names found on disk.
            present = statuses(cache.tensors).keys() & cache.record()["tensors"].keys()
            changed = present - tensors.intact(cache, quick=quick).keys()
            checked += len(present)
            wrong += [Difference("changed", cache.tensors, name, None) for name in sorted(changed)]
        return Report(checked, wrong)

    def repair(
        self, bundle: Bundle, environ: Mapping[str, str], differences: Sequence[Difference]
    ) -> Mapping[Path, Failure]:
        for each in differences:  # The next boot converts these tensors again.
            tensors.move_aside(Cache(each.folder.parent), [each.name])
        return {}

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterator[Listing]:
        warm: dict[Cache, set[str]] = {}
        for profile, used in _caches_in_use(bundle, environ).items():
            converted, compiled = (_booted(cache, bundle) for cache in used)
            if converted:
                warm.setdefault(converted, set()).update(f"tensors/{n}" for n in tensors.intact(converted))
            else:
                say(f"Profile {profile} has not finished a boot on a card, so it has no warm tensors to pack")
            if compiled:
                warm.setdefault(compiled, set()).update(own_kernels(compiled, finished=True))
        for cache, names in warm.items():
            wanted = [RECORD, *sorted(name for name in names if not name.endswith(".log"))]
            yield Listing.of(
                f"{OWN}/{cache.folder.name}", cache.folder, dict.fromkeys(wanted, ""), "tensors/"
            )

    def receiving(
        self, root: Path, environ: Mapping[str, str], digests: Mapping[str, str]
    ) -> AbstractContextManager[Incoming]:
        incoming: dict[str, Sequence[str] | None] = {}
        for key in folders_below(OWN, digests):
            old = Cache(root / OWN / key)
            record, lock = old.record(), old.lock_path("use")
            # Keep warm tensors, which equal the archive's, but not idle kernels: the archive may have more.
            kept = (record["booted"] and "kernels" not in record) or (lock.exists() and is_locked(lock))
            incoming[f"{OWN}/{key}"] = None if kept else sorted(statuses(old.folder).keys() - _own_files(old))
        return nullcontext(incoming)


def _booted(cache: Cache, bundle: Bundle) -> Cache | None:
    """Return this cache if it is filled, else a filled one of the same key inside the bundle, if any."""
    both = (cache, Cache(bundle.root / OWN / cache.folder.name))
    return next((each for each in both if each.record()["booted"]), None)
