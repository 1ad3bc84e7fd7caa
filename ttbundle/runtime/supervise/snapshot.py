"""A server's own copy of its bundle's code, so that a rebuild, pull or unpack changes nothing under it."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from ttbundle.runtime.base.files import remove_tree, write_atomic
from ttbundle.runtime.base.hashes import copy_hashed, digest_of, sha256_file
from ttbundle.runtime.base.locks import locked, try_lock
from ttbundle.runtime.base.ownership import is_bytecode, not_ours, remove_files, save_aside
from ttbundle.runtime.base.records import read_memo, write_record
from ttbundle.runtime.base.tables import Table
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import ADAPTERS, LAUNCHER, LOCK, MAIN, METADATA, PLAN, Bundle
from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.runtime.bundle.plan import read_plan
from ttbundle.runtime.supervise.status import RUN, rollbacks

_LIST, _FORMAT = "snapshot.json", 1


def locked_against_rebuilds(root: Path) -> AbstractContextManager[object]:
    """Take the shared lock on a bundle's folder, so that no build, pull or unpack changes it meanwhile."""
    return locked(root, f"Waiting for a process that is changing {root}", shared=True, folder=True)


def take_snapshot(bundle: Bundle) -> Bundle:
    """Copy a bundle's code into the state, and import from the copy. Hold `locked_against_rebuilds`."""
    folder = _claim_folder(bundle.state)
    # Reuse the last start's copy if neither it nor the bundle has changed, which is the usual case.
    if _read(folder).get("stamps") != [_stamp(bundle.root, _names(bundle.root)), _stamp_of_copy(folder)]:
        _copy(bundle.root, folder, bundle.state)
    _import_from(str((bundle.root / LAUNCHER).parent), str((folder / LAUNCHER).parent))
    return replace(bundle, snapshot=folder)


def update_adapter(bundle: Bundle) -> bool:
    """Update the snapshot's adapter, or return False if more has changed. Hold `locked_against_rebuilds`."""
    changes = _digests(bundle.root).items() ^ _read(bundle.code)["files"].items()
    changed = {name for name, _ in changes if not is_bytecode(name)}
    # The plugin reads the metadata while it is imported.
    if any(not name.startswith(f"{ADAPTERS}/") or name.endswith(f"/{METADATA}") for name in changed):
        return False
    _copy(bundle.root, bundle.code, bundle.state)
    return True


def update_lock_file(bundle: Bundle) -> None:
    """Copy bundle.lock into the snapshot again, since an install may have pinned it."""
    write_atomic(bundle.code / LOCK, (bundle.root / LOCK).read_bytes())
    _write(bundle.code, _read(bundle.code)["files"] | {LOCK: _digest(bundle.code / LOCK)})


def reopen(root: Path, state: Path, snapshot: Path, venv: Path) -> Bundle:
    """Open the version of a bundle that an earlier snapshot has, whatever the bundle has become since."""
    return Bundle(root, state, venv, read_plan(snapshot / PLAN), read_lock(snapshot / LOCK), snapshot)


def keep_snapshot(folder: Path) -> int:
    """Keep other starts from reusing a snapshot, until the returned descriptor is closed."""
    descriptor = _open_lock(folder)
    try_lock(descriptor, shared=True, wait=True)
    return descriptor


def version_in(folder: Path) -> str:
    """Return a digest of the code, the settings and the packages of a bundle's root, or of a snapshot."""
    return _version(_digests(folder))


def version_of(bundle: Bundle) -> str:
    """Return the version of a bundle's snapshot, from the digests recorded when it was taken."""
    return _version(_read(bundle.code)["files"])


def _version(files: Mapping[str, str]) -> str:
    return digest_of(sorted(pair for pair in files.items() if not is_bytecode(pair[0])))[:16]


def _names(root: Path) -> list[str]:
    code = (name for folder in (LAUNCHER, ADAPTERS) for name, _ in walk(root / folder, f"{folder}/"))
    return [PLAN, LOCK, MAIN, *code]


def _digests(root: Path) -> dict[str, str]:
    return {name: _digest(root / name) for name in _names(root)}


def _digest(path: Path) -> str:
    """Return a file's sha256, plus "x" if it is executable. For a symlink to a folder, return its target."""
    if not path.is_file():
        return os.path.realpath(path)
    return sha256_file(path) + ("x" if path.stat().st_mode & 0o100 else "")


def _stamp(folder: Path, names: Iterable[str]) -> str:
    """Digest these files' inodes, sizes and ctimes, to detect any change without reading them."""
    found: dict[str, tuple[int, ...]] = {}
    for name in names:
        found[name] = ()
        with suppress(OSError):
            status = os.stat(f"{folder}/{name}")  # noqa: PTH116 - a Path costs more than the call
            found[name] = status.st_ino, status.st_size, status.st_ctime_ns
    return digest_of(found)


def _stamp_of_copy(folder: Path) -> str:
    return _stamp(folder, (name for name, _ in walk(folder) if name != _LIST))


def _read(folder: Path) -> Table:
    return read_memo(folder / _LIST, _FORMAT, dict) or {"files": {}}


def _write(folder: Path, files: Mapping[str, str], stamps: Iterable[str] = ()) -> None:
    write_record(folder / _LIST, _FORMAT, files=files, stamps=[*stamps])


def _copy(root: Path, folder: Path, state: Path) -> None:
    """Make `folder` contain just the bundle's code. What someone has added or edited in it is saved first."""
    originals, files, listed = _stamp(root, _names(root)), _digests(root), _read(folder)["files"]
    present = {name: _digest(folder / name) for name, _ in walk(folder) if name != _LIST}
    stale = [name for name in present if present[name] != files.get(name)]
    save_aside(folder, not_ours(folder, [name for name in stale if present[name] != listed.get(name)]), state)
    remove_files(folder, stale)
    _write(folder, files)
    for name in files:
        source, target = root / name, folder / name
        if name in present and os.path.lexists(target):
            continue
        remove_tree(target)  # An empty folder may have its name.
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_file():
            copy_hashed(source, target, source.stat().st_mode & 0o777)
        else:
            target.symlink_to(os.path.realpath(source))
    _write(folder, files, [originals, _stamp_of_copy(folder)])


def _open_lock(folder: Path) -> int:
    # NFS shows other hosts the lock on a file, and not the lock on a folder.
    return os.open(f"{folder}.lock", os.O_RDWR | os.O_CREAT, 0o600)


def _claim_folder(state: Path) -> Path:
    """Lock the first snapshot folder that no server or rollback needs, until this process exits.

    Folders are numbered, not named by content, as a compiled kernel is reused only at the same source path.
    """
    spared = {Path(status.snapshot) for status in rollbacks(state)}
    for number in count():
        if (folder := state / RUN / f"code-{os.getuid()}-{number}") in spared:
            continue
        if try_lock(descriptor := _open_lock(folder)):
            break
        os.close(descriptor)
    try_lock(descriptor, shared=True, wait=True)  # Downgrade, so that the outer launcher can lock it too.
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def _import_from(old: str, new: str) -> None:
    sys.path[:] = [new if entry == old else entry for entry in sys.path]
    for module in list(sys.modules.values()):
        if (file := getattr(module, "__file__", None)) and file.startswith(f"{old}/"):
            module.__file__ = new + file.removeprefix(old)
            if hasattr(module, "__path__"):
                module.__path__ = [str(Path(module.__file__).parent)]
