"""What an author has put into the environment with pip or uv: an editable checkout, or a tool like pytest."""

import os
from collections.abc import Mapping
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.ownership import remove_files
from ttbundle.runtime.base.tree import Tree, link_files
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.packages.contents import CONTENTS, listed_by, read_contents
from ttbundle.runtime.packages.names import name_in_wheel

SIGNS = ("*.dist-info/METADATA", "*.dist-info/direct_url.json", "*.pth")
"""Globs in site-packages. A match that the environment's record does not list reveals an addition."""


def additions_in(bundle: Bundle) -> list[str]:
    """Name the packages and .pth files that were installed by hand."""
    return list(_additions(bundle, read_contents(bundle.venv))) if (bundle.venv / CONTENTS).exists() else []


def _additions(bundle: Bundle, trees: Mapping[str, Tree]) -> dict[str, list[str]]:
    """Return the files of each addition."""
    recorded = {name for tree in trees.values() for name in (*tree.files, *tree.links)}
    found: dict[str, list[str]] = {}
    for path in (path for sign in SIGNS for path in sorted(bundle.site_packages.glob(sign))):
        if (name := str(path.relative_to(bundle.venv))) in recorded:
            continue
        if path.parent != bundle.site_packages:
            listed = listed_by(path.parent, bundle.venv)
            found[name_in_wheel(path.parent.name)] = [
                each for each in listed if (bundle.venv / each).is_file()
            ]
        elif not any(name in files for files in found.values()):
            found[path.name] = [name]
    return found


def carry_over(bundle: Bundle, old: Mapping[str, Tree], staging: Path, new: Mapping[str, Tree]) -> None:
    """Hard-link the additions into a new environment.

    One that clashes with bundle.lock is dropped, unless it is an editable install of a package whose pin
    has not changed.
    """
    locked = {package.provides or package.name: package.sha256 for package in bundle.lock.packages}
    for name, files in _additions(bundle, old).items():
        replaced: set[str] = set()
        if name in locked:
            if locked[name] not in old or not _is_editable(bundle, files):
                continue
            replaced = {*new[locked[name]].files}
        if not files or any(os.path.lexists(staging / file) for file in {*files} - replaced):
            continue
        remove_files(staging, replaced)
        link_files(bundle.venv, staging, files)
        say(f"Keeping {name}, which you installed by hand" + (" in place of the lock's" if replaced else ""))


def _is_editable(bundle: Bundle, files: list[str]) -> bool:
    origins = (bundle.venv / name for name in files if name.endswith(".dist-info/direct_url.json"))
    return any(b'"editable":true' in origin.read_bytes().replace(b" ", b"") for origin in origins)
