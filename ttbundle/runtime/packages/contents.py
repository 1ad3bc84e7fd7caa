"""An environment's record of its files, and what has changed since."""

import csv
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ttbundle.runtime.base.files import stays_inside, write_atomic
from ttbundle.runtime.base.ownership import is_bytecode
from ttbundle.runtime.base.records import read_record
from ttbundle.runtime.base.tables import Table
from ttbundle.runtime.base.tree import Tree, differing, walk
from ttbundle.runtime.base.workers import batches, workers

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

    def parse(data: Table) -> dict[str, Tree]:
        return {sha256: Tree.from_json(tree) for sha256, tree in data["packages"].items()}

    return read_record(venv / CONTENTS, FORMAT, parse, _REMEDY)


def listed_by(info: Path, prefix: Path) -> set[str]:
    """Return the files that a .dist-info folder lists, but for bytecode, by their paths in the prefix."""
    record, site = info / "RECORD", info.parent.relative_to(prefix)
    rows = csv.reader(os.fsdecode(record.read_bytes()).splitlines() if record.is_file() else ())
    names = {os.path.normpath(f"{site}/{row[0]}") for row in rows if row}
    return {name for name in names if stays_inside(name) and not is_bytecode(name)}


def whole_tree(trees: Mapping[str, Tree]) -> Tree:
    """Return the files and links of all these packages."""
    return Tree(
        {name: file for tree in trees.values() for name, file in tree.files.items()},
        {name: link for tree in trees.values() for name, link in tree.links.items()},
    )


def changes_in(venv: Path, recorded: Tree, successor: Path | None = None) -> Changes:
    """Compare an environment with its record, skipping files that are hard-linked into `successor`."""
    present = dict(walk(venv))
    linked = {name: entry.inode() for name, entry in walk(successor)} if successor else {}
    suspects = {name for name, entry in present.items() if linked.get(name) != entry.inode()}
    with workers() as pool:
        hashed = {name: file for name, file in recorded.files.items() if name in suspects}
        tasks = [pool.submit(differing, venv, batch) for batch in batches(hashed)]
        changed = [name for task in tasks for name in task.result()]
    changed += [name for name in suspects & recorded.links.keys() if not _link_matches(venv, name, recorded)]
    unknown = suspects - recorded.files.keys() - recorded.links.keys()
    return Changes(
        changed=sorted(changed),
        missing=[name for name in (*recorded.files, *recorded.links) if name not in present],
        extra=sorted(name for name in unknown if not _UNRECORDED.fullmatch(name)),
    )


def _link_matches(venv: Path, name: str, tree: Tree) -> bool:
    return (venv / name).is_symlink() and os.readlink(venv / name) == tree.links[name]  # noqa: PTH115


def looks_untouched(venv: Path, tree: Tree, since_ns: int) -> bool:
    """Return whether a package's files are as recorded. Only those touched since `since_ns` are hashed."""
    doubtful = {}
    for name, file in tree.files.items():
        try:
            status = os.lstat(f"{venv}/{name}")
        except OSError:
            return False
        # A ctime cannot be backdated. Bytecode is exempt: its ctime changes when another bundle links it.
        if status.st_size != file.size or (status.st_ctime_ns >= since_ns and not is_bytecode(name)):
            doubtful[name] = file
    return not differing(venv, doubtful) and all(_link_matches(venv, name, tree) for name in tree.links)
