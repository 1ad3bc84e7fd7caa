"""Replacing a folder in one step: fill the next version beside it, flush that, save the user's files, swap.

The caller has a lock that keeps other writers off the folder.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ttbundle.runtime.base.files import flush, flush_tree, remove_tree, swap_in, undo_half_swap
from ttbundle.runtime.base.ownership import SCRATCH, save_aside, save_latecomers

Survey = Callable[[], Iterable[str]]
"""A callback that lists the user's files that would be lost with the old folder."""


def staging_of(folder: Path) -> Path:
    """Return the path of a folder's staging folder. SCRATCH in the name marks it as safe to delete."""
    return folder.with_name(f".{SCRATCH}{folder.name}.new")


def clear_staging(folder: Path) -> None:
    """Remove a folder's staging folder, first restoring the folder if a swap was killed halfway."""
    undo_half_swap(staging_of(folder), folder)
    remove_tree(staging_of(folder))


@contextmanager
def staged(folder: Path, *, resume: bool = False) -> Iterator[Path]:
    """Yield an empty folder for the next version of `folder`, and remove it after the block.

    With `resume`, the files of a failed or killed attempt are kept, and the next attempt must check them.
    """
    staging = staging_of(folder)
    undo_half_swap(staging, folder)
    if not resume or staging.is_symlink():
        remove_tree(staging)
    staging.mkdir(parents=True, exist_ok=True)
    try:
        yield staging
        resume = False
    finally:
        if not (resume and any(staging.glob("*"))):
            clear_staging(folder)


def commit(folder: Path, home: Path, theirs: Survey) -> list[Path]:
    """Swap the `staged` version into the folder's place, and return the files saved in `home`'s `.saved/`.

    The saved files are those that `theirs` lists, and any written to the old folder during the swap.
    """
    staging = staging_of(folder)
    flush_tree(staging)  # Otherwise a power cut could leave empty files that count as whole.
    surveyed = disk_time(staging)
    saved = save_aside(folder, theirs(), home) if folder.exists() else []
    swap_in(staging, folder)
    flush([folder.parent])
    return saved + save_latecomers(staging, surveyed, folder, home)


def discard(folder: Path, home: Path, theirs: Survey) -> list[Path]:
    """Remove a folder atomically, saving the user's files from it as `commit` does."""
    with staged(folder) as staging:
        surveyed = disk_time(staging)
        saved = save_aside(folder, theirs(), home)
        folder.rename(staging)
        return saved + save_latecomers(staging, surveyed, folder, home)


def disk_time(ours: Path) -> int:
    """Return the filesystem's current time in nanoseconds, by touching `ours`. NFS has its own clock."""
    os.utime(ours)
    return ours.stat().st_ctime_ns
