"""Noticing that a bundle is older than the spec, the adapter or the local weights that it was built from.

A recipe names no path of the host, so `build` notes the bundle's sources in the user's store.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.hashes import digest_of, sha256_file
from ttbundle.runtime.base.records import read_record, write_record
from ttbundle.runtime.bundle import ADAPTERS, LOCAL_LORA, SPEC
from ttbundle.runtime.bundle.code import code_in
from ttbundle.runtime.bundle.recipe_files import read_recipe_files
from ttbundle.runtime.packages.store import Store
from ttbundle.runtime.weights.selection import is_essential

_FORMAT = 1
_AUTHORS = (f"{ADAPTERS}/", f"{LOCAL_LORA}/")


class Origin(NamedTuple):
    """The spec that a bundle was built from, and a source that has changed since, if there is one."""

    root: Path
    spec: Path
    changed: str | None

    @property
    def warning(self) -> Failure:
        """What to tell someone who is about to serve the bundle as it is."""
        return BadUsage(
            f"{self.changed} has changed since {self.root} was built",
            f"`ttbundle build {quote(str(self.spec))} -o {quote(str(self.root))}` applies the change.",
        )


class Watched(NamedTuple):
    """The folders of a bundle's adapter and local weights, and the files that they had at some moment."""

    code: str | None
    weights: str | None
    files: Mapping[str, list[int]]
    """Maps each weights file to its size and mtime, as it is too large to hash, and each code file to []."""

    @classmethod
    def of(cls, code: str | None, weights: str | None) -> Watched:
        """List the files that are in these folders now. Either folder may be None or missing."""
        files: dict[str, list[int]] = {}
        if code and Path(code).is_dir():
            files |= {str(path): [] for path in code_in(Path(code)).values()}
        for path in Path(weights).glob("*") if weights else ():
            if is_essential(path.name) and path.is_file():
                files[str(path)] = [path.stat().st_size, path.stat().st_mtime_ns]
        return cls(code, weights, files)

    def changes(self) -> list[str]:
        """Return the files that are new or modified since. Deleted weights do not count as a change."""
        try:
            now = Watched.of(self.code, self.weights).files
        except Failure:
            return [str(self.code)]
        return [path for path, status in now.items() if self.files.get(path) != status]


def note_origin(
    store: Store, root: Path, specs: Sequence[Path], recipe: Mapping[str, bytes | Path], watched: Watched
) -> None:
    """Remember what a bundle was just built from: its spec, those that it extends, and its adapters."""
    code = [file for name, file in recipe.items() if name.startswith(_AUTHORS) and isinstance(file, Path)]
    with suppress(OSError):  # A read-only store must not fail the build.
        files = {str(path): sha256_file(path) for path in (*specs, *code)}
        note = {"spec": str(specs[0]), "recipe": _recipe_digest(root), "sources": files, "watched": watched}
        write_record(_note_of(store, root), _FORMAT, **note)


def origin_of(store: Store, root: Path) -> Origin | None:
    """Return the bundle's Origin, or None if it was not built here (as after a pull) or its spec is gone."""
    with suppress(OSError, Failure, KeyError):
        note = read_record(_note_of(store, root), _FORMAT, dict)
        if note["recipe"] == _recipe_digest(root) and Path(note["spec"]).is_file():
            changed = (path for path, sha256 in note["sources"].items() if _differs(Path(path), sha256))
            first = next(changed, None) or next(iter(Watched(*note["watched"]).changes()), None)
            return Origin(root, Path(note["spec"]), first)
    return None


def refuse_edited_spec(root: Path) -> None:
    """Refuse a bundle whose own spec was edited, since a start reads only what a build made of it."""
    try:
        built, found = read_recipe_files(root)[SPEC], sha256_file(root / SPEC)
    except (OSError, Failure, KeyError):
        return  # A server needs neither file, and `verify` reports on both.
    if found != built:
        raise BadUsage(
            f"{root / SPEC} was edited after the last build",
            f"`ttbundle build {quote(str(root))}` applies the edit. With no ttbundle here, undo it, "
            "and give run.sh the setting as an argument.",
        )


def _differs(path: Path, sha256: str) -> bool:
    return not path.is_file() or sha256_file(path) != sha256


def _note_of(store: Store, root: Path) -> Path:
    return store.root / "origins" / f"{digest_of(os.path.realpath(root))[:32]}.json"


def _recipe_digest(root: Path) -> str:
    files = read_recipe_files(root)
    return digest_of({name: files[name] for name in files if name.startswith((SPEC, *_AUTHORS))})
