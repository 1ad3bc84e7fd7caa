"""From a tt-model bundle's files to the packages and the code of a spec."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from posixpath import basename, dirname, normpath

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from ttbundle.recipe.tt_model import MANIFEST, METADATA
from ttbundle.runtime.base.tables import Table
from ttbundle.runtime.packages.names import name_of
from ttbundle.ship.tt_model.manifest import Deps
from ttbundle.spec.values import requirement

_GENERATED = (MANIFEST, "run.sh", "install.sh", "README.md")
_PREPARE = "prepare_model_dir.py"
_STOCK_OVERRIDES = re.compile(r"(numpy|opencv-python-headless)\b")
"""The Tenstorrent target holds these two back by itself."""


def find_wheels(deps: Deps, names: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Return each package's wheel, and what was left out. Those that the manifest names come first."""
    named = [normpath(path) for path in (deps.vllm.wheel, *deps.wheels, *deps.models_wheels) if path]
    folder = normpath(deps.wheels_dir) if deps.wheels_dir else None
    beside = [name for name in names if dirname(name) == folder and name.endswith(".whl")]
    wheels: dict[str, str] = {}
    left = []
    for path in dict.fromkeys([*named, *beside]):
        try:
            package = parse_wheel_filename(basename(path))[0]
        except InvalidWheelFilename:
            left.append(f"wheel {path}: not the name of a wheel")
            continue
        if path not in names:
            left.append(f"wheel {path}: not in the bundle")
        elif wheels.setdefault(package, path) != path:
            left.append(f"wheel {path}: a second one of {package}")
    return wheels, left


def to_packages(deps: Deps, wheels: Collection[str], pins: str, overrides: str) -> tuple[Table, list[str]]:
    """Return [packages] from the bundle's requirements, and what could not be carried over."""
    packages: Table = {"python": deps.python, "vllm": deps.vllm.version, "requirements": []}
    left = [
        f"override on line {number} of {deps.vllm.overrides}"
        for number, line in _lines(overrides)
        if not _STOCK_OVERRIDES.match(line)
    ]
    for number, line in _lines(pins):
        if name_of(line) in wheels:
            continue
        if torch := re.fullmatch(r"torch\s*==\s*([\d.]+)(\+cpu)?", line):
            packages["torch"] = torch[1]
            continue
        try:
            packages["requirements"].append(requirement(line))
        except ValueError as error:
            # By its number, since an index's address may hold a password.
            reason = "is an option of pip" if line.startswith("-") else error
            left.append(f"line {number} of {deps.requirements}: it {reason}")
    return packages, left


def find_code(deps: Deps, names: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Return the files on the bundle's Python path, by their paths in the adapter, and what was left out."""
    folder = normpath(deps.model_dir.strip("/"))
    prefix = "" if folder == "." else f"{folder}/"
    read = {*_GENERATED, normpath(deps.requirements), normpath(deps.vllm.overrides)}
    files = [name for name in names if name not in read and not name.endswith(".whl")]
    inside = {name.removeprefix(prefix): name for name in files if name.startswith(prefix)}
    # In the bundle's root, only modules and the folders that hold some are code.
    modules = {path.partition("/")[0] for path in inside if path.endswith((".py", ".so"))}
    modules -= {_PREPARE, "vllm_models"}
    code = {path: name for path, name in inside.items() if prefix or path.partition("/")[0] in modules}
    for name in files:
        if (shipped := re.fullmatch(r"vllm_models/[^/]+/(.+)", name)) and shipped[1] != METADATA:
            code.setdefault(shipped[1], name)
    carried = set(code.values())
    others = [name for name in files if name not in carried and basename(name) != METADATA]
    tops = dict.fromkeys("".join(name.partition("/")[:2]) for name in others)
    return code, [f"file {top}" if "/" not in top else f"other files in {top}" for top in tops]


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, raw in enumerate(text.splitlines(), 1):
        # The lock will have hashes of its own.
        if line := re.sub(r"(^|\s)#.*|--hash=\S+|\\$", "", raw).strip():
            yield number, line
