"""The list of a recipe's files, and applying a committed update to a bundle.

An update commits by atomically swapping `.ttbundle/`, whose `pending/` is a journal of all other changes.
Whoever opens the bundle next replays the journal, so a kill leaves the old version or the new one.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import flush_tree, remove_tree, stays_inside
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.ownership import not_ours, remove_files, save_aside, save_latecomers
from ttbundle.runtime.base.records import json_bytes, read_record
from ttbundle.runtime.base.tables import Table

FORMAT = 1
RECIPE_FILES = ".ttbundle/files.json"
PENDING = ".ttbundle/pending"
CHANGES = "changes.json"
STAGING = ".ttbundle.new"
REBUILD = "Make the bundle again with `ttbundle build`."


class Swaps(NamedTuple):
    """Staged folders that replace the bundle's in the same step as the recipe."""

    folders: Mapping[str, Path] = {}
    surveyed: int = 0
    """When the old folders were scanned for the user's files. Files written after that are saved too."""
    theirs: Callable[[], Sequence[str]] = list
    """Lists the user's files in the old folders, relative to the root. They are saved after the checks."""


NO_SWAPS = Swaps()


class PendingUpdate(NamedTuple):
    """What a committed update has still to do. It is stored in PENDING, as CHANGES."""

    replace: Sequence[str]
    """Files whose new contents are in PENDING, named 0, 1 and so on."""
    remove: Sequence[str]
    found: Mapping[str, str]
    """The sha256 of those files at the commit. A file that still matches can be replaced without saving."""
    swap: Sequence[str] = ()
    """Folders whose new versions are in PENDING, named new-0, new-1 and so on."""
    surveyed: int = 0
    """When the user's files in those folders were looked for, in nanoseconds by the disk's clock."""

    def to_bytes(self) -> bytes:
        """Return the file's content."""
        return json_bytes(self._asdict())


def read_recipe_files(root: Path) -> dict[str, str]:
    """Return the sha256 of every file of the recipe but the list itself."""

    def parse(data: Table) -> dict[str, str]:
        if not all(map(stays_inside, data["files"].keys())):
            raise ValueError
        return dict(data["files"])

    return read_record(root / RECIPE_FILES, FORMAT, parse, REBUILD)


def recipe_files_bytes(digests: Mapping[str, str]) -> bytes:
    """Write the list of a recipe's files."""
    return json_bytes({"format": FORMAT, "files": dict(sorted(digests.items()))})


@contextmanager
def changing(root: Path) -> Iterator[None]:
    """Hold the lock on the bundle's folder, after finishing any update that a killed process left."""
    with locked(root, f"Waiting for another process that is changing {root}", folder=True):
        apply_pending(root)
        yield


def finish_update(root: Path) -> None:
    """Finish an update that was committed, or wait for the process that is doing so."""
    if (root / PENDING / CHANGES).exists():
        with changing(root):
            pass


def apply_pending(root: Path) -> list[Path]:
    """Apply a committed update, and return the files saved aside. Call it in `changing`; it is idempotent."""
    pending = root / PENDING
    try:
        changes = PendingUpdate(**json.loads((pending / CHANGES).read_bytes()))
        moves = {str(name): f"{PENDING}/{number}" for number, name in enumerate(changes.replace)}
        removals, swaps = [*map(str, changes.remove)], [*map(str, changes.swap)]
        found, surveyed = dict(changes.found), int(changes.surveyed)
    except (FileNotFoundError, ValueError, TypeError):
        remove_tree(pending)  # A power cut can leave CHANGES empty. A rebuild then fixes the rest.
        return []
    moves = {name: source for name, source in moves.items() if (root / source).exists()}
    present = [name for name in (*moves, *removals) if inside(root, name).is_file()]
    saved = save_aside(root, not_ours(root, present, found), root)  # Files may be edited after a kill.
    remove_files(root, removals)
    for number, name in enumerate(swaps):
        new, old = (inside(root, f"{PENDING}/{version}-{number}") for version in ("new", "old"))
        if os.path.lexists(new):
            inside(root, name).parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(root / name):
                (root / name).rename(old)
            new.rename(root / name)
    for name, source in moves.items():
        inside(root, name).parent.mkdir(parents=True, exist_ok=True)
        inside(root, source).replace(root / name)
    for number, name in enumerate(swaps):
        old = pending / f"old-{number}"
        saved += save_latecomers(old, surveyed, inside(root, name), root)
        remove_tree(old)
    remove_tree(pending)
    return saved


def is_inside(root: Path, name: str) -> bool:
    """Tell whether a name stays within a folder, after resolving symlinks in its parent folders."""
    return stays_inside(name) and Path(os.path.realpath((root / name).parent)).is_relative_to(root.resolve())


def inside(root: Path, name: str) -> Path:
    """Return `root / name`, or raise if it escapes: even `verify` applies an untrusted bundle's update."""
    if not is_inside(root, name):
        raise Failure(
            f"an update of {root} would change {name!r}, which lies outside it",
            f"Put a folder in the place of any link on that path, or remove {root / PENDING}.",
        )
    return root / name


def replace_file(root: Path, name: str, data: bytes) -> None:
    """Replace one file of the recipe and its entry in the list, atomically. Call it inside `changing`."""
    staging, recorded = root / STAGING, read_recipe_files(root)
    remove_tree(staging)
    staging.mkdir()
    (staging / "0").write_bytes(data)
    (staging / "1").write_bytes(recipe_files_bytes(recorded | {name: sha256_file(staging / "0")}))
    found = {name: recorded.get(name, ""), RECIPE_FILES: sha256_file(root / RECIPE_FILES)}
    (staging / CHANGES).write_bytes(PendingUpdate([name, RECIPE_FILES], [], found).to_bytes())
    flush_tree(staging)
    staging.rename(root / PENDING)
    apply_pending(root)
