"""Changing a folder of weights: in one step, never under a running server, and losing no edit."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from ttbundle.runtime.base.console import size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import remove_tree, swap_in, write_atomic
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.ownership import save_aside
from ttbundle.runtime.weights.edits import files_in
from ttbundle.runtime.weights.marker import MARKER, Marker, read_marker


def staging_of(folder: Path) -> Path:
    """Where the next content gathers. It outlives a kill, which is how downloads resume."""
    return folder.with_name(f".{folder.name}.new")


def require_space(folder: Path, needed: int) -> None:
    disk = os.statvfs(folder)
    if needed > (free := disk.f_bavail * disk.f_frsize):
        raise Failure(
            f"the weights need {size(needed)} more, and the disk of {folder.parent} has {size(free)} free",
            "Free some space, or use a larger disk: TTBUNDLE_STATE_DIR moves what is fetched.",
        )


def link(source: Path, target: Path) -> bool:
    """Hard-link where the disk allows it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        return False
    return True


def land(folder: Path, marker: Marker, known: Mapping[str, str]) -> None:
    """Replace `folder` by its staging folder. `known` has the old files' digests that are at hand."""
    staging = staging_of(folder)
    for name in set(files_in(staging)).difference(marker.files):
        (staging / name).unlink()
    write_atomic(staging / MARKER, marker.to_bytes())
    old = read_marker(folder)
    pristine = {*marker.digests.items(), *(old.digests.items() if old else ())}
    present = [name for name in files_in(folder) if (folder / name).is_file()]
    edited = [
        name for name in present if (name, known.get(name) or sha256_file(folder / name)) not in pristine
    ]
    save_aside(folder, edited, folder.parent)
    swap_in(staging, folder)
    remove_tree(staging)
