"""`ttbundle unpack`: check every file as it arrives, and then update the folder in place, in one commit.

Only the paths that the archive brings are replaced. The state and the user's own files are never moved.
"""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ttbundle.recipe import writer
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.files import remove_tree, require_space
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.base.locks import in_use, is_in_use
from ttbundle.runtime.base.ownership import not_ours, save_aside
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import LOCK, PLAN
from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.runtime.bundle.parts import Incoming, Part
from ttbundle.runtime.bundle.plan import read_plan
from ttbundle.runtime.bundle.recipe_files import RECIPE_FILES, Swaps, is_inside
from ttbundle.runtime.targets import target_for
from ttbundle.ship.archive.layout import BadArchive, Manifest
from ttbundle.ship.archive.reader import extract, reading
from ttbundle.verify.check import COMMON_PARTS
from ttbundle.verify.recipe import strays

_SLACK_PER_FILE = 2048
"""The disk space that a file wastes on average: half of a 4 KiB block."""


class Unpacked(NamedTuple):
    """What `unpack` reports."""

    bundle: Path
    digest: str
    entries: int
    unpacked_bytes: int
    updated: bool
    saved: Sequence[Path]


def unpack(archive: Path, output: Path | None, environ: Mapping[str, str]) -> Unpacked:
    """Extract an archive, or standard input for `-`, into a new folder or over an older version."""
    source = sys.stdin.fileno() if str(archive) == "-" else archive
    with open(source, "rb", buffering=0, closefd=isinstance(source, Path)) as file:
        if file.isatty():
            raise BadUsage("an archive cannot be read from a terminal", "Name its file, or pipe it in.")
        with reading(file) as (manifest, stream):
            if not {PLAN, LOCK, RECIPE_FILES} <= manifest.digests.keys():
                raise BadArchive("the archive contains no bundle")
            root = (output or Path(manifest.name)).resolve()
            point_hints_at(bundle=root)
            with writer.opened(root) as staging, ExitStack() as cleanup:
                # As after an install, only the mode of the bundle's own folder restricts access.
                cleanup.callback(os.umask, os.umask(0o022))
                writer.require_name(root, manifest.name, "the archive")
                updated, unpacked = (root / RECIPE_FILES).exists(), staging / "unpacked"
                unpacked.mkdir()
                began = unpacked.stat().st_ctime_ns
                saved = _update(root, unpacked, began, stream, manifest, environ)
                _chown_to_owner(root, manifest, began)
    return Unpacked(root, manifest.digest, len(manifest.members), manifest.size, updated, saved)


def _update(
    root: Path, unpacked: Path, began: int, stream: BinaryIO, manifest: Manifest, environ: Mapping[str, str]
) -> list[Path]:
    digests, incoming = manifest.digests, dict[str, Sequence[str] | None]()
    with ExitStack() as locks:

        def claim(parts: Iterable[Part]) -> None:
            for part in parts:
                incoming.update(locks.enter_context(part.receiving(root, environ, digests)))
            writer.require_movable(root, [name for name, theirs in incoming.items() if theirs is not None])

        claim(COMMON_PARTS)  # Claim these before extracting, so that a refusal does not wait for gigabytes.
        busy = [name for name, theirs in incoming.items() if theirs is not None and is_in_use(root / name)]
        needed = manifest.size + len(manifest.members) * _SLACK_PER_FILE
        require_space(
            root, needed, "the archive", "Free some space, or name a folder on another disk with -o."
        )
        extract(stream, manifest, unpacked)
        of_target = target_for(read_plan(unpacked / PLAN).kind).parts()
        read_lock(unpacked / LOCK)
        claim(of_target)

        _move_beside_busy(
            root, unpacked, incoming, [name for name in busy if os.path.lexists(unpacked / name)]
        )
        swaps, saved = _take_out_parts(root, unpacked, incoming)
        # All that no part claimed is the recipe, with the edits that were packed.
        files: dict[str, Path] = {name: unpacked / name for name, _ in walk(unpacked)}
        links = {name: files.pop(name) for name in list(files) if files[name].is_symlink()}
        saved += save_aside(root, not_ours(root, links), root)
        recorded = writer.recorded_in(root)
        old = [*recorded, *strays(root, recorded, [part.folder for part in (*COMMON_PARTS, *of_target)])]
        unwanted = [name for name in old if name not in links]
        done = writer.change(files, unwanted, root, Swaps(swaps | links, began), save_wheels=True)
    return saved + done.saved


def _move_beside_busy(
    root: Path, unpacked: Path, incoming: dict[str, Sequence[str] | None], busy: list[str]
) -> None:
    """Redirect each folder that a running server uses to a sibling path, for the next restart to use."""
    for name in busy:
        other = next(filter(None, (part.beside(root, unpacked / name) for part in COMMON_PARTS)), None)
        if not other:
            raise in_use(root / name)
        incoming[name] = None
        if not os.path.lexists(root / other):
            incoming[other] = ()
            (unpacked / name).rename(unpacked / other)
        else:
            say(f"Keeping {root / other}, which has the same version as the archive's {name}/")


def _take_out_parts(root: Path, unpacked: Path, incoming: Incoming) -> tuple[dict[str, Path], list[Path]]:
    """Move the parts' paths out of `unpacked`, and save the user's files in the folders that they replace."""
    swaps, edits = {}, []
    for number, (name, theirs) in enumerate(incoming.items()):
        if theirs is not None and not is_inside(root, name):
            say(f"Keeping your link on the way to {root / name}, and leaving out what the archive has for it")
        elif theirs is not None and os.path.lexists(unpacked / name):
            swaps[name] = (unpacked / name).rename(unpacked.with_name(f"part-{number}"))
            # If the folder is a symlink, save only the link and leave its target's files alone.
            edits += [name] if (root / name).is_symlink() else [f"{name}/{each}" for each in theirs]
        remove_tree(unpacked / name)
    return swaps, save_aside(root, not_ours(root, edits), root)


def _chown_to_owner(root: Path, manifest: Manifest, began: int) -> None:
    """When running as root, chown the new files to the folder's owner, such as a service's user."""
    owner = root.stat()
    if os.geteuid() or not owner.st_uid:
        return
    brought = {root / member.path for member in manifest.members}
    for path in root.rglob("*"):
        with suppress(FileNotFoundError):
            status = path.lstat()
            if not status.st_uid and (path in brought or status.st_ctime_ns >= began):
                os.lchown(path, owner.st_uid, owner.st_gid)
