"""A cache's folder and record, and listing and pruning them. tensors.py and kernels.py fill them.

Converted tensors and compiled kernels make the difference between a boot of minutes and one of half an hour.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import json_bytes, read_versioned, write_atomic
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.locks import try_lock
from ttbundle.runtime.base.ownership import SCRATCH, remove_files
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.targets.interface import Launch, StoredCache
from ttbundle.runtime.targets.tenstorrent.settings import CACHE_PATHS, MOCK_MESH, SIMULATOR

FORMAT = 1
RECORD = "cache.json"
"""docs/caches.md lists its fields."""
OWN = ".tt_cache"
MOCK = ".cache/mock-mesh"
SIMULATED = ".cache/simulator"
KERNEL_CACHE = "TTBUNDLE_KERNEL_CACHE"
"""Names the kernels' folder in a launch plan. ttnn itself gets an alias of it."""
_KEY = "[0-9a-f]" * 16
_WRITTEN_BY_TTNN = re.compile(
    r"kernels/tt-metal-cache\d*/.*\.(o|d|elf|gch|h|hpp|cpp|log|map|(full)?dephash|build_state|SUCCESS)[.\d_]*"
)


class Cache(NamedTuple):
    """One cache's folder. It has either tensors or kernels, but those of the first release have both."""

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

    def add_user(self, launch: Launch, **fields: object) -> None:
        """Change some fields of the record, and note that this bundle uses the cache."""
        self.update(bundles=sorted({*self.record()["bundles"], owner_of(launch)}), **fields)

    def own_files(self, part: str = "") -> list[str]:
        """List what servers have written in the folder, or in one part of it. The rest is the user's."""
        record = self.record()

        def is_own(name: str, status: os.stat_result) -> bool:
            if not name.startswith("tensors/"):
                return name == RECORD or name.startswith(SCRATCH) or bool(_WRITTEN_BY_TTNN.fullmatch(name))
            unfinished = name.endswith(".tensorbin") and status.st_mtime >= record.get("started", 0)
            return unfinished or name.removeprefix("tensors/") in record["tensors"]

        files = files_in(self.folder / part, f"{part}/" if part else "")
        return [name for name, status in files.items() if is_own(name, status)]

    def clear(self, part: str = "") -> None:
        """Remove `own_files`, and the folders that this leaves empty. The record goes last."""
        remove_files(self.folder, sorted(self.own_files(part), key=lambda name: name == RECORD))
        for folder, _, _ in os.walk(self.folder / part, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()

    def lock_path(self, purpose: str) -> Path:
        """Return a lock file. It lies beside the folder, so that pruning does not take it from its holder."""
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
    """Return the folder of caches. A mock and a simulator each have their own, where no real run looks."""
    if not launch.settings.uses_cards:
        return launch.bundle.state / (MOCK if launch.settings.mock else SIMULATED)
    return shared_base(launch.environ) or launch.bundle.state / OWN


def shared_base(environ: Mapping[str, str]) -> Path | None:
    """Return the folder of caches that the caller names, if any."""
    given = next(filter(None, map(environ.get, CACHE_PATHS)), None)
    return Path(given).expanduser().resolve() if given else None


def describe(launch: Launch) -> str:
    """Say what a launch serves, for a cache's record."""
    mesh = launch.settings.mesh.name + " (simulator)" * bool(launch.settings.simulator)
    return f"{launch.bundle.plan.name}, profile {launch.profile.name}, {mesh}"


def files_in(folder: Path, prefix: str = "") -> dict[str, os.stat_result]:
    """Return the status of each file below a folder, by its relative path."""
    found = {}
    for name, entry in walk(folder, prefix):
        with suppress(FileNotFoundError):  # A running server may rename its temporary file.
            found[name] = entry.stat(follow_symlinks=False)
    return found


def owner_of(launch: Launch) -> str:
    """Return a bundle's name among those that share a cache. A digest keeps host paths out of archives."""
    return digest_of(str(launch.bundle.root))[:16]


def caches_in(base: Path) -> list[Cache]:
    """Find our caches in a folder that may hold other things: each is named by a key, and has a record."""
    records = sorted(base.glob(f"{_KEY}/{RECORD}"))
    return [cache for record in records if (cache := Cache(record.parent)).record()["about"]]


def caches_in_use(bundle: Bundle, environ: Mapping[str, str], *options: str) -> dict[str, Pair]:
    """Find each profile's caches by asking the bundle's own launcher, whose keys may not be this one's."""
    from ttbundle.runtime.base.programs import run

    found, command = {}, ["bash", str(bundle.root / "run.sh"), "--print-json", *options]
    for profile in bundle.plan.profiles:
        env = json.loads(run([*command, "--profile", profile], env=environ).stdout)["env"]
        tensors = Path(env["TT_CACHE_PATH"].rpartition("/tensors")[0])
        found[profile] = Pair(Cache(tensors), Cache(Path(env.get(KERNEL_CACHE, tensors))))
    return found


def list_caches(launches: Sequence[Launch], *, prune: bool) -> list[StoredCache]:
    """List the caches on disk, the mock's and simulator's too. `launches` has one for each profile."""
    found = []
    # The simulator's caches are the same whichever library is named.
    for options, changes in (
        ((), {}),
        ((MOCK_MESH,), {"mock": True}),
        ((SIMULATOR, os.devnull), {"simulator": Path(os.devnull)}),
    ):
        launch = launches[0]._replace(settings=launches[0].settings._replace(**changes))
        stored = caches_in(base_of(launch))
        used = caches_in_use(launch.bundle, launch.environ, *options) if stored else {}
        found += [_inspect(cache, launch, used, prune) for cache in stored]
    return found


def _inspect(cache: Cache, launch: Launch, used: Mapping[str, Pair], prune: bool) -> StoredCache:
    record = cache.record()
    profiles = [
        name
        for name, pair in used.items()
        if cache in pair or record.get("kernels") == pair.kernels.folder.name
    ]
    if prune and profiles and record["tensors"] and all(cache != pair.tensors for pair in used.values()):
        _release(cache, launch, prune, "tensors")  # Only the kernels of a first release's cache still fit.
    tensors, kernels = (
        sum(status.st_size for status in files_in(folder).values())
        for folder in (cache.tensors, cache.kernels)
    )
    kept_for = f"profile {', '.join(profiles)}" if profiles else _release(cache, launch, prune)
    pruned = prune and not kept_for
    return StoredCache(
        cache.folder, record["about"], launch.settings.mock, tensors, kernels, profiles, kept_for, pruned
    )


def _release(cache: Cache, launch: Launch, prune: bool, part: str = "") -> str:
    """Return who else needs a cache that this bundle does not. The last user to prune removes it."""
    with cache.open_lock("use") as lock:
        if not try_lock(lock.fileno()):
            return "a running server"
        others = [owner for owner in cache.record()["bundles"] if owner != owner_of(launch)]
        # In a bundle's own folder, the others are only itself before a move.
        if others and not cache.folder.is_relative_to(launch.bundle.root):
            if prune and not part:
                cache.update(bundles=others)
            return "another bundle"
        if prune:
            cache.clear(part)
    return ""
