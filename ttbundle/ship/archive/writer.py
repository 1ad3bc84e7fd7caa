"""Writing an archive, in constant memory. zstd's own threads compress while the next files are read."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import zstandard

from ttbundle.runtime.base.console import Progress, size
from ttbundle.runtime.base.errors import Failure
from ttbundle.ship.archive import tar
from ttbundle.ship.archive.manifest import FILE, FOLDER, MANIFEST, PROGRAM, Entry, Manifest

_CHUNK = 1 << 20
_LEVEL = 1
"""Weights hardly compress at any level, and this one goes through them at the speed of a disk."""
_MOST_THREADS = 8


def write_archive(manifest: Manifest, sources: Mapping[str, str], checked_at: int, target: BinaryIO) -> int:
    """Returns the archive's size. No hash in `manifest` was taken before `checked_at`, in nanoseconds."""
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    compressor = zstandard.ZstdCompressor(_LEVEL, write_checksum=True, threads=threads)
    # Not a `with`: after a failure the frame must stay open, so that whoever reads it sees it cut short.
    frame = compressor.stream_writer(target, write_size=_CHUNK, closefd=False)
    progress, done, total, batch = Progress(), 0, manifest.size, bytearray()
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
        progress.show(f"Packing: {size(min(done, total))} of {size(total)}")
    frame.write(batch)
    frame.flush(zstandard.FLUSH_FRAME)
    target.flush()
    return frame.tell()


def _pieces(manifest: Manifest, sources: Mapping[str, str], checked_at: int) -> Iterator[bytes]:
    top, listing = manifest.name, manifest.to_bytes()
    yield tar.header(top, Entry(FILE, MANIFEST, len(listing)))
    yield listing
    yield tar.padding(len(listing)) + tar.header(top, Entry(FOLDER, ""))
    for entry in manifest.entries:
        yield tar.header(top, entry)
        if entry.kind in (FILE, PROGRAM):
            yield from _content(entry, sources[entry.path], checked_at)
            yield tar.padding(entry.size)
    yield tar.END


def _content(entry: Entry, source: str, checked_at: int) -> Iterator[bytes]:
    """A file is hashed a second time only if something has touched it since the first."""
    file = os.open(source, os.O_RDONLY)
    try:
        before, left = os.fstat(file), entry.size
        digest = hashlib.sha256() if before.st_ctime_ns >= checked_at else None
        while left and (chunk := os.read(file, min(left, _CHUNK))):
            left -= len(chunk)
            if digest:
                digest.update(chunk)
            yield chunk
        same = (
            digest.hexdigest() == entry.value if digest else os.fstat(file).st_mtime_ns == before.st_mtime_ns
        )
    finally:
        os.close(file)
    if left or not same or before.st_size != entry.size:
        raise Failure(f"{source} changed while it was being packed", "Pack again once nothing writes to it.")
