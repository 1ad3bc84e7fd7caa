"""Locks between processes, on a lock file or on a folder. The kernel frees a lock when its holder dies."""

import fcntl
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure

_RANGE = struct.Struct("hhqqi4x")
"""The kernel's `struct flock`: kind, whence, start, length and pid."""


def try_lock(descriptor: int, *, shared: bool = False, wait: bool = False) -> bool:
    """Lock an open file or folder, and return False if another process has it."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except OSError as error:
        # Some network disks can lock files but not folders, and they must still be usable.
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise Failure(
                f"cannot lock {Path(f'/proc/self/fd/{descriptor}').resolve()}: {error.strerror}",
                "Use a local disk, or mount this one with locks.",
            ) from None
    return True


@contextmanager
def locked(
    path: Path, busy: str | Failure = "", *, shared: bool = False, folder: bool = False
) -> Iterator[int]:
    """Hold the lock on a file or a `folder`, which is made if need be, and yield its descriptor.

    If another process has the lock, raise `busy` if it is a Failure, or else say it and wait.
    """
    while True:
        (path if folder else path.parent).mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY if folder else os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if not try_lock(descriptor, shared=shared):
                if isinstance(busy, Failure):
                    raise busy
                if busy:
                    say(busy)
                try_lock(descriptor, shared=shared, wait=True)
            # The last holder may have removed the path, or put another in its place.
            if path.exists() and os.path.samestat(os.fstat(descriptor), path.stat()):
                yield descriptor
                return
        finally:
            os.close(descriptor)


def is_locked(path: Path, *, shared: bool = False) -> bool:
    """Tell whether an attempt to take this kind of lock on an existing path would have to wait."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return not try_lock(descriptor, shared=shared)
    finally:
        os.close(descriptor)


def mark(path: Path, number: int = 0) -> int:
    """Put a numbered mark on a file or folder, and return a descriptor. Closing that removes the mark.

    A mark is a read lock on byte `number`. It blocks nobody, and needs no write permission to set or test.
    """
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # A disk with no locks must still be usable.
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _RANGE.pack(fcntl.F_RDLCK, os.SEEK_SET, number, 1, 0))
    return descriptor


def mark_on(path: Path) -> int | None:
    """Return the number of a mark that is on a path, or None if it has none."""
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _RANGE.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        kind, _, number, _, _ = _RANGE.unpack(answer)
        return None if kind == fcntl.F_UNLCK else int(number)
    return None


def keep_in_use(folder: Path) -> list[int]:
    """Protect a folder from `not_in_use` and systemd-tmpfiles until the returned descriptors are closed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try_lock(descriptor, shared=True, wait=True)
    return [descriptor, *map(mark, _records_in(folder))]


def is_in_use(folder: Path) -> bool:
    """Tell whether a server on any host uses a folder or keeps it for a rollback. Writers do not count."""
    return _is_marked(folder) or (
        folder.is_dir() and is_locked(folder) and not is_locked(folder, shared=True)
    )


def not_in_use(folder: Path) -> AbstractContextManager[object]:
    """Lock a folder against this host's servers for the block, or raise if any server is using it."""
    if _is_marked(folder):
        raise in_use(folder)
    return locked(folder, in_use(folder), folder=True) if folder.is_dir() else nullcontext()


def _records_in(folder: Path) -> list[Path]:
    """List the record files that carry a folder's marks. Over NFS, other hosts see only locks on files."""
    return [*folder.glob(".ttbundle*.json"), *folder.glob(".ttbundle/*.json")]


def _is_marked(folder: Path) -> bool:
    return any(mark_on(record) is not None for record in _records_in(folder))


def in_use(folder: Path) -> Failure:
    """Return the refusal to change a folder that a server is using."""
    return Failure(f"a server is running from {folder}", "Stop it first: ./run.sh --stop")
