"""The cache of converted weights.

A model finds its cached tensors by name alone, and takes whatever is there. So each cache is a folder named
by all that shapes it (see cache_key.py), and holds only tensors that are as its record says.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, NamedTuple

from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import free_space, remove_tree
from ttbundle.runtime.base.hashes import copy_hashed, sha256_file
from ttbundle.runtime.base.locks import locked, try_lock
from ttbundle.runtime.base.ownership import remove_files, save_aside
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent.cache_key import key_of, tensor_key
from ttbundle.runtime.targets.tenstorrent.caches import OWN, Cache, base_of, describe, files_in, owner_of
from ttbundle.runtime.targets.tenstorrent.host import Device

COLD = "cold: a boot must convert the weights, and compile the kernels that are not in their own cache."
KEPT = (
    "--keep-tensors: edits to the code do not renew the tensors. "
    "If one changes how they are made, THE MODEL'S ANSWERS ARE WRONG."
)
_FINISHED_SECONDS = 60
_CLOCK_SLACK_SECONDS = 2

_Files = Mapping[str, os.stat_result]


def cache_of(launch: Launch, *, remember: bool = False) -> Cache:
    """Return the tensor cache of a launch. `remember` is as for `tensor_key`."""
    return Cache(base_of(launch) / tensor_key(launch, remember=remember))


def card_of(chosen: Sequence[Device]) -> str:
    """Name the folder for these chips' tensors. Kinds of card differ in their cores and memory banks."""
    return (chosen[0].family if chosen else "") or "unknown"


def is_warm(cache: Cache, card: str) -> bool:
    """Whether a boot on this kind of card has answered with this cache."""
    return card in cache.record().get("cards", ())


class InUse(NamedTuple):
    """A tensor cache that a server has locked."""

    cache: Cache
    card: str
    booting: IO[str]
    """The lock that makes this server the only writer. It is closed at the first answer."""

    def booted(self) -> None:
        """Vouch for the tensors, now that the server has answered with them."""
        if not self.booting.closed:
            files = files_in(self.cache.tensors)
            _record(self.cache, files, _hashes(self.cache, files), self.card)
            self.booting.close()

    def recover(self) -> None:
        """Clear up after an engine that failed, so that the next one meets no half-written tensor."""
        if self.booting.closed:  # A first boot is not tried again.
            with locked(self.cache.lock_path("boot")):
                _drop_unvouched(self.cache)


@contextmanager
def use(cache: Cache, launch: Launch, card: str, waiting: Callable[[str], None]) -> Iterator[InUse]:
    """Lock a cache for a server's life, once any other boot with it has answered."""
    with cache.open_lock("use") as using, cache.open_lock("boot") as booting:
        try_lock(using.fileno(), shared=True, wait=True)
        if not try_lock(booting.fileno()):
            waiting(f"another boot is writing the cache {cache.folder}")
            try_lock(booting.fileno(), wait=True)
        _keep_private(cache, launch)
        _drop_unvouched(cache)
        about = describe(launch) + " (--keep-tensors)" * launch.settings.keep_tensors
        cache.add_user(launch, about=about, started=time.time() - _CLOCK_SLACK_SECONDS)
        _copy_shipped(cache, Cache(launch.bundle.root / OWN / cache.folder.name), card)
        if not is_warm(cache, card) and not launch.settings.mock:
            say(f"The caches are {shortage(cache, launch) or COLD}")
        try:
            yield InUse(cache, card, booting)
        finally:
            if not booting.closed:
                _keep_finished(cache)


def _keep_private(cache: Cache, launch: Launch) -> None:
    """The tensors are the weights in another form, so whoever cannot read those stays out of their folder."""
    modes = [shard.stat().st_mode for shard in launch.weights.model_dir.glob("*.safetensors")]
    closed = sum(bits for bits in (0o070, 0o007) if not all(mode & bits for mode in modes))
    cache.tensors.mkdir(parents=True, exist_ok=True)
    if (mode := cache.tensors.stat().st_mode) & closed:
        with suppress(PermissionError):  # Another user made this cache, and so has the same weights.
            cache.tensors.chmod(mode & ~closed)


@contextmanager
def use_for_command(servers: Cache, launch: Launch, card: str) -> Iterator[InUse]:
    """Lock a cache for one command of `--exec`, in place of the `servers` one, which no command may touch.

    It starts empty, as nobody knows what the last command wrote there, unless --keep-tensors is given.
    """
    kept = launch.settings.keep_tensors
    name = servers.folder.name if kept else owner_of(launch)
    for number in count():
        cache = Cache(servers.folder.with_name(key_of(["exec", name, number])))
        with cache.open_lock("use") as using:
            if try_lock(using.fileno()):
                if not kept:
                    remove_tree(cache.tensors)
                cache.add_user(launch, about=f"{describe(launch)} (exec)")
                yield InUse(cache, card, using)
                return


def shortage(cache: Cache, launch: Launch) -> Failure | None:
    """Guess whether a cold boot would fill the disk. At 8 bits, the tensors take half of the weights."""
    needed = sum(shard.stat().st_size for shard in launch.weights.model_dir.glob("*.safetensors")) // 2
    if (free := free_space(cache.folder)) >= needed:
        return None
    return Failure(
        f"cold, and may need {size(needed)} in {cache.folder.parent}, which has {size(free)} free",
        "Free some with `ttbundle caches BUNDLE --prune`, or set TT_CACHE_PATH to a larger disk.",
    )


def intact(cache: Cache, *, quick: bool = True) -> dict[str, os.stat_result]:
    """Find the tensors that are as recorded. If `quick`, only those touched or moved since then are read."""
    record = cache.record()
    stamps, sizes = record.get("stamps", {}), record["tensors"]
    files = {name: each for name, each in files_in(cache.tensors).items() if sizes.get(name) == each.st_size}
    doubtful = [
        name
        for name, (sha256, *times) in stamps.items()
        if name in files and (times != _times(files[name]) or (sha256 and not quick))
    ]
    found = _hash_all(cache.tensors, doubtful)
    return {name: each for name, each in files.items() if name not in found or found[name] == stamps[name][0]}


def _times(status: os.stat_result) -> list[int]:
    return [status.st_mtime_ns, status.st_ctime_ns]


def _hash_all(folder: Path, names: Sequence[str]) -> dict[str, str]:
    if not names:
        return {}
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(sha256_file, (folder / name for name in names)), strict=True))


def _hashes(cache: Cache, files: _Files) -> dict[str, str]:
    """Hash the tensors for which the record has no current hash."""
    stamps = cache.record().get("stamps", {})
    hashed = {name: times for name, (sha256, *times) in stamps.items() if sha256}
    return _hash_all(cache.tensors, [name for name in files if hashed.get(name) != _times(files[name])])


def _record(cache: Cache, files: _Files, hashes: Mapping[str, str], card: str = "") -> None:
    """Make these the tensors that the record vouches for, with `hashes` in place of those that it had."""
    record = cache.record()
    hashes = {name: stamp[0] for name, stamp in record.get("stamps", {}).items()} | dict(hashes)
    cards = sorted({*record.get("cards", ()), card} - {""})
    cache.update(
        tensors={name: status.st_size for name, status in files.items()},
        stamps={name: [hashes.get(name, ""), *_times(status)] for name, status in files.items()},
        cards=cards,
        booted=bool(cards),
    )


def _drop_unvouched(cache: Cache) -> None:
    """Take all but the intact tensors out of the model's way. A boot that dies leaves half of one."""
    whole = intact(cache)
    others = {f"tensors/{name}" for name in files_in(cache.tensors) if name not in whole}
    if others:
        save_aside(cache.folder, sorted(others.difference(cache.own_files("tensors"))), cache.folder)
        remove_files(cache.folder, others)
    _record(cache, whole, {})


def _keep_finished(cache: Cache) -> None:
    """After a boot that failed or was stopped, keep the tensors that it had long since left behind.

    A stop has no time to hash them, so they count only while they stay untouched.
    """
    files = files_in(cache.tensors)
    last = max((status.st_mtime for status in files.values()), default=0)
    recorded = cache.record()["tensors"]
    finished = {
        name: status
        for name, status in files.items()
        if name not in recorded and status.st_mtime < last - _FINISHED_SECONDS
    }
    if finished:
        _record(cache, {**intact(cache), **finished}, {})


def _copy_shipped(cache: Cache, shipped: Cache, card: str) -> None:
    """Copy the tensors that came inside the folder. The record goes last, so half a copy does not count."""
    if is_warm(cache, card) or not is_warm(shipped, card):
        return
    say(f"Copying the warm tensors from {shipped.folder}")
    stamps, present, hashes = shipped.record()["stamps"], files_in(cache.tensors), {}
    for name in files_in(shipped.tensors / card, f"{card}/").keys() & stamps.keys() - present.keys():
        target = cache.tensors / name
        target.parent.mkdir(parents=True, exist_ok=True)
        hashes[name] = copy_hashed(shipped.tensors / name, target)
        if hashes[name] != stamps[name][0]:
            target.unlink()
    _record(cache, files_in(cache.tensors), hashes, card)
