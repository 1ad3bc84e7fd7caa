"""Building a wheel from an sdist, a project, a plain package folder or git. The store keeps each one."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ttbundle.recipe.from_source import git, plain_package, project
from ttbundle.recipe.from_source.files import SourceTree, is_project, read_tree, require_small
from ttbundle.runtime.base.hashes import digest_of, sha256_file
from ttbundle.runtime.base.secrets import redact
from ttbundle.runtime.bundle.lockfile import Package, Request
from ttbundle.runtime.packages import tools
from ttbundle.runtime.packages.store import Store
from ttbundle.runtime.packages.wheels import describe
from ttbundle.spec.git_source import GitSource

_FORMAT = 1
"""Part of each stored wheel's key. Raise it when the same source would give another wheel."""
_SOURCE_HASH = "source.sha256"

Built = tuple[Package, Path]


def from_sdist(sdist: Path, store: Store, request: Request) -> Built:
    """Return the wheel of a source archive."""
    require_small(str(sdist), 1, sdist.stat().st_size)
    source_hash = sha256_file(sdist)

    def build(scratch: Path, output: Path) -> str:
        project.build_with_uv(sdist.absolute(), str(sdist), store, scratch, output)
        return source_hash

    return _stored([source_hash], build, store, request)


def from_folder(name: str | None, folder: Path, store: Store, request: Request) -> Built:
    """Return the wheel of a project or a plain package, as its files are now."""
    tree = read_tree(folder.resolve(), str(folder))
    # A plain package takes its names from outside its files.
    names = [] if is_project(tree.files) else [name, tree.folder.name]
    package, wheel = _stored([tree.sha256, *names], partial(_build, name, tree, store), store, request)
    return replace(package, commit=git.commit_of_checkout(tree.folder)), wheel


def from_git(
    name: str | None, source: GitSource, store: Store, request: Request, pins: Iterable[Package]
) -> Built:
    """The wheel of a folder in git. A ref keeps the commit that it has in the first of `pins` to know it."""
    address = digest_of([re.sub(r"//[^/]*@", "//", source.url), source.ref, source.folder])[:16]
    commit = next((each.commit for each in pins if each.git_source == address), "")
    commit = commit or git.resolve(source, store)
    shown = redact(f"{source.url}@{commit[:12]}") + (f" ({source.folder})" if source.folder else "")

    def build(scratch: Path, output: Path) -> str:
        return _build(name, read_tree(git.check_out(source, commit, scratch), shown), store, scratch, output)

    package, wheel = _stored([commit, source.folder, name], build, store, request)
    return replace(package, commit=commit, git_source=address), wheel


def _build(name: str | None, tree: SourceTree, store: Store, scratch: Path, output: Path) -> str:
    if is_project(tree.files):
        project.build(name, tree, store, scratch, output)
    else:
        plain_package.build(name, tree, scratch, output)
    return tree.sha256


def _stored(
    key: list[str | None], build: Callable[[Path, Path], str], store: Store, request: Request
) -> Built:
    """The store's wheel for this key.

    If there is none, `build` gets a scratch folder and the wheel's folder, and returns the source's hash.
    """

    def fill(scratch: Path, output: Path) -> None:
        (output / _SOURCE_HASH).write_text(build(scratch, output))

    folder = tools.made_once(store, "wheel", digest_of([_FORMAT, *key]), fill)
    (wheel,) = folder.glob("*.whl")
    package = describe(wheel, "local", wheel.name, request)
    return replace(package, source_sha256=(folder / _SOURCE_HASH).read_text()), wheel
