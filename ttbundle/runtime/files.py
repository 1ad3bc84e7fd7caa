"""File operations that leave the old state or the new one, whenever the process dies."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ttbundle.runtime.errors import Failure
from ttbundle.runtime.report import say

_FICLONE = 0x40049409
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_CHUNK = 1 << 20


def digest_of(value: object) -> str:
    """The sha256 of any JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def sha256_file(path: str | Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - called per file; a Path costs more than the read
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def copy_hashed(source: str | Path, target: str | Path, mode: int = 0o666) -> str:
    """Make `target` a new, independent copy (a reflink where the disk can), and return its sha256."""
    digest = hashlib.sha256()
    reader = os.open(source, os.O_RDONLY)
    try:
        writer = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            cloned = _reflink(reader, writer)
            while chunk := os.read(reader, _CHUNK):
                digest.update(chunk)
                while chunk and not cloned:
                    chunk = chunk[os.write(writer, chunk) :]
        finally:
            os.close(writer)
    finally:
        os.close(reader)
    return digest.hexdigest()


def _reflink(reader: int, writer: int) -> bool:
    try:
        fcntl.ioctl(writer, _FICLONE, reader)
    except OSError:
        return False
    return True


def write_atomic(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Replace a file in one step. `mode` passes through the umask, as for any new file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def read_versioned(path: Path, version: int, remedy: str) -> dict[str, Any]:
    """Read one of our JSON files, all of which carry their version under "format"."""
    try:
        data: dict[str, Any] = json.loads(path.read_bytes())
        newer = data["format"] > version
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Failure(f"{path} is damaged", remedy) from None
    if newer:
        raise Failure(
            f"{path} has format {data['format']}, and this ttbundle reads up to {version}",
            "Upgrade ttbundle.",
        )
    return data


def remove_tree(path: Path) -> None:
    """Remove a folder, file or link, if there is one."""
    if path.is_dir() and not path.is_symlink():
        import shutil

        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def swap_in(new: Path, target: Path) -> None:
    """Put the folder `new` at `target` in one step. What was at `target`, if anything, ends up at `new`."""
    import ctypes

    if not os.path.lexists(target):
        new.rename(target)
        return
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    code = ctypes.get_errno()
    if code not in (errno.EINVAL, errno.ENOSYS):
        raise OSError(code, os.strerror(code), str(target))
    # NFS has no exchange. A kill between these renames leaves no `target`, never half of one.
    old = new.with_name(f"{new.name}.old")
    remove_tree(old)
    target.rename(old)
    new.rename(target)
    old.rename(new)


def flush_disk(folder: Path) -> None:
    """Wait until all that was written to this folder's disk would survive a power cut."""
    import ctypes

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        ctypes.CDLL(None).syncfs(descriptor)  # Its error may be about anybody's file.
    finally:
        os.close(descriptor)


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
