"""Building a wheel from an sdist, a project, a plain package folder or git. The store caches each wheel."""

import re
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import tomli

from ttbundle.recipe.from_source import git, plain_package
from ttbundle.recipe.from_source.files import SourceTree, is_project, read_tree, require_small, write_wheel
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.hashes import digest_of, sha256_file
from ttbundle.runtime.base.secrets import redact
from ttbundle.runtime.base.tree import make_parents
from ttbundle.runtime.bundle.lockfile import Package, Request
from ttbundle.runtime.packages import tools
from ttbundle.runtime.packages.names import name_of
from ttbundle.runtime.packages.store import Store
from ttbundle.runtime.packages.wheels import describe_wheel
from ttbundle.spec.paths import require_shippable
from ttbundle.spec.values import GitSource

_FORMAT = 1
"""Part of each cached wheel's key. Increase it when the same source would give a different wheel."""
_SOURCE_HASH = "source.sha256"

Built = tuple[Package, Path]


def from_sdist(sdist: Path, store: Store, request: Request) -> Built:
    """Return the wheel of a source archive."""
    require_small(str(sdist), 1, sdist.stat().st_size)
    source_hash = sha256_file(sdist)

    def build(scratch: Path, output: Path) -> str:
        _build_with_uv(sdist.absolute(), str(sdist), store, scratch, output)
        return source_hash

    return _stored([source_hash], build, store, request)


def from_folder(name: str | None, folder: Path, store: Store, request: Request) -> Built:
    """Return the wheel of a project or a plain package, as its files are now."""
    tree = read_tree(folder.resolve(), str(folder))
    # A plain package's wheel also depends on the given name and the folder's name, so both are in the key.
    names = [] if is_project(tree.files) else [name, tree.folder.name]
    package, wheel = _stored([tree.sha256, *names], partial(_build, name, tree, store), store, request)
    return replace(package, commit=git.commit_of_checkout(tree.folder)), wheel


def from_git(
    name: str | None, source: GitSource, store: Store, request: Request, pins: Iterable[Package]
) -> Built:
    """Return the wheel of a folder in git. If one of `pins` has a commit for this source, it is reused."""
    address = digest_of([re.sub(r"//[^/]*@", "//", source.url), source.ref, source.folder])[:16]
    commit = next((each.commit for each in pins if each.git_source == address), "")
    commit = commit or git.resolve(source, store)
    shown = redact(f"{source.url}@{commit[:12]}") + (f" ({source.folder})" if source.folder else "")

    def build(scratch: Path, output: Path) -> str:
        return _build(name, read_tree(git.check_out(source, commit, scratch), shown), store, scratch, output)

    package, wheel = _stored([commit, source.folder, name], build, store, request)
    return replace(package, commit=commit, git_source=address), wheel


def check(name: str, path: Path) -> None:
    """Run the checks on a folder or an sdist that do not need it to be built."""
    if path.is_file():
        require_small(str(path), 1, path.stat().st_size)
    elif is_project((tree := read_tree(path.resolve(), str(path))).files):
        _require_name(name, tree)
    else:
        require_shippable(plain_package.contents(name, tree)[0], tree.shown)


def _build(name: str | None, tree: SourceTree, store: Store, scratch: Path, output: Path) -> str:
    if not is_project(tree.files):
        plain_package.build(name, tree, scratch, output)
        return tree.sha256
    _require_name(name, tree)
    # Build in a copy, so that the build neither writes into the source nor sees its hidden files.
    make_parents(copy := scratch / "project", list(tree.files))
    for file, path in tree.files.items():
        shutil.copy(path, copy / file)
    _build_with_uv(copy, tree.shown, store, scratch, output)
    return tree.sha256


def _require_name(name: str | None, tree: SourceTree) -> None:
    """Refuse a project whose pyproject.toml declares another name, before a long build is wasted on it."""
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        declared = name_of(tomli.loads(tree.files["pyproject.toml"].read_text("utf-8"))["project"]["name"])
        if name not in (None, declared):
            raise BadUsage(
                f"{tree.shown} is the project {declared}, not {name}",
                "Name the package's own folder (in git: #subdirectory=DIR).",
            )


def _build_with_uv(source: Path, shown: str, store: Store, scratch: Path, output: Path) -> None:
    """Build a folder or an sdist, and write its wheel into `output` with no timestamps of this build."""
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


def _stored(
    key: list[str | None], build: Callable[[Path, Path], str], store: Store, request: Request
) -> Built:
    """Return the wheel that the store has cached under `key`.

    On a cache miss, `build(scratch, output)` writes the wheel into `output` and returns the source's hash.
    """

    def fill(scratch: Path, output: Path) -> None:
        (output / _SOURCE_HASH).write_text(build(scratch, output))

    folder = tools.made_once(store, "wheel", digest_of([_FORMAT, *key]), fill)
    (wheel,) = folder.glob("*.whl")
    package = describe_wheel(wheel, "local", wheel.name, request)
    return replace(package, source_sha256=(folder / _SOURCE_HASH).read_text()), wheel
