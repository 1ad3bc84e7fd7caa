"""An environment's record of its files, and what has changed since."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from ttbundle.runtime.base.errors import Damaged
from ttbundle.runtime.base.files import read_versioned, write_atomic
from ttbundle.runtime.base.ownership import changed_at, is_bytecode
from ttbundle.runtime.base.tree import Tree, differing, walk
from ttbundle.runtime.base.workers import batches

FORMAT = 1
CONTENTS = ".ttbundle/contents.json"
_UNRECORDED = re.compile(
    r"\.ttbundle/\.?(contents\.json|installed\.json|uncompiled|unchecked|proved)(\.\w+\.tmp)?"
    r"|.*/__pycache__/[^/]+\.pyc\.tmp"
)
"""Our files that the record does not list: the records themselves, and what is being written."""
_REMEDY = "Move the environment away, and run ./install.sh."


@dataclass(frozen=True)
class Changes:
    """How an environment differs from its record."""

    changed: list[str]
    missing: list[str]
    extra: list[str]


def write_contents(venv: Path, trees: Mapping[str, Tree]) -> None:
    """Record an environment's files. `trees` is keyed by each package's sha256."""
    packages = {sha256: tree.to_json() for sha256, tree in trees.items()}
    write_atomic(venv / CONTENTS, json.dumps({"format": FORMAT, "packages": packages}).encode())


def read_contents(venv: Path) -> dict[str, Tree]:
    """Read what `write_contents` recorded."""
    data = read_versioned(venv / CONTENTS, FORMAT, _REMEDY)
    try:
        return {sha256: Tree.from_json(tree) for sha256, tree in data["packages"].items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise Damaged(f"{venv / CONTENTS} is damaged", _REMEDY) from None


def changes_in(
    venv: Path, trees: Mapping[str, Tree], pool: Executor, trusted: Collection[str] = ()
) -> Changes:
    """Hash the recorded files, but for those of `trusted` packages, and look for files that none lists."""
    files = {name: file for tree in trees.values() for name, file in tree.files.items()}
    links = {name: link for tree in trees.values() for name, link in tree.links.items()}
    hashed = {name: file for key in trees if key not in trusted for name, file in trees[key].files.items()}
    tasks = [pool.submit(differing, venv, batch) for batch in batches(hashed)]
    present = dict(walk(venv))
    wrong = [name for task in tasks for name in task.result()]
    wrong += [
        name
        for name, link in links.items()
        if not (name in present and present[name].is_symlink() and os.readlink(present[name]) == link)  # noqa: PTH115
    ]
    unknown = present.keys() - files.keys() - links.keys()
    return Changes(
        changed=[name for name in wrong if name in present],
        missing=[name for name in wrong if name not in present],
        extra=sorted(name for name in unknown if not _UNRECORDED.fullmatch(name)),
    )


def looks_untouched(venv: Path, tree: Tree, since_ns: int) -> bool:
    """Whether a package's files are as recorded. Only those that were written or copied since are read."""
    doubtful = {}
    try:
        for name, file in tree.files.items():
            status = os.lstat(f"{venv}/{name}")
            if (status.st_size, bool(status.st_mode & 0o100)) != (file.size, file.executable):
                return False
            if changed_at(status) > since_ns and not is_bytecode(name):  # That may be compiled later.
                doubtful[name] = file
        if differing(venv, doubtful):
            return False
        return all(os.readlink(f"{venv}/{name}") == link for name, link in tree.links.items())  # noqa: PTH115
    except OSError:
        return False
