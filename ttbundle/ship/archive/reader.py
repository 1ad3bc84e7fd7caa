"""Reading an archive as a stream. Only what its manifest declares is written to disk."""

import hashlib
import io
import mmap
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from itertools import cycle
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from ttbundle.runtime.base.console import size
from ttbundle.runtime.base.files import flushing
from ttbundle.runtime.base.hashes import copy_hashed
from ttbundle.runtime.base.progress import BYTES, Progress
from ttbundle.runtime.base.workers import workers
from ttbundle.ship.archive import layout
from ttbundle.ship.archive.layout import FILE, FOLDER, LINK, SHARED, BadArchive, Manifest, Member, encoded

# This module uses bytes and `os` instead of pathlib, for speed: an archive has some 70,000 files.
# ruff: noqa: PTH102, PTH211

_SLOTS, _SLOT_BYTES = 24, 3 * layout.CHUNK
_SHARED_MEMORY = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)
"""Passes batches to the forked writer process, one in each slot. A pipe would be slow."""
_LARGE = 100_000_000
_BROKEN = "the archive is cut short or damaged"
_FOREIGN = ("this is not an archive that `ttbundle pack` wrote", "Name the .tar.zst file as it was packed.")
_SEAL = os.urandom(16)


class _Sealed:
    """Reads the source, followed by a sentinel zstd frame that contains _SEAL.

    zstandard reports no error for a truncated frame, but the sentinel does not decode after one.
    """

    def __init__(self, source: BinaryIO) -> None:
        self._source, self._rest, self._first = source, [zstandard.compress(_SEAL)], b""

    def read(self, count: int) -> bytes:
        data = self._source.read(count)
        self._first += data[: len(zstandard.FRAME_HEADER) - len(self._first)]
        if not self._first or not zstandard.FRAME_HEADER.startswith(self._first):
            raise BadArchive(*_FOREIGN)
        return data or (self._rest.pop() if self._rest else b"")


@contextmanager
def reading(source: BinaryIO) -> Iterator[tuple[Manifest, BinaryIO]]:
    """Read an archive's manifest, and yield it with the stream of all that follows."""
    sealed: Any = _Sealed(source)
    frames: Any = zstandard.ZstdDecompressor().stream_reader(sealed, layout.CHUNK, read_across_frames=True)
    try:
        stream = io.BufferedReader(frames)
        yield _begin(stream), stream
    except zstandard.ZstdError:
        raise BadArchive(_BROKEN) from None


def _read(stream: BinaryIO, count: int) -> bytes:
    if len(data := stream.read(count)) < count:
        raise BadArchive(_BROKEN)
    return data


def _begin(stream: BinaryIO) -> Manifest:
    first = _read(stream, layout.BLOCK)
    try:
        top, length = first.partition(b"/")[0].decode(), int(first[layout.SIZE], 8)
    except ValueError:
        raise BadArchive(*_FOREIGN) from None
    if length < 0 or first != layout.header(top, Member(FILE, layout.MANIFEST, length)):
        raise BadArchive(*_FOREIGN)
    if length > layout.MAX_BYTES:
        raise BadArchive(
            f"the archive's list of files is over {size(layout.MAX_BYTES)}", "Pack it with fewer files."
        )
    manifest = layout.read_manifest(_lines(stream, length))
    expected = layout.padding(length) + layout.header(top, Member(FOLDER, ""))
    if manifest.name != top or _read(stream, len(expected)) != expected:
        raise BadArchive(_BROKEN)
    return manifest


def _lines(stream: BinaryIO, length: int) -> Iterator[bytes]:
    while length:
        if not (line := stream.readline(min(length, layout.MAX_LINE))).endswith(b"\n"):
            raise BadArchive(_BROKEN)
        length -= len(line)
        yield line


def extract(stream: BinaryIO, manifest: Manifest, folder: Path) -> None:
    """Extract into the empty `folder`. If this raises, the caller must discard the folder's contents.

    This process decompresses and verifies while a second one writes. Threads would contend for the GIL.
    """
    root, tasks, done = bytes(folder) + b"/", deque[Future[None]](), 0
    digests: dict[str, Any] = {}
    with (
        workers(1) as writer,
        Progress() as progress,
        flushing(folder) if manifest.size > _LARGE else nullcontext(),
    ):
        for slot, (pieces, length) in zip(cycle(range(_SLOTS)), layout.member_batches(manifest)):
            _check(pieces, data := _read(stream, length), digests)
            if len(tasks) == _SLOTS:
                tasks.popleft().result()
            at = slot * _SLOT_BYTES
            _SHARED_MEMORY[at : at + length] = data
            parts = [(*member, offset, at + start, at + end) for member, offset, _, start, end, _ in pieces]
            tasks.append(writer.submit(_write, parts, root))
            progress.count("Unpacking", done := done + length, manifest.size, BYTES)
        for task in tasks:
            task.result()
    if stream.read(len(layout.END + _SEAL) + 1) != layout.END + _SEAL:
        raise BadArchive("the archive does not end where it declared: it is cut short, or contains more")
    # Create symlinks last, so that no write goes through one, even on a case-insensitive filesystem.
    for member in manifest.members:
        if member.kind == LINK:
            os.symlink(encoded(member.value), root + encoded(member.path))


def _check(pieces: list[layout.Piece], data: bytes, digests: dict[str, Any]) -> None:
    """Refuse a batch that is not as declared. `digests` carries a large file's hash on to the next batch."""
    view = memoryview(data)
    for (kind, path, whole, sha256), offset, before, start, end, after in pieces:
        if not (data.endswith(before, 0, start) and data.startswith(after, end)):
            raise BadArchive(f"the archive does not contain what it declared, at {path!r}")
        digest = digests.pop(path) if offset else hashlib.sha256()
        digest.update(view[start:end])
        if offset + end - start < whole:
            digests[path] = digest
        elif kind in layout.WITH_CONTENT and digest.hexdigest() != sha256:
            raise BadArchive(f"{path!r} in the archive does not have the hash that it declared")


def _write(parts: list[tuple[str, str, int, str, int, int, int]], root: bytes) -> None:
    """Write members, each given with the offset of its piece and that piece's place in the shared memory."""
    view = memoryview(_SHARED_MEMORY)
    for kind, name, _, value, offset, start, end in parts:
        path = root + encoded(name)
        if kind == FOLDER:
            os.mkdir(path)
        elif kind == SHARED:  # Copy, since an edit to a hard-linked shard would change both.
            copy_hashed(os.fsdecode(root + encoded(value)), os.fsdecode(path), layout.MODES[kind])
        elif kind != LINK:
            flags = os.O_APPEND if offset else os.O_CREAT | os.O_EXCL
            file, left = os.open(path, os.O_WRONLY | flags, layout.MODES[kind]), view[start:end]
            try:
                while left:
                    left = left[os.write(file, left) :]
            finally:
                os.close(file)
