"""Copying a folder of weights into a bundle, so that the bundle needs nothing outside itself."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.console import Progress
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.files import remove_tree, write_atomic
from ttbundle.runtime.base.hashes import copy_hashed, sha256_file
from ttbundle.runtime.base.locks import not_in_use
from ttbundle.runtime.weights.edits import files_in
from ttbundle.runtime.weights.landing import land, link, require_space, staging_of
from ttbundle.runtime.weights.marker import MARKER, Entry, Marker, Source, read_marker
from ttbundle.runtime.weights.selection import INDEX, read_index, serving_files
from ttbundle.runtime.weights.shards import check_shards


def local_files(source: Path) -> list[str]:
    """The files of a model folder that serving needs, once its shards have proved whole."""
    if not source.is_dir():
        raise BadUsage(f"{source} is not a folder", "Set weights.path to the folder that holds the model.")
    index = read_index((source / INDEX).read_bytes(), source) if (source / INDEX).exists() else None
    names = serving_files(files_in(source), index, source)
    check_shards(source, names, source, "Copy or download it again.")
    return names


def _stamp(original: Path) -> int:
    """The mtime that a copy gets. It changes with the original, and puts no host path into the bundle."""
    stat = original.stat()
    return stat.st_ctime_ns - stat.st_ino % 1_000_000


def _is_copy(copy: Path, original: Path) -> bool:
    if not copy.is_file():
        return False
    return (copy.stat().st_size, copy.stat().st_mtime_ns) == (original.stat().st_size, _stamp(original))


def copy_local(source: Path, target: Path) -> dict[str, str]:
    """Make `target` an independent copy of the model in `source`, and return each file's sha256."""
    with stage_local(source, target) as staged:
        staged.commit()
    return staged.digests


class Staged(NamedTuple):
    """Local weights that are ready to replace a bundle's, and the function that does so."""

    digests: dict[str, str]
    commit: Callable[[], object]


@contextmanager
def stage_local(source: Path, target: Path) -> Iterator[Staged]:
    """Copy the model in `source` to beside `target`, which stays as it is unless the block commits.

    Two calls must not share a target at once.
    """
    names = local_files(source)
    if target.exists() and source.samefile(target):  # A bundle's own bundle.toml names its weights/.
        marker = _marker(
            {name: Entry(sha256_file(target / name), (target / name).stat().st_size) for name in names}
        )
        yield Staged(marker.digests, lambda: write_atomic(target / MARKER, marker.to_bytes()))
        return
    old = read_marker(target)
    current = old.files if old else {}
    kept = {
        name: current[name] for name in names if name in current and _is_copy(target / name, source / name)
    }
    if old and len(kept) == len(names) == len(current):
        yield Staged(old.digests, lambda: None)
        return

    staging, entries, progress = staging_of(target), {}, Progress()
    with not_in_use(target):
        remove_tree(staging)
        staging.mkdir(parents=True)
        try:
            require_space(staging, sum((source / name).stat().st_size for name in names if name not in kept))
            for count, name in enumerate(names, 1):
                progress.show(f"Copying the weights: file {count} of {len(names)}")
                reused = name in kept and link(target / name, staging / name)
                entries[name] = kept[name] if reused else _copy(source / name, staging / name)
            marker, known = _marker(entries), {name: entry.sha256 for name, entry in kept.items()}
            yield Staged(marker.digests, lambda: land(target, marker, known))
        finally:
            remove_tree(staging)


def _marker(entries: dict[str, Entry]) -> Marker:
    return Marker(Source({name: entry.sha256 for name, entry in entries.items()}).identity, entries)


def _copy(original: Path, copy: Path) -> Entry:
    stamp = _stamp(original)
    copy.parent.mkdir(parents=True, exist_ok=True)
    sha256 = copy_hashed(original, copy)
    os.utime(copy, ns=(stamp, stamp))
    return Entry(sha256, copy.stat().st_size)
