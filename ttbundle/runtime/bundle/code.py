"""Which files of a folder of code, such as an adapter's, go into a recipe."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ttbundle.runtime.base.console import size
from ttbundle.runtime.base.errors import BadUsage

MAX_ENTRIES = 20_000
MAX_BYTES = 10**9
_MAX_DEPTH = 50
_LITTER = re.compile(r"(__pycache__|\.pyc|\.egg-info|~|\.log(\.\d+)?|\.tmp|nohup\.out)$")
_NOT_CODE = ("pyvenv.cfg", ".ttbundle", ".ttbundle.new")
"""A folder that holds one of these is an environment or a bundle."""


def is_litter(name: str) -> bool:
    """Tell whether a file or folder is a cache, a log or a backup, or is hidden, as .git and .env are."""
    return name.startswith(".") or bool(_LITTER.search(name))


def code_in(folder: Path) -> dict[str, Path]:
    """List a folder's files, through links too, without litter, environments and bundles."""
    files, total = {}, 0
    for count, (name, entry) in enumerate(_entries(os.path.realpath(folder), "", ()), 1):
        if not entry.is_dir():
            if not entry.is_file():
                raise BadUsage(
                    f"{folder / name} is not a file, or is a link to nothing", "Remove it, or fix the link."
                )
            files[name] = folder / name
            total += entry.stat().st_size
        if count > MAX_ENTRIES or total > MAX_BYTES or name.count("/") > _MAX_DEPTH:
            raise BadUsage(
                f"{folder} is past the limit of {MAX_ENTRIES:,} files and folders, {size(MAX_BYTES)} "
                f"or {_MAX_DEPTH} levels",
                "Name a folder that holds only the adapter's code.",
            )
    return files


def _entries(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield files and folders too, so that the limit also ends a walk through links to empty ones."""
    if folder in above:
        raise BadUsage(f"{above[0]}/{prefix[:-1]} is a link to a folder that holds it", "Remove that link.")
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not is_litter(entry.name):
            yield prefix + entry.name, entry
            if entry.is_dir() and not any(Path(entry, sign).exists() for sign in _NOT_CODE):
                real = os.path.realpath(entry) if entry.is_symlink() else entry.path
                yield from _entries(real, f"{prefix}{entry.name}/", (*above, folder))
