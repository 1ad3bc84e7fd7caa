"""The tensor and kernel caches, which make the difference between a boot of minutes and one of half an hour.

A model finds its cached tensors by name alone, and takes whatever is there. So each cache is a folder named
by all that shapes it (see cache_key.py), and holds only tensors that its record lists.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import free_space, json_bytes, read_versioned, remove_tree, write_atomic
from ttbundle.runtime.base.hashes import copy_hashed, digest_of
from ttbundle.runtime.base.locks import try_lock
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.targets.interface import Launch, StoredCache
from ttbundle.runtime.targets.tenstorrent.cache_key import cache_key
from ttbundle.runtime.targets.tenstorrent.settings import CACHE_PATHS

FORMAT = 1
RECORD = "cache.json"
"""{"format": 1, "about": text, "bundles": [owner], "booted": bool, "tensors": {path: size}}."""
OWN = ".tt_cache"
MOCK = ".cache/mock-mesh"
COLD = "cold: a boot must convert the weights and compile the kernels."
_KEY = "[0-9a-f]" * 16
_FINISHED_SECONDS = 60


class Cache(NamedTuple):
    """One cache's folder."""

    folder: Path

    @property
    def tensors(self) -> Path:
        """The folder of converted weights."""
        return self.folder / "tensors"

    @property
    def kernels(self) -> Path:
        """The folder of compiled kernels."""
        return self.folder / "kernels"

    def record(self) -> dict[str, Any]:
        """Read the cache's record. A missing or damaged one lists nothing."""
        blank = {"format": FORMAT, "about": "", "bundles": [], "booted": False, "tensors": {}}
        try:
            return blank | read_versioned(self.folder / RECORD, FORMAT, "")
        except (FileNotFoundError, Failure):
            return blank

    def update(self, **fields: object) -> None:
        """Change some fields of the record."""
        write_atomic(self.folder / RECORD, json_bytes(self.record() | fields))

    def clear(self) -> None:
        """Remove the cache, and leave all else in its folder. The record goes last, in case of a kill."""
        for ours in (self.tensors, self.kernels, self.folder / RECORD):
            remove_tree(ours)
        with suppress(OSError):
            self.folder.rmdir()

    def open_lock(self, purpose: str) -> IO[str]:
        """Open a lock file. It lies beside the folder, so that pruning does not take it from its holder."""
        path = self.folder.with_name(".locks") / f"{self.folder.name}.{purpose}"
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("a+")


def base_of(launch: Launch) -> Path:
    """Return the folder of caches. A mock has its own, where no real run looks."""
    if launch.settings.mock:
        return launch.bundle.state / MOCK
    given = next(filter(None, map(launch.environ.get, CACHE_PATHS)), None)
    return Path(given).expanduser().resolve() if given else launch.bundle.state / OWN


def cache_of(launch: Launch, *, remember: bool = False) -> Cache:
    """Return the cache that a launch uses. `remember` is as for `cache_key`."""
    return Cache(base_of(launch) / cache_key(launch, remember=remember))


def files_in(folder: Path) -> dict[str, os.stat_result]:
    """Return the status of each file below a folder, by its relative path."""
    found = {}
    for name, entry in walk(folder):
        with suppress(FileNotFoundError):  # A running server may rename its temporary file.
            found[name] = entry.stat(follow_symlinks=False)
    return found


def _owner_of(launch: Launch) -> str:
    """Return a bundle's name among those that share a cache. A digest keeps host paths out of archives."""
    return digest_of(str(launch.bundle.root))[:16]


@contextmanager
def use(
    cache: Cache, launch: Launch, about: str, waiting: Callable[[str], None]
) -> Iterator[Callable[[], None]]:
    """Lock a cache for a server's life, as its only writer until the yielded function says that it is up."""
    with cache.open_lock("use") as using, cache.open_lock("boot") as booting:
        try_lock(using.fileno(), shared=True, wait=True)
        if not try_lock(booting.fileno()):
            waiting(f"another boot is writing the cache {cache.folder}")
            try_lock(booting.fileno(), wait=True)
        if not launch.settings.mock:
            _seed(cache, Cache(launch.bundle.root / OWN / cache.folder.name))
        record = cache.record()
        _drop_unrecorded(cache, record)
        cache.update(about=about, bundles=sorted({*record["bundles"], _owner_of(launch)}))
        if not record["booted"] and not launch.settings.mock:
            say(f"The caches are {shortage(cache, launch) or COLD}")

        def booted() -> None:
            cache.update(booted=True, tensors=_sizes(files_in(cache.tensors)))
            booting.close()

        try:
            yield booted
        finally:
            if not booting.closed:
                _keep_finished(cache)


def shortage(cache: Cache, launch: Launch) -> Failure | None:
    """Guess whether a cold boot would fill the disk. At 8 bits, the tensors take half of the weights."""
    needed = sum(shard.stat().st_size for shard in launch.weights.model_dir.glob("*.safetensors")) // 2
    if (free := free_space(cache.folder)) >= needed:
        return None
    return Failure(
        f"cold, and may need {size(needed)} in {cache.folder.parent}, which has {size(free)} free",
        "Free some with `ttbundle caches BUNDLE --prune`, or set TT_CACHE_PATH to a larger disk.",
    )


def _sizes(files: Mapping[str, os.stat_result]) -> dict[str, int]:
    return {name: status.st_size for name, status in files.items()}


def _drop_unrecorded(cache: Cache, record: Mapping[str, Any]) -> None:
    """Remove what the record does not list: a boot that dies leaves half a tensor under its final name."""
    for name, status in files_in(cache.tensors).items():
        if record["tensors"].get(name) != status.st_size:
            (cache.tensors / name).unlink(missing_ok=True)
    # After one whole boot, ttnn's own care is enough: it compiles to temporary names, and hashes the inputs.
    if not record["booted"]:
        remove_tree(cache.kernels)


def _keep_finished(cache: Cache) -> None:
    """After a boot that failed or was stopped, keep the tensors that it had long since left behind."""
    files = files_in(cache.tensors)
    last = max((status.st_mtime for status in files.values()), default=0)
    finished = {name: status for name, status in files.items() if status.st_mtime < last - _FINISHED_SECONDS}
    if finished:
        cache.update(tensors=_sizes(finished) | cache.record()["tensors"])


def _seed(cache: Cache, shipped: Cache) -> None:
    """Copy a cache that came inside the folder. The record goes last, so half a copy counts for nothing."""
    if (
        cache.folder == shipped.folder
        or cache.record()["booted"]
        or not (record := shipped.record())["booted"]
    ):
        return
    say(f"Copying the warm caches from {shipped.folder}")
    cache.clear()
    for name in (name for name in files_in(shipped.folder) if name.startswith(("tensors/", "kernels/"))):
        source, target = shipped.folder / name, cache.folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            target.symlink_to(source.readlink())
        else:
            copy_hashed(source, target)
    cache.update(**record | {"bundles": []})


def caches_in(base: Path) -> list[Cache]:
    """Find our caches in a folder that may hold other things: each is named by a key, and has a record."""
    records = sorted(base.glob(f"{_KEY}/{RECORD}"))
    return [cache for record in records if (cache := Cache(record.parent)).record()["about"]]


def caches_in_use(bundle: Bundle, environ: Mapping[str, str], *, mock: bool = False) -> dict[str, Cache]:
    """Find each profile's cache by asking the bundle's own launcher, whose keys may not be this version's."""
    from ttbundle.runtime.base.programs import run

    found, command = {}, ["bash", str(bundle.root / "run.sh"), "--print-json", *(["--mock-mesh"] * mock)]
    for profile in bundle.plan.profiles:
        plan = json.loads(run([*command, "--profile", profile], env=environ).stdout)
        found[profile] = Cache(Path(plan["env"]["TT_CACHE_PATH"]).parent)
    return found


def list_caches(launches: Sequence[Launch], *, prune: bool) -> list[StoredCache]:
    """List the caches on disk, those of the mock mesh too. `launches` has one for each profile."""
    found = []
    for mock in (False, True):
        launch = launches[0]._replace(settings=launches[0].settings._replace(mock=mock))
        stored = caches_in(base_of(launch))
        used = caches_in_use(launch.bundle, launch.environ, mock=mock) if stored else {}
        for cache in stored:
            profiles = [name for name, each in used.items() if each == cache]
            found.append(_inspect(cache, launch, profiles, prune))
    return found


def _inspect(cache: Cache, launch: Launch, profiles: Sequence[str], prune: bool) -> StoredCache:
    record = cache.record()
    tensors, kernels = (
        sum(status.st_size for status in files_in(folder).values())
        for folder in (cache.tensors, cache.kernels)
    )
    kept_for = f"profile {', '.join(profiles)}" if profiles else _release(cache, launch, prune)
    pruned = prune and not kept_for
    return StoredCache(
        cache.folder, record["about"], launch.settings.mock, tensors, kernels, profiles, kept_for, pruned
    )


def _release(cache: Cache, launch: Launch, prune: bool) -> str:
    """Return who else needs a cache that this bundle does not. The last user to prune removes it."""
    with cache.open_lock("use") as lock:
        if not try_lock(lock.fileno()):
            return "a running server"
        others = [owner for owner in cache.record()["bundles"] if owner != _owner_of(launch)]
        # In a bundle's own folder, the others are only itself before a move.
        if others and not cache.folder.is_relative_to(launch.bundle.root):
            if prune:
                cache.update(bundles=others)
            return "another bundle"
        if prune:
            cache.clear()
    return ""
