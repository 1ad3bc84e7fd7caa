"""The marker in each prepared folder: which weights it holds, and the digest of every file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import Damaged
from ttbundle.runtime.base.files import json_bytes, read_versioned, stays_inside
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.hub import HubRef

MARKER = ".ttbundle-weights.json"
FORMAT = 1


class Source(NamedTuple):
    """All that decides a prepared folder's content. Every revision is a commit."""

    origin: HubRef | Mapping[str, str]
    """A Hub repo, or the sha256 of each file in the bundle's own `weights/`."""
    config_from: HubRef | None = None

    @property
    def identity(self) -> str:
        origin = str(self.origin) if isinstance(self.origin, HubRef) else dict(self.origin)
        return digest_of([origin, str(self.config_from or "")])

    def __str__(self) -> str:
        return str(self.origin) if isinstance(self.origin, HubRef) else "the bundle's weights/"


@dataclass(frozen=True)
class Entry:
    sha256: str
    size: int
    hub: HubRef | None = None
    """Where the file came from. None: from local weights."""


class Marker(NamedTuple):
    identity: str
    files: Mapping[str, Entry]

    @property
    def digests(self) -> dict[str, str]:
        return {name: entry.sha256 for name, entry in self.files.items()}

    def to_bytes(self) -> bytes:
        files = {name: asdict(self.files[name]) for name in sorted(self.files)}
        return json_bytes({"format": FORMAT, "identity": self.identity, "files": files})


def read_marker(folder: Path) -> Marker | None:
    """None where nothing was prepared. A damaged marker counts as none, as preparing again mends it."""
    try:
        data = read_versioned(folder / MARKER, FORMAT, "")
        files = {
            name: Entry(row["sha256"], row["size"], row["hub"] and HubRef(**row["hub"]))
            for name, row in data["files"].items()
        }
        return Marker(data["identity"], files) if all(map(stays_inside, files)) else None
    except (FileNotFoundError, NotADirectoryError, KeyError, TypeError, AttributeError, Damaged):
        return None
