"""Fill the store with what it lacks, and lay out an environment from it."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import flushing, remove_tree
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.ownership import is_bytecode, source_of
from ttbundle.runtime.base.programs import in_child
from ttbundle.runtime.base.progress import Progress, track
from ttbundle.runtime.base.tree import File, Tree, copy_files, differing, link_files, make_parents
from ttbundle.runtime.base.workers import batches, workers
from ttbundle.runtime.bundle import WHEELS, Bundle
from ttbundle.runtime.bundle.lockfile import Package
from ttbundle.runtime.packages.sources import Sources
from ttbundle.runtime.packages.store import Entry, Store

_TRIES = 3


@dataclass
class Assembled:
    """What was put into an environment."""

    trees: dict[str, Tree] = field(default_factory=dict)
    """Each package's files, by the package's sha256. A path in two packages belongs to the first placed."""
    whole: list[str] = field(default_factory=list)
    """The store entry names of the packages that were placed in full, with no path taken by another."""


def assemble(
    store: Store, bundle: Bundle, target: Path, kept: Mapping[Package, Tree], *, borrow: bool = False
) -> Assembled:
    """Make `target` afresh from the bundle's lock. The `kept` packages are linked from its environment.

    With `borrow`, new downloads are hard-linked from the store, until `Entry.unshare` copies them.
    """
    wanted = [each for each in bundle.lock.packages if each not in kept]
    with store.in_use() as scratch:
        for _ in range(_TRIES):
            fetched = _fill(store, bundle, wanted, scratch)
            remove_tree(target)
            if assembled := _place(store, bundle, target, kept, fetched if borrow else (), scratch):
                return assembled
            say("Files in the package store were damaged; replacing them")
    raise Failure(f"files in {store.root} keep changing", "Check that disk, or move TTBUNDLE_CACHE_DIR.")


def _fill(store: Store, bundle: Bundle, packages: Sequence[Package], scratch: Path) -> set[Package]:
    """Download the packages that the store lacks, conda and wheels in parallel, and return them."""
    request = bundle.lock.request
    if all(store.unpacked(each, request).folder.exists() for each in packages):
        return set()
    # Order matters: on exit the download processes are killed first, so that the threads waiting on them end.
    with (
        locked(store.root / "fill.lock", "Waiting for another install to fill the package store"),
        ThreadPoolExecutor() as threads,
        ExitStack() as children,
        Progress() as progress,
        flushing(scratch),
    ):
        missing = [each for each in packages if not store.unpacked(each, request).folder.exists()]
        conda = [each for each in missing if each.origin == "conda"]
        wheels = [each for each in missing if each.origin != "conda"]
        sources, waiting = Sources(store, request, Path(tempfile.mkdtemp(dir=scratch))), set()
        for kind, layer, fetch in (
            ("conda-forge", conda, partial(sources.fetch_conda, conda)),
            ("Python", wheels, partial(sources.fetch_wheels, wheels, bundle.root / WHEELS)),
        ):
            if layer:
                say(f"Fetching {len(layer)} {kind} packages")
                # Use a new interpreter: a thread cannot be killed, and rattler's threads break in a fork.
                waiting.add(threads.submit(children.enter_context(in_child(fetch))))
        while waiting:
            progress.count("Fetching packages", sources.arrived(conda), len(missing))
            ended, waiting = wait(waiting, timeout=0.5, return_when="FIRST_EXCEPTION")
            for download in ended:
                download.result()
    return set(missing)


def _place(
    store: Store,
    bundle: Bundle,
    target: Path,
    kept: Mapping[Package, Tree],
    borrowed: Collection[Package],
    scratch: Path,
) -> Assembled | None:
    """Put every package in `target`. If entries of the store are damaged, drop them and return None."""
    result, taken, damaged = Assembled(), set[str](), set[Entry]()
    tasks: dict[Future[bool] | Future[None], Entry] = {}
    with workers() as pool:
        for package in sorted(bundle.lock.packages, key=_precedence):
            entry = store.unpacked(package, bundle.lock.request)
            compiled = store.bytecode(package, bundle.lock.request)
            entry.mark_used()
            compiled.mark_used()
            if (tree := kept.get(package) or entry.tree()) is None:
                damaged.add(entry)
                continue
            files = {name: file for name, file in tree.files.items() if not is_bytecode(name)}
            own = {name: file for name, file in files.items() if name not in taken}
            links = {name: link for name, link in tree.links.items() if name not in taken}
            taken.update(own, links)
            bytecode = _bytecode_for(own, tree if package in kept else compiled.tree() or Tree())
            if package in kept:
                tasks[pool.submit(link_files, bundle.venv, target, [*own, *bytecode])] = entry
            else:
                # Python replaces bytecode by renaming, never in place, so bundles can share it.
                for batch in batches(bytecode):
                    tasks[pool.submit(copy_files, compiled.files, target, batch, True)] = compiled
                if package in borrowed:
                    # The bytecode that a package ships serves until ours is compiled. It is not recorded.
                    shipped = {} if bytecode else _bytecode_for(own, tree)
                    tasks[pool.submit(link_files, entry.files, target, [*own, *shipped])] = entry
                else:
                    for batch in batches(own):
                        tasks[pool.submit(copy_files, entry.files, target, batch, False)] = entry
            make_parents(target, list(links))
            for name, link in links.items():
                (target / name).symlink_to(link)
            result.trees[package.sha256] = Tree(own | bytecode, links)
            if (own, links) == (files, tree.links):
                result.whole.append(entry.folder.name)
        finished = track("Copying packages", tasks.items(), len(tasks), "parts")
        damaged |= {entry for task, entry in finished if task.result() is False}
    for entry in damaged:
        # Another install may have replaced it already.
        if (tree := entry.tree()) is None or differing(entry.files, tree.files):
            entry.discard(scratch)
    return None if damaged else result


def _precedence(package: Package) -> tuple[bool, bool, str]:
    return package.origin != "conda", package.origin == "index", package.name


def _bytecode_for(sources: Mapping[str, File], tree: Tree) -> dict[str, File]:
    return {
        name: file for name, file in tree.files.items() if is_bytecode(name) and source_of(name) in sources
    }
