"""Lay out an environment from the store, and fill the store with what it lacks on the way."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import flush_disk, remove_tree
from ttbundle.runtime.base.ownership import is_bytecode, source_of
from ttbundle.runtime.base.programs import in_child
from ttbundle.runtime.base.progress import Phase, Progress
from ttbundle.runtime.base.tree import File, Tree, copy_files, differing, link_files, make_parents
from ttbundle.runtime.base.workers import batches, workers
from ttbundle.runtime.bundle import WHEELS, Bundle
from ttbundle.runtime.bundle.lockfile import Package
from ttbundle.runtime.packages.layout import Moves, add_to_store
from ttbundle.runtime.packages.sources import Sources
from ttbundle.runtime.packages.store import Entry, Store

_TRIES = 3
"""A try drops the damaged entries of one layer, and there are two layers."""


class _DamagedEntries(Exception):
    """Entries of the store did not match their hashes. They have been dropped, so another try can work."""


@dataclass
class Assembled:
    """What was put into an environment."""

    trees: dict[str, Tree] = field(default_factory=dict)
    """Each package's files, by the package's sha256. Of two packages that hold one path, the first has it."""
    whole: list[str] = field(default_factory=list)
    """The names in the store of those packages that lost no path to another."""


def assemble(store: Store, bundle: Bundle, target: Path, kept: Mapping[Package, Tree]) -> Assembled:
    """Make `target` afresh from the bundle's lock. The `kept` packages are linked from its environment."""
    wanted = [package for package in bundle.lock.packages if package not in kept]
    with store.in_use() as scratch:
        for _ in range(_TRIES):
            remove_tree(target)
            try:
                # On the way out: end the downloads, then the workers, and so the threads that wait for both.
                with (
                    store.filling(wanted, bundle.lock.request),
                    ThreadPoolExecutor() as threads,
                    workers() as pool,
                    ExitStack() as children,
                ):
                    return _Assembly(store, bundle, kept, scratch, target, threads, pool, children).run()
            except _DamagedEntries:
                say("Files in the package store were damaged; replacing them")
    raise Failure(f"files in {store.root} keep changing", "Check that disk, or move TTBUNDLE_CACHE_DIR.")


@dataclass
class _Assembly:
    store: Store
    bundle: Bundle
    kept: Mapping[Package, Tree]
    scratch: Path
    target: Path
    threads: Executor
    pool: Executor
    children: ExitStack
    downloads: list[Future[None]] = field(default_factory=list)
    taken: set[str] = field(default_factory=set)
    result: Assembled = field(default_factory=Assembled)

    def run(self) -> Assembled:
        """Download both layers at once, and place the conda layer while the wheels still arrive."""
        ordered = sorted(self.bundle.lock.packages, key=lambda each: (each.origin == "index", each.name))
        conda = [package for package in ordered if package.origin == "conda"]
        wheels = [package for package in ordered if package.origin != "conda"]
        for layer, await_download in [(layer, self._fetch(layer)) for layer in (conda, wheels)]:
            await_download()
            self._place(layer)
            self.threads.submit(flush_disk, self.target)  # This keeps the last flush short.
        return self.result

    def _entry(self, package: Package) -> Entry:
        return self.store.unpacked(package, self.bundle.lock.request)

    def _fetch(self, layer: Sequence[Package]) -> Callable[[], None]:
        """Start to download what the store lacks, and return a function that waits for it."""
        missing = [each for each in layer if each not in self.kept and self._entry(each).tree() is None]
        if not missing:
            return lambda: None
        sources = Sources(self.store, self.bundle.lock.request, self.scratch / time.monotonic().hex())
        sources.scratch.mkdir()
        kind = _kind_of(missing)
        say(f"Fetching {len(missing)} {kind} packages")
        # A thread could not be stopped, and rattler's threads do not survive a fork.
        arrived = self.children.enter_context(
            in_child(partial(sources.fetch, missing, self.bundle.root / WHEELS))
        )
        download = self.threads.submit(self._store, sources, arrived)
        self.downloads.append(download)

        def await_download() -> None:
            self._finish(f"Fetching {kind} packages", [download], lambda: (sources.arrived(), len(missing)))
            self.threads.submit(remove_tree, sources.scratch)  # Deleting overlaps with the other work.

        return await_download

    def _store(self, sources: Sources, arrived: Callable[[], Mapping[Package, Moves]]) -> None:
        adding = [
            self.pool.submit(add_to_store, self.store, package, sources.request, moves, sources.scratch)
            for package, moves in arrived().items()
        ]
        for task in adding:
            task.result()

    def _place(self, layer: Sequence[Package]) -> None:
        tasks: dict[Future[Any], Entry | None] = {}
        for package in layer:
            entry, compiled = self._entry(package), self.store.bytecode(package, self.bundle.lock.request)
            entry.mark_used()
            compiled.mark_used()
            if (tree := self.kept.get(package) or entry.tree()) is None:
                raise _DamagedEntries
            files = {name: file for name, file in tree.files.items() if not is_bytecode(name)}
            own = {name: file for name, file in files.items() if name not in self.taken}
            links = {name: link for name, link in tree.links.items() if name not in self.taken}
            self.taken.update(own, links)
            if package in self.kept:
                bytecode = _bytecode_for(own, tree)
                tasks[self.pool.submit(link_files, self.bundle.venv, self.target, [*own, *bytecode])] = None
            else:
                bytecode = _bytecode_for(own, compiled.tree() or Tree())
                # Python replaces bytecode by renaming, never in place, so bundles can share it.
                tasks |= self._copy(entry, own, link=False) | self._copy(compiled, bytecode, link=True)
            make_parents(self.target, list(links))
            for name, link in links.items():
                (self.target / name).symlink_to(link)
            self.result.trees[package.sha256] = Tree(own | bytecode, links)
            if (own, links) == (files, tree.links):
                self.result.whole.append(entry.folder.name)
        self._finish(f"Copying {_kind_of(layer)} packages", list(tasks))
        if suspects := {source for task, source in tasks.items() if source and not task.result()}:
            for entry in suspects:
                tree = entry.tree()  # Another install may have replaced it already.
                if tree is None or differing(entry.files, tree.files):
                    entry.discard(self.scratch)
            raise _DamagedEntries

    def _copy(self, entry: Entry, files: Mapping[str, File], *, link: bool) -> dict[Future[bool], Entry]:
        return {
            self.pool.submit(copy_files, entry.files, self.target, each, link): entry
            for each in batches(files)
        }

    def _finish(
        self, doing: str, tasks: Sequence[Future[Any]], done: Callable[[], tuple[int, int]] | None = None
    ) -> None:
        """Wait for the tasks, and show how many of how many are `done`, or else what part of the tasks."""
        waiting = set(tasks)
        with Progress() as progress:
            while waiting:
                ended, waiting = wait(waiting, timeout=0.2, return_when="FIRST_EXCEPTION")
                # The other layer's download may have failed.
                for task in (*ended, *filter(Future.done, self.downloads)):
                    task.result()
                part = 1 - len(waiting) / len(tasks)
                if done:
                    progress.count(doing, *done())
                else:
                    progress.show(Phase(doing, f"{part:.0%}", part))


def _kind_of(layer: Sequence[Package]) -> str:
    return "conda-forge" if any(package.origin == "conda" for package in layer) else "Python"


def _bytecode_for(sources: Mapping[str, File], tree: Tree) -> dict[str, File]:
    return {
        name: file for name, file in tree.files.items() if is_bytecode(name) and source_of(name) in sources
    }
