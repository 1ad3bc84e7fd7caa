"""The tensor and kernel caches, which make the difference between a boot of minutes and one of half an hour.

A model finds its cached tensors by name alone, and takes whatever is there. So each cache is a folder named
by all that shapes it (see cache_key.py), and holds only tensors that its record vouches for.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import json_bytes, read_versioned, remove_tree, write_atomic
from ttbundle.runtime.base.hashes import copy_hashed, digest_of
from ttbundle.runtime.targets.interface import Launch

FORMAT = 1
RECORD = "cache.json"
"""{"format": 1, "about": text, "bundles": [owner], "booted": bool, "tensors": {path: size}}."""
OWN = ".tt_cache"
MOCK = ".cache/mock-mesh"
LOCATIONS = ("TT_CACHE_PATH", "TT_CACHE_HOME")
COLD = "cold: a boot must convert the weights and compile the kernels."
_POLL_SECONDS = 0.25
_SETTLED_SECONDS = 60


class Cache(NamedTuple):
    folder: Path

    @property
    def tensors(self) -> Path:
        return self.folder / "tensors"

    @property
    def kernels(self) -> Path:
        return self.folder / "kernels"

    def record(self) -> dict[str, Any]:
        """A missing or damaged record vouches for nothing."""
        blank = {"format": FORMAT, "about": "", "bundles": [], "booted": False, "tensors": {}}
        try:
            return blank | read_versioned(self.folder / RECORD, FORMAT, "")
        except (FileNotFoundError, Failure):
            return blank

    def update(self, **fields: object) -> None:
        write_atomic(self.folder / RECORD, json_bytes(self.record() | fields))

    def open_lock(self, purpose: str) -> IO[str]:
        """Beside the folder, so that pruning the folder does not take a lock from under its holder."""
        path = self.folder.with_name(".locks") / f"{self.folder.name}.{purpose}"
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("a+")


def base_of(launch: Launch) -> Path:
    """The folder of caches. What a mock's stand-in compiler made must never lie where a real run looks."""
    if launch.mock_mesh:
        return launch.bundle.state / MOCK
    given = next(filter(None, map(launch.environ.get, LOCATIONS)), None)
    return Path(given).expanduser().resolve() if given else launch.bundle.state / OWN


def owner_of(launch: Launch) -> str:
    """Tells the bundles under one TT_CACHE_PATH apart, and keeps host paths out of a packed cache."""
    return digest_of(str(launch.bundle.root))[:16]


def try_lock(file: IO[str], kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def files_in(folder: Path) -> dict[str, os.stat_result]:
    found = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            path = Path(parent, name)
            try:
                found[str(path.relative_to(folder))] = path.lstat()
            except FileNotFoundError:
                continue  # A running server renamed its temporary file.
    return found


@contextmanager
def use(
    cache: Cache, launch: Launch, about: str, waiting: Callable[[str], None]
) -> Iterator[Callable[[], None]]:
    """Hold a cache for a server's life, as its only writer until the yielded function says that it is up."""
    with cache.open_lock("use") as using, cache.open_lock("boot") as booting:
        fcntl.flock(using, fcntl.LOCK_SH)
        if not try_lock(booting):
            waiting(f"another boot is writing the cache {cache.folder}")
            while not try_lock(booting):
                time.sleep(_POLL_SECONDS)
        if not launch.mock_mesh:
            _seed(cache, Cache(launch.bundle.root / OWN / cache.folder.name))
        record = cache.record()
        _drop_unvouched(cache, record)
        cache.update(about=about, bundles=sorted({*record["bundles"], owner_of(launch)}))
        if not record["booted"] and not launch.mock_mesh:
            say(f"The caches are {shortage(cache, launch) or COLD}")

        def booted() -> None:
            cache.update(booted=True, tensors=_sizes(files_in(cache.tensors)))
            booting.close()

        try:
            yield booted
        finally:
            if not booting.closed:
                _keep_settled(cache)


def shortage(cache: Cache, launch: Launch) -> Failure | None:
    """A guess, as only the model knows: at 8 bits, its tensors take about half of what it reads."""
    needed = sum(shard.stat().st_size for shard in launch.model_dir.glob("*.safetensors")) // 2
    disk = os.statvfs(next(path for path in cache.folder.parents if path.exists()))
    if (free := disk.f_bavail * disk.f_frsize) >= needed:
        return None
    return Failure(
        f"cold, and may need {size(needed)} in {cache.folder.parent}, which has {size(free)} free",
        "Free some with `ttbundle caches BUNDLE --prune`, or set TT_CACHE_PATH to a larger disk.",
    )


def _sizes(files: Mapping[str, os.stat_result]) -> dict[str, int]:
    return {name: status.st_size for name, status in files.items()}


def _drop_unvouched(cache: Cache, record: Mapping[str, Any]) -> None:
    """A tensor that was being written when its boot died is cut short under its final name."""
    for name, status in files_in(cache.tensors).items():
        if record["tensors"].get(name) != status.st_size:
            (cache.tensors / name).unlink(missing_ok=True)
    # After one whole boot, ttnn's own care is enough: it compiles to temporary names, and hashes the inputs.
    if not record["booted"]:
        remove_tree(cache.kernels)


def _keep_settled(cache: Cache) -> None:
    """After a boot that failed or was stopped, keep the tensors that it had long since left behind."""
    files = files_in(cache.tensors)
    last = max((status.st_mtime for status in files.values()), default=0)
    settled = {name: status for name, status in files.items() if status.st_mtime < last - _SETTLED_SECONDS}
    if settled:
        cache.update(tensors=_sizes(settled) | cache.record()["tensors"])


def _seed(cache: Cache, shipped: Cache) -> None:
    """Copy a cache that came inside the folder. The record goes last, so half a copy counts for nothing."""
    if (
        cache.folder == shipped.folder
        or cache.record()["booted"]
        or not (record := shipped.record())["booted"]
    ):
        return
    say(f"Copying the warm caches from {shipped.folder}")
    remove_tree(cache.folder)
    for name in files_in(shipped.folder).keys() - {RECORD}:
        source, target = shipped.folder / name, cache.folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            target.symlink_to(source.readlink())
        else:
            copy_hashed(source, target)
    cache.update(**record | {"bundles": []})
