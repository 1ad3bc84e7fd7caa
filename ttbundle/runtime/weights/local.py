"""Copying a folder of weights into a bundle, so that the bundle needs nothing outside itself."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.files import require_space
from ttbundle.runtime.base.locks import not_in_use
from ttbundle.runtime.base.ownership import not_ours
from ttbundle.runtime.base.progress import track
from ttbundle.runtime.base.secrets import is_secret_file
from ttbundle.runtime.base.staging import disk_time, staged
from ttbundle.runtime.base.tree import make_parents, walk_through_links
from ttbundle.runtime.bundle.code import is_generated
from ttbundle.runtime.bundle.recipe_files import NO_SWAPS, Swaps
from ttbundle.runtime.weights.assemble import seal
from ttbundle.runtime.weights.checks import check_model, read_index
from ttbundle.runtime.weights.folders import Source
from ttbundle.runtime.weights.gather import copy_file
from ttbundle.runtime.weights.marker import Digests, MarkedFile, Marker, files_in, read_marker
from ttbundle.runtime.weights.selection import INDEX, is_essential, is_shard, is_unneeded, serving_files

MAX_FILES = 10_000


class Staged(NamedTuple):
    """Local weights that are ready to replace a bundle's."""

    digests: dict[str, str]
    swaps: Swaps = NO_SWAPS
    """The folder to commit with the recipe, if the weights differ."""


def local_files(source: Path) -> list[str]:
    """List the files to take from a model's folder, and refuse a model that is not whole."""
    if not source.is_dir():
        raise BadUsage(f"{source} is not a folder", "Set weights.path to the folder that contains the model.")
    seen = count(1)

    def skip(name: str, entry: os.DirEntry[str]) -> bool:
        if next(seen) > MAX_FILES:
            raise BadUsage(
                f"{source} has more files than the limit of {MAX_FILES:,}",
                "Set weights.path to a folder that contains only the model.",
            )
        if not entry.is_dir():
            return False
        leads_out = source.resolve().is_relative_to(Path(entry).resolve())  # It is a symlink such as "..".
        return leads_out or is_unneeded(f"{name}/") or is_generated(entry)

    found = [name for name, entry in walk_through_links(source, skip=skip) if not entry.is_dir()]
    names = serving_files(found, read_index(source, source) if INDEX in found else None, source)
    check_model(source, names, source, "Copy or download it again.")
    secrets = [name for name in names if not is_shard(name) and is_secret_file(source / name)]
    if needed := [name for name in secrets if is_essential(name)]:
        raise BadUsage(f"{source / needed[0]} contains a token or a key", "Take it out of that file.")
    for name in secrets:
        say(f"Leaving out {source / name}, which contains a token or a key")
    return [name for name in names if name not in secrets]


@contextmanager
def stage_local(source: Path, names: Collection[str], target: Path) -> Iterator[Staged]:
    """Stage a copy of a model's `local_files` beside `target`, and yield it for the block to commit.

    The caller must keep concurrent calls from using the same `target`.
    """
    root, old = target.parent, read_marker(target)
    originals = Digests.of_original(root, source, names)
    if target.exists() and source.samefile(target):  # A bundle's own bundle.toml names its weights/.
        marker = local_marker(source, originals.hash_all())
        yield Staged(marker.digests)
        marker.write(target)
        return
    copied = Digests.of(root, target, old).hash_all() if old else {}
    allowed = modes_allowed_in(source)
    same = originals.known.items() & copied.items()
    kept = {name: sha256 for name, sha256 in same if not (target / name).stat().st_mode & 0o077 & ~allowed}
    if old and kept == old.digests and len(kept) == len(names):
        yield Staged(kept)
        Digests.of(root, target, old).remember(copied)
        return

    with not_in_use(target), staged(target) as staging:
        digests, fresh = dict(kept), [name for name in names if name not in kept]
        needed = sum((source / name).stat().st_size for name in fresh)
        require_space(root, needed, "the weights", "Free some space, or build on a larger disk.")
        make_parents(staging, fresh)
        for name in track("Copying the weights", fresh, len(fresh), "files"):
            digests[name] = copy_file(source / name, staging / name, allowed)
        marker = local_marker(source, digests)
        seal(target, marker, kept, (), source)

        def outgoing() -> list[str]:
            # The source has changed, so even a file that we copied may be the only copy left.
            lost = not_ours(target, set(files_in(target)) - kept.keys(), digests, known=copied)
            return [f"{target.name}/{name}" for name in sorted(lost)]

        yield Staged(marker.digests, Swaps({target.name: staging}, disk_time(staging), outgoing))
        Digests.of(root, target, marker).remember(digests)
        originals.remember(digests)


def modes_allowed_in(folder: Path) -> int:
    """Return the widest mode for copies of a folder's files: no access for those who cannot enter it."""
    return 0o600 | sum(0o6 << shift for shift in (0, 3) if folder.stat().st_mode >> shift & 1)


def local_marker(folder: Path, digests: Mapping[str, str]) -> Marker:
    """Return the marker for a folder of local weights whose files have these digests."""
    entries = {name: MarkedFile(digests[name], (folder / name).stat().st_size) for name in sorted(digests)}
    return Marker(Source(digests).identity, entries)
