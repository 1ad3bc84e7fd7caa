"""Reading an archive as it streams by. Nothing is written but what its manifest declares."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from queue import Empty, Queue
from typing import BinaryIO

import zstandard

from ttbundle.runtime.base.console import size
from ttbundle.runtime.base.hashes import copy_hashed
from ttbundle.runtime.base.progress import BYTES, Progress
from ttbundle.ship.archive import tar
from ttbundle.ship.archive.manifest import (
    FILE,
    FOLDER,
    LINK,
    MANIFEST,
    MAX_BYTES,
    MAX_LINE,
    SHARED,
    Manifest,
    Member,
    Refused,
    encoded,
    read_manifest,
)

# Bytes and `os` throughout: this runs for each of 70,000 files.
# ruff: noqa: PTH102, PTH211

_CHUNK = 2 << 20
_AHEAD = 8
_MAGIC = b"\x28\xb5\x2f\xfd"
_BROKEN = "the archive is cut short or damaged"
_FOREIGN = ("this is not an archive that `ttbundle pack` wrote", "Name the .tar.zst file as it was packed.")


class _Sealed:
    """The source, then a frame of our own. zstandard is silent about a frame that is cut short, but what
    follows such a frame does not decode."""

    def __init__(self, source: BinaryIO, seal: bytes) -> None:
        self._source, self._rest, self._first = source, [zstandard.compress(seal)], b""

    def read(self, count: int) -> bytes:
        data = self._source.read(count)
        self._first += data[: len(_MAGIC) - len(self._first)]
        if not self._first or not _MAGIC.startswith(self._first):
            raise Refused(*_FOREIGN)
        return data or (self._rest.pop() if self._rest else b"")


class Stream:
    """An archive's bytes. A thread decompresses the next ones while the last are hashed and written."""

    def __init__(self, source: BinaryIO) -> None:
        self._seal = os.urandom(16)
        self._chunks: Queue[bytes | Exception] = Queue(_AHEAD)
        self._left = memoryview(b"")
        self._closed = self._ended = False
        # A daemon, since it may be waiting on a pipe whose writer never finishes.
        threading.Thread(target=self._decompress, args=[_Sealed(source, self._seal)], daemon=True).start()

    def _decompress(self, source: BinaryIO) -> None:
        try:
            frames = zstandard.ZstdDecompressor().stream_reader(source, _CHUNK, read_across_frames=True)
            while not self._closed:
                self._chunks.put(chunk := frames.read(_CHUNK))
                if not chunk:
                    return
        except Exception as error:
            self._chunks.put(Refused(_BROKEN) if isinstance(error, zstandard.ZstdError) else error)

    @property
    def buffered(self) -> int:
        return len(self._left)

    def _refill(self) -> bool:
        if not self._left and not self._ended:
            if isinstance(chunk := self._chunks.get(), Exception):
                raise chunk
            self._left, self._ended = memoryview(chunk), not chunk
        return bool(self._left)

    def pieces(self, count: int) -> Iterator[memoryview]:
        """Yield exactly this many bytes, without copying them."""
        while count:
            if not self._left and not self._refill():
                raise Refused(_BROKEN)
            piece, self._left = self._left[:count], self._left[count:]
            count -= len(piece)
            yield piece

    def read(self, count: int) -> bytes:
        return b"".join(self.pieces(count))

    def finish(self) -> None:
        """Refuse an archive that does not end here."""
        ending = tar.END + self._seal
        if self.read(len(ending)) != ending or self._refill():
            raise Refused("the archive does not end where it declared: it is cut short, or holds more")

    def close(self) -> None:
        self._closed = True
        with suppress(Empty):
            self._chunks.get_nowait()  # Room for the thread's last chunk.


def begin(stream: Stream) -> Manifest:
    """Read an archive up to the end of its manifest."""
    first = stream.read(tar.BLOCK)
    try:
        top, _, name = first[:100].rstrip(b"\0").decode().partition("/")
        length = tar.size_in(first)
    except ValueError:
        raise Refused(*_FOREIGN) from None
    if name != MANIFEST or length < 0 or first != tar.header(top, Member(FILE, MANIFEST, length)):
        raise Refused(*_FOREIGN)
    if length > MAX_BYTES:
        raise Refused(f"the archive's list of files is over {size(MAX_BYTES)}", "Pack it with fewer files.")
    manifest = read_manifest(_lines(stream, length))
    expected = tar.padding(length) + tar.header(top, Member(FOLDER, ""))
    if manifest.name != top or stream.read(len(expected)) != expected:
        raise Refused(_BROKEN)
    return manifest


def _lines(stream: Stream, length: int) -> Iterator[bytes]:
    rest = b""
    for piece in stream.pieces(length):
        *lines, rest = (rest + piece).split(b"\n")
        if max(map(len, (rest, *lines))) > MAX_LINE:
            raise ValueError
        yield from lines
    if rest:
        raise ValueError


def extract(stream: Stream, manifest: Manifest, folder: Path) -> None:
    """Fill the empty `folder`. If this raises, what is in it is to be thrown away."""
    root, pending = bytes(folder) + b"/", b""
    progress, done = Progress(), 0
    for member in manifest.members:
        expected = pending + tar.header(manifest.name, member)
        if stream.read(len(expected)) != expected:
            raise Refused(f"the archive does not hold what it declared, at {member.path!r}")
        path, pending = root + encoded(member.path), tar.padding(member.size)
        if member.kind == FOLDER:
            os.mkdir(path)
        elif member.kind == SHARED:  # Not a hard link, or an edit to one would reach the other.
            copy_hashed(os.fsdecode(root + encoded(member.value)), os.fsdecode(path), tar.MODES[SHARED])
        elif member.kind != LINK:
            digest = hashlib.sha256()
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, tar.MODES[member.kind])
            try:
                for piece in stream.pieces(member.size):
                    digest.update(piece)
                    done += len(piece)
                    if not stream.buffered:
                        progress.count("Unpacking", done, manifest.size, BYTES)
                    while piece:
                        piece = piece[os.write(file, piece) :]
            finally:
                os.close(file)
            if digest.hexdigest() != member.value:
                raise Refused(f"{member.path!r} in the archive does not have the hash that it declared")
    progress.erase()
    if stream.read(len(pending)) != pending:
        raise Refused(_BROKEN)
    stream.finish()
    # Last, so that nothing passes through one even on a disk that takes two spellings for one name.
    for member in manifest.members:
        if member.kind == LINK:
            os.symlink(encoded(member.value), root + encoded(member.path))
