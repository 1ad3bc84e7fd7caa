"""The list of a recipe's files, and the second half of updating them.

An update is committed by one exchange of `.ttbundle/`, whose `pending/` holds the changes to files outside
it. Whoever opens the bundle next applies those, so a kill leaves the old recipe or the new one.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import json_bytes, read_versioned, remove_tree
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.locks import locked

FORMAT = 1
RECIPE_FILES = ".ttbundle/files.json"
PENDING = ".ttbundle/pending"
CHANGES = "changes.json"
"""In PENDING, beside the files named 0, 1 and so on: the contents of the replacements, in their order."""
STAGING = ".ttbundle.new"


def read_recipe_files(root: Path) -> dict[str, str]:
    """Path -> sha256, for every file of the recipe but the list itself."""
    remedy = "Make the bundle again with `ttbundle build`."
    files = read_versioned(root / RECIPE_FILES, FORMAT, remedy).get("files")
    if not isinstance(files, dict) or any(name[:1] == "/" or ".." in name.split("/") for name in files):
        raise Failure(f"{root / RECIPE_FILES} is damaged", remedy)
    return files


def recipe_files_bytes(digests: Mapping[str, str]) -> bytes:
    return json_bytes({"format": FORMAT, "files": dict(sorted(digests.items()))})


def changes_bytes(replace: Sequence[str], remove: Sequence[str], found: Mapping[str, str]) -> bytes:
    """`found` has the sha256 of what lies under those names now, and may be lost."""
    return json_bytes({"replace": replace, "remove": remove, "found": found})


@contextmanager
def changing(root: Path) -> Iterator[None]:
    """One process at a time changes a recipe. It first finishes the update of one that was killed."""
    with locked(root, f"Waiting for another process that is changing {root}", folder=True):
        apply_pending(root)
        yield


def finish_update(root: Path) -> None:
    if (root / PENDING / CHANGES).exists():
        with changing(root):
            pass


def apply_pending(root: Path) -> None:
    """For whoever is `changing` the recipe. Each step may be done twice."""
    pending = root / PENDING
    try:
        changes = json.loads((pending / CHANGES).read_bytes())
        moves = {name: f"{PENDING}/{number}" for number, name in enumerate(map(str, changes["replace"]))}
        removals, found = [*map(str, changes["remove"])], dict(changes["found"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        remove_tree(pending)  # A power cut can leave it empty. A rebuild then mends the rest.
        return
    from ttbundle.runtime.base.ownership import save_aside

    moves = {name: source for name, source in moves.items() if (root / source).exists()}
    present = [name for name in (*moves, *removals) if _inside(root, name).is_file()]
    # Days may have passed since the kill.
    save_aside(root, [name for name in present if sha256_file(root / name) != found.get(name)], root)
    for name in removals:
        with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            (root / name).unlink()
        with suppress(OSError):  # Up to the first folder that holds something else.
            for parent in list(Path(name).parents)[:-1]:
                remove_tree(root / parent / "__pycache__")
                (root / parent).rmdir()
    for name, source in moves.items():
        _inside(root, name).parent.mkdir(parents=True, exist_ok=True)
        _inside(root, source).replace(root / name)
    remove_tree(pending)


def _inside(root: Path, name: str) -> Path:
    """The folder may be a stranger's, and even `verify` finishes its update."""
    plain = "\0" not in name and not {"", ".", ".."} & set(name.split("/"))
    if not (plain and Path(os.path.realpath((root / name).parent)).is_relative_to(root.resolve())):
        raise Failure(
            f"an update of {root} would change {name!r}, which lies outside it",
            f"Put a folder in the place of any link on that path, or remove {root / PENDING}.",
        )
    return root / name


def replace_file(root: Path, name: str, data: bytes) -> None:
    """Change one file and its entry in the list, both or neither. For whoever is `changing` the recipe."""
    staging, recorded = root / STAGING, read_recipe_files(root)
    remove_tree(staging)
    staging.mkdir()
    (staging / "0").write_bytes(data)
    (staging / "1").write_bytes(recipe_files_bytes(recorded | {name: sha256_file(staging / "0")}))
    found = {name: recorded.get(name, ""), RECIPE_FILES: sha256_file(root / RECIPE_FILES)}
    (staging / CHANGES).write_bytes(changes_bytes([name, RECIPE_FILES], [], found))
    staging.rename(root / PENDING)
    apply_pending(root)
