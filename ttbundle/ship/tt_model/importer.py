"""Turning a tt-model bundle, in a folder or on the Hub, into a folder with a spec."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from posixpath import basename, normpath

from ttbundle.recipe.tt_model import MANIFEST
from ttbundle.runtime.base import hub
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.ownership import SCRATCH
from ttbundle.runtime.base.tables import Table, without
from ttbundle.runtime.bundle import PLAN, WHEELS
from ttbundle.runtime.bundle.plan import UNNAMED
from ttbundle.ship.tt_model.contents import find_code, find_wheels, to_packages
from ttbundle.ship.tt_model.launch import read_launch
from ttbundle.ship.tt_model.manifest import read_manifest
from ttbundle.ship.tt_model.settings import to_settings
from ttbundle.spec.draft import safe_name
from ttbundle.spec.model import named_repo
from ttbundle.spec.problems import Problem
from ttbundle.spec.resolve import dump_toml
from ttbundle.spec.rules import checked, value_problems

MAX_TEXT_BYTES = 256 * 1024
_CODE = "adapter"
_MADE_ON_THE_HOST = ("venv", "model-dir", "weights", "generated")


@dataclass(frozen=True)
class Source:
    """A tt-model bundle, in a folder or on the Hub."""

    sizes: Mapping[str, int]
    """Its files, by their paths from its root."""
    copy: Callable[[str, Path], object]
    ref: HubRef | None = None
    left: Collection[str] = ()


@dataclass(frozen=True)
class Draft:
    """A spec's tables, the files to copy beside it, and what could not be carried over."""

    data: Table
    copies: Mapping[str, str]
    """Path beside the spec -> the bundle's file."""
    left: list[str]


@dataclass(frozen=True)
class Imported:
    """What `import` reports."""

    spec: Path
    not_carried_over: list[str]
    problems: list[str]
    """What `check` will say of the spec."""


def import_bundle(where: str, output: Path | None) -> Imported:
    """Write a spec, with its code and wheels, from the tt-model bundle in a folder or a Hub repo."""
    source = _from_folder(Path(where).resolve()) if os.path.isdir(where) else _from_hub(where)  # noqa: PTH112
    if PLAN in source.sizes:
        raise BadUsage("that is already a ttbundle bundle", "Its bundle.toml is a spec.")
    if MANIFEST not in source.sizes:
        raise BadUsage(
            f"that is not a tt-model bundle: it has no {MANIFEST}", "For a model, use `ttbundle init`."
        )
    draft = translate(source.sizes, lambda name: _read(source, name), source.ref)
    name = draft.data["name"]
    # Not ./<name>, which is where `build` will write.
    output = output or Path(f"{name}-spec")
    if os.path.lexists(output) and (not output.is_dir() or any(output.iterdir())):
        raise BadUsage(f"{output} already exists", "Choose another folder with -o.")
    target = output.resolve()
    with _staging(target) as staged:
        for path, original in draft.copies.items():
            (staged / path).parent.mkdir(parents=True, exist_ok=True)
            source.copy(original, staged / path)
        left = [_printable(line) for line in (*draft.left, *source.left)]
        notes = "".join(f"# Not carried over: {line}\n" for line in left) + "\n" * bool(left)
        (staged / f"{name}.toml").write_bytes((notes + dump_toml(draft.data)).encode())
        if target.is_dir():
            # It may be the user's working directory, which a rename would replace under them.
            for child in sorted(staged.iterdir(), key=Path.is_file):
                child.rename(target / child.name)
        else:
            staged.rename(target)
    return Imported(output / f"{name}.toml", left, [str(problem) for problem in checked(draft.data)[1]])


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """Lend an empty folder beside `target`. Its name is fixed, so a run clears up after a killed one."""
    scratch = target.with_name(f".{SCRATCH}{target.name}")
    with locked(scratch, Failure(f"another import is writing {target}", "Wait for it."), folder=True):
        try:
            remove_tree(scratch / "spec")
            (scratch / "spec").mkdir()
            yield scratch / "spec"
        finally:
            remove_tree(scratch)


def translate(names: Collection[str], read: Callable[[str], bytes], ref: HubRef | None) -> Draft:
    """Draft a spec from a bundle's files. `read` gives a file's content, or nothing if it is missing."""

    def text(name: str) -> str:
        return read(normpath(name)).decode("utf-8-sig", "replace").replace("\r\n", "\n")

    manifest = read_manifest(read(MANIFEST))
    deps = manifest.deps
    names = [name for name in names if not _is_state(name)]
    data, left = to_settings(manifest, read_launch(manifest, text("run.sh")))
    wheels, wheels_left = find_wheels(deps, names)
    packages, packages_left = to_packages(deps, wheels, text(deps.requirements), text(deps.vllm.overrides))
    code, code_left = find_code(deps, names)
    left += [*wheels_left, *packages_left, *code_left]
    left += [f"the manifest's {key}" for key in manifest.unread()]
    copies = {}
    if ref:
        packages["wheels"] = {package: f"hf://{ref}/{path}" for package, path in wheels.items()}
    else:
        packages["wheels"] = {package: f"{WHEELS}/{basename(path)}" for package, path in wheels.items()}
        copies = {packages["wheels"][package]: path for package, path in wheels.items()}
    if code and manifest.entrypoint:
        data["adapter"]["code"] = _CODE
        copies |= {f"{_CODE}/{path}": original for path, original in code.items()}
    elif code:
        left.append("its code: the manifest names no entrypoint")
    data = _filled(data | {"name": safe_name(manifest.name.rpartition("/")[2]), "packages": packages})
    if "weights" in data:  # Its code has run with the weights under this name.
        data["weights"]["model_name"] = UNNAMED
    # A variable or a setting that a spec may not hold is left out. Anything else stays, to be fixed.
    refused = {problem.key: problem for problem in checked(data)[1] if problem.key[0] == "env"}
    refused |= {problem.key: problem for problem in value_problems(data)}
    left += map(str, refused.values())
    return Draft(without(data, refused), copies, left)


def _filled(table: Table) -> Table:
    """Drop the settings that have no value. Variables and the plugin's config stay as they are."""

    def kept(values: Table) -> Table:
        return {key: value for key, value in values.items() if value not in (None, [], {})}

    return kept({key: kept(value) if isinstance(value, dict) else value for key, value in table.items()})


def _printable(line: str) -> str:
    return str(Problem((), line))


def _is_state(name: str) -> bool:
    parts = name.split("/")
    return parts[0] in _MADE_ON_THE_HOST or any(part[0] == "." or part == "__pycache__" for part in parts)


def _read(source: Source, name: str) -> bytes:
    if name not in source.sizes:
        return b""
    if source.sizes[name] > MAX_TEXT_BYTES:
        raise BadUsage(
            f"the bundle's {name} is larger than {MAX_TEXT_BYTES // 1024} KiB, too large to be one"
        )
    with tempfile.TemporaryDirectory() as scratch:
        source.copy(name, Path(scratch, "file"))
        return Path(scratch, "file").read_bytes()


def _from_folder(root: Path) -> Source:
    sizes = {PLAN: 0} if (root / PLAN).exists() else {}
    left = []
    # Only a bundle is walked: a wrong folder may be a whole home.
    for folder, folders, files in os.walk(root) if (root / MANIFEST).exists() else ():
        here = Path(folder).relative_to(root)
        folders[:] = sorted(name for name in folders if not _is_state(str(here / name)))
        links = [name for name in folders if Path(folder, name).is_symlink()]
        for name in (str(here / each) for each in sorted([*files, *links])):
            # A link could bring one of the user's own files into a bundle that they then share.
            if (root / name).is_file() and (root / name).resolve().is_relative_to(root):
                sizes[name] = (root / name).stat().st_size
            elif not _is_state(name):
                left.append(f"file {name}: not a plain file inside the bundle")
    return Source(sizes, lambda name, target: shutil.copyfile(root / name, target), left=left)


def _from_hub(where: str) -> Source:
    asked = named_repo(where)
    ref = HubRef(asked.repo, hub.resolve_commit(asked))
    files = {file.path: file for file in hub.list_files(ref)}
    sizes = {name: file.size for name, file in files.items()}
    return Source(sizes, lambda name, target: hub.fetch(ref, files[name], target), ref)
