"""A server's own copy of its bundle's code, so that a rebuild, pull or unpack changes nothing under it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from ttbundle import runtime
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import json_bytes, read_versioned, remove_tree, write_atomic
from ttbundle.runtime.base.hashes import copy_hashed, digest_of, sha256_file
from ttbundle.runtime.base.locks import keep_in_use, locked, try_lock
from ttbundle.runtime.base.ownership import not_ours, save_aside
from ttbundle.runtime.base.tree import make_parents, walk
from ttbundle.runtime.bundle import LOCK, PLAN, Bundle
from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.runtime.bundle.plan import read_plan
from ttbundle.runtime.supervise.status import RUN

_LIST, _FORMAT = "snapshot.json", 1
_LAUNCHER = ".ttbundle"
_FOLDERS = (f"{_LAUNCHER}/ttbundle", "vllm_models")


@contextmanager
def unchanging(bundle: Bundle) -> Iterator[None]:
    """Keep rebuilds off the bundle. If one has come since this process started, start it afresh."""
    with locked(
        bundle.root, f"Waiting for a process that is changing {bundle.root}", shared=True, folder=True
    ):
        if Path(runtime.__file__).parent.stat().st_ino != runtime.IMPORTED_FROM:
            os.execv(sys.executable, sys.orig_argv)
        yield


def take_snapshot(bundle: Bundle) -> Bundle:
    """Copy an `unchanging` bundle's code into the state, and import from that copy from now on."""
    folder, originals = _claim_folder(bundle.state / RUN), _stamp(bundle.root, _names(bundle.root))
    last = {}
    with suppress(FileNotFoundError, Failure):
        last = read_versioned(folder / _LIST, _FORMAT, "")
    # Most starts find the last one's copy, with neither side touched since.
    if last.get("stamps") != [originals, _stamp_of_copy(folder)]:
        _empty(folder, bundle.state, last.get("files", {}))
        files = _copy(bundle.root, folder)
        _write_list(folder, files, stamps=[originals, _stamp_of_copy(folder)])
    _import_from(str(bundle.root / _LAUNCHER), str(folder / _LAUNCHER))
    return replace(bundle, snapshot=folder)


def _copy(root: Path, folder: Path) -> dict[str, str]:
    _write_list(folder, files := _hashes(root))
    make_parents(folder, list(files))
    for name, sha256 in files.items():
        if sha256:
            copy_hashed(root / name, folder / name, (root / name).stat().st_mode & 0o777)
        else:
            (folder / name).symlink_to(os.path.realpath(root / name))
    return files


def _stamp(folder: Path, names: Iterable[str]) -> str:
    """Digest what any edit, move or replacement of these files would change."""
    found: dict[str, tuple[int, ...]] = {}
    for name in names:
        found[name] = ()
        with suppress(OSError):
            status = os.stat(f"{folder}/{name}")  # noqa: PTH116 - a Path costs more than the call
            found[name] = status.st_ino, status.st_size, status.st_ctime_ns
    return digest_of(found)


def _stamp_of_copy(folder: Path) -> str:
    return _stamp(folder, (name for name, _ in walk(folder) if name != _LIST))


def reopen(root: Path, state: Path, snapshot: Path, venv: Path) -> Bundle:
    """Open the version of a bundle that an earlier snapshot holds, whatever the bundle has become since."""
    keep_in_use(snapshot)
    return Bundle(root, state, venv, read_plan(snapshot / PLAN), read_lock(snapshot / LOCK), snapshot)


def take_lock_again(bundle: Bundle) -> None:
    """Bring the snapshot's lock up to date, since an install may have pinned it."""
    write_atomic(bundle.code / LOCK, (bundle.root / LOCK).read_bytes())
    _write_list(bundle.code, _read_list(bundle.code) | {LOCK: sha256_file(bundle.code / LOCK)})


def is_outdated(snapshot: Path, root: Path) -> bool:
    """Whether a start from `root` would now run other code, settings or packages than this snapshot has."""
    return listed_files(snapshot) != _without_bytecode(_hashes(root))


def listed_files(snapshot: Path) -> dict[str, str]:
    """Return the sha256 of each file that makes a snapshot the version that it is."""
    return _without_bytecode(_read_list(snapshot))


def _without_bytecode(files: Mapping[str, str]) -> dict[str, str]:
    return {name: sha256 for name, sha256 in files.items() if "/__pycache__/" not in name}


def _hashes(root: Path) -> dict[str, str]:
    """The sha256 of each file to copy. What is no file, such as a link to a checkout, has none."""
    return {name: sha256_file(root / name) if (root / name).is_file() else "" for name in _names(root)}


def _names(root: Path) -> list[str]:
    code = (name for folder in _FOLDERS for name, _ in walk(root / folder, f"{folder}/"))
    return [PLAN, LOCK, f"{_LAUNCHER}/main.py", *code]


def _read_list(folder: Path) -> dict[str, str]:
    return dict(read_versioned(folder / _LIST, _FORMAT, "")["files"])


def _write_list(folder: Path, files: Mapping[str, str], **more: object) -> None:
    write_atomic(folder / _LIST, json_bytes({"format": _FORMAT, "files": files, **more}))


def _empty(folder: Path, state: Path, listed: Mapping[str, str]) -> None:
    """Remove an earlier snapshot, and save aside whatever someone has added or edited in it."""
    names = [name for name, _ in walk(folder) if name != _LIST and listed.get(name) != ""]
    save_aside(folder, not_ours(folder, names, listed), state)
    for entry in folder.iterdir():
        if entry.name != _LIST:
            remove_tree(entry)


def _claim_folder(parent: Path) -> Path:
    """Lock the first free folder for this process's life.

    Its name does not follow its content, as a compiled kernel is reused only under the same source path.
    """
    for number in count():
        folder = parent / f"code-{os.getuid()}-{number}"
        folder.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        if try_lock(descriptor):
            break
        os.close(descriptor)
    try_lock(descriptor, shared=True, wait=True)  # The outer launcher may keep it too, for a rollback.
    return folder


def _import_from(old: str, new: str) -> None:
    sys.path[:] = [new if entry == old else entry for entry in sys.path]
    for module in list(sys.modules.values()):
        if (file := getattr(module, "__file__", None)) and file.startswith(f"{old}/"):
            module.__file__ = new + file.removeprefix(old)
            if hasattr(module, "__path__"):
                module.__path__ = [str(Path(module.__file__).parent)]
