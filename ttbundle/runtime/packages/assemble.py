"""Lay out an environment from the store, filling the store with what it lacks on the way."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.console import Progress, say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import flush_disk, remove_tree
from ttbundle.runtime.base.tree import File, Tree, copy_files, differing, make_parents
from ttbundle.runtime.base.workers import batches, workers
from ttbundle.runtime.bundle.lockfile import Lock, Package
from ttbundle.runtime.packages.bytecode import bytecode_name, compile_bytecode, keep_bytecode, sources_in
from ttbundle.runtime.packages.store import Entry, Store

_TRIES = 5
"""A try drops the damaged entries of one layer's files or bytecode, and there are two layers."""


class _Damaged(Exception):
    """Entries of the store did not match their hashes. They have been dropped, so another try mends it."""


def assemble(
    store: Store, lock: Lock, local: Path, target: Path, *, bytecode: bool = True
) -> dict[str, Tree]:
    """Make `target` afresh. Returns what each package put there, by the package's sha256."""
    with store.in_use() as scratch:
        for _ in range(_TRIES):
            remove_tree(target)
            try:
                # On the way out: end the downloads, then the workers, and so the threads that wait for both.
                with (
                    store.filling(lock),
                    ThreadPoolExecutor() as threads,
                    workers() as pool,
                    ExitStack() as running,
                ):
                    return _Assembly(store, lock, local, scratch, target, threads, pool, running).run(
                        bytecode
                    )
            except _Damaged:
                say("Files in the package store were damaged; replacing them")
    raise Failure(f"files in {store.root} keep changing", "Check that disk, or move TTBUNDLE_CACHE_DIR.")


@dataclass
class _Assembly:
    store: Store
    lock: Lock
    local: Path
    scratch: Path
    target: Path
    threads: Executor
    pool: Executor
    running: ExitStack
    downloads: list[Future[None]] = field(default_factory=list)
    trees: dict[Package, Tree] = field(default_factory=dict)
    """Of two packages that hold one path, the first owns it."""
    compiled: dict[Package, Mapping[str, File]] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)

    @property
    def python(self) -> str:
        return self.lock.request.python

    def run(self, bytecode: bool) -> dict[str, Tree]:
        """The conda layer goes first: its Python compiles bytecode while the wheels still download."""
        ordered = sorted(self.lock.packages, key=lambda each: (each.origin == "index", each.name))
        conda = [package for package in ordered if package.origin == "conda"]
        others = [package for package in ordered if package.origin != "conda"]
        compiling: dict[Package, list[Future[None]]] = {}
        for layer, arrival in [(layer, self._fetch(layer)) for layer in (conda, others)]:
            arrival()
            self._place(layer)
            self.threads.submit(flush_disk, self.target)  # Meanwhile, so that the last flush is short.
            compiling |= self._bytecode(layer) if bytecode else {}
        self._finish("Compiling bytecode", [task for tasks in compiling.values() for task in tasks])
        keeping = {
            package: self.pool.submit(
                keep_bytecode,
                self.target,
                self.scratch,
                self.store.bytecode(package, self.python),
                self._bytecode_names(package),
            )
            for package in compiling
        }
        self.compiled |= {package: task.result() for package, task in keeping.items()}
        return {
            package.sha256: Tree({**tree.files, **self.compiled.get(package, {})}, tree.links)
            for package, tree in self.trees.items()
        }

    def _fetch(self, packages: Sequence[Package]) -> Callable[[], None]:
        """Start the downloads, and return what waits for them."""
        missing = [each for each in packages if self.store.unpacked(each, self.python).tree() is None]
        if not missing:
            return lambda: None
        from ttbundle.runtime.packages.fetch import start_fetching
        from ttbundle.runtime.packages.sources import Sources

        sources = Sources(self.store, self.lock.request, self.scratch / time.monotonic().hex())
        sources.scratch.mkdir()
        tasks = start_fetching(sources, missing, self.local, self.threads, self.pool, self.running)
        self.downloads += tasks
        doing = (
            f"Fetching {len(missing)} {'conda-forge' if missing[0].origin == 'conda' else 'Python'} packages"
        )
        say(doing)

        def arrival() -> None:
            self._finish(doing, tasks, lambda: sources.arrived() / len(missing))
            self.threads.submit(remove_tree, sources.scratch)  # At the end it would have a core to itself.

        return arrival

    def _place(self, packages: Sequence[Package]) -> None:
        taken = {name for tree in self.trees.values() for name in (*tree.files, *tree.links)}
        jobs = {}
        for package in packages:
            entry = self.store.unpacked(package, self.python)
            if (tree := entry.tree()) is None:
                raise _Damaged
            files = {name: file for name, file in tree.files.items() if name not in taken}
            links = {name: link for name, link in tree.links.items() if name not in taken}
            taken.update(files, links)
            self.trees[package], jobs[entry] = Tree(files, links), files
            entry.mark_used()
        self._copy("Copying packages", jobs, share=False)
        for package in packages:
            make_parents(self.target, list(self.trees[package].links))
            for name, link in self.trees[package].links.items():
                (self.target / name).symlink_to(link)

    def _bytecode(self, packages: Sequence[Package]) -> dict[Package, list[Future[None]]]:
        """Link the bytecode that the store has, and start compiling the rest."""
        jobs, compiling, python = {}, {}, self.target / "bin/python"
        for package in packages:
            entry = self.store.bytecode(package, self.python)
            if tree := entry.tree():
                entry.mark_used()
                names = [name for name in self._bytecode_names(package) if name in tree.files]
                self.compiled[package] = jobs[entry] = {name: tree.files[name] for name in names}
            elif sources := sources_in(self.trees[package], self.python):
                compiling[package] = [
                    self.pool.submit(compile_bytecode, python, self.target, list(batch))
                    for batch in batches(sources, 8_000_000)
                ]
        # Python replaces bytecode by renaming, never in place, so bundles can share it.
        self._copy("Linking bytecode", jobs, share=True)
        return compiling

    def _bytecode_names(self, package: Package) -> list[str]:
        return [bytecode_name(name, self.python) for name in sources_in(self.trees[package], self.python)]

    def _copy(self, doing: str, jobs: Mapping[Entry, Mapping[str, File]], *, share: bool) -> None:
        tasks = {
            self.pool.submit(copy_files, entry.files, self.target, batch, share): entry
            for entry, files in jobs.items()
            for batch in batches(files)
        }
        self._finish(doing, list(tasks))
        if suspects := {entry for task, entry in tasks.items() if not task.result()}:
            for entry in suspects:
                tree = entry.tree()  # Another install may have mended it already.
                if tree is None or differing(entry.files, tree.files):
                    entry.discard(self.scratch)
            raise _Damaged

    def _finish(
        self, doing: str, tasks: Sequence[Future[Any]], share: Callable[[], float] | None = None
    ) -> None:
        waiting = set(tasks)
        while waiting:
            done, waiting = wait(waiting, timeout=0.2, return_when="FIRST_EXCEPTION")
            for task in (*done, *filter(Future.done, self.downloads)):  # The other layer's may have failed.
                task.result()
            self.progress.show(f"{doing}: {min(1, share() if share else 1 - len(waiting) / len(tasks)):.0%}")
