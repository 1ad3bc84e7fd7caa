"""A server's own copy of its bundle's code, so that a rebuild, pull or unpack changes nothing under it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from ttbundle import runtime
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.base.hashes import copy_hashed, sha256_file
from ttbundle.runtime.base.locks import locked, try_lock
from ttbundle.runtime.base.tree import make_parents, walk
from ttbundle.runtime.bundle import LOCK, PLAN, Bundle
from ttbundle.runtime.supervise.status import RUN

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
    folder = _claim_folder(bundle.state / RUN)
    for entry in folder.iterdir():
        remove_tree(entry)
    names = _files(bundle.root)
    make_parents(folder, names)
    for name in names:
        source = bundle.root / name
        if source.is_file():
            copy_hashed(source, folder / name, source.stat().st_mode & 0o777)
        else:
            (folder / name).symlink_to(os.path.realpath(source))
    _import_from(str(bundle.root / _LAUNCHER), str(folder / _LAUNCHER))
    return replace(bundle, snapshot=folder)


def is_outdated(snapshot: Path, root: Path) -> bool:
    """Whether a start from `root` would now run other code, settings or packages than this snapshot has."""
    then, now = (
        {
            name: sha256_file(folder / name)
            for name in _files(folder)
            if "/__pycache__/" not in name and (folder / name).is_file()
        }
        for folder in (snapshot, root)
    )
    return then != now


def _files(root: Path) -> list[str]:
    return [PLAN, LOCK, *(name for folder in _FOLDERS for name, _ in walk(root / folder, f"{folder}/"))]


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
    return folder


def _import_from(old: str, new: str) -> None:
    sys.path[:] = [new if entry == old else entry for entry in sys.path]
    for module in list(sys.modules.values()):
        if (file := getattr(module, "__file__", None)) and file.startswith(f"{old}/"):
            module.__file__ = new + file.removeprefix(old)
            if hasattr(module, "__path__"):
                module.__path__ = [str(Path(module.__file__).parent)]
