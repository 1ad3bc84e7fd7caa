"""The list of a recipe's files, and the second half of updating them.

An update is committed by one exchange of `.ttbundle/`, whose `pending/` holds the changes to files outside
it. Whoever opens the bundle next applies those, so a kill leaves the old recipe or the new one.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ttbundle.runtime.errors import Failure
from ttbundle.runtime.files import json_bytes, read_versioned, remove_tree

FORMAT = 1
RECIPE_FILES = ".ttbundle/files.json"
PENDING = ".ttbundle/pending"
CHANGES = "changes.json"
"""In PENDING: {"replace": [path], "remove": [path]}. The nth replacement's content is the file named n."""


def read_recipe_files(root: Path) -> dict[str, str]:
    """Path -> sha256, for every file of the recipe but the list itself."""
    remedy = "Make the bundle again with `ttbundle build`."
    files = read_versioned(root / RECIPE_FILES, FORMAT, remedy).get("files")
    if not isinstance(files, dict) or any(name[:1] == "/" or ".." in name.split("/") for name in files):
        raise Failure(f"{root / RECIPE_FILES} is damaged", remedy)
    return files


def recipe_files_bytes(digests: Mapping[str, str]) -> bytes:
    return json_bytes({"format": FORMAT, "files": dict(sorted(digests.items()))})


def finish_update(root: Path) -> None:
    """Each step may be done twice, or by two processes at once."""
    pending = root / PENDING
    try:
        changes = json.loads((pending / CHANGES).read_bytes())
    except FileNotFoundError:
        return
    for name in changes["remove"]:
        with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            (root / name).unlink()
        with suppress(OSError):  # Up to the first folder that holds something else.
            for parent in list(Path(name).parents)[:-1]:
                remove_tree(root / parent / "__pycache__")
                (root / parent).rmdir()
    for number, name in enumerate(changes["replace"]):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            (pending / str(number)).replace(root / name)
    with suppress(FileNotFoundError):
        remove_tree(pending)
