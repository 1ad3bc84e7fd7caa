"""The packages as a part of the bundle: the environment, and the bytecode that its Python compiled."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.locks import is_in_use, locked, not_in_use
from ttbundle.runtime.base.ownership import is_bytecode, not_ours, remove_files, save_aside, source_of
from ttbundle.runtime.base.programs import ProgramFailed, run
from ttbundle.runtime.base.tree import Tree, differing, walk
from ttbundle.runtime.bundle import (
    LOCK,
    SIDE_ENVIRONMENTS,
    STAMP,
    Bundle,
    ensure_installed,
    installed_from,
    side_environments,
)
from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.runtime.bundle.parts import Difference, Incoming, Listing, Part, Report, below
from ttbundle.runtime.bundle.recipe_files import read_recipe_files
from ttbundle.runtime.packages.bytecode import bytecode_name
from ttbundle.runtime.packages.contents import CONTENTS, changes_in, read_contents, whole_tree
from ttbundle.runtime.packages.install import (
    clear_leftovers,
    compile_launcher,
    environment_lock,
    finish_bytecode,
    restore,
)
from ttbundle.runtime.packages.store import open_store

# Python runs a .pyc whose header matches the source, whatever follows the header. Damaged bytecode can
# crash the interpreter, so this script flushes each answer (1 if the bytecode matches, or else 0) at once.
_COMPARE = """
import json, sys, warnings
from importlib.machinery import SourceFileLoader
warnings.simplefilter("ignore")
for path in json.load(sys.stdin):
    loader, compiled = SourceFileLoader("checked", path), None
    try:
        compiled = loader.source_to_code(loader.get_data(path), path)
        same = loader.get_code("checked") == compiled
    except Exception:
        same = compiled is None
    print(int(same), end="", flush=True)
"""


class PackagesPart(Part):
    """The environment is compared with the record that its install wrote."""

    name = "packages"
    folder = "venv"

    def check(self, bundle: Bundle, environ: Mapping[str, str], *, quick: bool) -> Report:
        venv = bundle.venv
        if not (venv / CONTENTS).exists() and not (venv / STAMP).exists():
            return Report(notes=["The packages are not installed."])
        try:
            changes = changes_in(venv, recorded := whole_tree(read_contents(venv)))
        except (Failure, FileNotFoundError):
            return Report(0, [Difference.at(venv, CONTENTS)])
        # Python recompiles an edited source, so report only the source and not its bytecode too.
        extra = set(changes.extra)
        differ = {*changes.changed, *changes.missing, *extra}
        differ -= {name for name in differ if is_bytecode(name) and source_of(name) in differ}
        unrecorded = {name for name in differ & extra if is_bytecode(name)}
        found = [Difference.at(venv, name, extra=name in extra) for name in sorted(differ - unrecorded)]
        notes = []
        if not bundle.installed and bundle.python.exists():
            found.append(Difference.at(venv, STAMP))
            notes.append("The packages were not installed from this lock: run ./install.sh.")
        # Check bytecode only if the interpreter is intact: a modified one is unsafe to run or trust.
        elif all(each.name.startswith(bundle.lock.site_packages) for each in found):
            try:
                found += _stale_bytecode(bundle, bundle.root, _recipe_bytecode(bundle), extra=False)
                found += _stale_bytecode(bundle, venv, unrecorded, extra=True)
            except ProgramFailed:
                notes.append(
                    "The launcher's bytecode was not checked: the bundle's Python does not run here."
                )
        return Report(len(recorded.files) + len(recorded.links), found, notes)

    def repair(
        self, bundle: Bundle, environ: Mapping[str, str], differences: Sequence[Difference]
    ) -> Mapping[Path, Failure]:
        venv = bundle.venv
        clear_leftovers(venv)
        if stale := [each.name for each in differences if each.folder == bundle.root]:
            remove_files(bundle.root, stale)
            compile_launcher(bundle)
        names = {each.name for each in differences if each.folder == venv}
        if CONTENTS in names:
            raise Failure(
                f"without {venv / CONTENTS}, your edits cannot be told from the packages' own files",
                f"Move {venv} away, and run ./install.sh.",
            )
        if STAMP in names:
            ensure_installed(bundle, environ)
        elif names:
            recorded = whole_tree(read_contents(venv))
            compiled = {name: file for name, file in recorded.files.items() if _compiled_from(names, name)}
            wanted = [*names & {*recorded.files, *recorded.links}, *differing(venv, compiled)]
            with not_in_use(venv):
                save_aside(venv, not_ours(venv, sorted(names)), venv.parent)
                remove_files(venv, names.difference(wanted))
            if wanted:
                restore(bundle, environ, wanted)
        return {}

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterator[Listing]:
        finish_bytecode(bundle, open_store(environ))  # An archive always gets all the bytecode.
        edited, recorded = {each.name for each in report.differences}, whole_tree(read_contents(bundle.venv))
        files = {name: file for name, file in recorded.files.items() if not _compiled_from(edited, name)}
        yield Listing(self.folder, bundle.venv, Tree(files, recorded.links))
        yield Listing.of(self.folder, bundle.venv, {CONTENTS: "", STAMP: ""})
        compile_launcher(bundle)  # A rebuild drops bytecode, and the unpacked bundle may be read-only.
        # Pack only the launcher's bytecode. Python wrote the rest on import, with absolute paths in it.
        launcher = [name for name in _recipe_bytecode(bundle) if name.startswith(".ttbundle/")]
        yield Listing.of("", bundle.root, dict.fromkeys(launcher, ""))

    @contextmanager
    def receiving(
        self, root: Path, environ: Mapping[str, str], digests: Mapping[str, str]
    ) -> Iterator[Incoming]:
        venv, brought, lock = (
            root / self.folder,
            below(self.folder, digests),
            environment_lock(root / self.folder),
        )
        with ExitStack() as locks:
            if lock.exists():
                locks.enter_context(locked(lock, "Waiting for an install of this bundle"))
            edits, same = [name for name, _ in walk(venv)], False  # With no record, any file may be an edit.
            with suppress(Failure, FileNotFoundError):
                changes = changes_in(venv, recorded := whole_tree(read_contents(venv)))
                edits = [*changes.changed, *changes.extra]
                intact = not changes.changed and not changes.missing and all(map(is_bytecode, changes.extra))
                digests_here = {name: file.sha256 for name, file in recorded.files.items()}
                same = intact and _is_brought(venv, digests_here, brought)
            if not same and not is_in_use(venv):
                locks.enter_context(not_in_use(venv))
            yield {self.folder: None if same else edits}

    def beside(self, root: Path, arrived: Path) -> str | None:
        lock = read_lock(arrived.with_name(LOCK))
        if arrived.name != self.folder or installed_from(root / self.folder, lock):
            return None
        current = [venv.name for venv in side_environments(root) if installed_from(venv, lock)]
        return next(iter(current or [name for name in SIDE_ENVIRONMENTS if not (root / name).exists()]), None)


def _is_brought(venv: Path, recorded: Mapping[str, str], brought: Mapping[str, str]) -> bool:
    """Return whether an intact environment is identical to the one in an archive."""
    files = {name: sha256 for name, sha256 in brought.items() if not name.startswith(".ttbundle/")}
    return files == recorded and (venv / STAMP).exists() and not not_ours(venv, [STAMP], brought)


def _compiled_from(sources: Collection[str], name: str) -> bool:
    return is_bytecode(name) and source_of(name) in sources


def _recipe_bytecode(bundle: Bundle) -> list[str]:
    """Name the bytecode of the launcher and the adapter whose sources are intact."""
    root, recipe = bundle.root, read_recipe_files(bundle.root)
    sources = [name for name in recipe if name.endswith(".py") and (root / name).exists()]
    intact = sorted({*sources} - {*not_ours(root, sources, recipe)})
    compiled = (bytecode_name(name, bundle.lock.request.python) for name in intact if "/" in name)
    return [name for name in compiled if os.path.lexists(root / name)]


def _stale_bytecode(bundle: Bundle, folder: Path, names: Collection[str], *, extra: bool) -> list[Difference]:
    """Find the bytecode that would run something other than its source."""
    python = [str(bundle.python), "-I", "-S", "-B", "-c"]
    # Other Pythons, -O and pytest leave files in __pycache__ that a server never reads.
    waiting = sorted(
        name for name in names if bytecode_name(source_of(name), bundle.lock.request.python) == name
    )
    stale = []
    if waiting:
        run([*python, ""])
    while waiting:
        sources = json.dumps([str(folder / source_of(name)) for name in waiting])
        answers = run([*python, _COMPARE], input=sources, check=False).stdout + "0"
        stale += [name for name, answer in zip(waiting, answers, strict=False) if answer != "1"]
        waiting = waiting[len(answers) :]
    return [Difference.at(folder, name, extra=extra) for name in stale]
