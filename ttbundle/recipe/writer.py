"""Writing a recipe into a folder atomically: a kill at any moment leaves the old version or the new one."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import flush, flush_tree, remove_tree, stays_inside, swap_in, undo_half_swap
from ttbundle.runtime.base.hashes import copy_hashed, sha256_file
from ttbundle.runtime.base.ownership import is_bytecode, not_ours, save_aside, source_of
from ttbundle.runtime.base.records import json_bytes, read_record
from ttbundle.runtime.base.tree import link_files, make_parents, walk
from ttbundle.runtime.bundle import LOCAL_LORA, LOCK, PLAN, PROGRAMS, WHEELS, is_bundle
from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.runtime.bundle.plan import Plan, read_plan
from ttbundle.runtime.bundle.recipe_files import (
    CHANGES,
    NO_SWAPS,
    PENDING,
    RECIPE_FILES,
    STAGING,
    PendingUpdate,
    Swaps,
    apply_pending,
    changing,
    inside,
    read_recipe_files,
    recipe_files_bytes,
)
from ttbundle.runtime.weights.local import modes_allowed_in

Files = Mapping[str, bytes | Path]
ADOPTED = ".ttbundle/adopted.json"
"""Lists the user's edits that a build adopted into the recipe, so that they are saved before replacement."""
_ADOPTED_FORMAT = 1
_OURS = ".ttbundle/"
_LORA = f"{LOCAL_LORA}/"


@dataclass(frozen=True)
class Updated:
    """What an update did: the names that it wrote and removed, and where it saved the user's files."""

    written: list[str]
    removed: list[str]
    saved: list[Path]


@contextmanager
def opened(folder: Path) -> Iterator[Path]:
    """Create or lock a bundle's folder for one writer, and yield an empty staging folder inside it."""
    new, staging = not folder.exists(), folder / STAGING
    refusal = BadUsage(
        f"{folder} exists and is not a bundle", "Move it away, or name another folder with --output."
    )
    if not new and not folder.is_dir():
        raise refusal
    with changing(folder):
        # A first build that was killed leaves its staging folder, which marks the folder as ours.
        ours = is_bundle(folder) or staging.exists() or (folder / RECIPE_FILES).exists()
        if not ours and any(folder.iterdir()):
            raise refusal
        try:
            undo_half_swap(staging / _OURS, folder / _OURS)
            _empty(staging)
            yield staging
        finally:
            if is_bundle(folder) or [*folder.iterdir()] == [staging]:
                remove_tree(staging)
            elif staging.exists():
                _empty(staging)
            if new:
                with suppress(OSError):  # rmdir removes the folder only if it is still empty.
                    folder.rmdir()


def _empty(staging: Path) -> None:
    staging.mkdir(exist_ok=True)
    for leftover in staging.iterdir():
        remove_tree(leftover)


def plan_in(folder: Path) -> Plan | None:
    """Return a folder's plan, or None if that is missing or damaged. Such a bundle may be replaced."""
    with suppress(Failure, FileNotFoundError):
        return read_plan(folder / PLAN)
    return None


def require_name(folder: Path, name: str, source: str) -> None:
    """Refuse a folder that has a bundle of another name."""
    if (plan := plan_in(folder)) and plan.name != name:
        raise BadUsage(
            f"{folder} contains {plan.name}, and {source} contains {name}", "Name another folder with -o."
        )


def recorded_in(folder: Path) -> dict[str, str]:
    """Return the recorded sha256 of each recipe file, or {} if that record is missing or damaged."""
    try:
        return read_recipe_files(folder)
    except (FileNotFoundError, Failure):
        return {}


def update(files: Files, folder: Path, swaps: Swaps = NO_SWAPS, *, save_wheels: bool = False) -> Updated:
    """Replace the whole recipe of an `opened` folder with these files, and record their hashes."""
    digests = {name: sha256_of(content) for name, content in files.items() if name != RECIPE_FILES}
    listed = {**files, RECIPE_FILES: recipe_files_bytes(digests)}
    return change(listed, recorded_in(folder), folder, swaps, save_wheels=save_wheels)


def change(
    files: Files,
    unwanted: Collection[str],
    folder: Path,
    swaps: Swaps = NO_SWAPS,
    *,
    save_wheels: bool = False,
) -> Updated:
    """Write the `files` that differ, and remove the `unwanted` that are not among them.

    The folder must be `opened`. The user's files are saved aside first. `save_wheels` treats every wheel as
    the user's, for a recipe that comes from elsewhere.
    """
    names = [*dict.fromkeys((*files, *unwanted))]
    present = {name: sha256_file(folder / name) for name in names if (folder / name).is_file()}
    written = [name for name in files if name not in present or present[name] != sha256_of(files[name])]
    removed = [name for name in names if name not in files and os.path.lexists(folder / name)]
    _require_places([*written, *removed], folder)
    require_movable(folder.resolve(), swaps.folders)

    adopted, gone = _adopted_in(folder), {*written, *removed}
    only_copies = adopted | _irreplaceable_wheels(folder, save_wheels)
    # A local LoRA adapter may be the only copy too, since further training overwrites its source.
    only_copies |= {name for name in names if name.startswith(_LORA)}
    ours = {name: sha256 for name, sha256 in recorded_in(folder).items() if name not in only_copies}
    theirs = [name for name in not_ours(folder, names, ours, known=present) if name != RECIPE_FILES]

    changed = {name: files[name] for name in written}
    staying = {name for name in theirs if not name.startswith((_OURS, _LORA, f"{WHEELS}/"))} | adopted
    if staying - gone != adopted:
        changed[ADOPTED] = json_bytes({"format": _ADOPTED_FORMAT, "names": sorted(staying - gone)})
    if differs := changed or removed or swaps.folders:
        _stage(changed, removed, present, swaps, folder)
        flush_tree(folder / STAGING / _OURS)  # Otherwise a power cut could leave empty files.
    saved = save_aside(folder, [*(name for name in theirs if name in gone), *swaps.theirs()], folder)
    if differs:
        swap_in(folder / STAGING / _OURS, folder / _OURS)
        flush([folder])
        saved += apply_pending(folder)
    for name in set(PROGRAMS) & files.keys():
        if not os.access(folder / name, os.X_OK):
            (folder / name).chmod(0o755)
    return Updated([name for name in written if name != RECIPE_FILES], removed, saved)


def _require_places(names: Collection[str], folder: Path) -> None:
    """Refuse an update early if a file is where it needs a folder, or a folder is where it needs a file."""
    one_in_each_folder = {stays_inside(name) and name.rpartition("/")[0]: name for name in names}
    for name in one_in_each_folder.values():
        nearest = next(each for each in inside(folder, name).parents if os.path.lexists(each))
        if not nearest.is_dir():
            raise Failure(f"{nearest} is in the way of the bundle's {name}", "Move it away.")
    for name in names:
        if (path := folder / name).is_dir() and not path.is_symlink():
            raise Failure(f"{path} is in the way of the bundle's {name}", "Move it away.")


def require_movable(root: Path, names: Iterable[str]) -> None:
    """Refuse to replace folders that are read-only, or that are, contain or are inside a nested mount."""
    replaced = [root / name for name in names]
    for path in (*replaced, *(each.parent for each in replaced)):
        if path.is_dir() and not os.access(path, os.W_OK):
            raise Failure(f"{path} is read-only", "Make it writable, or name another folder with -o.")
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        escaped = line.split(b" ")[4]
        point = Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)))
        if root in point.parents and any(point.is_relative_to(p) or point in p.parents for p in replaced):
            raise Failure(
                f"{point} is mounted inside {root}, where a folder has to be replaced",
                "Unmount it first. TTBUNDLE_STATE_DIR keeps the state on another disk.",
            )


def _adopted_in(folder: Path) -> set[str]:
    try:
        return read_record(folder / ADOPTED, _ADOPTED_FORMAT, lambda data: set(data["names"]))
    except FileNotFoundError:
        return set()
    except Failure:
        return set(recorded_in(folder))  # With the record damaged, any recipe file may be an edit.


def _irreplaceable_wheels(folder: Path, every: bool) -> set[str]:
    """Name the wheels that came by --wheel, or `every` wheel. The bundle may have their only copies."""
    if not every:
        with suppress(Failure, FileNotFoundError):
            return {f"{WHEELS}/{wheel.file}" for wheel in read_lock(folder / LOCK).wheels if wheel.given}
    return {name for name, _ in walk(folder / WHEELS, f"{WHEELS}/")}


def _stage(
    changed: Files, removed: list[str], present: Mapping[str, str], swaps: Swaps, folder: Path
) -> None:
    """Stage the next `.ttbundle/`, with the changes to all other files in its `pending/` folder."""
    staging, gone = folder / STAGING, {*changed, *removed}
    old = (name for name, _ in walk(folder / _OURS, _OURS) if name not in gone)
    link_files(folder, staging, [name for name in old if not (is_bytecode(name) and source_of(name) in gone)])
    outside = [name for name in changed if not name.startswith(_OURS)]
    removals = [name for name in removed if not name.startswith(_OURS)]
    changes = PendingUpdate(outside, removals, present, [*swaps.folders], swaps.surveyed)
    places = {name: f"{PENDING}/{number}" for number, name in enumerate(outside)}
    contents = {**changed, f"{PENDING}/{CHANGES}": changes.to_bytes()}
    make_parents(staging, [places.get(name, name) for name in contents])
    for name, content in contents.items():
        path = staging / places.get(name, name)
        mode = 0o755 if name in PROGRAMS else 0o644
        if isinstance(content, Path):
            if name.startswith(_LORA):  # Private weights stay private.
                mode &= content.stat().st_mode & modes_allowed_in(content.parent) | 0o600
            copy_hashed(content, path, mode)
        else:
            path.write_bytes(content)
        path.chmod(mode)
    for number, staged in enumerate(swaps.folders.values()):
        staged.rename(staging / PENDING / f"new-{number}")


def sha256_of(content: bytes | Path) -> str:
    """Hash one of a recipe's `Files`."""
    return sha256_file(content) if isinstance(content, Path) else hashlib.sha256(content).hexdigest()
