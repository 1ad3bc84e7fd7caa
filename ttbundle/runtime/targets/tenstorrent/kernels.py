"""The cache of compiled kernels, which every model and bundle with the same ttnn can share.

ttnn tells one kernel from another, and compiles one again when its source has changed. But it files two
versions of one source in the same folder, so servers use a cache at the same time only if their sources are
the same. Any other server takes the next cache of the same key, which starts as a copy.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import free_space, remove_tree
from ttbundle.runtime.base.hashes import copy_hashed
from ttbundle.runtime.base.locks import locked, try_lock
from ttbundle.runtime.base.ownership import SCRATCH, remove_files
from ttbundle.runtime.base.processes import boot_id
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent.cache_key import kernel_key, kernel_sources_digest, key_of
from ttbundle.runtime.targets.tenstorrent.caches import (
    OWN,
    RECORD,
    Cache,
    base_of,
    caches_in,
    describe,
    files_in,
)

_TEMPORARY = re.compile(r"\.\d{6,}(_\d+)?(\.|$)")
"""ttnn writes each file under a name with a random number in it, and then renames it."""
_KNOWN = "kernel-caches"
"""In the user's private directory and in the store: a link to each folder of caches that has been seen."""


def cache_of(launch: Launch, *, remember: bool = False) -> Cache:
    """Return the kernel cache that a launch tries first. `remember` is as for `kernel_key`."""
    return next(_candidates(launch, kernel_key(launch, remember=remember)))


def is_inherited(cache: Cache) -> bool:
    """Whether the first release made this cache. It is warm only under the paths that it was made with."""
    record = cache.record()
    return record["booted"] and not record.keys() & {"kernels", "stamps"}


@contextmanager
def use(launch: Launch) -> Iterator[Cache]:
    """Take a kernel cache for a server's life."""
    key = kernel_key(launch, remember=True)
    # A crash of the host can leave empty files, so a new boot of the host counts as a change too.
    sources = key_of([kernel_sources_digest(launch.bundle, remember=True), boot_id()])
    for cache in _candidates(launch, key):
        with cache.open_lock("use") as using:
            with locked(cache.lock_path("boot")):
                if cache.record().get("sources") != sources:
                    if not try_lock(using.fileno()):
                        continue
                    _drop_interrupted(cache)
                try_lock(using.fileno(), shared=True, wait=True)
                if is_inherited(cache):
                    cache.add_user(launch, sources=sources, inherited_by=key)
                else:
                    _fill(cache, launch, key, sources)
            yield cache
            return


def announce(folder: Path, base: Path) -> None:
    """Leave word in `folder` of a folder of caches, for the user's next bundle to copy from."""
    link = folder / _KNOWN / key_of(str(base))
    with suppress(OSError):  # It is there already, or `folder` is read-only.
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(base)


def announce_install(bundle: Bundle, environ: Mapping[str, str]) -> None:
    """Leave word of a bundle's own caches in the store, which outlasts a reboot."""
    announce(_store(environ), bundle.state / OWN)


def _store(environ: Mapping[str, str]) -> Path:
    from ttbundle.runtime.packages.store import open_store

    return open_store(environ).root


def _candidates(launch: Launch, key: str) -> Iterator[Cache]:
    base = base_of(launch)
    inherited = [cache for cache in caches_in(base) if _can_inherit(cache, launch, key)]
    yield from sorted(inherited, key=lambda cache: -(cache.folder / RECORD).stat().st_mtime)[:1]
    yield from (Cache(base / (key_of([key, number]) if number else key)) for number in count())


def _can_inherit(cache: Cache, launch: Launch, key: str) -> bool:
    """Whether the first release compiled these kernels for this profile, under this user's paths."""
    record = cache.record()
    if not is_inherited(cache) or record["about"] != describe(launch):
        return False
    if record.get("inherited_by", key) != key:
        return False
    listing = next((entry for name, entry in walk(cache.kernels) if name.endswith(".dephash")), None)
    alias = os.fsencode(f"{launch.private_dir}/tt-{cache.folder.name}/")
    return listing is not None and alias in Path(listing).read_bytes()


def _fill(cache: Cache, launch: Launch, key: str, sources: str) -> None:
    """Add the kernels of the bundle's other caches with this key, and to a new cache those of all bundles."""
    record, bases = cache.record(), [base_of(launch), launch.bundle.root / OWN]
    if not record["booted"]:
        for folder in (launch.private_dir, _store(launch.environ)):
            bases += [link.resolve() for link in folder.glob(f"{_KNOWN}/*")]
    versions = dict(record.get("copied", {}))
    for other in _with_key(key, dict.fromkeys(bases), launch):
        name, version = key_of(str(other.folder)), other.record().get("version")
        if other != cache and versions.get(name) != version and _has_room(cache, other):
            say(f"Copying compiled kernels from {other.folder}")
            with suppress(OSError):  # What is missing is compiled.
                _copy_missing(other, cache)
                versions[name] = version
    about = f"kernels for {launch.settings.arch}" + " (simulator)" * bool(launch.settings.simulator)
    fields = {"kernels": key, "sources": sources, "copied": versions, "version": os.urandom(8).hex()}
    cache.add_user(launch, about=about, booted=True, **fields)
    announce(launch.private_dir, base_of(launch))


def _with_key(key: str, bases: Iterable[Path], launch: Launch) -> Iterator[Cache]:
    for base in bases:
        with suppress(OSError, Failure):
            for cache in caches_in(base):
                # Kernels are code, and another user may have taken the path of a bundle that is gone.
                named = base in (base_of(launch), launch.bundle.root / OWN)
                if cache.record().get("kernels") == key and (named or _is_mine(cache)):
                    yield cache


def _has_room(cache: Cache, other: Cache) -> bool:
    """Whether a copy would leave the disk as much again. It may hold kernels that this model never runs."""
    return 2 * sum(each.st_size for each in files_in(other.kernels).values()) < free_space(cache.folder)


def _is_mine(cache: Cache) -> bool:
    return all(path.lstat().st_uid == os.getuid() for path in (cache.folder, cache.kernels))


def finished_files(cache: Cache) -> list[str]:
    """List the files of the kernels that ttnn has finished compiling."""
    whole = (names for names in _folders(cache).values() if not _is_interrupted(cache, names))
    return list(chain.from_iterable(whole))


def _folders(cache: Cache) -> dict[str, list[str]]:
    """Group ttnn's files by their folder, with each folder before those in it."""
    found: dict[str, list[str]] = {}
    for name in cache.own_files("kernels"):
        found.setdefault(name.rpartition("/")[0], []).append(name)
    return dict(sorted(found.items()))


def _is_interrupted(cache: Cache, names: Iterable[str]) -> bool:
    """Whether ttnn is at work in a folder, or was ended there. Its binary may then be of another source."""
    return any(
        _TEMPORARY.search(name.rpartition("/")[2])
        or (name.endswith(".elf") and not (cache.folder / name).stat().st_size)
        for name in names
    )


def _drop_interrupted(cache: Cache) -> None:
    for names in _folders(cache).values():
        if _is_interrupted(cache, names):
            # The temporary files go last, so that a kill here leaves the evidence.
            remove_files(cache.folder, sorted(names, key=lambda name: bool(_TEMPORARY.search(name))))


def _copy_missing(source: Cache, cache: Cache) -> None:
    """Copy each folder that `cache` lacks, whole or not at all, though a server may be writing to both."""
    scratch = cache.folder / f"{SCRATCH}kernels"
    try:
        for folder, names in _folders(source).items():
            old, new = source.folder / folder, cache.folder / folder
            with suppress(FileNotFoundError):
                changed = old.stat().st_mtime_ns
                present = [f"{folder}/{entry.name}" for entry in old.iterdir()]
                if new.exists() or _is_interrupted(source, present):
                    continue
                remove_tree(scratch)
                scratch.mkdir(parents=True)
                for name in names:
                    copy_hashed(source.folder / name, scratch / name.rpartition("/")[2])
                if old.stat().st_mtime_ns == changed and not new.exists():
                    new.parent.mkdir(parents=True, exist_ok=True)
                    scratch.rename(new)
    finally:
        remove_tree(scratch)
