"""Turn a package, as it was downloaded, into files that work under any prefix."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Mapping
from email.parser import HeaderParser
from pathlib import Path

from ttbundle.runtime.base.tree import make_parents, walk
from ttbundle.runtime.bundle.lockfile import Package

# What serving never reads. Authors' wheels stay whole, and so do ttnn's kernel sources and headers.
_UNREAD_FROM_CONDA = re.compile(
    r"(info|include|man|etc/conda|share/(aclocal|cmake|doc|gdb|info|man)|lib/(cmake|pkgconfig))/|.*\.(a|pyc)$"
    r"|lib/python[\d.]+/(test|idlelib|turtledemo|site-packages/torch/(include|share|test))(/|$)"
    # Build and debugging tools, libraries that nothing links to, and what a terminal or a window would need.
    r"|lib/lib(archer|ompd|protoc|sleefquad|turbojpeg)\.|bin/protoc|(bin/)?x86_64-conda"
    r"|(lib|share)/terminfo|lib/(libtcl|libtk|i?tcl|tdbc|tk|sqlite3)|bin/(tclsh|wish)"
)
_UNREAD_FROM_INDEX = re.compile(
    r"(matplotlib|mpl_toolkits|mpmath|networkx|numba|pandas|scipy|sympy)/(.*/)?tests/"
    r"|(joblib|jsonschema|psutil|setuptools|supervisor|zmq)/(.*/)?tests/|numpy/(?!_core/)(.*/)?tests/"
    r"|fontTools/.*\.c$|pycountry/locales/|ttnn/tt_metal/tt-llk/tests/python_tests/"
)
# uv's record of where and when it installed.
_OF_THIS_HOST = re.compile(r"[^/]+\.dist-info/(direct_url\.json|uv_cache\.json|REQUESTED)$")
_SHEBANG = re.compile(rb"#!/bin/sh\n'''exec' .*\n' '''\n|#!.*python.*\n")
_MOVABLE_SHEBANG = b"""#!/bin/sh\n'''exec' "$(dirname -- "$(realpath -- "$0")")/python" "$0" "$@"\n' '''\n"""

Moves = Mapping[str, str]
"""A file's path in an environment -> where it lies now."""


def conda_moves(raw: Path, site: str) -> Moves:
    """Build-time prefixes stay in the files: nothing reads them, as nothing could after a move."""
    names = {name: re.sub(r"^site-packages/", f"{site}/", name) for name, _ in walk(raw)}
    return {new: f"{raw}/{old}" for old, new in names.items() if not _UNREAD_FROM_CONDA.match(new)}


def wheel_moves(info: Path, package: Package, site: str) -> Moves:
    """The files of one wheel that uv installed into a prefix. `info` is its .dist-info folder."""
    with (info / "RECORD").open(newline="", encoding="utf-8") as record:
        names = [row[0] for row in csv.reader(record) if row]
    return {
        os.path.normpath(f"{site}/{name}"): os.path.normpath(f"{info.parent}/{name}")
        for name in names
        if not _OF_THIS_HOST.match(name)
        and not (package.origin == "index" and _UNREAD_FROM_INDEX.match(name))
    }


def sdist_moves(raw: Path, package: Package, site: str) -> Moves:
    """vLLM without a device is its Python package and its metadata."""
    info = f"{site}/vllm-{package.version}.dist-info"
    moves = {f"{site}/vllm/{name}": entry.path for name, entry in walk(raw / "vllm")}
    return moves | {
        f"{info}/METADATA": f"{raw}/PKG-INFO",
        f"{info}/LICENSE": f"{raw}/LICENSE",
        f"{info}/entry_points.txt": f"{raw}/vllm.egg-info/entry_points.txt",
    }


def lay_out(moves: Moves, package: Package, site: str, root: Path) -> None:
    make_parents(root, list(moves))
    for name, source in moves.items():
        os.rename(source, f"{root}/{name}")  # noqa: PTH104
    for name, entry in walk(root / "bin"):
        if entry.is_file(follow_symlinks=False):
            _make_movable(root / "bin" / name)
    if package.origin == "conda":
        return
    (info,) = (root / site).glob("*.dist-info")
    if package.distribution == "vllm":
        info = _restate_vllm(info, package)
    names = {os.path.relpath(f"/{name}", f"/{site}") for name, _ in walk(root)} | {f"{info.name}/RECORD"}
    with (info / "RECORD").open("w", newline="", encoding="utf-8") as record:
        csv.writer(record).writerows((name, "", "") for name in sorted(names))


def _make_movable(script: Path) -> None:
    with script.open("rb") as file:
        match = _SHEBANG.match(file.read(8192))
    if match:
        script.write_bytes(_MOVABLE_SHEBANG + script.read_bytes()[match.end() :])


def _restate_vllm(info: Path, package: Package) -> Path:
    """vLLM finds itself under the name "vllm", and picks the CPU platform by a "cpu" in its version."""
    label = "+cpu" if package.provides else "+empty" if package.file.endswith(".tar.gz") else ""
    version = package.version if "+" in package.version else package.version + label
    metadata = HeaderParser().parsestr((info / "METADATA").read_text(encoding="utf-8"))
    headers = [("Metadata-Version", metadata["Metadata-Version"]), ("Name", "vllm"), ("Version", version)]
    headers += [("Requires-Dist", text) for text in package.requires]
    (info / "METADATA").write_text("".join(f"{key}: {value}\n" for key, value in headers), encoding="utf-8")
    return info.rename(info.with_name(f"vllm-{version}.dist-info"))
