"""Making an environment from the bundle's lock, and putting it in place in one step."""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import flush_disk, json_bytes, remove_tree, swap_in, write_atomic
from ttbundle.runtime.base.locks import locked, not_in_use
from ttbundle.runtime.bundle import LOCK, STAMP, STAMP_FORMAT, WHEELS, Bundle
from ttbundle.runtime.bundle.lockfile import Lock
from ttbundle.runtime.bundle.recipe_files import changing, read_recipe_files, replace_file
from ttbundle.runtime.packages.store import Store, open_store

_WAITING = "Waiting for another install of this bundle"


def install_packages(reopen: Callable[[], Bundle], store: Store) -> Bundle:
    """Install the environment unless it is current. `reopen` reads the bundle as it is at that moment."""
    bundle = reopen()
    if bundle.installed:
        say(f"{bundle.venv} is up to date")
        clear_leftovers(bundle.venv)
    else:
        require_platform(bundle.lock)
        _require_room_for_environment(bundle.venv)
        with store.in_use():  # A prune must not take the tools away between pinning and fetching.
            bundle = _install_newest(reopen, store)
    return bundle


def _install_newest(reopen: Callable[[], Bundle], store: Store) -> Bundle:
    """A rebuild may change the lock at any moment. `unpack` takes both locks, so this holds one at a time."""
    started, done = time.monotonic(), None
    while (bundle := reopen()).lock != done:
        if bundle.lock.unpinned:
            with changing(bundle.root):
                _pin(reopen(), store)
            continue
        require_platform(bundle.lock)  # A wheel that has just been pinned may need a newer glibc.
        with locked(_beside(bundle.venv, "lock"), _WAITING):
            if reopen().lock == bundle.lock and not bundle.installed:
                say(f"Installing {len(bundle.lock.packages)} packages into {bundle.venv}")
                _replace_environment(bundle, store)
                say(f"Installed in {time.monotonic() - started:.0f} s")
        done = bundle.lock
    return bundle


def require_platform(lock: Lock) -> None:
    libc, version = platform.libc_ver()
    need = lock.request.glibc
    new_enough = libc == "glibc" and [*map(int, version.split(".")[:2])] >= [*map(int, need.split("."))]
    if not new_enough or (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Failure(
            f"this bundle needs Linux on x86_64 with glibc {need} or later, and this host is "
            f"{platform.system()} on {platform.machine()} with {f'{libc} {version}' if libc else 'no glibc'}",
            "Install it on such a host, or in a container of a newer distribution.",
        )


def _beside(venv: Path, suffix: str) -> Path:
    return venv.with_name(f".{venv.name}.{suffix}")


def _require_room_for_environment(venv: Path) -> None:
    if venv.parent.exists() and not os.access(venv.parent, os.W_OK):
        raise Failure(
            f"the packages are not installed, and {venv.parent} is read-only",
            "Install them elsewhere with `./install.sh FOLDER`, and run with VENV=FOLDER.",
        )
    if venv.exists() and not (venv / ".ttbundle").is_dir() and (venv.is_file() or any(venv.iterdir())):
        raise BadUsage(
            f"{venv} exists, and install.sh did not make it", "Move it away, or name another folder."
        )
    if (venv / ".ttbundle/plan.json").exists():
        raise BadUsage(f"{venv} is a bundle, not an environment", f"Name a folder such as {venv / 'venv'}.")


def _pin(bundle: Bundle, store: Store) -> None:
    """Pin the wheel sources that `build` could not reach, for good."""
    lock = bundle.lock
    if not lock.unpinned:
        return
    from ttbundle.runtime.packages import pin

    pins, failures = pin.reach_hub(store, lock.request, lock.unpinned)
    if failures:
        raise pin.out_of_reach(lock.request, failures)
    updated = pin.update_lock(store, lock.request, lock, [*pins, *lock.wheels])
    lock = replace(updated, revisions=lock.revisions, based_on=lock.lineage)
    replace_file(bundle.root, LOCK, lock.to_bytes())


def _replace_environment(bundle: Bundle, store: Store) -> None:
    from ttbundle.runtime.base.ownership import save_aside
    from ttbundle.runtime.base.workers import workers
    from ttbundle.runtime.packages.assemble import assemble
    from ttbundle.runtime.packages.contents import changes_in, read_contents, write_contents

    venv = bundle.venv
    with _staging(venv) as staging:
        trees = assemble(store, bundle.lock, bundle.root / WHEELS, staging)
        write_contents(staging, trees)
        write_atomic(staging / STAMP, json_bytes({"format": STAMP_FORMAT, "lock": bundle.lock.digest}))
        if venv.exists():
            # With its record gone, whatever differs from the new environment may be an edit.
            with suppress(Failure, FileNotFoundError):
                trees = read_contents(venv)
            with workers() as pool:
                changes = changes_in(venv, trees, pool)
            edits = [name for name in (*changes.changed, *changes.extra) if "/__pycache__/" not in name]
            save_aside(venv, edits, venv.parent)
        flush_disk(staging)  # Or a power cut could leave empty files that count as installed.
        swap_in(staging, venv)


def restore(bundle: Bundle, environ: Mapping[str, str], names: Collection[str]) -> None:
    """Put back these recorded files of the environment, from the store or else from their sources."""
    from ttbundle.runtime.base.tree import Tree
    from ttbundle.runtime.packages.assemble import assemble
    from ttbundle.runtime.packages.contents import read_contents, write_contents

    venv, wanted = bundle.venv, set(names)
    with locked(_beside(venv, "lock"), _WAITING), _staging(venv) as staging:
        trees = read_contents(venv)
        owners = {sha256 for sha256, tree in trees.items() if wanted & {*tree.files, *tree.links}}
        bytecode = any(name.endswith(".pyc") for name in wanted)  # Making it takes the conda layer's Python.
        needed = [p for p in bundle.lock.packages if p.sha256 in owners or (bytecode and p.origin == "conda")]
        part = replace(bundle.lock, packages=needed)
        fresh = assemble(open_store(environ), part, bundle.root / WHEELS, staging, bytecode=bytecode)
        for name in wanted:
            (venv / name).parent.mkdir(parents=True, exist_ok=True)
            if (venv / name).is_dir() and not (venv / name).is_symlink():
                remove_tree(venv / name)
            (staging / name).replace(venv / name)
        for sha256 in owners:  # Bytecode that was compiled again need not be the same bytes.
            again = {name: file for name, file in fresh[sha256].files.items() if name in wanted}
            trees[sha256] = Tree({**trees[sha256].files, **again}, trees[sha256].links)
        write_contents(venv, trees)


@contextmanager
def _staging(venv: Path) -> Iterator[Path]:
    staging, umask = _beside(venv, "new"), os.umask(0o022)  # The bundle's own folder decides who gets in.
    try:
        with not_in_use(venv):
            yield staging
    finally:
        os.umask(umask)
        _clear_staging(venv)


def clear_leftovers(venv: Path) -> None:
    """A kill after the last rename leaves gigabytes beside an environment that needs no more work."""
    if _beside(venv, "new").exists() and os.access(venv.parent, os.W_OK):
        with locked(_beside(venv, "lock"), _WAITING):
            _clear_staging(venv)


def _clear_staging(venv: Path) -> None:
    for suffix in ("new.old", "new"):  # `swap_in` uses the first on a disk that has no exchange.
        remove_tree(_beside(venv, suffix))


def compile_launcher(bundle: Bundle) -> None:
    """run.sh writes no bytecode, and compiling on each start would triple its time."""
    from ttbundle.runtime.packages.bytecode import bytecode_name, compile_bytecode

    python = bundle.lock.request.python
    sources = [name for name in read_recipe_files(bundle.root) if name.startswith(".ttbundle/ttbundle/")]
    missing = [
        n for n in sources if n.endswith(".py") and not (bundle.root / bytecode_name(n, python)).exists()
    ]
    if missing and os.access(bundle.root / ".ttbundle", os.W_OK):
        with changing(bundle.root):
            compile_bytecode(bundle.python, bundle.root, missing)
