"""Making an environment from the bundle's lock, and putting it in place in one step."""

import os
import platform
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure, chown_hint
from ttbundle.runtime.base.files import remove_tree, write_atomic
from ttbundle.runtime.base.locks import locked, not_in_use
from ttbundle.runtime.base.ownership import is_bytecode, not_ours, save_aside, source_of
from ttbundle.runtime.base.records import read_memo, write_record
from ttbundle.runtime.base.staging import clear_staging, commit, discard, staged, staging_of
from ttbundle.runtime.base.tree import Tree, walk
from ttbundle.runtime.base.workers import workers
from ttbundle.runtime.bundle import (
    LAUNCHER,
    LOCK,
    SIDE_ENVIRONMENTS,
    STAMP,
    STAMP_FORMAT,
    UNCOMPILED,
    Bundle,
    is_bundle,
    side_environments,
)
from ttbundle.runtime.bundle.lockfile import Lock, Package
from ttbundle.runtime.bundle.recipe_files import changing, read_recipe_files, replace_file
from ttbundle.runtime.packages import bytecode, pin
from ttbundle.runtime.packages.additions import carry_over
from ttbundle.runtime.packages.assemble import assemble
from ttbundle.runtime.packages.contents import (
    changes_in,
    looks_untouched,
    read_contents,
    whole_tree,
    write_contents,
)
from ttbundle.runtime.packages.store import Store, open_store

_WAITING = "Waiting for another install of this bundle"


def install_packages(reopen: Callable[[], Bundle], store: Store, *, borrow: bool) -> Bundle:
    """Install the environment unless it is current. `reopen` reads the bundle as it is at that moment.

    With `borrow`, new downloads are hard-linked to the store's files until `finish_bytecode` has run.
    """
    bundle, started, done = reopen(), time.monotonic(), None
    if bundle.installed:
        say(f"{bundle.venv} is up to date")
        clear_leftovers(bundle.venv)
        return bundle
    require_platform(bundle.lock)
    _require_replaceable(bundle.venv)
    with store.in_use():  # A prune must not take the tools away between pinning and fetching.
        while (bundle := reopen()).lock != done:  # A rebuild may change bundle.lock at any moment.
            if bundle.lock.unpinned:
                # `unpack` locks both the recipe and the environment. To avoid deadlock, lock one at a time.
                with changing(bundle.root):
                    _pin(reopen(), store)
                continue
            require_platform(bundle.lock)  # A wheel that has just been pinned may need a newer glibc.
            with locked(environment_lock(bundle.venv), _WAITING):
                if reopen().lock == bundle.lock and not bundle.installed:
                    say(f"Installing {len(bundle.lock.packages)} packages into {bundle.venv}")
                    _replace_environment(bundle, store, borrow=borrow)
                    say(f"Installed in {time.monotonic() - started:.0f} s")
            done = bundle.lock
    return bundle


def require_platform(lock: Lock) -> None:
    """Refuse a host on which the lock's packages could not run."""
    libc, version = platform.libc_ver()
    need = lock.request.glibc
    new_enough = libc == "glibc" and [*map(int, version.split(".")[:2])] >= [*map(int, need.split("."))]
    if not new_enough or (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Failure(
            f"this bundle needs Linux on x86_64 with glibc {need} or later, and this host is "
            f"{platform.system()} on {platform.machine()} with {f'{libc} {version}' if libc else 'no glibc'}",
            "Install it on such a host, or in a container of a newer distribution.",
        )


def environment_lock(venv: Path) -> Path:
    return venv.with_name(f".{venv.name}.lock")


def _require_replaceable(venv: Path) -> None:
    if venv.parent.exists() and not os.access(venv.parent, os.W_OK):
        raise Failure(
            f"the packages are not installed, and {venv.parent} is read-only",
            chown_hint(venv.parent)
            or "Install them elsewhere with `./install.sh FOLDER`, and run with VENV=FOLDER.",
        )
    if venv.exists() and not (venv / ".ttbundle").is_dir() and (venv.is_file() or any(venv.iterdir())):
        raise BadUsage(
            f"{venv} exists, and install.sh did not make it", "Move it away, or name another folder."
        )
    if venv.exists() and not os.access(venv, os.W_OK):
        raise Failure(f"cannot replace {venv}", chown_hint(venv) or "Check the permissions of that folder.")
    if is_bundle(venv):
        raise BadUsage(f"{venv} is a bundle, not an environment", f"Name a folder such as {venv / 'venv'}.")


def _pin(bundle: Bundle, store: Store) -> None:
    """Pin the wheel sources that `build` could not reach, and write the pins to bundle.lock."""
    lock = bundle.lock
    if not lock.unpinned:
        return
    pins = pin.reach_hub(store, lock.request, lock.unpinned, optional=())
    updated = pin.update_lock(store, lock.request, lock, [*pins, *lock.wheels])
    lock = replace(updated, revisions=lock.revisions, based_on=lock.lineage)
    replace_file(bundle.root, LOCK, lock.to_bytes())


def _replace_environment(bundle: Bundle, store: Store, *, borrow: bool) -> None:
    venv, old = bundle.venv, {}
    with _staging(venv) as staging:
        with suppress(Failure, FileNotFoundError):
            old = read_contents(venv)
        new = assemble(store, bundle, staging, _unchanged_packages(bundle, store, old), borrow=borrow)
        if old:
            carry_over(bundle, old, staging, new.trees)
        for other in _other_environments(bundle):
            with suppress(Failure, FileNotFoundError):
                carry_over(replace(bundle, venv=other), read_contents(other), staging, new.trees)
        write_contents(staging, new.trees)
        if borrow or any(map(bytecode.uncompiled, new.trees.values())):
            write_atomic(staging / UNCOMPILED, b"")
        write_record(staging / STAMP, STAMP_FORMAT, lock=bundle.lock.digest, whole=new.whole)
        # If the old record is missing, any file that differs from the new environment may be an edit.
        commit(venv, venv.parent, partial(_users_files, venv, old or new.trees))
        # The old environment is now in the staging folder, and one core is slow to remove it.
        if (site := staging / bundle.lock.site_packages).is_dir() and site.resolve() == site:
            with workers() as pool:
                list(pool.map(remove_tree, site.iterdir()))
    (venv / STAMP).touch()  # Removing the old environment changed the ctime of all that was carried over.


def _other_environments(bundle: Bundle) -> list[Path]:
    """List the bundle's other environments (venv/ and .venv.N), or none if `bundle.venv` is external."""
    own = [bundle.root / "venv", *side_environments(bundle.root)]
    is_own = bundle.venv.parent == bundle.root and bundle.venv.name in ("venv", *SIDE_ENVIRONMENTS)
    return [venv for venv in own if is_own and venv != bundle.venv]


def _complete_packages(venv: Path) -> list[str]:
    """Return the store's names for the packages of which an environment has every file."""
    return read_memo(venv / STAMP, STAMP_FORMAT, lambda stamp: list(stamp["whole"])) or []


def _unchanged_packages(bundle: Bundle, store: Store, trees: Mapping[str, Tree]) -> dict[Package, Tree]:
    """Return the lock's packages that the environment already has, as the store would give them."""
    whole = _complete_packages(bundle.venv)
    return {
        package: tree
        for package in bundle.lock.packages
        if (tree := trees.get(package.sha256))
        and store.unpacked(package, bundle.lock.request).folder.name in whole
        and looks_untouched(bundle.venv, tree, (bundle.venv / STAMP).stat().st_mtime_ns)
    }


def _users_files(venv: Path, trees: Mapping[str, Tree]) -> list[str]:
    """List the user's edits and additions in an environment, except those linked into the staged one."""
    changes = changes_in(venv, whole_tree(trees), staging_of(venv))
    return not_ours(venv, [*changes.changed, *changes.extra])


def remove_environment(venv: Path) -> None:
    """Remove an environment that no server uses. What the user changed or added in it is saved first."""
    with locked(environment_lock(venv), _WAITING), not_in_use(venv):
        discard(venv, venv.parent, partial(_users_files, venv, read_contents(venv)))


def restore(bundle: Bundle, environ: Mapping[str, str], names: Collection[str]) -> None:
    """Put back these recorded files of the environment, from the store or else from their sources."""
    venv, wanted = bundle.venv, set(names)
    with locked(environment_lock(venv), _WAITING), _staging(venv) as staging:
        trees = read_contents(venv)
        damaged = {sha256 for sha256, tree in trees.items() if wanted & {*tree.files, *tree.links}}
        owners = [package for package in bundle.lock.packages if package.sha256 in damaged]
        if len(owners) < len(damaged):
            raise Failure(f"{venv} has packages that the lock does not pin", "Run ./install.sh.")
        only_owners = replace(bundle, lock=replace(bundle.lock, packages=owners))
        fresh = assemble(open_store(environ), only_owners, staging, {}).trees
        for name in wanted:
            if (path := venv / name).is_dir() and not path.is_symlink():
                save_aside(venv, [inside for inside, _ in walk(path, f"{name}/")], venv.parent)
            remove_tree(path)
            if os.path.lexists(staging / name):
                path.parent.mkdir(parents=True, exist_ok=True)
                (staging / name).rename(path)
        for sha256, tree in fresh.items():
            # An older ttbundle laid some packages out differently, so what is put back is recorded anew.
            files = {name: file for name, file in trees[sha256].files.items() if name not in wanted}
            files |= {name: file for name, file in tree.files.items() if name in wanted}
            lacking = (wanted & trees[sha256].files.keys()) - files.keys()
            sources = {source_of(name) for name in lacking if is_bytecode(name)} & files.keys()
            files |= bytecode.compile_sources(bundle, {name: files[name] for name in sources})
            trees[sha256] = Tree(files, trees[sha256].links)
        write_contents(venv, trees)


@contextmanager
def _staging(venv: Path) -> Iterator[Path]:
    umask = os.umask(0o022)  # The permissions of the bundle's own folder control access.
    try:
        with not_in_use(venv), staged(venv) as staging:
            yield staging
    finally:
        os.umask(umask)


def clear_leftovers(venv: Path) -> None:
    """Remove the old environment that an install leaves in the staging folder if killed after its swap."""
    if staging_of(venv).exists() and os.access(venv.parent, os.W_OK):
        with locked(environment_lock(venv), _WAITING):
            clear_staging(venv)


def finish_bytecode(bundle: Bundle, store: Store) -> None:
    """Compile missing bytecode, and unshare files from the store, unless the environment is read-only."""
    marker = bundle.venv / UNCOMPILED
    if marker.exists() and os.access(marker.parent, os.W_OK):
        with locked(environment_lock(bundle.venv), _WAITING):
            if bundle.installed and marker.exists():
                bytecode.compile_packages(bundle, store, _complete_packages(bundle.venv))
                marker.unlink()


def compile_launcher(bundle: Bundle) -> None:
    """Compile the launcher. run.sh writes no bytecode, and compiling on each start would triple its time."""
    python = bundle.lock.request.python
    launcher = (name for name in read_recipe_files(bundle.root) if name.startswith(f"{LAUNCHER}/"))
    sources = (name for name in launcher if name.endswith(".py"))
    missing = [name for name in sources if not (bundle.root / bytecode.bytecode_name(name, python)).exists()]
    if missing and os.access(bundle.root / ".ttbundle", os.W_OK):
        with changing(bundle.root):
            bytecode.compile_bytecode(bundle.python, bundle.root, missing)
