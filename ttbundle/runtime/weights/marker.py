"""The records of weights: each folder's marker, and memos in the state, such as cached hashes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.files import stays_inside
from ttbundle.runtime.base.hashes import digest_of, sha256_file, sha256_files
from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.progress import track
from ttbundle.runtime.base.records import read_memo, read_optional, write_record
from ttbundle.runtime.base.tables import Table
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.weights.selection import is_essential, is_unneeded

MARKER = ".ttbundle-weights.json"
MEMOS = ".hf/ttbundle"
FORMAT = 2
_MEMO_FORMAT = 1
_SMALL = 32 << 20
"""A file up to this size is hashed at once, with no message, if its cached hash is stale."""


@dataclass(frozen=True)
class MarkedFile:
    """One file of a folder. `hub` is where it came from, or None for local weights."""

    sha256: str
    size: int
    hub: HubRef | None = None


@dataclass(frozen=True)
class Marker:
    """Which weights a folder contains, and the digest of each of its files."""

    identity: str
    files: Mapping[str, MarkedFile]
    confirmed: bool = True
    """Whether the Hub's listing has shown that these are the commit's files, and that none is missing."""
    by_content: bool = False
    """The tensor cache is keyed on these files' digests, and not on their source."""
    accepted: Mapping[str, str] = field(default_factory=dict)
    """The sha256 of each changed file that the user has agreed to serve."""

    @property
    def digests(self) -> dict[str, str]:
        """Return the sha256 of each file, as it was laid out."""
        return {name: entry.sha256 for name, entry in self.files.items()}

    @property
    def from_cache_alone(self) -> bool:
        """Tell whether these files came from a Hub cache, and nothing shows that they are the commit's."""
        return self.by_content and not self.confirmed

    def write(self, folder: Path) -> None:
        """Store this as the folder's marker."""
        version = FORMAT if self.by_content else 1  # The first release would ignore `by_content`.
        write_record(folder / MARKER, version, **asdict(self))


def read_marker(folder: Path) -> Marker | None:
    """Read a folder's marker. A damaged one counts as none, as preparing again fixes it."""
    return read_optional(folder / MARKER, FORMAT, _marker)


def _marker(data: Table) -> Marker | None:
    files = {
        name: MarkedFile(row["sha256"], row["size"], row["hub"] and HubRef(**row["hub"]))
        for name, row in data["files"].items()
    }
    if not all(map(stays_inside, files)):
        return None
    # A marker without this key is from the first release, which took only some of a commit's files.
    confirmed = data.get("confirmed", not any(entry.hub for entry in files.values()))
    by_content, accepted = data.get("by_content", False), {**data.get("accepted", {})}
    return Marker(data["identity"], files, confirmed, by_content, accepted)


def read_weights_memo(base: Path, name: str) -> dict[str, Any]:
    """Read a memo. A missing or damaged one is empty, as all that it had can be found out again."""
    return read_memo(base / MEMOS / f"{name}.json", _MEMO_FORMAT, lambda memo: dict(memo["rows"])) or {}


def write_weights_memo(base: Path, name: str, rows: dict[str, Any]) -> None:
    """Replace a memo."""
    write_record(base / MEMOS / f"{name}.json", _MEMO_FORMAT, rows=rows)


def weights_lock(state: Path) -> AbstractContextManager[object]:
    """Take the lock that guards every change to a state's weights."""
    return locked(state / MEMOS / "lock", "Waiting for another process that is preparing these weights")


def files_in(folder: Path) -> list[str]:
    """List every file below `folder` but the marker, by its relative path."""
    return [name for name, _ in walk(folder) if name != MARKER]


def hash_files(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """Hash these files of a folder in parallel, and show the progress."""
    hashes = sha256_files([folder / name for name in names])
    return dict(zip(names, track("Checking the weights", hashes, len(names), "files"), strict=True))


class Digests:
    """A cache of files' sha256, stored in a memo. An entry is valid while its size, mtime and ctime match."""

    def __init__(self, base: Path, memo: str, folder: Path, names: Iterable[str]) -> None:
        self._base, self._memo, self._folder = base, memo, folder
        stats = {name: (folder / name).stat() for name in names if (folder / name).is_file()}
        # ctime is needed: fine-tunes have shards of equal size, and archives can give them equal mtimes.
        self.present = {name: [at.st_size, at.st_mtime_ns, at.st_ctime_ns] for name, at in stats.items()}
        rows = read_weights_memo(base, memo)
        self.known = {name: row[-1] for name, row in rows.items() if row[:-1] == self.present.get(name)}
        self._stored = dict(self.known)

    @classmethod
    def of(cls, state: Path, folder: Path, marker: Marker) -> Digests:
        """Open the cache for the marker's files, and for any added files that serving would read."""
        added = (name for name in files_in(folder) if name not in marker.files)
        read = (name for name in added if is_essential(name) or name.endswith(".py"))
        names = {*marker.files, *(name for name in read if not is_unneeded(name))}
        return cls(state, f"{folder.name}-{marker.identity[:12]}", folder, sorted(names))

    @classmethod
    def of_original(cls, root: Path, folder: Path, names: Iterable[str]) -> Digests:
        """Open the cache for a model outside the bundle `root`. The memo does not reveal its path."""
        return cls(root, f"original-{digest_of(str(folder.resolve()))[:12]}", folder, names)

    def hash_small(self) -> dict[str, str]:
        """Return the digests that are quick to get, which leaves out large files that were touched."""
        for name, (length, *_) in self.present.items():
            if name not in self.known and length <= _SMALL:
                self.known[name] = sha256_file(self._folder / name)
        return self.known

    def hash_all(self) -> dict[str, str]:
        """Return every file's digest."""
        if stale := sorted(self.present.keys() - self.hash_small().keys()):
            total = size(sum(self.present[name][0] for name in stale))
            say(f"Checking {total} in {self._folder} that was copied or touched since it was last checked")
            self.known |= hash_files(self._folder, stale)
        return self.known

    def remember(self, checked: Mapping[str, str] | None = None) -> dict[str, str]:
        """Store and return every file's digest. `checked` has those that the caller has just computed."""
        self.known |= {name: sha256 for name, sha256 in (checked or {}).items() if name in self.present}
        if self.hash_all() != self._stored:
            rows = {name: [*status, self.known[name]] for name, status in self.present.items()}
            write_weights_memo(self._base, self._memo, rows)
        return self.known
