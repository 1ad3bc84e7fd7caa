"""Locks between processes."""

from __future__ import annotations

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure


def lock_folder(descriptor: int, kind: int) -> bool:
    """False if the lock is taken. Some network disks cannot lock a folder, and must still be usable."""
    try:
        fcntl.flock(descriptor, kind)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextmanager
def locked(path: Path, waiting: str = "", *, shared: bool = False) -> Iterator[None]:
    """Hold a lock file, saying `waiting` if it is taken. The kernel frees it when the process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with path.open("a+") as file:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if waiting:
                say(waiting)
            fcntl.flock(file, kind)
        except OSError as error:
            raise Failure(
                f"cannot lock {path}: {error.strerror}", "Use a local disk, or mount this one with locks."
            ) from None
        yield
