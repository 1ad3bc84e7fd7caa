"""The package store: each package unpacked once, as it will lie in an environment, with its files' hashes."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import read_versioned
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.tree import Tree, scan
from ttbundle.runtime.bundle.lockfile import Lock, Package

FORMAT = 1
"""Part of each entry's name. Raise it when `layout` changes what an entry holds."""


@dataclass(frozen=True)
class Entry:
    folder: Path

    @property
    def files(self) -> Path:
        return self.folder / "files"

    def tree(self) -> Tree | None:
        """What it should hold, or None if it is missing or its list is damaged."""
        try:
            return Tree.from_json(read_versioned(self.folder / "tree.json", FORMAT, ""))
        except (OSError, Failure, KeyError, TypeError, ValueError, AttributeError):
            return None

    def land(self, staging: Path) -> Tree:
        """Take over a scratch folder that holds `files/`."""
        tree = scan(staging / "files")
        listing = {"format": FORMAT, **tree.to_json()}
        (staging / "tree.json").write_text(json.dumps(listing))
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        if self.tree() is None:
            self.discard(staging.parent)
        try:
            staging.rename(self.folder)
        except OSError:
            if self.tree() is None:  # Or else another install has just landed the same.
                raise
        return tree

    def mark_used(self) -> None:
        with suppress(OSError):
            os.utime(self.folder)

    def discard(self, scratch: Path) -> None:
        with suppress(FileNotFoundError):
            self.folder.rename(scratch / os.urandom(8).hex())


@dataclass(frozen=True)
class Store:
    root: Path

    @property
    def tools(self) -> Path:
        return self.root / "tools"

    @property
    def proofs(self) -> Path:
        return self.root / "proofs"

    def unpacked(self, package: Package, python: str) -> Entry:
        return Entry(self.root / "packages" / _key(package, python))

    def bytecode(self, package: Package, python: str) -> Entry:
        return Entry(self.root / "bytecode" / _key(package, python))

    @contextmanager
    def in_use(self) -> Iterator[Path]:
        """Keep `prune` away, and lend a scratch folder on the store's disk."""
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.root / "use.lock", "Waiting for a prune to end", shared=True))
                with locked(self.root / "tmp.lock", "Waiting for another install to clear up"):
                    self._sweep()
                    scratch = Path(tempfile.mkdtemp(dir=self.root / "tmp"))
                    stack.enter_context(locked(scratch / "owner"))
            except OSError as error:
                raise Failure(
                    f"cannot write to the package store {self.root}: {error.strerror}",
                    "Set TTBUNDLE_CACHE_DIR to a folder that you can write to, with a few gigabytes free.",
                ) from None
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            yield scratch

    def _sweep(self) -> None:
        """Remove the scratch folders of installs that were killed."""
        (self.root / "tmp").mkdir(exist_ok=True)
        for scratch in (self.root / "tmp").iterdir():
            with suppress(OSError), (scratch / "owner").open("a") as owner:
                fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(scratch)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with locked(self.root / "use.lock", "Waiting for installs to end"):
            yield

    def filling(self, lock: Lock) -> AbstractContextManager[object]:
        """One install fills the store at a time, so that the others reuse what it fetched."""
        if all(self.unpacked(package, lock.request.python).folder.exists() for package in lock.packages):
            return nullcontext()
        return locked(self.root / "fill.lock", "Waiting for another install to fill the package store")


def open_store(environ: Mapping[str, str]) -> Store:
    # Path.home() raises for a container's user who has no home. Only using the store may fail.
    caches = environ.get("XDG_CACHE_HOME") or Path("/", os.path.expanduser("~"), ".cache")  # noqa: PTH111
    return Store(Path(environ.get("TTBUNDLE_CACHE_DIR") or Path(caches, "ttbundle")).resolve())


def _key(package: Package, python: str) -> str:
    return f"{package.sha256}-py{python}-v{FORMAT}"
