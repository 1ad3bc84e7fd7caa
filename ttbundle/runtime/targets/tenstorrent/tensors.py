"""The cache of converted weights.

A model finds its cached tensors by name alone, and loads whatever is there. So each cache's folder is named
by a digest of all its inputs (see cache_key.py), and contains only tensors that match its record. The record
lists what was written during a boot. Anything else may be the user's, and is moved to `.saved/`.
Since the user can write during a boot too, only files that are named like ttnn's tensors are ever deleted.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import IO, NamedTuple

from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import free_space, remove_tree
from ttbundle.runtime.base.hashes import copy_hashed, sha256_files
from ttbundle.runtime.base.locks import locked, try_lock
from ttbundle.runtime.base.ownership import SAVED, SCRATCH, remove_files, save_aside
from ttbundle.runtime.base.staging import disk_time
from ttbundle.runtime.base.tree import statuses
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent.cache_key import key_of
from ttbundle.runtime.targets.tenstorrent.caches import OWN, Cache, base_of, describe, owner_of
from ttbundle.runtime.targets.tenstorrent.host import Device

COLD = "cold: a boot must convert the weights, and compile the kernels that are not in their own cache."
KEPT = (
    "--keep-tensors: edits to the code do not renew the tensors. "
    "If one changes how they are made, THE MODEL'S ANSWERS ARE WRONG."
)
_CONVERTED = r".*_dtype_\w+_layout_\w+\.tensorbin(\.\d+\.[0-9a-f]{32}\.tmp)?"
"""How ttnn names a weight that it has converted for a cache, or is still writing."""
_FINISHED_SECONDS = 60

_Stamps = dict[str, tuple[int, str, int, int]]
"""Each tensor's size, sha256, mtime and ctime. The sha256 is empty if the file has not been hashed."""


def card_of(chosen: Sequence[Device]) -> str:
    """Name the folder for these chips' tensors. Kinds of card differ in their cores and memory banks."""
    return (chosen[0].family if chosen else "") or "unknown"


def is_warm(cache: Cache, card: str) -> bool:
    """Whether a server on this kind of card has finished a boot with this cache."""
    return card in cache.record().get("cards", ())


class InUse(NamedTuple):
    """A tensor cache that a server has locked."""

    cache: Cache
    card: str
    booting: IO[str]
    """The lock that makes this server the only writer. It is released when the server first answers."""

    def booted(self) -> None:
        """Record the tensors, now that the server has answered with them."""
        if not self.booting.closed:
            found = intact(self.cache) | _written_in_boot(self.cache)
            unread = [name for name, (_, sha256, _, _) in found.items() if not sha256]
            _write_record(self.cache, found | _hashed(self.cache, found, unread), self.card)
            self.booting.close()

    def recover(self) -> None:
        """Clean up after a failed engine, so that the next engine does not load a half-written tensor."""
        if self.booting.closed:  # An engine is restarted only after the first boot has succeeded.
            with locked(self.cache.lock_path("boot")):
                _keep_only_intact(self.cache)


@contextmanager
def use(launch: Launch, key: str, card: str, waiting: Callable[[str], None]) -> Iterator[InUse]:
    """Lock a cache for a server's life. If another server is booting with it, wait for that boot to end."""
    cache = Cache(base_of(launch) / key)
    with cache.open_lock("use") as using, cache.open_lock("boot") as booting:
        try_lock(using.fileno(), shared=True, wait=True)
        if not try_lock(booting.fileno()):
            waiting(f"another boot is writing the cache {cache.folder}")
            try_lock(booting.fileno(), wait=True)
        _keep_private(cache, launch)
        _keep_only_intact(cache)
        cache.update(
            launch, about=describe(launch) + (" (--keep-tensors)" if launch.settings.keep_tensors else "")
        )
        _copy_shipped(cache, Cache(launch.bundle.root / OWN / key), card)
        if not is_warm(cache, card) and not launch.settings.mock:
            say(f"The caches are {shortage(cache, launch) or COLD}")
        cache.update(booting=disk_time(cache.lock_path("boot")))
        try:
            yield InUse(cache, card, booting)
        finally:
            if not booting.closed:
                _keep_finished(cache)


@contextmanager
def use_for_command(launch: Launch, key: str, card: str) -> Iterator[InUse]:
    """Lock a separate cache for one `--exec` command, since a command must not touch the servers' cache.

    The cache starts empty unless --keep-tensors is given, as the last command may have written anything.
    """
    kept = launch.settings.keep_tensors
    for number in count():
        cache = Cache(base_of(launch) / key_of(["exec", key if kept else owner_of(launch), number]))
        with cache.open_lock("use") as using:
            if try_lock(using.fileno()):
                _keep_private(cache, launch)
                cache.update(launch, about=f"{describe(launch)} (exec)", exec=True)
                if not kept:
                    remove_files(cache.tensors, own_tensors(cache))
                    move_aside(cache, statuses(cache.tensors))
                yield InUse(cache, card, using)
                return


def shortage(cache: Cache, launch: Launch) -> Failure | None:
    """Return a Failure if a cold boot may fill the disk. 8-bit tensors take half the size of the weights."""
    needed = sum(shard.stat().st_size for shard in launch.weights.model_dir.glob("*.safetensors")) // 2
    if (free := free_space(cache.folder)) >= needed:
        return None
    return Failure(
        f"cold, and may need {size(needed)} in {cache.folder.parent}, which has {size(free)} free",
        "Free some with `ttbundle caches BUNDLE --prune`, or set TT_CACHE_PATH to a larger disk.",
    )


def intact(cache: Cache, *, quick: bool = True) -> _Stamps:
    """Return the tensors that match the record. If `quick`, hash only those whose mtime or ctime changed."""
    record, found = cache.record(), _stamp_files(cache)
    stamps, sizes = record.get("stamps", {}), record["tensors"]
    whole = {name: stamp for name, stamp in found.items() if sizes.get(name) == stamp[0]}
    doubtful = [
        name
        for name, (_, sha256, *times) in whole.items()
        if name in stamps and (times != stamps[name][1:] or (sha256 and not quick))
    ]
    whole |= _hashed(cache, found, doubtful)
    return {name: stamp for name, stamp in whole.items() if name not in stamps or stamp[1] == stamps[name][0]}


def own_tensors(cache: Cache) -> Collection[str]:
    """List the tensors that may be deleted: the weights that ttnn converted in a boot or a command."""
    if cache.record().get("exec"):
        return _converted(statuses(cache.tensors))
    return _converted(intact(cache) | _added_in_boot(cache))


def move_aside(cache: Cache, names: Collection[str]) -> None:
    """Move these files out of the tensors' folder to the cache's `.saved/`, so that no model loads them."""
    save_aside(cache.tensors, sorted(names), cache.folder)
    remove_files(cache.tensors, names)


def _converted(names: Iterable[str]) -> list[str]:
    return [name for name in names if re.fullmatch(_CONVERTED, name)]


def _written_in_boot(cache: Cache) -> _Stamps:
    """Return the stamps of the files written since an unfinished boot began, if the record shows one."""
    began = cache.record().get("booting")
    return {name: stamp for name, stamp in _stamp_files(cache).items() if stamp[2] >= began} if began else {}


def _added_in_boot(cache: Cache) -> _Stamps:
    recorded = cache.record()["tensors"]
    return {name: stamp for name, stamp in _written_in_boot(cache).items() if name not in recorded}


def _stamp_files(cache: Cache) -> _Stamps:
    """Return the stamps of the files on disk. A file gets its recorded sha256 only if it is untouched."""
    recorded, found = cache.record().get("stamps", {}), {}
    for name, status in statuses(cache.tensors).items():
        sha256, *times = recorded.get(name, [""])
        now = status.st_mtime_ns, status.st_ctime_ns
        found[name] = (status.st_size, sha256 if tuple(times) == now else "", *now)
    return found


def _hashed(cache: Cache, found: _Stamps, names: Sequence[str]) -> _Stamps:
    hashes = zip(names, sha256_files([cache.tensors / name for name in names]), strict=True)
    return {name: (found[name][0], sha256, *found[name][2:]) for name, sha256 in hashes}


def _write_record(cache: Cache, stamps: _Stamps, card: str = "") -> None:
    cards = sorted({*cache.record().get("cards", ()), card} - {""})
    cache.update(
        tensors={name: stamp[0] for name, stamp in stamps.items()},
        stamps={name: stamp[1:] for name, stamp in stamps.items()},
        cards=cards,
        booted=bool(cards),
        booting=0,
    )


def _keep_only_intact(cache: Cache) -> None:
    whole = intact(cache)
    # A boot whose launcher was killed has recorded nothing, and may have left gigabytes.
    remove_files(cache.tensors, _converted(_added_in_boot(cache)))
    move_aside(cache, statuses(cache.tensors).keys() - whole.keys())
    _write_record(cache, whole)


def _keep_finished(cache: Cache) -> None:
    """After a failed or stopped boot, keep the tensors written over a minute before its last one.

    A stop has no time to hash them, so they stay valid only while their mtime and ctime are unchanged.
    """
    converted = _converted(new := _added_in_boot(cache))
    long_ago = max((new[name][2] for name in converted), default=0) - _FINISHED_SECONDS * 10**9
    finished = {name: stamp for name, stamp in new.items() if stamp[2] < long_ago}
    remove_files(cache.tensors, [name for name in converted if name not in finished])
    _write_record(cache, intact(cache) | finished)


def _keep_private(cache: Cache, launch: Launch) -> None:
    """Deny the tensors to users who cannot read the weights, as they are the weights in another form."""
    modes = [shard.stat().st_mode for shard in launch.weights.model_dir.glob("*.safetensors")]
    closed = sum(bits for bits in (0o070, 0o007) if not all(mode & bits for mode in modes))
    if not closed:
        return
    for folder in (cache.tensors, cache.folder / SAVED):
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(PermissionError):  # Another user made this cache, and so has the same weights.
            folder.chmod(folder.stat().st_mode & ~closed)


def _copy_shipped(cache: Cache, shipped: Cache, card: str) -> None:
    """Copy in the warm tensors shipped inside the bundle. They are recorded first, so a kill loses none."""
    if is_warm(cache, card) or not is_warm(shipped, card):
        return
    say(f"Copying the warm tensors from {shipped.folder}")
    cache.tensors.mkdir(exist_ok=True)
    record, present, scratch = shipped.record(), intact(cache), cache.folder / f"{SCRATCH}tensor"
    names = statuses(shipped.tensors).keys() & record["stamps"].keys() - present.keys()
    hashes = {name: record["stamps"][name][0] for name in names if name.startswith(f"{card}/")}
    _write_record(cache, present | {name: (record["tensors"][name], hashes[name], 0, 0) for name in hashes})
    for name, sha256 in hashes.items():
        remove_tree(scratch)
        if copy_hashed(shipped.tensors / name, scratch, 0o666 & cache.tensors.stat().st_mode) == sha256:
            (cache.tensors / name).parent.mkdir(parents=True, exist_ok=True)
            status = scratch.rename(cache.tensors / name).stat()
            present[name] = status.st_size, sha256, status.st_mtime_ns, status.st_ctime_ns
    remove_tree(scratch)
    _write_record(cache, present, card)
