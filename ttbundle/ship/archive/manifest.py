"""An archive's first member: the path, size and hash of all that follows.

It is one line of JSON and then one line for each member, so a reader can refuse it at the first bad line.
"""

from __future__ import annotations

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
"""So that the first member needs only one header."""

FOLDER, FILE, PROGRAM, PRIVATE, LINK, SHARED = "folder", "file", "program", "private", "link", "shared"
WITH_CONTENT = (FILE, PROGRAM, PRIVATE)

_PART = r"(?!\.\.?(?:/|\Z))[^/\0]{1,255}"
_PATH = re.compile(rf"{_PART}(?:/{_PART}){{0,{MAX_DEPTH - 1}}}")
# Going up after going down could pass through another link, and end up anywhere.
_TARGET = re.compile(rf"((?:\.\.(?:/|\Z))*)(?:(?:\.|{_PART})(?:/|\Z))*")
_NAME = re.compile(rf"\w[\w.+-]{{0,{MAX_NAME - 1}}}", re.ASCII)
_SHA256 = re.compile(r"[0-9a-f]{64}")
# Whoever opens a bundle carries out what PENDING lists.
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
        """Whether it holds a file that only its owner may read."""
        return any(member.kind == PRIVATE for member in self.members)

    def to_bytes(self) -> bytes:
        """Write the archive's first member."""
        version = FORMAT if self.is_private else 1
        head = {"format": version, "name": self.name, "digest": self.digest, "entries": len(self.members)}
        return "\n".join(map(json.dumps, (head, *self.members))).encode() + b"\n"


class Refused(Failure):
    """An archive is damaged, or holds what none may."""

    def __init__(self, cause: str, hint: str = "Copy the archive again, or have it packed again.") -> None:
        super().__init__(cause, hint)


def read_manifest(lines: Iterable[bytes]) -> Manifest:
    """Parse a manifest line by line, and refuse it at the first that is wrong."""
    try:
        rows = (json.loads(line.decode()) for line in lines)
        head = next(rows, dict[str, Any]())
        if head["format"] > FORMAT:
            raise Refused(
                f"the archive has format {head['format']}, and this ttbundle reads up to {FORMAT}",
                "Upgrade ttbundle.",
            )
        name, digest, count = head["name"], head["digest"], head["entries"]
        _require_few(count)
        if _NAME.fullmatch(name) and re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
            entries = list(checked(Member(*row) for row in rows))
            if len(entries) == count:
                return Manifest(name, digest, entries)
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise Refused("the archive's list of files is damaged")


def _require_few(count: int) -> None:
    if count > MAX_ENTRIES:
        raise Refused(f"an archive holds at most {MAX_ENTRIES:,} entries", "Pack it with fewer files.")


def checked(entries: Iterable[Member]) -> Iterator[Member]:
    """Yield each member, or refuse an unsafe one. Its folder must come first, so none is behind a link."""
    kinds = {"": FOLDER}
    for member in entries:
        _require_few(len(kinds))
        if fault := _fault(member, kinds):
            raise Refused(f"{member.path!r} {fault}", "An archive holds nothing of the kind.")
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
    """Whether a file is a shard, which an archive stores once however many folders of weights have it."""
    return path.startswith(_WEIGHTS) and path.endswith(".safetensors")


def encoded(path: str) -> bytes:
    """Give a path's bytes, whatever the locale."""
    return path.encode("utf-8", "surrogateescape")
