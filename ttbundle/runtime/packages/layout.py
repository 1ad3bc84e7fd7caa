"""Turn a package, as it was downloaded, into an entry of the store whose files work under any prefix."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Mapping
from pathlib import Path

from ttbundle.runtime.base.tree import make_parents, walk
from ttbundle.runtime.bundle.lockfile import Package, Request
from ttbundle.runtime.packages import vllm
from ttbundle.runtime.packages.store import Store

# conda's own metadata, manuals, Python's test suite, and terminfo, whose names differ only by case.
_NOT_FROM_CONDA = re.compile(r"(share/)?(doc|info|man)/|lib/python[\d.]+/test/|(lib|share)/terminfo")
# uv's record of where and when it installed.
_NOT_FROM_WHEELS = re.compile(r"[^/]+\.dist-info/(direct_url\.json|uv_cache\.json|REQUESTED)$")
_SHEBANG = re.compile(rb"#!/bin/sh\n'''exec' .*\n' '''\n|#!.*python.*\n")
_MOVABLE_SHEBANG = b"""#!/bin/sh\n'''exec' "$(dirname -- "$(realpath -- "$0")")/python" "$0" "$@"\n' '''\n"""

Moves = Mapping[str, str]
"""A file's path in an environment -> where it lies now."""


def conda_moves(raw: Path, request: Request) -> Moves:
    """The files of an extracted conda package. The prefix that it was built in stays written in them."""
    names = {name: re.sub(r"^site-packages/", f"{request.site_packages}/", name) for name, _ in walk(raw)}
    return {new: f"{raw}/{old}" for old, new in names.items() if not _NOT_FROM_CONDA.match(new)}


def wheel_moves(info: Path, package: Package, request: Request) -> Moves:
    """Return the files of one wheel that uv installed into a prefix. `info` is its .dist-info folder."""
    with (info / "RECORD").open(newline="", encoding="utf-8") as record:
        names = [row[0] for row in csv.reader(record) if row and not _NOT_FROM_WHEELS.match(row[0])]
    if vllm.label(package, request) == vllm.DEVICELESS:
        names = [name for name in names if not vllm.CUDA_ONLY.match(name)]
    site = request.site_packages
    return {os.path.normpath(f"{site}/{name}"): os.path.normpath(f"{info.parent}/{name}") for name in names}


def add_to_store(store: Store, package: Package, request: Request, moves: Moves, scratch: Path) -> None:
    """Move a package's files into its entry."""
    root = scratch / os.urandom(8).hex() / "files"
    # Shipped bytecode is checked by its source's time, so Python would rewrite it at the first import.
    moves = {name: source for name, source in moves.items() if "/__pycache__/" not in name}
    make_parents(root, ["", *moves])
    for name, source in moves.items():
        os.rename(source, f"{root}/{name}")  # noqa: PTH104
    for name, entry in walk(root / "bin"):
        if entry.is_file(follow_symlinks=False):
            _make_movable(root / "bin" / name)
    if package.origin != "conda":
        _rewrite_record(root, package, request)
    store.unpacked(package, request).commit(root.parent)


def _make_movable(script: Path) -> None:
    with script.open("rb") as file:
        match = _SHEBANG.match(file.read(8192))
    if match:
        script.write_bytes(_MOVABLE_SHEBANG + script.read_bytes()[match.end() :])


def _rewrite_record(root: Path, package: Package, request: Request) -> None:
    site = request.site_packages
    (info,) = (root / site).glob("*.dist-info")
    if package.distribution == "vllm":
        info = vllm.rewrite_metadata(info, package, request)
    names = {os.path.relpath(f"/{name}", f"/{site}") for name, _ in walk(root)} | {f"{info.name}/RECORD"}
    with (info / "RECORD").open("w", newline="", encoding="utf-8") as record:
        csv.writer(record).writerows((name, "", "") for name in sorted(names))
