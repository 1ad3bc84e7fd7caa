"""Walking a folder, listing its files by hash, and copying them so that every hash is checked."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ttbundle.runtime.base.hashes import copy_hashed, sha256_file

# Plain strings and `os` throughout: this runs for each of 70,000 files, where a Path would double the time.
# ruff: noqa: PTH103, PTH115


class File(NamedTuple):
    """What a record knows of one file."""

    sha256: str
    size: int
    executable: bool


class Tree(NamedTuple):
    """Files and symbolic links, by their relative paths."""

    files: Mapping[str, File] = {}
    links: Mapping[str, str] = {}

    def to_json(self) -> dict[str, Any]:
        """Return the form in which records store a tree."""
        return {"files": self.files, "links": self.links}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Tree:
        """Read what `to_json` gave."""
        return cls({name: File(*row) for name, row in data["files"].items()}, dict(data["links"]))


Skip = Callable[[str, os.DirEntry[str]], bool]


def walk(
    root: str | Path, prefix: str = "", skip: Skip | None = None
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield every file and link below `root`, by its relative path. Links are not followed.

    A file or folder for which `skip` returns true is left out, and such a folder is never read.
    """
    try:
        entries = sorted(os.scandir(root), key=lambda entry: entry.name)
    except FileNotFoundError:
        return
    for entry in entries:
        if skip and skip(prefix + entry.name, entry):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from walk(entry.path, f"{prefix}{entry.name}/", skip)
        else:
            yield prefix + entry.name, entry


def walk_through_links(
    root: str | Path, prefix: str = "", skip: Skip | None = None, above: Sequence[Path] = ()
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Like `walk`, but follow symlinks to folders. A symlink that would loop is yielded, and not followed.

    `skip` may raise to stop a runaway walk. `above` is for the recursion: the folders that led here.
    """
    top = Path(root).resolve(strict=True)
    for name, entry in walk(top, prefix, skip):
        if entry.is_dir():
            on_the_way = [*above, *(each for each in Path(entry).parents if each.is_relative_to(top))]
            if Path(entry).resolve() not in on_the_way:
                yield from walk_through_links(entry.path, f"{name}/", skip, on_the_way)
                continue
        yield name, entry


def statuses(folder: Path) -> dict[str, os.stat_result]:
    """Return the status of each file and link below a folder, by its relative path."""
    found = {}
    for name, entry in walk(folder):
        with suppress(FileNotFoundError):  # A running server may rename its temporary file.
            found[name] = entry.stat(follow_symlinks=False)
    return found


def bytes_in(*folders: Path) -> int:
    """Return the size of all the files below these folders."""
    return sum(status.st_size for folder in folders for status in statuses(folder).values())


def scan(root: Path) -> Tree:
    """Hash every file below a folder."""
    files, links = {}, {}
    for name, entry in walk(root):
        if entry.is_symlink():
            links[name] = os.readlink(entry)
        else:
            status = entry.stat()
            files[name] = File(sha256_file(entry.path), status.st_size, bool(status.st_mode & 0o100))
    return Tree(files, links)


def make_parents(root: str | Path, names: Sequence[str]) -> None:
    """Make the parent folders of these files."""
    for folder in sorted({name.rpartition("/")[0] for name in names}):
        os.makedirs(f"{root}/{folder}", exist_ok=True)


def copy_files(source: Path, target: Path, files: Mapping[str, File], link: bool) -> bool:
    """Copy files, or with `link` try to hard-link them. Return False if one is missing or fails its hash."""
    make_parents(target, list(files))
    for name, file in files.items():
        old, new = f"{source}/{name}", f"{target}/{name}"
        try:
            if link and hard_link(old, new):
                found = sha256_file(new)
            else:
                found = copy_hashed(old, new, 0o755 if file.executable else 0o644)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False
        if found != file.sha256:
            return False
    return True


def link_files(source: Path, target: Path, names: Sequence[str]) -> None:
    """Hard-link files and links without reading them. A disk that has no hard links gets copies."""
    make_parents(target, names)
    for name in names:
        if not hard_link(old := f"{source}/{name}", new := f"{target}/{name}"):
            import shutil  # A start imports this module, and shutil is slow to import.

            shutil.copy2(old, new, follow_symlinks=False)


def hard_link(old: str | Path, new: str | Path) -> bool:
    """Hard-link a file, and tell whether the disk allowed it."""
    try:
        os.link(old, new, follow_symlinks=False)
    except OSError:
        return False
    return True


def differing(root: Path, files: Mapping[str, File]) -> list[str]:
    """Return those of `files` that are missing from `root`, or contain something else."""
    return [name for name, file in files.items() if not _matches(f"{root}/{name}", file)]


def _matches(path: str, file: File) -> bool:
    try:
        status = os.lstat(path)
        alike = (status.st_size, bool(status.st_mode & 0o100)) == (file.size, file.executable)
        return alike and sha256_file(path) == file.sha256
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False
