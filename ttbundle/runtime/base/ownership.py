"""The one rule for what ttbundle may delete or replace.

A file is ours if one of our records lists it and it is unchanged, and a folder if its name has SCRATCH.
Bytecode may always be deleted. Anything else is the user's: we keep it, save it aside, or refuse to go on.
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
"""The name prefix that tells our temporary folders from the user's folders beside them."""
_NAMED = 20
_LARGE = 100_000_000


def not_ours(
    folder: Path, names: Iterable[str], *records: Mapping[str, str], known: Mapping[str, str] | None = None
) -> list[str]:
    """Return those `names` that no record lists with their current sha256. `known` caches current hashes."""

    def is_ours(name: str) -> bool:
        listed, path = {record[name] for record in records if name in record}, folder / name
        if not listed or path.is_symlink() or not path.is_file():
            return False
        return ((known or {}).get(name) or sha256_file(path)) in listed

    present = (name for name in names if os.path.lexists(folder / name))
    return [name for name in present if not is_bytecode(name) and not is_ours(name)]


def is_bytecode(name: str) -> bool:
    """Tell whether a relative path is a .pyc file in `__pycache__`, which Python can regenerate."""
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
    """Link or copy files of `folder` into `home`'s `.saved/`, tell the user, and return the saved paths.

    The originals stay, in case replacing them fails. `was` is the folder's earlier path, if it has moved.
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
    """Save files written to the folder `was` between the scan for the user's files and its move to `old`.

    `since` is when that scan began, in nanoseconds by the filesystem's clock.
    """
    entries = walk(old) if old.is_dir() and not old.is_symlink() else ()
    late = [name for name, entry in entries if since <= changed_at(entry.stat(follow_symlinks=False))]
    return save_aside(old, not_ours(old, late), home, was)


def changed_at(status: os.stat_result) -> int:
    """Return when a file was last written or moved, in nanoseconds: its ctime, which cannot be backdated."""
    # Hard-linking a file, as `save_aside` does, also changes its ctime, so a linked file goes by its mtime.
    return status.st_mtime_ns if status.st_nlink > 1 else status.st_ctime_ns
