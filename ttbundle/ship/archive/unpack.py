"""`ttbundle unpack`: check every file as it arrives, and land the folder in one step."""

from __future__ import annotations

import fcntl
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ttbundle.recipe import writer
from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.bundle import LOCK, PLAN, is_bundle
from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.runtime.bundle.plan import read_plan
from ttbundle.runtime.bundle.recipe_files import RECIPE_FILES
from ttbundle.runtime.weights.edits import settle
from ttbundle.runtime.weights.marker import read_marker
from ttbundle.ship.archive import update
from ttbundle.ship.archive.manifest import FILE, SHARED, Manifest, Refused
from ttbundle.ship.archive.reader import Stream, begin, extract
from ttbundle.verify.check import remembered


@dataclass(frozen=True)
class Unpacked:
    bundle: Path
    digest: str
    entries: int
    unpacked_bytes: int
    updated: bool
    saved: Sequence[Path]


def unpack(archive: Path, output: Path | None, environ: Mapping[str, str]) -> Unpacked:
    source = sys.stdin.fileno() if str(archive) == "-" else archive
    with open(source, "rb", buffering=0, closefd=isinstance(source, Path)) as file:
        if file.isatty():
            raise BadUsage("an archive cannot be read from a terminal", "Name its file, or pipe it in.")
        with closing(Stream(file)) as stream:
            manifest = begin(stream)
            if not {PLAN, LOCK, RECIPE_FILES} <= {
                each.path for each in manifest.entries if each.kind == FILE
            }:
                raise Refused("the archive holds no bundle")
            folder = (output or Path(manifest.name)).resolve()
            with _workshop(folder) as new:
                if _holds_older(folder, manifest.name):
                    with update.idle(folder):  # Refuse now, and not after gigabytes.
                        pass
                _require_room(manifest, new)
                extract(stream, manifest, new)
                read_plan(new / PLAN)
                read_lock(new / LOCK)
                updated = _holds_older(folder, manifest.name)
                known = _known_weights(manifest, folder if updated else None)
                saved = update.replace(folder, new) if updated else []
                if not updated:
                    _land(new, folder)
    if not environ.get("TTBUNDLE_STATE_DIR") and folder.stat().st_uid == os.geteuid():
        _remember_weights(folder, known)
    return Unpacked(folder, manifest.digest, len(manifest.entries), manifest.size, updated, saved)


def _holds_older(folder: Path, name: str) -> bool:
    update.require_no_mounts(folder)
    if is_bundle(folder) or (folder / RECIPE_FILES).is_file():
        writer.require_name(folder, name, "the archive")
        return True
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadUsage(
            f"{folder} exists and is not a bundle", f"Name another folder, such as -o {folder / name}."
        )
    return False


def _land(new: Path, folder: Path) -> None:
    """A rename takes an empty folder's place, and fails if something has arrived in it."""
    if folder.exists():
        update.hand_over(folder, new)
    new.rename(folder)


@contextmanager
def _workshop(folder: Path) -> Iterator[Path]:
    """An empty folder on the disk of `folder`, for one unpack at a time."""
    if not folder.name:
        raise BadUsage(f"{folder} cannot hold a bundle", "Name another folder with -o.")
    work = folder.with_name(f".{folder.name}.unpack")
    descriptor = _take(work)
    new, set_aside = work / "new", work / "new.old"
    os.umask(umask := os.umask(0o022))
    try:
        if set_aside.exists() and not folder.exists():
            set_aside.rename(folder)  # `swap_in` was killed on a disk that has no exchange.
        _discard(new)
        new.mkdir()
        os.umask(0o022)  # As after an install, the bundle's own folder decides who gets in.
        yield new
    finally:
        os.umask(umask)
        if folder.exists() or not set_aside.exists():
            _discard(new)
            _discard(set_aside)
            (work / "lock").unlink()
        os.close(descriptor)
        with suppress(OSError):  # The next unpack may have moved in already.
            work.rmdir()


def _take(work: Path) -> int:
    while True:
        work.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            if work.lstat().st_uid != os.geteuid() or work.is_symlink():
                raise Failure(f"{work} is another user's", "Wait for their unpack to end, or remove it.")
            descriptor = os.open(work / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say("Waiting for another unpack into this folder")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Its last holder removes it.
            if os.fstat(descriptor).st_nlink:
                return descriptor
            os.close(descriptor)


def _discard(folder: Path) -> None:
    try:
        remove_tree(folder)
    except PermissionError:
        for parent, _, _ in os.walk(folder):  # An older version may have had read-only folders.
            Path(parent).chmod(0o700)
        remove_tree(folder)


def _require_room(manifest: Manifest, folder: Path) -> None:
    disk = os.statvfs(folder)
    needed, free = manifest.size + len(manifest.entries) * 4096 // 2, disk.f_bavail * disk.f_frsize
    if needed > free or (disk.f_files and len(manifest.entries) > disk.f_favail):
        raise Failure(
            f"the archive needs {size(needed)} in {len(manifest.entries):,} files, and the disk of "
            f"{folder.parents[1]} has room for {size(free)}"
            + (f" in {disk.f_favail:,}" if disk.f_files else ""),
            "Free some space, or name a folder on another disk with -o.",
        )


def _known_weights(manifest: Manifest, old: Path | None) -> dict[str, dict[str, str]]:
    """Folder -> name -> sha256, for the weights that have just been hashed, or were before."""
    hashes = {each.path: each.value for each in manifest.entries if each.path.startswith(update.WEIGHTS)}
    known: dict[str, dict[str, str]] = {}
    for kind, path, _size, value in manifest.entries:
        if path in hashes and kind in (FILE, SHARED):
            top, _, name = path.partition("/")
            known.setdefault(top, {})[name] = hashes[value] if kind == SHARED else value
    for folder in update.weights_folders(old) if old else ():
        if folder.name not in known and (marker := read_marker(folder)):
            known[folder.name] = remembered(folder.parent, folder, marker)
    return known


def _remember_weights(root: Path, known: Mapping[str, Mapping[str, str]]) -> None:
    """Or else the first start would read them all again."""
    for name, digests in known.items():
        if digests and (marker := read_marker(root / name)):
            settle(root, root / name, marker, digests)
