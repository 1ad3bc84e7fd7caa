"""The sha256 of files and values."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

_FICLONE = 0x40049409
_CHUNK = 1 << 20


def digest_of(value: object) -> str:
    """Return the sha256 of any JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def sha256_file(path: str | Path) -> str:
    """Return the sha256 of a file's content."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - called per file; a Path costs more than the read
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def sha256_files(paths: Sequence[str | Path]) -> Iterator[str]:
    """Hash large files in parallel, and yield each one's sha256 in order."""
    if paths:
        from concurrent.futures import ThreadPoolExecutor  # It is slow to import, and a start seldom hashes.

        with ThreadPoolExecutor() as pool:
            yield from pool.map(sha256_file, paths)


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
