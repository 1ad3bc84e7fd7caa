"""Lay out an environment from the store, filling the store with what it lacks on the way."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ttbundle.packages import layout
from ttbundle.packages.store import Entry, Store
from ttbundle.packages.tree import File, Tree, copy_files, differing, make_parents
from ttbundle.packages.workers import batches
from ttbundle.runtime.errors import Failure
from ttbundle.runtime.lock import Lock, Package
from ttbundle.runtime.report import Progress, say

# Bytecode is checked by its source's hash, so an edit takes effect and a copy or an archive keeps it valid.
_COMPILE = """
import py_compile, sys, warnings
warnings.simplefilter("ignore")
for name in sys.stdin.read().split("\\0"):
    try:
        py_compile.compile(name, doraise=True, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)
    except py_compile.PyCompileError:
        pass  # Templates and Python 2 files, which nothing imports.
"""


class Damaged(Exception):
    """Entries of the store did not match their hashes. They have been dropped, so another try mends it."""


def compile_bytecode(python: Path, folder: Path, names: Sequence[str]) -> None:
    command = [python, "-I", "-S", "-B", "-c", _COMPILE]
    result = subprocess.run(command, cwd=folder, input="\0".join(names), capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise Failure(
            f"the bundle's Python could not compile bytecode: {cause}", "Check the disk, and retry."
        )


def bytecode_name(source: str, python: str) -> str:
    folder, _, file = source.rpartition("/")
    return f"{folder}/__pycache__/{file.removesuffix('.py')}.cpython-{python.replace('.', '')}.pyc"


@dataclass
class Assembly:
    store: Store
    lock: Lock
    wheels: Path
    scratch: Path
    target: Path
    pool: Executor
    trees: dict[Package, Tree] = field(default_factory=dict)
    """What each package put into the environment. Of two that hold one path, the first owns it."""
    progress: Progress = field(default_factory=Progress)

    @property
    def python(self) -> str:
        return self.lock.request.python

    def run(self) -> None:
        """The conda layer goes first: its Python compiles bytecode while the wheels still download."""
        ordered = sorted(self.lock.packages, key=lambda each: (each.origin == "index", each.name))
        conda = [package for package in ordered if package.origin == "conda"]
        others = [package for package in ordered if package.origin != "conda"]
        compiling: dict[Package, list[Future[None]]] = {}
        with ThreadPoolExecutor() as threads:
            fetching = [start_fetching(self, layer, threads) for layer in (conda, others)]
            for layer, fetches in zip((conda, others), fetching, strict=True):
                self._finish("Downloading packages", fetches)
                self._place(layer)
                compiling |= self._bytecode(layer)
        self._finish("Compiling bytecode", [task for tasks in compiling.values() for task in tasks])
        keep = partial(self.pool.submit, _keep_bytecode, self.target, self.scratch)
        entry = partial(self.store.bytecode, python=self.python)
        kept = [keep(entry(each), self._compiled_names(each)) for each in compiling]
        self._finish("Storing bytecode", kept)

    def _place(self, packages: Sequence[Package]) -> None:
        taken = {name for tree in self.trees.values() for name in (*tree.files, *tree.links)}
        jobs = {}
        for package in packages:
            entry = self.store.unpacked(package, self.python)
            if (tree := entry.tree()) is None:
                raise Damaged
            files = {name: file for name, file in tree.files.items() if name not in taken}
            links = {name: link for name, link in tree.links.items() if name not in taken}
            taken.update(files, links)
            self.trees[package], jobs[entry] = Tree(files, links), files
        self._copy("Copying packages", jobs, share=False)
        for package in packages:
            make_parents(self.target, list(self.trees[package].links))
            for name, link in self.trees[package].links.items():
                (self.target / name).symlink_to(link)

    def _bytecode(self, packages: Sequence[Package]) -> dict[Package, list[Future[None]]]:
        """Link the bytecode that the store has, and start compiling the rest."""
        jobs, compiling = {}, {}
        for package in packages:
            entry = self.store.bytecode(package, self.python)
            if tree := entry.tree():
                jobs[entry] = {
                    name: tree.files[name] for name in self._compiled_names(package) & tree.files.keys()
                }
            elif sources := self._sources(package):
                task = partial(self.pool.submit, compile_bytecode, self.target / "bin/python", self.target)
                compiling[package] = [task(list(batch)) for batch in batches(sources, 4_000_000)]
        # Python replaces bytecode by renaming, never in place, so bundles can share it.
        self._copy("Linking bytecode", jobs, share=True)
        return compiling

    def _sources(self, package: Package) -> dict[str, File]:
        files = self.trees[package].files
        return {
            name: file for name, file in files.items() if name.endswith(".py") and name.startswith("lib/")
        }

    def _compiled_names(self, package: Package) -> set[str]:
        names = {bytecode_name(name, self.python) for name in self._sources(package)}
        return names - self.trees[package].files.keys()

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
            raise Damaged

    def _finish(self, doing: str, tasks: Sequence[Future[Any]]) -> None:
        waiting = set(tasks)
        while waiting:
            done, waiting = wait(waiting, timeout=0.2, return_when="FIRST_EXCEPTION")
            for task in done:
                task.result()
            self.progress.show(f"{doing}: {len(tasks) - len(waiting)} of {len(tasks)} steps")


def start_fetching(assembly: Assembly, packages: Sequence[Package], threads: Executor) -> list[Future[None]]:
    """Start bringing into the store those of `packages` that it lacks."""
    store, python, site = assembly.store, assembly.python, assembly.lock.site_packages
    missing = [package for package in packages if store.unpacked(package, python).tree() is None]
    if not missing:
        return []
    from ttbundle.packages import tools
    from ttbundle.packages.sources import Sources

    sources = Sources(store, assembly.lock.request, assembly.scratch)
    conda = [package for package in missing if package.origin == "conda"]
    sdists = [package for package in missing if package.file.endswith(".tar.gz")]
    wheels = [package for package in missing if package.file.endswith(".whl")]

    def jobs() -> Iterator[Callable[[], Mapping[Package, layout.Moves]]]:
        if conda:
            yield lambda: {each: layout.conda_moves(raw, site) for each, raw in sources.conda(conda).items()}
        if sdists:
            yield lambda: {each: sources.vllm_sdist(each) for each in sdists}
        if wheels:
            yield lambda: sources.wheels(wheels, assembly.wheels)

    def fetch(job: Callable[[], Mapping[Package, layout.Moves]]) -> None:
        add = partial(assembly.pool.submit, _add, site, assembly.scratch)
        for task in [add(store.unpacked(each, python), each, moves) for each, moves in job().items()]:
            task.result()

    tools.require(store, "conda" if conda or sdists else "uv")
    say(f"Fetching {len(missing)} {'conda-forge' if conda else 'Python'} packages")
    return [threads.submit(fetch, job) for job in jobs()]


def _add(site: str, scratch: Path, entry: Entry, package: Package, moves: layout.Moves) -> None:
    staging = scratch / os.urandom(8).hex()
    (staging / "files").mkdir(parents=True)
    layout.lay_out(moves, package, site, staging / "files")
    entry.land(staging)


def _keep_bytecode(venv: Path, scratch: Path, entry: Entry, names: set[str]) -> None:
    import shutil

    staging = scratch / os.urandom(8).hex()
    present = [name for name in names if os.path.exists(f"{venv}/{name}")]  # noqa: PTH110
    make_parents(staging / "files", ["", *present])
    same_disk = venv.stat().st_dev == staging.stat().st_dev
    for name in present:
        (os.link if same_disk else shutil.copyfile)(f"{venv}/{name}", f"{staging}/files/{name}")
    entry.land(staging)
