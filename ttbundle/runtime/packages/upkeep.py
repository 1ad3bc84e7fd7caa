"""`ttbundle cache`: what the package store holds, and making it smaller. No bundle depends on it."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path

from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.packages.store import Store

_DAY = 24 * 60 * 60
# Only these: TTBUNDLE_CACHE_DIR may name a folder that holds other things too.
_PARTS = ("packages", "bytecode", "proofs", "tools", "tmp")


@dataclass(frozen=True)
class Usage:
    path: Path
    packages: int
    bytes: int


def usage(store: Store) -> Usage:
    size = sum(
        entry.stat(follow_symlinks=False).st_size for part in _PARTS for _, entry in walk(store.root / part)
    )
    return Usage(store.root, len(list(store.root.glob("packages/*"))), size)


def prune(store: Store, days: float) -> Usage:
    """Remove what no install has used for that long. Returns what was removed."""
    with store.exclusive():
        before, limit, trash = usage(store), time.time() - days * _DAY, store.root / "tmp"
        remove_tree(trash)
        trash.mkdir()
        for part in _PARTS[:-1]:
            for entry in store.root.glob(f"{part}/*"):
                if entry.lstat().st_mtime <= limit:
                    entry.rename(trash / f"{part}-{entry.name}")  # So that a kill leaves no half of one.
        remove_tree(trash)
        after = usage(store)
    return Usage(store.root, before.packages - after.packages, before.bytes - after.bytes)
