"""Building a source that has build files of its own, with uv."""

from __future__ import annotations

import shutil
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import tomli

from ttbundle.recipe.from_source.files import SourceTree, require_small, write_wheel
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.tree import make_parents
from ttbundle.runtime.packages import tools
from ttbundle.runtime.packages.names import name_of
from ttbundle.runtime.packages.store import Store


def build(name: str | None, tree: SourceTree, store: Store, scratch: Path, output: Path) -> None:
    """Build a copy of a project, so that the build neither litters the source nor sees its hidden files."""
    if name and (declared := _declared_name(tree)) not in (None, name):
        raise BadUsage(
            f"{tree.shown} is the project {declared}, not {name}",
            "Name the package's own folder (in git: #subdirectory=DIR).",
        )
    copy = scratch / "project"
    make_parents(copy, list(tree.files))
    for file, path in tree.files.items():
        shutil.copy(path, copy / file)
    build_with_uv(copy, tree.shown, store, scratch, output)


def build_with_uv(source: Path, shown: str, store: Store, scratch: Path, output: Path) -> None:
    """Build a folder or an sdist, and write its wheel into `output` without the times of this build."""
    say(f"Building a wheel from {shown}")
    built = scratch / "built"
    try:
        tools.uv(store, "build", "--wheel", "--python", sys.executable, "--out-dir", str(built), str(source))
    except tools.ToolFailed as failure:
        raise Failure(
            f"the build of {shown} failed:\n{failure.message}",
            "Fix the source, or build its wheel yourself and give that file.",
        ) from None
    (wheel,) = built.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        require_small(shown, len(members), sum(member.file_size for member in members))
        files = {member.filename: Path(archive.extract(member, scratch / "unpacked")) for member in members}
    for member in members:
        files[member.filename].chmod(0o755 if member.external_attr >> 16 & 0o100 else 0o644)
    write_wheel(output / wheel.name, files, shown)


def _declared_name(tree: SourceTree) -> str | None:
    """The name in pyproject.toml. Reading it first spares a long build of the wrong thing."""
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        return name_of(tomli.loads(tree.files["pyproject.toml"].read_text("utf-8"))["project"]["name"])
    return None
