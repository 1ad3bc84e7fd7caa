"""The one place that writes a recipe. A kill at any moment leaves the old recipe or the new one."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import remove_tree, swap_in
from ttbundle.runtime.base.hashes import copy_hashed, sha256_file
from ttbundle.runtime.base.ownership import save_aside
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import PLAN, WHEELS, is_bundle
from ttbundle.runtime.bundle.plan import read_plan
from ttbundle.runtime.bundle.recipe_files import (
    CHANGES,
    PENDING,
    RECIPE_FILES,
    STAGING,
    apply_pending,
    changes_bytes,
    changing,
    read_recipe_files,
    recipe_files_bytes,
)

Files = Mapping[str, bytes | Path]
_OURS = ".ttbundle/"
PROGRAMS = ("run.sh", "install.sh", "prepare_model_dir.py")


@dataclass(frozen=True)
class Landed:
    written: list[str]
    removed: list[str]
    saved: list[Path]


def land(files: Files, folder: Path) -> Landed:
    with opened(folder):
        return update(files, folder)


@contextmanager
def opened(folder: Path) -> Iterator[None]:
    """Make or take a bundle's folder, for one writer at a time."""
    new = not folder.exists()
    refusal = BadUsage(
        f"{folder} exists and is not a bundle", "Move it away, or name another folder with --output."
    )
    if not new and not folder.is_dir():
        raise refusal
    with changing(folder):
        # A first build that was killed leaves its staging folder, which marks the folder as ours.
        ours = is_bundle(folder) or (folder / STAGING).exists() or (folder / RECIPE_FILES).exists()
        if not ours and any(folder.iterdir()):
            raise refusal
        try:
            (folder / STAGING).mkdir(exist_ok=True)
            yield
        except BaseException:
            if new and not is_bundle(folder):
                remove_tree(folder)
            raise
        finally:
            if is_bundle(folder):
                remove_tree(folder / STAGING)


def require_name(folder: Path, name: str, source: str) -> None:
    """What arrives from elsewhere replaces only a version of itself, or a bundle too damaged to tell."""
    found = name
    with suppress(Failure, FileNotFoundError):
        found = read_plan(folder / PLAN).name
    if found != name:
        raise BadUsage(f"{folder} holds {found}, and {source} holds {name}", "Name another folder with -o.")


def update(files: Files, folder: Path, *, save_wheels: bool = False) -> Landed:
    """Change only what differs, in a folder that is `opened`. With `save_wheels`, every wheel that goes is
    saved aside: to a recipe from elsewhere, it may be the only copy of one that --wheel gave."""
    wanted = {name: _sha256(content) for name, content in files.items() if name != RECIPE_FILES}
    try:
        recorded = read_recipe_files(folder)
    except (FileNotFoundError, Failure):
        recorded = {}
    present = {name: sha256_file(folder / name) for name in (*wanted, *recorded) if (folder / name).is_file()}
    written = [name for name in wanted if present.get(name) != wanted[name]]
    removed = [name for name in present if name not in wanted]
    lost = [name for name in (*written, *removed) if name in present]
    precious = [n for n in lost if present[n] != recorded.get(n) or (save_wheels and n.startswith(WHEELS))]
    saved = save_aside(folder, precious, folder)
    if written or removed or recorded != wanted:
        changed = {name: files[name] for name in written}
        _commit(changed | {RECIPE_FILES: recipe_files_bytes(wanted)}, removed, present, folder)
    for name in set(PROGRAMS) & wanted.keys():
        if not os.access(folder / name, os.X_OK):
            (folder / name).chmod(0o755)
    return Landed(written, removed, saved)


def _commit(changed: Files, removed: list[str], present: Mapping[str, str], folder: Path) -> None:
    staging, gone = folder / STAGING, {*changed, *removed}
    remove_tree(staging / _OURS)
    for name, entry in walk(folder / _OURS, _OURS):
        source = name.replace("/__pycache__/", "/").partition(".cpython-")[0] + ".py"
        if name not in gone and source not in gone and not name.startswith(PENDING):
            _make_parents(staging, name)
            os.link(entry.path, staging / name, follow_symlinks=False)
    outside = [name for name in changed if not name.startswith(_OURS)]
    places = {name: f"{PENDING}/{number}" for number, name in enumerate(outside)}
    changes = changes_bytes(outside, [name for name in removed if not name.startswith(_OURS)], present)
    for name, content in {**changed, f"{PENDING}/{CHANGES}": changes}.items():
        path = _make_parents(staging, places.get(name, name))
        if isinstance(content, Path):
            copy_hashed(content, path)
        else:
            path.write_bytes(content)
        path.chmod(0o755 if name in PROGRAMS else 0o644)
    swap_in(staging / _OURS, folder / _OURS)
    apply_pending(folder)


def _make_parents(root: Path, name: str) -> Path:
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    return root / name


def _sha256(content: bytes | Path) -> str:
    return sha256_file(content) if isinstance(content, Path) else hashlib.sha256(content).hexdigest()
