"""A file that the user edited is saved aside, and named, before anything replaces it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from pathlib import Path

from ttbundle.runtime.base.console import say

SAVED = ".saved"
_NAMED = 20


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
