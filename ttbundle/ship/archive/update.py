"""Putting an unpacked bundle in the place of an older one, whose state it takes over.

The state is hard-linked into the new folder before the two change places, so each is whole at every moment.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ttbundle.recipe import writer
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import remove_tree, swap_in
from ttbundle.runtime.base.locks import locked, not_in_use
from ttbundle.runtime.base.ownership import save_aside
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import LOCAL_WEIGHTS, WHEELS
from ttbundle.runtime.bundle.recipe_files import STAGING
from ttbundle.runtime.supervise.status import all_statuses
from ttbundle.runtime.targets.tenstorrent import caches
from ttbundle.runtime.weights import notes
from ttbundle.runtime.weights.folders import DRAFTER_DIR, MODEL_DIR
from ttbundle.ship.archive.manifest import MANIFEST
from ttbundle.verify.bytecode import is_cached
from ttbundle.verify.check import RECIPE_FOLDERS, SFPI, check
from ttbundle.verify.findings import Findings, content_of

WEIGHTS = (LOCAL_WEIGHTS, MODEL_DIR, DRAFTER_DIR)
_LEFTOVERS = (STAGING, ".venv.new", "__pycache__", MANIFEST)
_REMADE = (".cache", ".hf")
"""Where both have a file in these, the old one is nobody's edit."""


def weights_folders(root: Path) -> list[Path]:
    return [path for path in sorted(root.iterdir()) if path.name.startswith(WEIGHTS) and path.is_dir()]


@contextmanager
def idle(root: Path) -> Iterator[None]:
    """Refuse a bundle that is serving, and keep builds, installs and downloads out of it meanwhile."""
    with ExitStack() as stack:
        stack.enter_context(writer.opened(root))
        if any(status.running for status in all_statuses(root)):
            raise Failure(f"a server is running from {root}", "Stop it first: ./run.sh --stop")
        for lock in (root / ".venv.lock", root / notes.FOLDER / "lock"):
            if lock.exists():
                stack.enter_context(locked(lock, f"Waiting for another process that is changing {root}"))
        stack.enter_context(not_in_use(root / "venv"))
        for folder in weights_folders(root):
            stack.enter_context(not_in_use(folder))
        yield


def replace(old: Path, new: Path) -> list[Path]:
    """Returns where the user's edits were saved. What was `old` ends up at `new`."""
    with idle(old):
        brought = [path.name for path in (*weights_folders(new), new / SFPI) if path.exists()]
        folders = {"venv", *RECIPE_FOLDERS, *brought}
        dropped, edits = _outgoing(old, folders)
        for cache in (new / caches.OWN).glob("*"):
            name = f"{caches.OWN}/{cache.name}"
            # The same tensors, and kernels that were compiled for this user's paths.
            if caches.Cache(old / name).record()["booted"]:
                remove_tree(cache)
            else:
                dropped.add(name)
        edits += _clashes(old, new, "", dropped)
        edits += [name for name, _ in walk(old / WHEELS, f"{WHEELS}/")]  # Perhaps the only copies.
        differing = [
            name
            for name in dict.fromkeys(edits)
            if content_of(old / name) not in (None, content_of(new / name))
        ]
        saved = save_aside(old, differing, old)
        hand_over(old, new)
        _carry(old, new, "", dropped)
        swap_in(new, old)
    return saved


def _outgoing(old: Path, folders: Collection[str]) -> tuple[set[str], list[str]]:
    """What the new folder does not take over, and those files of it that the user made or changed."""
    findings = None
    with suppress(Failure, FileNotFoundError):  # Unpacking again is how a damaged bundle is mended.
        findings = check(old, {}, every_shard=False, run_python=False)
    dropped, edits = {*folders, *_LEFTOVERS}, []
    if findings:
        dropped |= {*findings.recipe, *(each.name for each in findings.of("recipe"))}
        names = (os.path.relpath(each.path, old) for each in findings.problems)
        edits = [name for name in names if name in dropped or name.partition("/")[0] in folders]
    for name in folders:
        if name != SFPI and not (old / name).is_symlink() and not _has_record(findings, name):
            edits += [each for each, _ in walk(old / name, f"{name}/") if not is_cached(each)]
    return dropped, sorted(set(edits))


def _has_record(findings: Findings | None, name: str) -> bool:
    """Without one, any file in that folder may be an edit."""
    if findings is None:
        return False
    if name == "venv":
        return findings.packages is not None
    return name in RECIPE_FOLDERS or findings.root / name in findings.weights


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _clashes(old: Path, new: Path, prefix: str, dropped: Collection[str]) -> Iterator[str]:
    """The user's files that lie where the archive has one of its own."""
    for path in sorted(old.iterdir()):
        name = prefix + path.name
        if name in dropped or name in _REMADE or not os.path.lexists(new / path.name):
            continue
        if not _is_folder(path):
            yield from () if path.is_dir() else [name]
        elif _is_folder(new / path.name):
            yield from _clashes(path, new / path.name, f"{name}/", dropped)
        else:
            yield from (each for each, _ in walk(path, f"{name}/"))


def _carry(old: Path, new: Path, prefix: str, dropped: Collection[str]) -> None:
    for path in old.iterdir():
        name, target = prefix + path.name, new / path.name
        if name in dropped:
            continue
        if _is_folder(path):
            if not os.path.lexists(target):
                target.mkdir()
            if _is_folder(target):
                _carry(path, target, f"{name}/", dropped)
                _copy_access(path, target)
        elif path.is_symlink() and path.is_dir() and _is_folder(target):
            # Nothing is written outside the folder, and these are only caches.
            say(f"Keeping your link {path}, and leaving out what the archive has for it")
            remove_tree(target)
            _link(path, target)
        elif not os.path.lexists(target):
            _link(path, target)


def _link(path: Path, target: Path) -> None:
    try:
        os.link(path, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(path, target, follow_symlinks=False)  # Another user's file, or a disk without links.


def require_no_mounts(folder: Path) -> None:
    """A mount would leave with the old folder, and be emptied with it."""
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split(b" ")[4])
        if (path := Path(os.fsdecode(point))) == folder:
            raise BadUsage(f"{folder} is a mount point, so it cannot be replaced", "Name a folder inside it.")
        if path.is_relative_to(folder):
            raise Failure(
                f"{path} is mounted inside {folder}, and cannot follow it to a new folder",
                "Unmount it first. TTBUNDLE_STATE_DIR keeps the state on another disk.",
            )


def hand_over(old: Path, new: Path) -> None:
    """Root may be unpacking for a service's user, who has to write to the caches that came along."""
    status = old.stat()
    if os.geteuid() == 0 and status.st_uid:
        for path in new.rglob("*"):
            os.lchown(path, status.st_uid, status.st_gid)
    _copy_access(old, new)


def _copy_access(old: Path, new: Path) -> None:
    status = old.stat()
    with suppress(PermissionError):
        os.chown(new, status.st_uid, status.st_gid)
    shutil.copystat(old, new)
