"""Checking and repairing the recipe. The recipe defines the other parts, so this works without them."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from ttbundle.recipe import writer
from ttbundle.recipe.render import launcher_files, render
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.ownership import is_bytecode
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import ADAPTERS, LOCAL_LORA, LOCAL_WEIGHTS, LOCK, PLAN, SPEC, WHEELS
from ttbundle.runtime.bundle.code import is_generated
from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.runtime.bundle.parts import Difference, Report
from ttbundle.runtime.bundle.plan import read_plan
from ttbundle.runtime.bundle.recipe_files import RECIPE_FILES, STAGING
from ttbundle.runtime.weights.marker import read_marker
from ttbundle.spec.catalog import catalog
from ttbundle.spec.load import load_spec
from ttbundle.spec.resolve import pinned, to_plan

_FOLDERS = (".ttbundle", ADAPTERS, LOCAL_LORA, WHEELS)
_IMPORTABLE = (".py", ".pyc", ".so")


def check_recipe(root: Path, recorded: Mapping[str, str], others: Collection[str] | None) -> Report:
    """Compare the recipe with its recorded hashes. `others` are the other parts' folders, if known."""
    wrong = [
        name
        for name, sha256 in recorded.items()
        if not (root / name).is_file() or sha256_file(root / name) != sha256
    ]
    extra = strays(root, recorded, others)
    return Report(len(recorded), [Difference.at(root, name, extra=name in extra) for name in wrong + extra])


def strays(root: Path, recorded: Collection[str], others: Collection[str] | None) -> list[str]:
    """List unrecorded files: any in the recipe's folders, and modules importable from the bundle's root."""
    names = [name for top in _FOLDERS if (root / top).is_dir() for name, _ in walk(root / top, f"{top}/")]
    if others is not None:
        names += _modules(root, {*_FOLDERS, *others})
    listed = {*recorded, RECIPE_FILES, writer.ADOPTED}
    return [name for name in names if name not in listed and not is_bytecode(name)]


def _modules(root: Path, skipped: Collection[str]) -> Iterator[str]:
    def skip(name: str, entry: os.DirEntry[str]) -> bool:
        if not entry.is_dir(follow_symlinks=False):
            return not (name.endswith(_IMPORTABLE) or Path(entry, "__init__.py").exists())
        is_package = entry.name.isidentifier() and name not in skipped and os.access(entry, os.R_OK | os.X_OK)
        return not is_package or is_generated(entry)

    return (name for name, _ in walk(root, skip=skip))


def repair_recipe(root: Path, recorded: Mapping[str, str], differences: Sequence[Difference]) -> None:
    """Remove the extra files. Restore the others by rendering them again, if that gives the recorded hash."""
    if not differences and not (root / STAGING).exists():
        return
    wanted = [each.name for each in differences if each.kind != "extra"]
    made = {
        name: files[name]
        for files in (_renderings(root) if wanted else ())
        for name in wanted
        if name in files and writer.sha256_of(files[name]) == recorded[name]
    }
    with writer.opened(root):
        writer.change(made, [each.name for each in differences if each.kind == "extra"], root)


def _renderings(root: Path) -> Iterator[writer.Files]:
    """Yield candidate files for a repair: the launcher's, then those rendered from each spec and lock.

    The bundle's own spec and bundle.lock are tried, and those of the catalog's spec of the same name.
    """
    yield launcher_files()
    specs, marker = [root / SPEC], read_marker(root / LOCAL_WEIGHTS)
    local: Mapping[str, str] = marker.digests if marker else {}
    with suppress(Failure, OSError):
        plan = read_plan(root / PLAN)
        local = local or plan.weights.files
        specs += [path for name, path in catalog().items() if name == plan.name]
    for spec_path, lock_path in product(
        specs, [root / LOCK, *(path.with_suffix(".lock") for path in specs[1:])]
    ):
        with suppress(Failure, OSError):
            lock = read_lock(lock_path)
            spec = pinned(load_spec(str(spec_path)).spec, lock.revisions)
            yield render(spec, to_plan(spec, local if spec.weights.path else {}), lock, {})
