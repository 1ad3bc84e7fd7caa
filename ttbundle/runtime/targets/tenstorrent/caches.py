"""A cache's folder, record and locks. tensors.py and kernels.py fill one, and stored_caches.py lists them.

Converted tensors and compiled kernels make the difference between a boot of minutes and one of half an hour.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.records import read_record, write_record
from ttbundle.runtime.base.tables import Table, without
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent import CACHE_PATHS
from ttbundle.runtime.targets.tenstorrent.cache_key import key_of

FORMAT = 1
RECORD = "cache.json"
"""docs/caches.md lists its fields."""
OWN = ".tt_cache"


class Cache(NamedTuple):
    """One cache's folder. It has either tensors or kernels, except that those of ttbundle 0.1.0 have both."""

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
        """Read the cache's record. A missing or damaged record reads as that of an empty cache."""
        blank: Table = {"about": "", "bundles": [], "booted": False, "tensors": {}}
        try:
            return blank | read_record(self.folder / RECORD, FORMAT, dict)
        except (FileNotFoundError, Failure):
            return blank

    def update(self, user: Launch | None = None, **fields: object) -> None:
        """Change some fields of the record, and add `user`'s bundle to those that use the cache."""
        record: dict[str, Any] = self.record() | fields
        if user:
            record["bundles"] = sorted({*record["bundles"], owner_of(user)})
        write_record(self.folder / RECORD, FORMAT, **without(record, [("format",)]))

    def lock_path(self, purpose: str) -> Path:
        """Return a lock file's path. It is outside the cache, so pruning cannot delete a held lock."""
        return self.folder.with_name(".locks") / f"{self.folder.name}.{purpose}"

    def open_lock(self, purpose: str) -> IO[str]:
        """Open a lock file, which is made if need be."""
        self.lock_path(purpose).parent.mkdir(parents=True, exist_ok=True)
        return self.lock_path(purpose).open("a+")


class Pair(NamedTuple):
    """The two caches of one launch."""

    tensors: Cache
    kernels: Cache


def base_of(launch: Launch) -> Path:
    """Return the caches' parent folder. Mocks and simulators have their own, which real runs never read."""
    if not launch.settings.uses_cards:
        return launch.bundle.state / ".cache" / ("mock-mesh" if launch.settings.mock else "simulator")
    return shared_base(launch.environ) or launch.bundle.state / OWN


def shared_base(environ: Mapping[str, str]) -> Path | None:
    """Return the caches' parent folder from the caller's TT_CACHE_PATH or TT_CACHE_HOME, if one is set."""
    given = next(filter(None, map(environ.get, CACHE_PATHS)), None)
    return Path(given).expanduser().resolve() if given else None


def caches_in(base: Path) -> list[Cache]:
    """Find our caches in a folder that may contain other things: each is named by a key, and has a record."""
    keyed = (Cache(folder) for folder in sorted(base.glob("*")) if re.fullmatch("[0-9a-f]{16}", folder.name))
    return [cache for cache in keyed if cache.folder.is_dir() and cache.record()["about"]]


def describe(launch: Launch) -> str:
    """Say what a launch serves, for a cache's record."""
    mesh = launch.settings.mesh.name + (" (simulator)" if launch.settings.simulator else "")
    return f"{launch.bundle.plan.name}, profile {launch.profile.name}, {mesh}"


def owner_of(launch: Launch) -> str:
    """Return the id of a bundle in a cache's record. It is a digest, to keep host paths out of archives."""
    return key_of(str(launch.bundle.root))
