"""Turning a tt-model bundle, in a folder or on the Hub, into a folder with a spec."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from posixpath import basename, dirname, normpath
from typing import NamedTuple

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from ttbundle.recipe.tt_model import MANIFEST
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.base.hub import HubFile, HubRef
from ttbundle.runtime.base.hub.client import files_at
from ttbundle.runtime.base.hub.transfers import fetch
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.ownership import SCRATCH
from ttbundle.runtime.base.tables import Table, without
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import METADATA, PLAN, WHEELS
from ttbundle.runtime.packages.names import name_of
from ttbundle.ship.tt_model.manifest import TtModelManifest, read_tt_model_manifest
from ttbundle.ship.tt_model.settings import Invocation
from ttbundle.spec.draft import safe_name
from ttbundle.spec.model import named_repo
from ttbundle.spec.problems import Problem
from ttbundle.spec.resolve import dump_toml
from ttbundle.spec.rules import checked, value_problems
from ttbundle.spec.values import requirement

_MAX_TEXT_KIB = 256
_CODE = "adapter"
_PREPARE = "prepare_model_dir.py"
_GENERATED = (MANIFEST, "run.sh", "install.sh", "README.md")
_STATE = re.compile(r"^(venv|model-dir|weights|generated)(/|$)|(^|/)(\.|__pycache__(/|$))")
"""Matches what installing and serving add to a tt-model bundle, and hidden files. None is imported."""
_STOCK_OVERRIDES = re.compile(r"(numpy|opencv-python-headless)\b")
"""These two overrides need no import, since the Tenstorrent target limits their versions itself."""


class Translation(NamedTuple):
    """A spec's tables, the files to copy (destination to source), and what could not be carried over."""

    data: Table
    copies: Mapping[str, str]
    left: list[str]


class Imported(NamedTuple):
    """What `import` reports. `problems` are what `check` will say of the spec."""

    spec: Path
    not_carried_over: list[str]
    problems: list[str]


def import_bundle(where: str, output: Path | None) -> Imported:
    """Write a spec, with its code and wheels, from the tt-model bundle in a folder or a Hub repo."""
    ref, remote, left = None, dict[str, HubFile](), list[str]()
    if os.path.isdir(where):  # noqa: PTH112 - Path raises for a name that is too long
        sizes = _sizes_in(Path(where).resolve(), left)
    else:
        ref, remote = files_at(named_repo(where))
        sizes = {name: file.size for name, file in remote.items()}
    if PLAN in sizes:
        raise BadUsage("that is already a ttbundle bundle", "Serve it, or build from its bundle.toml.")
    if MANIFEST not in sizes:
        raise BadUsage(
            f"that is not a tt-model bundle: it has no {MANIFEST}", "For a model, use `ttbundle init`."
        )

    def copy(name: str, target: Path) -> Path:
        target.parent.mkdir(parents=True, exist_ok=True)
        if ref:
            fetch(ref, remote[name], target)
        else:
            shutil.copyfile(Path(where, name), target)
        return target

    def read(name: str) -> bytes:
        if sizes.get(name, 0) > _MAX_TEXT_KIB * 1024:
            raise BadUsage(
                f"the bundle's {name} is larger than {_MAX_TEXT_KIB} KiB, the limit for such a file"
            )
        with tempfile.TemporaryDirectory() as scratch:
            return copy(name, Path(scratch, "file")).read_bytes() if name in sizes else b""

    draft = translate(sizes, read, ref)
    left = [str(Problem((), line)) for line in (*draft.left, *left)]  # Problem escapes unprintable text.
    notes = "".join(f"# Not carried over: {line}\n" for line in left) + ("\n" if left else "")
    # The default folder is not ./<name>, since `build` will write the bundle there.
    spec = (output or Path(f"{draft.data['name']}-spec")) / f"{draft.data['name']}.toml"
    _write(spec, notes + dump_toml(draft.data), draft.copies, copy)
    return Imported(spec, left, [str(problem) for problem in checked(draft.data)[1]])


def _sizes_in(root: Path, left: list[str]) -> dict[str, int]:
    sizes = {PLAN: 0} if (root / PLAN).exists() else {}
    # Walk the folder only if it has a manifest: a mistyped path could be a whole home directory.
    for name, _ in (
        walk(root, skip=lambda name, _: bool(_STATE.search(name))) if (root / MANIFEST).exists() else ()
    ):
        # A link could bring one of the user's own files into a bundle that they then share.
        if (root / name).is_file() and (root / name).resolve().is_relative_to(root):
            sizes[name] = (root / name).stat().st_size
        else:
            left.append(f"file {name}: not a plain file inside the bundle")
    return sizes


def _write(spec: Path, text: str, copies: Mapping[str, str], copy: Callable[[str, Path], Path]) -> None:
    """Make the spec's folder, whole or not at all."""
    if os.path.lexists(spec.parent) and (not spec.parent.is_dir() or any(spec.parent.iterdir())):
        raise BadUsage(f"{spec.parent} already exists", "Choose another folder with -o.")
    target = spec.parent.resolve()
    # The scratch name is fixed, so that the next run cleans up after a killed one.
    scratch = target.with_name(f".{SCRATCH}{target.name}")
    with locked(scratch, Failure(f"another import is writing {target}", "Wait for it."), folder=True):
        try:
            remove_tree(staged := scratch / "spec")
            staged.mkdir()
            for path, original in copies.items():
                copy(original, staged / path)
            (staged / spec.name).write_bytes(text.encode())
            if target.is_dir():
                # Move the contents in, since the target may be the user's working directory.
                for child in sorted(staged.iterdir(), key=Path.is_file):
                    child.rename(target / child.name)
            else:
                staged.rename(target)
        finally:
            remove_tree(scratch)


def translate(names: Collection[str], read: Callable[[str], bytes], ref: HubRef | None) -> Translation:
    """Draft a spec from a bundle's files. `read` gives a file's content, or nothing if it is missing."""

    def text(name: str) -> str:
        return read(normpath(name)).decode("utf-8-sig", "replace").replace("\r\n", "\n")

    manifest, left = read_tt_model_manifest(read(MANIFEST))
    names = [name for name in names if not _STATE.search(name)]
    data: Table = {"name": safe_name(manifest.name.rpartition("/")[2])}
    launch = Invocation(manifest, text("run.sh"), left)
    data |= launch.tables(names, prepares=_PREPARE in names)
    wheels = _wheels(manifest, names, left)
    sources = {
        name: f"hf://{ref}/{path}" if ref else f"{WHEELS}/{basename(path)}" for name, path in wheels.items()
    }
    data["packages"] = _packages(manifest, wheels, text, left) | {"wheels": sources}
    copies = launch.copies | ({} if ref else {sources[name]: path for name, path in wheels.items()})
    code = _code(manifest, names, launch.copies.values(), left)
    if code and manifest.main_class:
        data["adapter"]["code"] = _CODE
        copies |= {f"{_CODE}/{path}": original for path, original in code.items()}
    elif code:
        left.append("its code: the manifest names no entrypoint")
    data = _filled({key: _filled(value) if isinstance(value, dict) else value for key, value in data.items()})
    # Drop invalid [env] entries and forbidden values such as secrets. Other problems stay, to be fixed.
    refused = {problem.key: problem for problem in checked(data)[1] if problem.key[0] == "env"}
    refused |= {problem.key: problem for problem in value_problems(data)}
    return Translation(without(data, refused), copies, [*left, *map(str, refused.values())])


def _filled(table: Table) -> Table:
    return {key: value for key, value in table.items() if value not in (None, [], {})}


def _wheels(manifest: TtModelManifest, names: Collection[str], left: list[str]) -> dict[str, str]:
    """Find each package's wheel. Those that the manifest names come first."""
    named = map(normpath, filter(None, (manifest.vllm_wheel, *manifest.wheels, *manifest.models_wheels)))
    folder = normpath(manifest.wheels_dir) if manifest.wheels_dir else None
    beside = [name for name in names if dirname(name) == folder and name.endswith(".whl")]
    wheels: dict[str, str] = {}
    for path in dict.fromkeys([*named, *beside]):
        try:
            package = parse_wheel_filename(basename(path))[0]
            if path not in names:
                left.append(f"wheel {path}: not in the bundle")
            elif wheels.setdefault(package, path) != path:
                left.append(f"wheel {path}: a second one of {package}")
        except InvalidWheelFilename:
            left.append(f"wheel {path}: not the name of a wheel")
    return wheels


def _packages(
    manifest: TtModelManifest, wheels: Collection[str], text: Callable[[str], str], left: list[str]
) -> Table:
    """Make [packages] from the requirements. Skipped lines may contain passwords, so `left` gets numbers."""
    packages: Table = {"python": manifest.python, "vllm": manifest.vllm, "requirements": []}
    for number, line in _lines(text(manifest.overrides)):
        if not _STOCK_OVERRIDES.match(line):
            left.append(f"override on line {number} of {manifest.overrides}")
    for number, line in _lines(text(manifest.requirements)):
        if name_of(line) in wheels:
            continue
        try:
            if torch := re.fullmatch(r"torch\s*==\s*([\d.]+)(\+cpu)?", line):
                packages["torch"] = torch[1]
            else:
                packages["requirements"].append(requirement(line))
        except ValueError as error:
            reason = "is an option of pip" if line.startswith("-") else error
            left.append(f"line {number} of {manifest.requirements}: it {reason}")
    return packages


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, raw in enumerate(text.splitlines(), 1):
        # Strip comments, continuations and --hash options: bundle.lock will have its own hashes.
        if line := re.sub(r"(^|\s)#.*|--hash=\S+|\\$", "", raw).strip():
            yield number, line


def _code(
    manifest: TtModelManifest, names: Collection[str], taken: Collection[str], left: list[str]
) -> dict[str, str]:
    """Map each code file's path in the adapter to its source. Other files not `taken` are noted in `left`."""
    folder = normpath(manifest.model_dir.strip("/"))
    prefix = "" if folder == "." else f"{folder}/"
    read = {*_GENERATED, normpath(manifest.requirements), normpath(manifest.overrides)}
    files = [name for name in names if name not in read and not name.endswith((".whl", f"/{METADATA}"))]
    inside = {name.removeprefix(prefix): name for name in files if name.startswith(prefix)}
    # In the bundle's root, only modules and the folders that contain some are code.
    modules = {path.partition("/")[0] for path in inside if path.endswith((".py", ".so"))}
    modules -= {_PREPARE, "vllm_models"}
    code = {path: name for path, name in inside.items() if prefix or path.partition("/")[0] in modules}
    for name in files:
        if shipped := re.fullmatch(r"vllm_models/[^/]+/(.+)", name):
            code.setdefault(shipped[1], name)
    tops = sorted({"".join(name.partition("/")[:2]) for name in set(files) - {*code.values(), *taken}})
    left += [f"other files in {top}" if "/" in top else f"file {top}" for top in tops]
    return code
