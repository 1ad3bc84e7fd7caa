"""Writing an archive, in constant memory. zstd's own threads compress while the next files are read."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import BinaryIO, cast

import zstandard

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.progress import BYTES, Progress
from ttbundle.ship.archive import tar
from ttbundle.ship.archive.manifest import FILE, FOLDER, MANIFEST, WITH_CONTENT, Manifest, Member

_CHUNK = 1 << 20
_LEVEL = 1
"""Weights hardly compress at any level, and this one goes through them at the speed of a disk."""
_MOST_THREADS = 8


class _Hashed:
    """Passes bytes on to a file, and hashes them."""

    def __init__(self, target: BinaryIO) -> None:
        self._target, self.digest = target, hashlib.sha256()

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        return self._target.write(data)


def write_archive(
    manifest: Manifest, sources: Mapping[str, str], checked_at: int, target: BinaryIO
) -> tuple[int, str]:
    """Write an archive, and return its size and sha256. The manifest's hashes are from after `checked_at`."""
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    compressor = zstandard.ZstdCompressor(_LEVEL, write_checksum=True, threads=threads)
    # Not a `with`: after a failure the frame must stay open, so that whoever reads it sees it cut short.
    hashed = _Hashed(target)
    frame = compressor.stream_writer(cast(BinaryIO, hashed), write_size=_CHUNK, closefd=False)
    progress, done, batch = Progress(), 0, bytearray()
    for piece in _pieces(manifest, sources, checked_at):
        if len(piece) < _CHUNK:
            batch += piece
            if len(batch) < _CHUNK:
                continue
            piece = b""
        frame.write(batch)
        frame.write(piece)
        done += len(batch) + len(piece)
        batch.clear()
        progress.count("Packing", done, manifest.size, BYTES)
    progress.erase()
    frame.write(batch)
    frame.flush(zstandard.FLUSH_FRAME)
    target.flush()
    return frame.tell(), hashed.digest.hexdigest()


def _pieces(manifest: Manifest, sources: Mapping[str, str], checked_at: int) -> Iterator[bytes]:
    top, listing = manifest.name, manifest.to_bytes()
    yield tar.header(top, Member(FILE, MANIFEST, len(listing)))
    yield listing
    yield tar.padding(len(listing)) + tar.header(top, Member(FOLDER, ""))
    for member in manifest.members:
        yield tar.header(top, member)
        if member.kind in WITH_CONTENT:
            yield from _content(member, sources[member.path], checked_at)
            yield tar.padding(member.size)
    yield tar.END


def _content(member: Member, source: str, checked_at: int) -> Iterator[bytes]:
    """Write a file's content, and hash it a second time only if something has touched it since the first."""
    file = os.open(source, os.O_RDONLY)
    try:
        before, left = os.fstat(file), member.size
        digest = hashlib.sha256() if before.st_ctime_ns >= checked_at else None
        while left and (chunk := os.read(file, min(left, _CHUNK))):
            left -= len(chunk)
            if digest:
                digest.update(chunk)
            yield chunk
        same = (
            digest.hexdigest() == member.value if digest else os.fstat(file).st_mtime_ns == before.st_mtime_ns
        )
    finally:
        os.close(file)
    if left or not same or before.st_size != member.size:
        raise Failure(f"{source} changed while it was being packed", "Pack again once nothing writes to it.")
