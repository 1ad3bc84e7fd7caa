"""The format of an archive: a GNU tar whose first member, the manifest, declares all the other members.

The manifest has one JSON line for each member, so a reader can refuse it at the first bad line. It determines
every tar header, so the reader compares each header with the expected bytes instead of parsing it. An archive
therefore cannot look different to us and to `tar`. `tarfile` would also take ten times as long per header.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.ownership import SAVED
from ttbundle.runtime.bundle.recipe_files import PENDING, STAGING
from ttbundle.runtime.supervise.status import RUN

FORMAT = 2
"""Format 2 adds PRIVATE members. An archive with none is written as format 1."""
MANIFEST = ".ttbundle-archive.jsonl"
MAX_ENTRIES = 500_000
MAX_BYTES = 128 << 20
MAX_LINE = 16_384
MAX_PATH = 1024
MAX_DEPTH = 64
MAX_NAME = 100 - len(f"/{MANIFEST}")
"""The longest bundle name. With a longer one, the manifest would need a second, long-name header."""
BLOCK = 512
END = bytes(2 * BLOCK)
CHUNK = 1 << 20
SIZE = slice(124, 135)
"""The position of the octal size field in a tar header."""

FOLDER, FILE, PROGRAM, PRIVATE, LINK, SHARED = "folder", "file", "program", "private", "link", "shared"
WITH_CONTENT = (FILE, PROGRAM, PRIVATE)
_TYPES = {FOLDER: b"5", **dict.fromkeys(WITH_CONTENT, b"0"), LINK: b"2", SHARED: b"1"}
MODES = {FOLDER: 0o755, FILE: 0o644, PROGRAM: 0o755, PRIVATE: 0o600, LINK: 0o777, SHARED: 0o644}
_FIELD = 100
_OWNER = b"0000000\0" * 2
_TIME = b"%011o\0" % 1_577_836_800
"""Every member's mtime is 2020-01-01, so that archives are reproducible. tar warns of an mtime of zero."""
_TAIL = b"ustar  \0".ljust(BLOCK - 257, b"\0")
_UNVARYING = sum(b" " * 8 + _TAIL)

_PART = r"(?!\.\.?(?:/|\Z))[^/\0]{1,255}"
_PATH = re.compile(rf"{_PART}(?:/{_PART}){{0,{MAX_DEPTH - 1}}}")
# A symlink's target may have ".." only at its start: after another symlink, ".." could lead anywhere.
_TARGET = re.compile(rf"((?:\.\.(?:/|\Z))*)(?:(?:\.|{_PART})(?:/|\Z))*")
_NAME = re.compile(rf"\w[\w.+-]{{0,{MAX_NAME - 1}}}", re.ASCII)
_SHA256 = re.compile(r"[0-9a-f]{64}")
# An archive may not contain these. For one, the next process to open the bundle would apply PENDING.
_RESERVED = (MANIFEST, PENDING, STAGING, SAVED, RUN)
_WEIGHTS = ("weights/", "model-dir/", "model-dir-")


class Member(NamedTuple):
    """One folder, file or link of an archive."""

    kind: str
    path: str
    size: int = 0
    value: str = ""
    """A file's sha256, where a link points, or the path of the shard whose content this shares."""


@dataclass(frozen=True)
class Manifest:
    """All that an archive declares."""

    name: str
    """The top folder."""
    digest: str
    members: Sequence[Member]

    @cached_property
    def digests(self) -> dict[str, str]:
        """The sha256 of each file, by its path."""
        found: dict[str, str] = {}
        for kind, path, _size, value in self.members:
            if kind in (*WITH_CONTENT, SHARED):
                found[path] = found[value] if kind == SHARED else value
        return found

    @cached_property
    def size(self) -> int:
        """How many bytes the files take once they are unpacked."""
        sizes = {member.path: member.size for member in self.members}
        return sum(sizes[member.value] if member.kind == SHARED else member.size for member in self.members)

    @property
    def is_private(self) -> bool:
        """Whether it contains a file that only its owner may read."""
        return any(member.kind == PRIVATE for member in self.members)

    def to_bytes(self) -> bytes:
        """Return the start of the archive: this manifest as a tar member, and the top folder's header."""
        version = FORMAT if self.is_private else 1
        head = {"format": version, "name": self.name, "digest": self.digest, "entries": len(self.members)}
        text = "\n".join(map(json.dumps, (head, *self.members))).encode() + b"\n"
        first, top = Member(FILE, MANIFEST, len(text)), Member(FOLDER, "")
        return header(self.name, first) + text + padding(len(text)) + header(self.name, top)


class BadArchive(Failure):
    """An archive is damaged, or contains something unsafe."""

    def __init__(self, cause: str, hint: str = "Copy the archive again, or have it packed again.") -> None:
        super().__init__(cause, hint)


def read_manifest(lines: Iterable[bytes]) -> Manifest:
    """Parse a manifest line by line, and refuse it at the first that is wrong."""
    try:
        rows = (json.loads(line.decode()) for line in lines)
        head = next(rows, dict[str, Any]())
        if head["format"] > FORMAT:
            raise BadArchive(
                f"the archive has format {head['format']}, and this ttbundle reads up to {FORMAT}",
                "Upgrade ttbundle.",
            )
        name, digest, count = head["name"], head["digest"], head["entries"]
        _require_few(count)
        if _NAME.fullmatch(name) and re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
            entries = list(safe_members(Member(*row) for row in rows))
            if len(entries) == count:
                return Manifest(name, digest, entries)
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise BadArchive("the archive's list of files is damaged")


def _require_few(count: int) -> None:
    if count > MAX_ENTRIES:
        raise BadArchive(f"an archive contains at most {MAX_ENTRIES:,} entries", "Pack it with fewer files.")


def safe_members(entries: Iterable[Member]) -> Iterator[Member]:
    """Yield each member, or refuse an unsafe one. Its parent must be an earlier folder, never a symlink."""
    kinds = {"": FOLDER}
    for member in entries:
        _require_few(len(kinds))
        if fault := _fault(member, kinds):
            raise BadArchive(f"{member.path!r} {fault}", "Have the bundle packed again without it.")
        kinds[member.path] = member.kind
        yield member


def _fault(member: Member, kinds: dict[str, str]) -> str | None:
    kind, path, size, value = member
    if not _PATH.fullmatch(path):
        return "leaves the folder, or is too deep"
    if max(len(encoded(path)), len(encoded(str(value)))) > MAX_PATH:
        return f"is longer than {MAX_PATH} bytes"
    if path in kinds or path in _RESERVED:
        return "is a name that is taken"
    if kinds.get(path.rpartition("/")[0]) != FOLDER:
        return "lies behind a link, or in no folder of the archive"
    if kind in WITH_CONTENT:
        return (
            None if type(size) is int and 0 <= size < 1 << 60 and _SHA256.fullmatch(value) else "is damaged"
        )
    if type(size) is not int or size:
        return "is damaged"
    if kind == LINK:
        match = _TARGET.fullmatch(value)
        inside = value and match and match[1].count("..") <= path.count("/")
        return None if inside else f"is a link to {value!r}, which may leave the folder"
    if kind == SHARED:
        shards = is_shared_shard(path) and is_shared_shard(str(value))
        return (
            None if shards and kinds.get(value) == FILE else "is a hard link to something other than a shard"
        )
    return None if kind == FOLDER and value == "" else "is neither a file, a folder nor a link"


def is_shared_shard(path: str) -> bool:
    """Tell whether a file is a shard, which an archive can store once for several folders of weights."""
    return path.startswith(_WEIGHTS) and path.endswith(".safetensors")


def encoded(path: str) -> bytes:
    """Encode a path as UTF-8, whatever the locale."""
    return path.encode("utf-8", "surrogateescape")


class Piece(NamedTuple):
    """Up to a CHUNK of a member's content, from `offset` on. `start` and `end` locate it in its batch."""

    member: Member
    offset: int
    before: bytes
    start: int
    end: int
    after: bytes


def member_batches(manifest: Manifest) -> Iterator[tuple[list[Piece], int]]:
    """Split the members' tar stream into batches of about a CHUNK, and yield each with its length."""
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
    """Return a member's tar header, preceded by any long-name headers that it needs."""
    kind, path, size, value = member
    name = encoded(f"{top}/{path}/" if kind == FOLDER and path else f"{top}/{path}")
    link = encoded(value if kind == LINK else f"{top}/{value}") if kind in (LINK, SHARED) else b""
    return _long(b"K", link) + _long(b"L", name) + _block(name, MODES[kind], size, _TYPES[kind], link)


def padding(size: int) -> bytes:
    """Return the zeros that pad content of this size to a whole block."""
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
