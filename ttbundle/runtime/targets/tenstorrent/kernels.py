"""The cache of compiled kernels, which every model and bundle with the same ttnn can share.

ttnn keys each kernel itself, and recompiles one whose source has changed. But it stores two versions of one
source in the same folder, so servers share a cache at the same time only if their sources are the same. Any
other server uses the next numbered cache for the same key, which starts as a copy.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import free_space, remove_tree
from ttbundle.runtime.base.hashes import copy_hashed
from ttbundle.runtime.base.locks import locked, try_lock
from ttbundle.runtime.base.ownership import SCRATCH, remove_files
from ttbundle.runtime.base.processes import boot_id
from ttbundle.runtime.base.tree import bytes_in, walk
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent.cache_key import Keys, key_of, ttnn_kernel_sources
from ttbundle.runtime.targets.tenstorrent.caches import OWN, RECORD, Cache, base_of, caches_in, describe

_TEMPORARY = re.compile(r"\.\d{15,}(_\d+)?\b")
"""Matches ttnn's temporary files, which have a random 64-bit number in their name until they are renamed."""
_WRITTEN_BY_TTNN = (
    r"(subordinate_)?(active_|idle_)?(b|e|nc|t)risc\d?k?(_weakened|_object)?\.(d|o|elf|elf\.xip\.elf|map)"
    r"|chlkc_(descriptors|isolate_sfpu|math|pack|unpack)\.(h|cpp)|\w+_generated\.h|kernel_includes\.hpp"
    r"|pch\.h(\.gch)?|build\.log|.*\.(o|elf)\.log|.*\.(full)?dephash|\.build_state|\.SUCCESS"
)
_KNOWN = "kernel-caches"
"""A folder in the private directory and in the store, with a symlink to each known folder of caches."""


def candidates(launch: Launch, keys: Keys) -> Iterator[Cache]:
    """Yield the kernel caches that a launch tries, in order. The sequence is infinite."""
    base, key = base_of(launch), keys.kernels
    if not keys.sets_opt_level:  # A cache from ttbundle 0.1.0 does not record its opt_levels.
        inherited = (cache for cache in caches_in(base) if _can_inherit(cache, launch, key))
        yield from sorted(inherited, key=_changed_at)[-1:]
    yield from (Cache(base / (key_of([key, number]) if number else key)) for number in count())


@contextmanager
def use(launch: Launch, keys: Keys) -> Iterator[Cache]:
    """Lock a kernel cache for a server's life: the first that is unused, or in use with the same sources."""
    site = launch.bundle.site_packages
    for cache in candidates(launch, keys):
        with cache.open_lock("use") as users:
            with locked(cache.lock_path("boot")):
                if try_lock(users.fileno()):
                    users.truncate(0)
                    _drop_interrupted(cache)
                elif not _same_sources(users, keys, site):
                    continue
                try_lock(users.fileno(), shared=True, wait=True)
                print(json.dumps([keys.kernel_sources, str(site), _identity(site)]), file=users, flush=True)
                if is_from_first_release(cache):
                    cache.update(launch, inherited_by=keys.kernels)
                else:
                    _fill(cache, launch, keys.kernels)
            yield cache
            return


def _same_sources(users: IO[str], keys: Keys, site: Path) -> bool:
    """Tell whether this launch has the same kernel sources as each server listed in the lock file."""
    users.seek(0)
    lines, sites = users.readlines(), {site}
    with suppress(OSError, ValueError):
        for sources, path, identity in map(json.loads, lines):
            # In another container or on another host, the same path may be a different folder.
            if sources != keys.kernel_sources or identity != _identity(Path(path)):
                return False
            sites.add(Path(path))
        return bool(lines) and (len(sites) == 1 or len(set(map(ttnn_kernel_sources, sites))) == 1)
    return False


def _identity(folder: Path) -> str:
    return f"{boot_id()}/{folder.stat().st_dev}/{folder.stat().st_ino}"


def is_from_first_release(cache: Cache) -> bool:
    """Whether ttbundle 0.1.0 made this cache. Such a cache is warm only under its original paths."""
    record = cache.record()
    return record["booted"] and not record.keys() & {"kernels", "stamps"}


def _can_inherit(cache: Cache, launch: Launch, key: str) -> bool:
    """Whether ttbundle 0.1.0 compiled these kernels for this profile, under this user's paths."""
    record = cache.record()
    fits = record["about"] == describe(launch) and record.get("inherited_by", key) == key
    if not (fits and is_from_first_release(cache)):
        return False
    listing = next((entry for name, entry in walk(cache.kernels) if name.endswith(".dephash")), None)
    alias = os.fsencode(f"{launch.private_dir}/tt-{cache.folder.name}/")
    return listing is not None and alias in Path(listing).read_bytes()


def _changed_at(cache: Cache) -> int:
    """Return the ctime of a cache's record: when a start last used the cache, or when it was copied here."""
    return (cache.folder / RECORD).stat().st_ctime_ns


def register_caches(folder: Path, base: Path) -> None:
    """Add a symlink to the caches at `base` under `folder`, so that other bundles can copy their kernels."""
    link = folder / _KNOWN / key_of(str(base))
    with suppress(OSError):  # The symlink exists already, or `folder` is read-only.
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(base)


def _fill(cache: Cache, launch: Launch, key: str) -> None:
    """Copy in kernels from this bundle's other caches with this key. A new cache also gets other bundles'."""
    own, known = [base_of(launch), launch.bundle.root / OWN], []
    if not (filled_at := cache.record()["booted"] and _changed_at(cache)):
        from ttbundle.runtime.packages.store import open_store

        folders = (launch.private_dir, open_store(launch.environ).root)
        known = [link.resolve() for folder in folders for link in folder.glob(f"{_KNOWN}/*")]
    for base in dict.fromkeys((*own, *known)):
        with suppress(OSError, Failure):  # ttnn compiles whatever could not be copied.
            for other in caches_in(base):
                fits = other != cache and other.record().get("kernels") == key
                # Check the owner: kernels are code, and another user may have reused a deleted bundle's path.
                if fits and _changed_at(other) >= filled_at and (base in own or _is_mine(other)):
                    _copy_missing(other, cache)
    about = f"kernels for {launch.settings.arch}" + (" (simulator)" if launch.settings.simulator else "")
    cache.update(launch, about=about, booted=True, kernels=key)
    register_caches(launch.private_dir, base_of(launch))


def _is_mine(cache: Cache) -> bool:
    return all(path.lstat().st_uid == os.getuid() for path in (cache.folder, cache.kernels))


def _copy_missing(source: Cache, cache: Cache) -> None:
    """Copy each folder that `cache` lacks, atomically, since a server may be writing to either cache."""
    # This model may never use these kernels, so copy them only if the disk has room for them twice.
    if 2 * bytes_in(source.kernels) >= free_space(cache.folder):
        return
    say(f"Copying compiled kernels from {source.folder}")
    scratch = cache.folder / f"{SCRATCH}kernels"
    try:
        for old in [Path(folder) for folder, _ in _folders(source)]:
            new = cache.folder / old.relative_to(source.folder)
            with suppress(FileNotFoundError):
                changed = old.stat().st_mtime_ns
                names = _written_by_ttnn([each.name for each in old.iterdir()])
                if new.exists() or _is_interrupted(str(old), names):
                    continue
                remove_tree(scratch)
                scratch.mkdir(parents=True)
                for name in names:
                    copy_hashed(old / name, scratch / name)
                if old.stat().st_mtime_ns == changed and not new.exists():
                    new.parent.mkdir(parents=True, exist_ok=True)
                    scratch.rename(new)
    finally:
        remove_tree(scratch)


def own_kernels(cache: Cache, *, finished: bool = False) -> list[str]:
    """List the files that ttnn has written in a cache, or only those of `finished` kernels."""
    return [
        f"{folder}/{name}".removeprefix(f"{cache.folder}/")
        for folder, names in _folders(cache)
        if not (finished and _is_interrupted(folder, names))
        for name in _written_by_ttnn(names)
    ]


def _folders(cache: Cache) -> Iterator[tuple[str, list[str]]]:
    """Yield each of ttnn's folders that has files, with their names, parents first."""
    tops = cache.kernels.glob("tt-metal-cache*")
    return ((folder, names) for top in tops for folder, _, names in os.walk(top) if names)


def _written_by_ttnn(names: list[str]) -> list[str]:
    """Select the names that ttnn wrote, not the user: known names, temporaries, and those with a .dephash."""
    return [
        name
        for name in names
        if re.fullmatch(_WRITTEN_BY_TTNN, name) or f"{name}.dephash" in names or _TEMPORARY.search(name)
    ]


def _is_interrupted(folder: str, names: list[str]) -> bool:
    """Whether a compile in this folder is running or was killed. If so, its binary may be stale."""
    binary = f"{folder.rpartition('/')[2]}.elf"  # A crash of the host can leave it empty.
    empty = binary in names and not os.lstat(f"{folder}/{binary}").st_size
    return empty or bool(_TEMPORARY.search("/".join(names)))


def _drop_interrupted(cache: Cache) -> None:
    for folder, names in _folders(cache):
        if _is_interrupted(folder, names):
            # Delete the temporary files last, so that after a kill here the folder still looks interrupted.
            ordered = sorted(_written_by_ttnn(names), key=lambda name: bool(_TEMPORARY.search(name)))
            remove_files(Path(folder), ordered)
