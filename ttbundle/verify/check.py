"""Naming each changed, missing or extra file. Nothing here needs the network."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from dataclasses import replace
from pathlib import Path

from ttbundle.runtime.base.console import Progress
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.tree import Tree, walk
from ttbundle.runtime.base.workers import workers
from ttbundle.runtime.bundle import LOCAL_WEIGHTS, LOCK, PLAN, STAMP, WHEELS, Bundle, is_bundle, open_bundle
from ttbundle.runtime.bundle.recipe_files import RECIPE_FILES, finish_update, read_recipe_files
from ttbundle.runtime.packages.contents import CONTENTS, changes_in, read_contents
from ttbundle.runtime.weights.edits import files_in, survey
from ttbundle.runtime.weights.folders import DRAFTER_DIR, MODEL_DIR, prepared_folders
from ttbundle.runtime.weights.marker import MARKER, Marker, read_marker
from ttbundle.verify.bytecode import can_run, is_cached, is_loaded, source_of, unfaithful
from ttbundle.verify.findings import Findings, Kind, Part, Problem, content_of

RECIPE_FOLDERS = (".ttbundle", "vllm_models", WHEELS)
SFPI = "sfpi"
_IMPORTABLE = (".py", ".pyc", ".so")


def bundle_root(folder: Path) -> Path:
    """A bundle that has lost its plan is still one to mend."""
    if not is_bundle(folder) and not (folder / RECIPE_FILES).is_file():
        raise BadUsage(f"{folder} is not a bundle", "Make one with `ttbundle build SPEC`.")
    return folder.resolve()


def check(
    folder: Path, environ: Mapping[str, str], *, every_shard: bool = True, run_python: bool = True
) -> Findings:
    """Without `every_shard`, weights that nothing has touched since they were hashed are not read again."""
    root = bundle_root(folder)
    finish_update(root)
    recipe = read_recipe_files(root)
    problems = [
        *_compare("recipe", root, recipe, lambda name: content_of(root / name)),
        *(Problem.at("recipe", "extra", root, name) for name in _strays(root, recipe)),
    ]
    try:
        bundle = open_bundle(root, environ)
    except (Failure, FileNotFoundError):
        if not any(problem.name in (PLAN, LOCK) for problem in problems):
            raise
        note = "The packages and the weights were not checked: the plan or the lock cannot be read."
        return Findings(root, None, recipe, None, {}, problems, (), [note])

    weights, notes = _expected_weights(bundle), []
    with workers() as pool:
        hashing = _start_hashing(bundle, weights, pool, every_shard)
        packages, edits, bytecode = _check_packages(bundle, pool)
        problems += [*edits, *_check_weights(bundle, weights, hashing)]
    if packages is None and not edits:
        notes.append("The packages are not installed.")
    elif packages and not bundle.installed and bundle.python.exists():
        problems.append(Problem.at("packages", _kind_of(bundle.venv / STAMP), bundle.venv, STAMP))
        notes.append("The packages were not installed from this lock: run install.sh.")
    if not weights:
        notes.append("The weights are not fetched.")
    findings = Findings(root, bundle, recipe, packages, weights, problems, bytecode, notes)
    return _with_unrecorded_bytecode(findings, bundle, run_python)


def _compare(
    part: Part, folder: Path, expected: Mapping[str, str], found_at: Callable[[str], str | None]
) -> Iterator[Problem]:
    for name, sha256 in expected.items():
        if (found := found_at(name)) != sha256:
            yield Problem(
                part, "changed" if os.path.lexists(folder / name) else "missing", folder, name, found
            )


def _in_recipe_folders(root: Path) -> list[str]:
    return [
        name for top in RECIPE_FOLDERS if (root / top).is_dir() for name, _ in walk(root / top, f"{top}/")
    ]


def _strays(root: Path, recipe: Mapping[str, str]) -> list[str]:
    """Files in the recipe's folders, and whatever a server could import from the root."""
    return [
        name
        for name in (
            *_in_recipe_folders(root),
            *_modules(root, "", (*RECIPE_FOLDERS, "venv", SFPI, LOCAL_WEIGHTS)),
        )
        if name not in recipe and name != RECIPE_FILES and not is_cached(name)
    ]


def _modules(folder: Path, prefix: str, skipped: tuple[str, ...] = ()) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        if path.is_symlink() or not path.is_dir():
            if path.name.endswith(_IMPORTABLE) or (path.is_dir() and (path / "__init__.py").exists()):
                yield prefix + path.name
        elif path.name.isidentifier() and path.name not in skipped and os.access(path, os.R_OK | os.X_OK):
            is_environment = any((path / sign).exists() for sign in ("pyvenv.cfg", ".ttbundle"))
            yield from () if is_environment else _modules(path, f"{prefix}{path.name}/")


def _check_packages(bundle: Bundle, pool: Executor) -> tuple[Tree | None, list[Problem], list[str]]:
    venv = bundle.venv
    if not (venv / CONTENTS).exists() and not (venv / STAMP).exists():
        return None, [], []
    try:
        trees = read_contents(venv)
    except (Failure, FileNotFoundError):
        return None, [Problem.at("packages", _kind_of(venv / CONTENTS), venv, CONTENTS)], []
    changes = changes_in(venv, trees, pool)
    kinds: dict[str, Kind] = {
        **dict.fromkeys(changes.changed, "changed"),
        **dict.fromkeys(changes.missing, "missing"),
        **dict.fromkeys(changes.extra, "extra"),
    }
    # Python compiles an edited source again. That is one edit, not two.
    bytecode = {name for name in kinds if is_cached(name) and source_of(name) in kinds}
    problems = [Problem.at("packages", kinds[name], venv, name) for name in sorted(kinds.keys() - bytecode)]
    whole = Tree(
        {name: file for tree in trees.values() for name, file in tree.files.items()},
        {name: link for tree in trees.values() for name, link in tree.links.items()},
    )
    return whole, problems, sorted(bytecode)


def _kind_of(record: Path) -> Kind:
    return "changed" if record.exists() else "missing"


def _with_unrecorded_bytecode(findings: Findings, bundle: Bundle, run_python: bool) -> Findings:
    """Bytecode that no record lists, such as the launcher's, is a problem only if it is not its source's."""
    root, python = findings.root, bundle.lock.request.python
    strays = {each.name for each in findings.of("packages") if each.kind == "extra" and is_cached(each.name)}
    problems = [each for each in findings.problems if each.part != "packages" or each.name not in strays]
    # An interpreter that has itself been changed is not one to run, or to believe.
    site = bundle.lock.site_packages
    sound = all(each.name.startswith(site) for each in problems if each.part == "packages")
    if run_python and sound and findings.packages and bundle.installed:
        if not can_run(bundle):
            note = "The launcher's bytecode was not checked: the bundle's Python does not run on this host."
            return replace(findings, problems=problems, notes=[*findings.notes, note])
        intact = findings.recipe.keys() - {each.name for each in findings.of("recipe")}
        own = [
            name for name in _in_recipe_folders(root) if is_loaded(name, python) and source_of(name) in intact
        ]
        problems += [Problem.at("recipe", "changed", root, name) for name in unfaithful(bundle, root, own)]
        loaded = [name for name in strays if is_loaded(name, python)]
        problems += [
            Problem.at("packages", "extra", bundle.venv, name)
            for name in unfaithful(bundle, bundle.venv, loaded)
        ]
    return replace(findings, problems=problems)


def _expected_weights(bundle: Bundle) -> dict[Path, Mapping[str, str]]:
    expected: dict[Path, Mapping[str, str]] = {
        folder: marker.digests for folder, marker in prepared_folders(bundle).items()
    }
    if bundle.plan.weights.files:
        expected[bundle.root / LOCAL_WEIGHTS] = bundle.plan.weights.files
    return expected


def remembered(state: Path, folder: Path, marker: Marker) -> dict[str, str]:
    """The digests of the files that are known to be intact without reading the large ones."""
    seen = survey(state, folder, marker)
    doubtful = {*seen.edits, *seen.missing, *seen.unread}
    return {name: sha256 for name, sha256 in marker.digests.items() if name not in doubtful}


def _start_hashing(
    bundle: Bundle, weights: Mapping[Path, Mapping[str, str]], pool: Executor, every_shard: bool
) -> dict[Path, Future[str] | str]:
    found: dict[Path, Future[str] | str] = {}
    by_inode: dict[tuple[int, int], Future[str] | str] = {}
    for folder, expected in weights.items():
        marker = None if every_shard else read_marker(folder)
        known = remembered(bundle.state, folder, marker) if marker else {}
        for name in expected:
            if (path := folder / name).is_file():
                status = path.stat()
                if (inode := (status.st_dev, status.st_ino)) not in by_inode:
                    by_inode[inode] = known.get(name) or pool.submit(sha256_file, path)
                found[path] = by_inode[inode]
    return found


def _check_weights(
    bundle: Bundle, weights: Mapping[Path, Mapping[str, str]], hashing: Mapping[Path, Future[str] | str]
) -> Iterator[Problem]:
    found, progress = {}, Progress()
    for count, (path, task) in enumerate(hashing.items(), 1):
        progress.show(f"Checking the weights: file {count} of {len(hashing)}")
        found[path] = task if isinstance(task, str) else task.result()
    for folder, expected in weights.items():
        yield from _compare("weights", folder, expected, {n: found.get(folder / n) for n in expected}.get)
        yield from (Problem.at("weights", "extra", folder, n) for n in files_in(folder) if n not in expected)
    for base in dict.fromkeys((bundle.state, bundle.root)):
        for pattern in (MODEL_DIR, f"{MODEL_DIR}-{'?' * 12}", f"{DRAFTER_DIR}-{'?' * 12}"):
            for folder in sorted(base.glob(pattern)):
                if folder not in weights and files_in(folder):
                    yield Problem.at("weights", _kind_of(folder / MARKER), folder, MARKER)
    if bundle.plan.weights.files and (local := bundle.root / LOCAL_WEIGHTS).is_dir():
        marker = read_marker(local)
        if marker is None or marker.digests != weights[local]:
            yield Problem.at("weights", _kind_of(local / MARKER), local, MARKER)
