"""Crash-safe file operations: a process that dies midway leaves either the old state or the new one."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from threading import Event, Thread
from typing import Any

from ttbundle.runtime.base.console import size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.tree import walk

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_SYNC_FILE_RANGE_WRITE = 2
_MANY_FILES = 5_000
_FLUSH_SECONDS = 0.5


def temporary_name(path: Path) -> Path:
    """Return an unused name beside `path`, for a temporary file that will be renamed to `path`."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")


def write_atomic(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Replace a file in one step. `mode` passes through the umask, as for any new file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_name(path)
    try:
        with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def make_private(folder: Path) -> None:
    """Make a folder only this user can write to, or raise: its name is guessable and code loads from it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise Failure(
            f"{folder} is not a folder that only you can write to",
            "Remove it, or set TTBUNDLE_RUNTIME_DIR to another place for it.",
        )


def remove_tree(path: Path) -> None:
    """Remove a folder, file or link, if there is one."""
    if path.is_dir() and not path.is_symlink():
        import shutil

        try:
            shutil.rmtree(path)
        except PermissionError:
            for folder, _, _ in os.walk(path):  # Nothing can be removed from a read-only folder.
                Path(folder).chmod(0o700)
            shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@cache
def _libc() -> Any:
    import ctypes  # ctypes is slow to import, and a start does not need it here.

    libc = ctypes.CDLL(None)
    libc.sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return libc


def swap_in(new: Path, target: Path) -> None:
    """Put the folder `new` at `target` in one step. What was at `target`, if anything, ends up at `new`."""
    import ctypes

    if not os.path.lexists(target):
        new.rename(target)
        return
    if (
        ctypes.CDLL(None, use_errno=True).renameat2(
            _AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE
        )
        == 0
    ):
        return
    code = ctypes.get_errno()
    if code not in (errno.EINVAL, errno.ENOSYS):
        raise OSError(code, os.strerror(code), str(target))
    # NFS has no RENAME_EXCHANGE. A kill between these renames leaves no `target`, never half of one.
    old = new.with_name(f"{new.name}.old")
    remove_tree(old)
    target.rename(old)
    new.rename(target)
    old.rename(new)


def undo_half_swap(new: Path, target: Path) -> None:
    """Recover from a kill between the fallback renames of `swap_in`, restoring `target` if it is missing."""
    old = new.with_name(f"{new.name}.old")
    if old.exists() and not os.path.lexists(target):
        old.rename(target)
    remove_tree(old)


def start_flush(descriptor: int) -> None:
    """Have the kernel begin to write an open file to the disk, and do not wait for it."""
    _libc().sync_file_range(descriptor, 0, 0, _SYNC_FILE_RANGE_WRITE)


def flush(paths: Sequence[str | Path]) -> None:
    """Fsync these files and folders, without waiting for the other writes to their disk."""
    # Starting all the writes before the first fsync lets the journal commit once, not once per file.
    for step in (start_flush, os.fsync):
        for path in paths:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                step(descriptor)
            except OSError as error:
                if error.errno != errno.EINVAL:  # Some network disks cannot flush a folder.
                    raise
            finally:
                os.close(descriptor)


def flush_tree(folder: Path) -> None:
    """Fsync every file below a folder. With thousands of files, sync the whole disk, which is quicker."""
    regular = (entry.path for _, entry in walk(folder) if entry.is_file(follow_symlinks=False))
    if len(files := list(islice(regular, _MANY_FILES))) == _MANY_FILES:
        flush_disk(folder)
    else:
        flush([*files, *{file.rpartition("/")[0] for file in files}])


def flush_disk(folder: Path) -> None:
    """Wait until all that was written to this folder's disk would survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _libc().syncfs(descriptor)  # An error is ignored, as it may concern another program's file.
    finally:
        os.close(descriptor)


@contextmanager
def flushing(folder: Path) -> Iterator[None]:
    """Sync a folder's disk in the background during the block, so that the final flush is short."""
    ended = Event()

    def keep_flushing() -> None:
        with suppress(OSError):
            while not ended.wait(_FLUSH_SECONDS):
                flush_disk(folder)

    Thread(target=keep_flushing, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def stays_inside(name: str) -> bool:
    """Tell whether a file name that someone else chose is safe to join to a folder."""
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def free_space(path: Path) -> int:
    """Return how many bytes are free on the disk where `path` is, or would be."""
    disk = os.statvfs(next(each for each in (path, *path.absolute().parents) if each.exists()))
    return disk.f_bavail * disk.f_frsize


def require_space(path: Path, needed: int, what: str, hint: str) -> None:
    """Refuse work that would fill the disk. `what` names the thing that needs the space."""
    if needed > (free := free_space(path)):
        raise Failure(f"{what} would take {size(needed)}, and the disk of {path} has {size(free)} free", hint)
