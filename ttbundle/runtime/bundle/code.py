"""Which files of a folder of code, such as an adapter's, go into a recipe."""

import os
import re
from itertools import count
from pathlib import Path

from ttbundle.runtime.base.console import size
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.tree import walk_through_links
from ttbundle.runtime.bundle.recipe_files import STAGING

MAX_ENTRIES = 20_000
MAX_BYTES = 10**9
_MAX_DEPTH = 50
_LITTER = re.compile(r"(__pycache__|\.pyc|\.egg-info|~|\.log(\.\d+)?|\.tmp|nohup\.out)$")


def is_litter(name: str) -> bool:
    """Tell whether a file or folder is a cache, a log or a backup, or is hidden, as .git and .env are."""
    return name.startswith(".") or bool(_LITTER.search(name))


def is_generated(folder: str | os.PathLike[str]) -> bool:
    """Tell whether a folder is an environment or a bundle. Searches for code and weights skip those."""
    return any(os.access(Path(folder, sign), os.F_OK) for sign in ("pyvenv.cfg", ".ttbundle", STAGING))


def code_in(folder: Path) -> dict[str, Path]:
    """List a folder's files, through links too, without litter, environments and bundles."""
    files, total, seen = {}, 0, count(1)

    def loop(name: str) -> BadUsage:
        return BadUsage(f"{folder / name} is a link to a folder that contains it", "Remove that link.")

    def skip(name: str, entry: os.DirEntry[str]) -> bool:
        nonlocal total
        if is_litter(entry.name):
            return True
        total += entry.stat().st_size if entry.is_file() else 0
        if next(seen) > MAX_ENTRIES or total > MAX_BYTES or name.count("/") > _MAX_DEPTH:
            raise BadUsage(
                f"{folder} is past the limit of {MAX_ENTRIES:,} files and folders, {size(MAX_BYTES)} "
                f"or {_MAX_DEPTH} levels",
                "Name a folder that contains only the adapter's code.",
            )
        if entry.is_symlink() and entry.is_dir() and folder.resolve().is_relative_to(Path(entry).resolve()):
            raise loop(name)
        return entry.is_dir() and is_generated(entry)

    for name, entry in walk_through_links(folder, skip=skip):
        if entry.is_dir():
            raise loop(name)
        if not entry.is_file():
            raise BadUsage(
                f"{folder / name} is not a file, or is a link to nothing", "Remove it, or fix the link."
            )
        files[name] = folder / name
    return files
