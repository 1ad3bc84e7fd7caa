"""The cache of compiled kernels, which every model and bundle with the same ttnn can share.

ttnn tells one kernel from another, and compiles one again when its source has changed. But it files two
versions of one source in the same folder, so servers use a cache at the same time only if their sources are
the same. Any other server takes the next cache of the same key, which starts as a copy.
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
"""ttnn writes each file under a name with a random number of 64 bits in it, and then renames it."""
_WRITTEN_BY_TTNN = (
    r"(subordinate_)?(active_|idle_)?(b|e|nc|t)risc\d?k?(_weakened|_object)?\.(d|o|elf|elf\.xip\.elf|map)"
    r"|chlkc_(descriptors|isolate_sfpu|math|pack|unpack)\.(h|cpp)|\w+_generated\.h|kernel_includes\.hpp"
    r"|pch\.h(\.gch)?|build\.log|.*\.(o|elf)\.log|.*\.(full)?dephash|\.build_state|\.SUCCESS"
)
_KNOWN = "kernel-caches"
"""In the user's private directory and in the store: a link to each folder of caches that has been seen."""


def candidates(launch: Launch, keys: Keys) -> Iterator[Cache]:
    """Yield the kernel caches that a launch tries, in turn and without end."""
    base, key = base_of(launch), keys.kernels
    if not keys.own_levels:  # Nothing says at which levels the first release compiled.
        inherited = (cache for cache in caches_in(base) if _can_inherit(cache, launch, key))
        yield from sorted(inherited, key=_changed_at)[-1:]
    yield from (Cache(base / (key_of([key, number]) if number else key)) for number in count())


@contextmanager
def use(launch: Launch, keys: Keys) -> Iterator[Cache]:
    """Take a kernel cache for a server's life."""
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
                if is_inherited(cache):
                    cache.update(launch, inherited_by=keys.kernels)
                else:
                    _fill(cache, launch, keys.kernels)
            yield cache
            return


def _same_sources(users: IO[str], keys: Keys, site: Path) -> bool:
    """Compare this launch's sources with those of each user of a cache, which its lock file lists."""
    users.seek(0)
    lines, sites = users.readlines(), {site}
    with suppress(OSError, ValueError):
        for sources, path, identity in map(json.loads, lines):
            # In another container, or on another host, the same path is another folder.
            if sources != keys.kernel_sources or identity != _identity(Path(path)):
                return False
            sites.add(Path(path))
        return bool(lines) and (len(sites) == 1 or len(set(map(ttnn_kernel_sources, sites))) == 1)
    return False


def _identity(folder: Path) -> str:
    return f"{boot_id()}/{folder.stat().st_dev}/{folder.stat().st_ino}"


def is_inherited(cache: Cache) -> bool:
    """Whether the first release made this cache. It is warm only under the paths that it was made with."""
    record = cache.record()
    return record["booted"] and not record.keys() & {"kernels", "stamps"}


def _can_inherit(cache: Cache, launch: Launch, key: str) -> bool:
    """Whether the first release compiled these kernels for this profile, under this user's paths."""
    record = cache.record()
    fits = record["about"] == describe(launch) and record.get("inherited_by", key) == key
    if not (fits and is_inherited(cache)):
        return False
    listing = next((entry for name, entry in walk(cache.kernels) if name.endswith(".dephash")), None)
    alias = os.fsencode(f"{launch.private_dir}/tt-{cache.folder.name}/")
    return listing is not None and alias in Path(listing).read_bytes()


def _changed_at(cache: Cache) -> int:
    """Return when a cache last had a start, or came to this place."""
    return (cache.folder / RECORD).stat().st_ctime_ns


def announce(folder: Path, base: Path) -> None:
    """Leave word in `folder` of a folder of caches, for the user's next bundle to copy from."""
    link = folder / _KNOWN / key_of(str(base))
    with suppress(OSError):  # It is there already, or `folder` is read-only.
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(base)


def _fill(cache: Cache, launch: Launch, key: str) -> None:
    """Add the kernels of the bundle's other caches with this key, and to a new cache those of all bundles."""
    own, known = [base_of(launch), launch.bundle.root / OWN], []
    if not (filled_at := cache.record()["booted"] and _changed_at(cache)):
        from ttbundle.runtime.packages.store import open_store

        folders = (launch.private_dir, open_store(launch.environ).root)
        known = [link.resolve() for folder in folders for link in folder.glob(f"{_KNOWN}/*")]
    for base in dict.fromkeys((*own, *known)):
        with suppress(OSError, Failure):  # What is missing is compiled.
            for other in caches_in(base):
                fits = other != cache and other.record().get("kernels") == key
                # Kernels are code, and another user may have taken the path of a bundle that is gone.
                if fits and _changed_at(other) >= filled_at and (base in own or _is_mine(other)):
                    _copy_missing(other, cache)
    about = f"kernels for {launch.settings.arch}" + (" (simulator)" if launch.settings.simulator else "")
    cache.update(launch, about=about, booted=True, kernels=key)
    announce(launch.private_dir, base_of(launch))


def _is_mine(cache: Cache) -> bool:
    return all(path.lstat().st_uid == os.getuid() for path in (cache.folder, cache.kernels))


def _copy_missing(source: Cache, cache: Cache) -> None:
    """Copy each folder that `cache` lacks, whole or not at all, though a server may be writing to both."""
    # This model may never run those kernels, so they must leave the disk as much again.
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
    """Yield each of ttnn's folders with its files, before the folders in it."""
    tops = cache.kernels.glob("tt-metal-cache*")
    return ((folder, names) for top in tops for folder, _, names in os.walk(top) if names)


def _written_by_ttnn(names: list[str]) -> list[str]:
    """Tell ttnn's files in a folder from the user's: by their names, or by its list of their inputs."""
    return [
        name
        for name in names
        if re.fullmatch(_WRITTEN_BY_TTNN, name) or f"{name}.dephash" in names or _TEMPORARY.search(name)
    ]


def _is_interrupted(folder: str, names: list[str]) -> bool:
    """Whether ttnn is at work in a folder, or was ended there. Its binary may then be of another source."""
    binary = f"{folder.rpartition('/')[2]}.elf"  # A crash of the host can leave it empty.
    empty = binary in names and not os.lstat(f"{folder}/{binary}").st_size
    return empty or bool(_TEMPORARY.search("/".join(names)))


def _drop_interrupted(cache: Cache) -> None:
    for folder, names in _folders(cache):
        if _is_interrupted(folder, names):
            # The temporary files go last, so that a kill here leaves the evidence.
            ordered = sorted(_written_by_ttnn(names), key=lambda name: bool(_TEMPORARY.search(name)))
            remove_files(Path(folder), ordered)
