"""How a prepared folder differs from its marker. A file is hashed again only once it was touched."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.hashes import digest_of, sha256_file
from ttbundle.runtime.weights.marker import MARKER, Marker
from ttbundle.runtime.weights.notes import read_note, write_note
from ttbundle.runtime.weights.selection import INDEX, is_shard, settings

_QUICK = 32 << 20
"""Files up to this size are hashed without ado."""


class Survey(NamedTuple):
    edits: Mapping[str, str]
    """The sha256 of each changed or added file."""
    missing: tuple[str, ...]
    unread: tuple[str, ...]
    """Large files that were touched or copied since they were last hashed."""


def files_in(folder: Path) -> list[str]:
    """Every file below `folder` but the marker, by its relative path."""
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return sorted(name for path in paths if (name := path.removeprefix(f"{folder}/")) != MARKER)


def _note(folder: Path, marker: Marker) -> str:
    return f"{folder.name}-{marker.identity[:12]}"


def _signature(path: Path) -> list[int]:
    # Fine-tunes of one base have shards of equal size, and archives level mtimes. No copy keeps a ctime.
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _present(folder: Path, marker: Marker) -> dict[str, list[int]]:
    """The files that can change what is served. An editor's backup must not cost a tensor cache."""
    names = files_in(folder)
    shards = (name for name in names if is_shard(name) and not name.startswith("."))
    relevant = {*marker.files, *settings(names), *shards, INDEX}
    return {name: _signature(folder / name) for name in relevant if (folder / name).is_file()}


def _known(state: Path, folder: Path, marker: Marker, present: Mapping[str, list[int]]) -> dict[str, str]:
    rows = read_note(state, _note(folder, marker))
    return {name: row[-1] for name, row in rows.items() if row[:-1] == present.get(name)}


def survey(state: Path, folder: Path, marker: Marker) -> Survey:
    """Quick, and writes nothing."""
    present = _present(folder, marker)
    digests = _known(state, folder, marker, present)
    for name, (length, *_) in present.items():
        if name not in digests and length <= _QUICK:
            digests[name] = sha256_file(folder / name)
    pristine = marker.digests
    return Survey(
        edits={name: sha256 for name, sha256 in digests.items() if pristine.get(name) != sha256},
        missing=tuple(sorted(pristine.keys() - present.keys())),
        unread=tuple(sorted(present.keys() - digests.keys())),
    )


def settle(
    state: Path, folder: Path, marker: Marker, checked: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The sha256 of each file, remembered for `survey`. `checked` are those the caller has just hashed."""
    present = _present(folder, marker)
    known = _known(state, folder, marker, present)
    digests = known | dict(checked or {})
    if stale := sorted(present.keys() - digests.keys()):
        from concurrent.futures import ThreadPoolExecutor

        if (total := sum(present[name][0] for name in stale)) > _QUICK:
            say(f"Checking {size(total)} in {folder} that was copied or touched since it was last checked")
        with ThreadPoolExecutor(8) as pool:
            digests.update(zip(stale, pool.map(sha256_file, (folder / name for name in stale)), strict=True))
    if digests != known:
        write_note(state, _note(folder, marker), {name: [*present[name], digests[name]] for name in present})
    return digests


def content_id(identity: str, edits: Mapping[str, str]) -> str:
    """Untouched weights keep the id of their source, which is known before anything is fetched."""
    return digest_of([identity, edits]) if edits else identity
