"""The bytes of an archive around its files' content, in GNU tar's format.

The manifest decides every header. So the reader parses none: it compares each with the one that it expects,
and cannot be shown one thing while `tar` is shown another. `tarfile` takes ten times as long for a header.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ttbundle.ship.archive.manifest import (
    FILE,
    FOLDER,
    LINK,
    PRIVATE,
    PROGRAM,
    SHARED,
    Manifest,
    Member,
    encoded,
)

BLOCK = 512
END = bytes(2 * BLOCK)
CHUNK = 1 << 20
SIZE = slice(124, 135)
"""Where a small member's header has its size, in octal."""

_TYPES = {FOLDER: b"5", FILE: b"0", PROGRAM: b"0", PRIVATE: b"0", LINK: b"2", SHARED: b"1"}
MODES = {FOLDER: 0o755, FILE: 0o644, PROGRAM: 0o755, PRIVATE: 0o600, LINK: 0o777, SHARED: 0o644}
_FIELD = 100
_OWNER = b"0000000\0" * 2
_TIME = b"%011o\0" % 1_577_836_800
"""2020-01-01, so that one folder gives one archive. tar warns of a time of zero."""
_TAIL = b"ustar  \0".ljust(BLOCK - 257, b"\0")
_UNVARYING = sum(b" " * 8 + _TAIL)


class Piece(NamedTuple):
    """At most a CHUNK of a member's content, from `offset` on. It lies from `start` to `end` in its batch."""

    member: Member
    offset: int
    before: bytes
    start: int
    end: int
    after: bytes


def batches(manifest: Manifest) -> Iterator[tuple[list[Piece], int]]:
    """Lay out all the members, and yield them in batches of about a CHUNK, each with its length."""
    pieces, length = [], 0
    for member in manifest.members:
        for offset in range(0, member.size or 1, CHUNK):
            before = b"" if offset else header(manifest.name, member)
            start, count = length + len(before), min(member.size - offset, CHUNK)
            pieces.append(Piece(member, offset, before, start, start + count, after := padding(count)))
            if (length := start + count + len(after)) >= CHUNK:
                yield pieces, length
                pieces, length = [], 0
    yield pieces, length


def header(top: str, member: Member) -> bytes:
    """Write all that comes before a member's content."""
    kind, path, size, value = member
    name = encoded(f"{top}/{path}/" if kind == FOLDER and path else f"{top}/{path}")
    link = encoded(value if kind == LINK else f"{top}/{value}") if kind in (LINK, SHARED) else b""
    return _long(b"K", link) + _long(b"L", name) + _block(name, MODES[kind], size, _TYPES[kind], link)


def padding(size: int) -> bytes:
    """Write the zeros that fill the last block of a content of this size."""
    return bytes(-size % BLOCK)


def _long(kind: bytes, text: bytes) -> bytes:
    if len(text) <= _FIELD:
        return b""
    size = len(text) + 1
    return _block(b"././@LongLink", 0o644, size, kind, b"") + text + b"\0" + padding(size)


def _block(name: bytes, mode: int, size: int, kind: bytes, link: bytes) -> bytes:
    length = b"%011o\0" % size if size < 8**11 else b"\x80" + size.to_bytes(11, "big")
    before = b"%b%07o\0%b%b%b" % (name[:_FIELD].ljust(_FIELD, b"\0"), mode, _OWNER, length, _TIME)
    after = kind + link[:_FIELD].ljust(_FIELD, b"\0")
    checksum = sum(before + after) + _UNVARYING
    return b"%b%06o\0 %b%b" % (before, checksum, after, _TAIL)
