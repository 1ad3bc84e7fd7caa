"""The package store: each package unpacked once, in an environment's layout, with its files' hashes.

TTBUNDLE_CACHE_DIR may contain other things too, so only names that match our patterns count as ours.
"""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import Failure, chown_hint
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.base.hashes import copy_hashed
from ttbundle.runtime.base.host import cache_home
from ttbundle.runtime.base.locks import is_locked, locked
from ttbundle.runtime.base.ownership import SCRATCH, not_ours, save_aside
from ttbundle.runtime.base.records import read_memo
from ttbundle.runtime.base.tree import Tree, bytes_in, scan, walk
from ttbundle.runtime.bundle.lockfile import Package, Request

LAYOUT = 2
"""Part of each entry's name. Raise it when `layout` changes what an entry contains."""
DEVICELESS = "+empty"
_LISTING, _LISTING_FORMAT = "tree.json", 1
_OWNER = "owner"
"""The file that a scratch folder's owner locks. Older bundles' installers rely on this name too."""
_ENTRY = re.compile(
    r"(packages|bytecode)/[0-9a-f]{64}-py3\.\d+-v\d+(\+\w+)?"
    r"|tools/(uv|conda|pinning|wheel|catalog)-(.+-)?[0-9a-f]{16,}"
)
_SCRATCH = re.compile(rf"{SCRATCH}\w+|tmp\w{{8}}")
_DAY = 24 * 60 * 60


class Entry(NamedTuple):
    """One folder of the store: `files/`, and the list of their hashes."""

    folder: Path

    @property
    def files(self) -> Path:
        """The folder that mirrors an environment."""
        return self.folder / "files"

    def tree(self) -> Tree | None:
        """Return what the entry should contain, or None if it is missing or its list is damaged."""
        return read_memo(self.folder / _LISTING, _LISTING_FORMAT, Tree.from_json)

    def commit(self, staging: Path) -> None:
        """List the `files/` of a scratch folder, and make that folder this entry."""
        tree = scan(staging / "files")
        (staging / _LISTING).write_text(json.dumps({"format": _LISTING_FORMAT, **tree.to_json()}))
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        if self.tree() is None:
            self.discard(staging.parent)
        try:
            staging.rename(self.folder)
        except OSError:
            if self.tree() is None:  # Otherwise another install has just committed the same.
                raise

    def unshare(self, venv: Path, names: Sequence[str], scratch: Path) -> None:
        """Replace the entry's files that are hard-linked into `venv`, where users may edit, with copies."""

        def is_shared(name: str) -> bool:
            with suppress(OSError):
                return (self.files / name).samefile(venv / name)
            return False

        if not (names and is_shared(names[-1])):  # Files go in order, so an unshared last one means done.
            return
        for name in filter(is_shared, names):
            copy = scratch / self.folder.name
            copy_hashed(self.files / name, copy, 0o755 if os.access(venv / name, os.X_OK) else 0o644)
            copy.replace(self.files / name)

    def mark_used(self) -> None:
        """Touch the entry, so that `prune` counts it as recently used."""
        with suppress(OSError):
            os.utime(self.folder)

    def discard(self, scratch: Path) -> None:
        """Move the entry into a scratch folder atomically, after saving any edited or added files."""
        if (tree := self.tree()) and not self.folder.is_symlink():
            record = {f"files/{name}": file.sha256 for name, file in tree.files.items()}
            listed = {_LISTING, *(f"files/{name}" for name in tree.links)}
            names = [name for name, _ in walk(self.folder) if name not in listed]
            save_aside(self.folder, not_ours(self.folder, names, record), self.folder.parents[1])
        with suppress(FileNotFoundError):
            self.folder.rename(scratch / os.urandom(8).hex())


class Usage(NamedTuple):
    """How much a store contains, or how much a prune took from it."""

    path: Path
    packages: int
    bytes: int


class Store(NamedTuple):
    """The folder that installs copy from. No installed bundle depends on it."""

    root: Path

    @property
    def tools(self) -> Path:
        """The folder of the installer's own tools."""
        return self.root / "tools"

    @property
    def downloads(self) -> Path:
        """The folder of uv's and rattler's index caches."""
        return self.tools / f"{SCRATCH}indexes"

    @property
    def import_checks(self) -> Path:
        """The folder that records the import checks that have passed."""
        return self.tools / f"{SCRATCH}checks"

    def unpacked(self, package: Package, request: Request) -> Entry:
        """Return the entry of a package's own files."""
        return Entry(self.root / "packages" / _key(package, request))

    def bytecode(self, package: Package, request: Request) -> Entry:
        """Return the entry of a package's bytecode."""
        return Entry(self.root / "bytecode" / _key(package, request))

    @contextmanager
    def in_use(self, *, alone: bool = False) -> Iterator[Path]:
        """Lock out `prune`, or with `alone` every install, and yield a scratch folder in the store."""
        import shutil  # Every start imports this module, and these two are slow to import.
        import tempfile

        busy = "Waiting for installs to end" if alone else "Waiting for a prune to end"
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.root / "use.lock", busy, shared=not alone))
                with locked(self.root / "tmp.lock"):
                    self._sweep()
                    scratch = Path(tempfile.mkdtemp(dir=self.root / "tmp", prefix=SCRATCH))
                    stack.enter_context(locked(scratch / _OWNER))
            except OSError as error:
                raise Failure(
                    f"cannot write to the package store {self.root}: {error.strerror}",
                    chown_hint(error.filename or self.root)
                    or "Set TTBUNDLE_CACHE_DIR to a folder that you can write to, with a few gigabytes free.",
                ) from None
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            yield scratch

    def _sweep(self) -> None:
        """Remove the scratch folders of installs that were killed."""
        (self.root / "tmp").mkdir(exist_ok=True)
        for scratch in (self.root / "tmp").iterdir():
            owner = scratch / _OWNER
            with suppress(OSError):
                if scratch.name.startswith(SCRATCH):
                    owner.touch()  # A killed install's folder may lack this file.
                if _SCRATCH.fullmatch(scratch.name) and not owner.stat().st_size and not is_locked(owner):
                    remove_tree(scratch)

    def _entries(self) -> list[Path]:
        """List all that we keep here, whichever version of ttbundle made it."""
        entries = [
            path for path in self.root.glob("*/*") if _ENTRY.fullmatch(f"{path.parent.name}/{path.name}")
        ]
        old_checks = [
            path for path in self.root.glob("proofs/" + "[0-9a-f]" * 64) if not path.lstat().st_size
        ]
        return [*entries, *old_checks, *self.tools.glob(f"{SCRATCH}*")]

    def usage(self) -> Usage:
        """Count the packages, and the bytes of all that we keep."""
        folders = [path for path in self._entries() if path.is_dir()]
        return Usage(self.root, sum(path.parent.name == "packages" for path in folders), bytes_in(*folders))

    def prune(self, days: float) -> Usage:
        """Remove what no install has used for that many days, and return how much that was."""
        with self.in_use(alone=True) as scratch:
            before = self.usage()
            for path in self._entries():
                if path.lstat().st_mtime <= time.time() - days * _DAY:
                    Entry(path).discard(scratch)
            after = self.usage()
        return Usage(self.root, before.packages - after.packages, before.bytes - after.bytes)


def open_store(environ: Mapping[str, str]) -> Store:
    """Return the store that these variables name. Nothing is made or read yet."""
    return Store(Path(environ.get("TTBUNDLE_CACHE_DIR") or cache_home(environ) / "ttbundle").resolve())


def _key(package: Package, request: Request) -> str:
    return f"{package.sha256}-py{request.python}-v{LAYOUT}{vllm_label(package, request)}"


def vllm_label(package: Package, request: Request) -> str:
    """Return the version suffix of an installed vLLM, such as "+cpu", by which vLLM picks its platform."""
    if package.distribution != "vllm" or "+" in package.version:
        return ""
    if package.provides:
        return "+cpu"
    return DEVICELESS if request.vllm_from_sdist and package.origin == "index" else ""
