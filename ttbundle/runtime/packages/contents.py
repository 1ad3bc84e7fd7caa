"""An environment's record of its files, and what has changed since."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import read_versioned, write_atomic
from ttbundle.runtime.base.tree import Tree, differing, walk
from ttbundle.runtime.base.workers import batches

FORMAT = 1
CONTENTS = ".ttbundle/contents.json"
_REMEDY = "Move the environment away, and run install.sh."


@dataclass(frozen=True)
class Changes:
    changed: list[str]
    missing: list[str]
    extra: list[str]


def write_contents(venv: Path, trees: Mapping[str, Tree]) -> None:
    """`trees` is keyed by each package's sha256."""
    packages = {sha256: tree.to_json() for sha256, tree in trees.items()}
    write_atomic(venv / CONTENTS, json.dumps({"format": FORMAT, "packages": packages}).encode())


def read_contents(venv: Path) -> dict[str, Tree]:
    data = read_versioned(venv / CONTENTS, FORMAT, _REMEDY)
    try:
        return {sha256: Tree.from_json(tree) for sha256, tree in data["packages"].items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise Failure(f"{venv / CONTENTS} is damaged", _REMEDY) from None


def changes_in(venv: Path, trees: Mapping[str, Tree], pool: Executor) -> Changes:
    files = {name: file for tree in trees.values() for name, file in tree.files.items()}
    links = {name: link for tree in trees.values() for name, link in tree.links.items()}
    tasks = [pool.submit(differing, venv, batch) for batch in batches(files)]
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
        extra=sorted(name for name in unknown if not name.startswith(".ttbundle/")),
    )
