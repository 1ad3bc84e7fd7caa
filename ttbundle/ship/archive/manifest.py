"""An archive's first member: the path, size and hash of all that follows.

It is one line of JSON and then one line for each entry, so that a reader can refuse it at the first bad line.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.ownership import SAVED
from ttbundle.runtime.bundle.recipe_files import PENDING
from ttbundle.runtime.supervise.status import RUN

FORMAT = 1
MANIFEST = ".ttbundle-archive.jsonl"
MAX_ENTRIES = 500_000
MAX_BYTES = 128 << 20
MAX_LINE = 16_384
MAX_PATH = 1024
MAX_DEPTH = 64
MAX_NAME = 100 - len(f"/{MANIFEST}")
"""So that the first member needs only one header."""

FOLDER, FILE, PROGRAM, LINK, SHARED = "folder", "file", "program", "link", "shared"

_PART = r"(?!\.\.?(?:/|\Z))[^/\0]{1,255}"
_PATH = re.compile(rf"{_PART}(?:/{_PART}){{0,{MAX_DEPTH - 1}}}")
# Going up after going down could pass through another link, and end up anywhere.
_TARGET = re.compile(rf"((?:\.\.(?:/|\Z))*)(?:(?:\.|{_PART})(?:/|\Z))*")
_NAME = re.compile(rf"\w[\w.+-]{{0,{MAX_NAME - 1}}}", re.ASCII)
_SHA256 = re.compile(r"[0-9a-f]{64}")
# Whoever opens a bundle carries out what PENDING lists.
_RESERVED = (MANIFEST, PENDING, SAVED, RUN)
_WEIGHTS = ("weights/", "model-dir/", "model-dir-")


class Entry(NamedTuple):
    kind: str
    path: str
    size: int = 0
    value: str = ""
    """A file's sha256, where a link points, or the path of the shard that this is a hard link to."""


@dataclass(frozen=True)
class Manifest:
    name: str
    """The top folder."""
    digest: str
    entries: Sequence[Entry]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    def to_bytes(self) -> bytes:
        head = {"format": FORMAT, "name": self.name, "digest": self.digest, "entries": len(self.entries)}
        return "\n".join(map(json.dumps, (head, *self.entries))).encode() + b"\n"


class Refused(Failure):
    def __init__(self, cause: str, hint: str = "Copy the archive again, or have it packed again.") -> None:
        super().__init__(cause, hint)


def read_manifest(lines: Iterable[bytes]) -> Manifest:
    try:
        rows = (json.loads(line.decode()) for line in lines)
        head = next(rows, dict[str, Any]())
        if head["format"] > FORMAT:
            raise Refused(
                f"the archive has format {head['format']}, and this ttbundle reads up to {FORMAT}",
                "Upgrade ttbundle.",
            )
        name, digest, count = head["name"], head["digest"], head["entries"]
        require_few(count)
        if _NAME.fullmatch(name) and re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
            entries = list(checked(Entry(*row) for row in rows))
            if len(entries) == count:
                return Manifest(name, digest, entries)
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise Refused("the archive's list of files is damaged")


def require_few(count: int) -> None:
    if count > MAX_ENTRIES:
        raise Refused(f"an archive holds at most {MAX_ENTRIES:,} entries", "Pack it with fewer files.")


def checked(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Each entry lies in a folder that came before it, so nothing is ever written through a link."""
    kinds = {"": FOLDER}
    for entry in entries:
        require_few(len(kinds))
        if fault := _fault(entry, kinds):
            raise Refused(f"{entry.path!r} {fault}", "An archive holds nothing of the kind.")
        kinds[entry.path] = entry.kind
        yield entry


def _fault(entry: Entry, kinds: dict[str, str]) -> str | None:
    kind, path, size, value = entry
    if not _PATH.fullmatch(path):
        return "leaves the folder, or is too deep"
    if max(len(encoded(path)), len(encoded(str(value)))) > MAX_PATH:
        return f"is longer than {MAX_PATH} bytes"
    if path in kinds or path in _RESERVED:
        return "is a name that is taken"
    if kinds.get(path.rpartition("/")[0]) != FOLDER:
        return "lies behind a link, or in no folder of the archive"
    if kind in (FILE, PROGRAM):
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
    """Only these may be hard links: an edit to one file must not reach another."""
    return path.startswith(_WEIGHTS) and path.endswith(".safetensors")


def encoded(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")
