"""Choosing which of a source's files go into its wheel, and writing that wheel reproducibly."""

import base64
import csv
import io
import os
import shutil
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hashes import digest_of, sha256_file
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle.code import is_generated
from ttbundle.spec.paths import require_shippable

MAX_FILES = 50_000
MAX_BYTES = 10**9
BUILD_FILES = ("pyproject.toml", "setup.py")
MEDIA = (
    *("bmp", "gif", "jpeg", "jpg", "png", "svg", "tif", "tiff", "webp"),
    *("avi", "flac", "mov", "mp3", "mp4", "ogg", "wav", "ipynb", "pdf"),
    *("ckpt", "gguf", "onnx", "pt", "pth", "refpt", "safetensors", "tensorbin"),
)
"""The extensions of images, audio, video, documents and weights, which a plain package leaves out."""
_LITTER = ("__pycache__", ".pyc", ".egg-info", "~")


class SourceTree(NamedTuple):
    """The files of a source that may enter its wheel."""

    folder: Path
    shown: str
    """The source, as messages name it."""
    files: Mapping[str, Path]
    sha256: str


def is_project(names: Collection[str]) -> bool:
    """Return whether these file names include a pyproject.toml or a setup.py."""
    return any(name in names for name in BUILD_FILES)


def require_small(shown: str, count: int, total: int) -> None:
    """Refuse a source that is far larger than any package."""
    if count > MAX_FILES or total > MAX_BYTES:
        raise BadUsage(
            f"{shown} has more than {MAX_FILES} files or {size(MAX_BYTES)}, too much to build a wheel from",
            "Name the package's own folder (in git: #subdirectory=DIR), or build its wheel yourself.",
        )


def read_tree(folder: Path, shown: str) -> SourceTree:
    """List and hash a source, without hidden files (.git and .env contain secrets) or earlier builds."""
    project = any((folder / name).is_file() for name in BUILD_FILES)

    def skip(name: str, entry: os.DirEntry[str]) -> bool:
        if entry.name.startswith(".") or entry.name.endswith(_LITTER):
            return True
        if entry.is_dir():
            return (project and name in ("build", "dist")) or is_generated(entry)
        return not project and entry.name.rpartition(".")[2].lower() in MEDIA

    files, strays, total = {}, [], 0
    for name, entry in walk(folder, skip=skip):
        if entry.is_file() and (not entry.is_symlink() or Path(entry).resolve().is_relative_to(folder)):
            files[name] = Path(entry)
            total += entry.stat().st_size
        else:
            strays.append(name)
        require_small(shown, len(files) + len(strays), total)
    if strays:
        some = ", ".join(strays[:5]) + (f" and {len(strays) - 5} more" if strays[5:] else "")
        say(f"Leaving out of {shown} what is neither a file nor a link to one of its own: {some}")
    hashes = {name: [sha256_file(path), _is_executable(path)] for name, path in files.items()}
    return SourceTree(folder, shown, files, digest_of(hashes))


def write_wheel(wheel: Path, files: Mapping[str, Path], shown: str) -> None:
    """Write `files`, which contain a .dist-info folder, as a wheel with a new RECORD."""
    require_shippable(files, shown)
    info = next(name.partition("/")[0] for name in files if name.partition("/")[0].endswith(".dist-info"))
    record, rows = f"{info}/RECORD", io.StringIO()
    # Nothing is compressed, because each host's zlib would give other bytes.
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in sorted(files.keys() - {record}):
            path = files[name]
            with path.open("rb") as source, archive.open(_member(name, _is_executable(path)), "w") as target:
                shutil.copyfileobj(source, target)
            digest = base64.urlsafe_b64encode(bytes.fromhex(sha256_file(path))).decode().rstrip("=")
            csv.writer(rows).writerow((name, f"sha256={digest}", path.stat().st_size))
        csv.writer(rows).writerow((record, "", ""))
        archive.writestr(_member(record, executable=False), rows.getvalue())


def _member(name: str, executable: bool) -> zipfile.ZipInfo:
    if not name.isprintable():
        raise BadUsage(f"a wheel cannot contain a file named {name!r}", "Rename it, or remove it.")
    member = zipfile.ZipInfo(name)
    member.external_attr = (0o100755 if executable else 0o100644) << 16
    return member


def _is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)
