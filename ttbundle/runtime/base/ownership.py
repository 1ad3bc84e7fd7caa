"""The one rule for what ttbundle may delete or replace.

A file is ours if a record that we wrote lists it and it is unchanged. Scratch is ours if its name says so.
Bytecode is nobody's work. All else is the user's, and is kept, saved aside or refused.
"""

import os
import shlex
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.tree import bytes_in, link_files, walk

SAVED = ".saved"
SCRATCH = "ttbundle-scratch-"
"""Starts the name of each folder that we fill and discard inside a folder that may contain other things."""
_NAMED = 20
_LARGE = 100_000_000


def not_ours(
    folder: Path, names: Iterable[str], *records: Mapping[str, str], known: Mapping[str, str] | None = None
) -> list[str]:
    """Name the files that no record lists with their present sha256, which `known` may have."""

    def is_ours(name: str) -> bool:
        listed, path = {record[name] for record in records if name in record}, folder / name
        if not listed or path.is_symlink() or not path.is_file():
            return False
        return ((known or {}).get(name) or sha256_file(path)) in listed

    present = (name for name in names if os.path.lexists(folder / name))
    return [name for name in present if not is_bytecode(name) and not is_ours(name)]


def is_bytecode(name: str) -> bool:
    """Tell whether a relative path is one that Python writes for itself, and can write again."""
    return name.endswith(".pyc") and f"/{name}".rpartition("/")[0].endswith("/__pycache__")


def source_of(bytecode: str) -> str:
    """Return the file from which Python compiled this bytecode."""
    folder, _, file = bytecode.rpartition("__pycache__/")
    return f"{folder}{file.partition('.cpython-')[0]}.py"


def remove_files(folder: Path, names: Collection[str]) -> None:
    """Remove files that are ours or saved, with their bytecode and the folders that this leaves empty."""
    for name in names:
        path = folder / name
        with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            path.unlink()
        with suppress(OSError):
            for entry in path.with_name("__pycache__").iterdir():
                if is_bytecode(found := f"__pycache__/{entry.name}") and source_of(found) == path.name:
                    entry.unlink()
            path.with_name("__pycache__").rmdir()
        with suppress(OSError):  # Python can import even an empty folder.
            for parent in list(Path(name).parents)[:-1]:
                (folder / parent).rmdir()


def save_aside(folder: Path, names: Iterable[str], home: Path, was: Path | None = None) -> list[Path]:
    """Keep these files of `folder` below `home`. They stay in place too, in case replacing them fails.

    `was` is where the folder lay, if it has been moved out of the way.
    """
    if not (names := list(names)):
        return []
    aside = home / SAVED / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    below = (was or folder).relative_to(home)
    link_files(folder, aside / below, names)  # A shard can be gigabytes.
    saved = [aside / below / name for name in names]
    for path in saved[:_NAMED]:
        say(f"Saved your {path.relative_to(aside)} as {path}")
    if len(saved) > _NAMED:
        say(f"Saved {len(saved) - _NAMED} more of your files in {aside}")
    if (total := bytes_in(home / SAVED)) > _LARGE:
        say(f"{size(total)} is saved there so far. To free it: rm -r {shlex.quote(str(home / SAVED))}")
    return saved


def save_latecomers(old: Path, since: int, was: Path, home: Path) -> list[Path]:
    """Save what was put into a folder between the search for the user's files and its move to `old`.

    `since` is when that search began, in nanoseconds by the disk's clock.
    """
    entries = walk(old) if old.is_dir() and not old.is_symlink() else ()
    late = [name for name, entry in entries if since <= changed_at(entry.stat(follow_symlinks=False))]
    return save_aside(old, not_ours(old, late), home, was)


def changed_at(status: os.stat_result) -> int:
    """Return when a file was last written or moved, in nanoseconds. No program can set a ctime back."""
    # Saving a file aside, or carrying it over, gives it a second link, and that changes its ctime too.
    return status.st_mtime_ns if status.st_nlink > 1 else status.st_ctime_ns
