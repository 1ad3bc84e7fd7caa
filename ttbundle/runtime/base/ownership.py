"""The one rule for what ttbundle may delete or replace.

A file is ours if a record that we wrote lists it and it is unchanged. A scratch folder is ours if it bears
our prefix. All else is the user's, and is kept, saved aside or refused.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.hashes import sha256_file

SAVED = ".saved"
SCRATCH = "ttbundle-scratch-"
"""Starts the name of each folder that we fill and discard inside a folder that may hold other things."""
_NAMED = 20


def not_ours(
    folder: Path, names: Iterable[str], *records: Mapping[str, str], known: Mapping[str, str] | None = None
) -> list[str]:
    """Those of a folder's files that no record lists with their present sha256, which `known` may have."""

    def is_ours(name: str) -> bool:
        listed, path = {record[name] for record in records if name in record}, folder / name
        if not listed or path.is_symlink() or not path.is_file():
            return False
        return ((known or {}).get(name) or sha256_file(path)) in listed

    return [name for name in names if os.path.lexists(folder / name) and not is_ours(name)]


def save_aside(folder: Path, names: Iterable[str], home: Path) -> list[Path]:
    """Keep these files of `folder` below `home`. They stay in place too, in case replacing them fails."""
    aside = home / SAVED / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    saved: list[Path] = []
    for name in names:
        source = folder / name
        shown = source.relative_to(home)
        (aside / shown).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, aside / shown, follow_symlinks=False)  # A shard can be gigabytes.
        except OSError:
            import shutil  # A start imports this module, and shutil is slow to import.

            shutil.copy2(source, aside / shown, follow_symlinks=False)
        if len(saved) < _NAMED:
            say(f"Saved your {shown} as {aside / shown}")
        saved.append(aside / shown)
    if len(saved) > _NAMED:
        say(f"Saved {len(saved) - _NAMED} more of your files in {aside}")
    return saved
