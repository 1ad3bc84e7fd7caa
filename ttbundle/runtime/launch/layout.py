"""Putting on disk what a launch plan needs."""

from __future__ import annotations

import os
from pathlib import Path

from ttbundle.runtime.base.files import make_private, remove_tree, write_atomic
from ttbundle.runtime.base.hashes import copy_hashed
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.launch.plan import LaunchPlan

_SEEDS = (".cache/vllm", ".cache/triton", ".cache/inductor")


def lay_out(plan: LaunchPlan) -> None:
    """Make the plan's folders, links and files, and leave those that are already right."""
    make_private(plan.private_dir)
    for folder in plan.directories:
        folder.mkdir(parents=True, exist_ok=True)
    for link, target in plan.links.items():
        if not link.is_symlink() or link.readlink() != target:
            link.parent.mkdir(parents=True, exist_ok=True)
            new = _beside(link)
            new.symlink_to(target)
            new.replace(link)
    for path, text in plan.files.items():
        program = text.startswith("#!")
        if not os.access(path, os.X_OK if program else os.R_OK) or path.read_bytes() != text.encode():
            write_atomic(path, text.encode(), 0o755 if program else 0o666)


def seed_caches(bundle: Bundle) -> None:
    """Start a separate state from the caches that came in the folder."""
    for name in _SEEDS:
        source, target = bundle.root / name, bundle.state / name
        if source.is_dir() and not target.exists():
            new = _beside(target)
            try:
                # copytree would bring along the modes of a read-only folder.
                for file, entry in walk(source):
                    (new / file).parent.mkdir(parents=True, exist_ok=True)
                    copy_hashed(entry.path, new / file)
                new.rename(target)
            except OSError:
                # Another start got there first, or the seed is unreadable: a cache can be made again.
                remove_tree(new)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
