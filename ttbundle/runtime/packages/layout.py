"""Turn a package, as it was unpacked, into an entry of the store whose files work under any prefix."""

import csv
import os
import re
import struct
from pathlib import Path

from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.base.ownership import is_bytecode, source_of
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle.lockfile import Package, Request
from ttbundle.runtime.packages.names import metadata_text
from ttbundle.runtime.packages.store import DEVICELESS, Store, vllm_label

# conda's own metadata, manuals, Python's test suite, and terminfo, whose names differ only by case.
_NOT_FROM_CONDA = "info doc man share/doc share/info share/man lib/python*/test lib/terminfo share/terminfo"
# uv's record of where and when it installed, and bytecode that no one has checked against its source.
_NOT_FROM_WHEELS = re.compile(r"\.dist-info/(direct_url\.json|uv_\w+\.json|REQUESTED)$|/__pycache__/")
_CUDA_ONLY = re.compile(
    r"/vllm/(.*\.so$|vllm-rs$|vllm_flash_attn/\w+/"
    r"|third_party/(deep_gemm/|fmha_sm100/|tml_fa4/|triton_kernels/|flashmla/flash_mla_interface))"
)
"""The files that vLLM's official wheel has and its source has not."""
_SHEBANG = re.compile(rb"#!/bin/sh\n'''exec' .*\n' '''\n|#!.*python.*\n")
_MOVABLE_SHEBANG = b"""#!/bin/sh\n'''exec' "$(dirname -- "$(realpath -- "$0")")/python" "$0" "$@"\n' '''\n"""
_CHECKED_BY_TIME, _CHECKED_BY_HASH = 0, 3


def add_to_store(store: Store, package: Package, request: Request, root: Path) -> None:
    """Make a store entry from the package unpacked in `root`, which is `files/` in its own scratch folder."""
    if package.origin == "conda":
        _tidy_conda(root, request)
    else:
        _tidy_wheel(root, package, request)
    for _, entry in walk(root / "bin"):
        if entry.is_file(follow_symlinks=False):
            _make_movable(Path(entry))
    store.unpacked(package, request).commit(root.parent)


def _tidy_conda(root: Path, request: Request) -> None:
    """Lay out a conda package. The prefix that it was built in stays written in its files."""
    for pattern in _NOT_FROM_CONDA.split():
        for path in list(root.glob(pattern)):
            remove_tree(path)
    if (root / "site-packages").exists():
        (root / request.site_packages).parent.mkdir(parents=True, exist_ok=True)
        (root / "site-packages").rename(root / request.site_packages)
    for name, entry in walk(root):
        if is_bytecode(name):
            _adopt_bytecode(Path(entry), root / source_of(name))
        elif entry.is_file(follow_symlinks=False) and (mode := entry.stat().st_mode & 0o7777) != 0o644:
            Path(entry).chmod(0o755 if mode & 0o100 else 0o644)


def _adopt_bytecode(bytecode: Path, source: Path) -> None:
    """Keep shipped bytecode valid by restoring the source mtime that it expects, or else delete it."""
    with bytecode.open("rb") as file:
        kind, seconds, size = struct.unpack("<4xIII", file.read(16).ljust(16, b"\xff"))  # See PEP 552.
    if kind == _CHECKED_BY_TIME and source.is_file() and source.stat().st_size == size:
        os.utime(source, (seconds, seconds))
    elif kind != _CHECKED_BY_HASH:
        bytecode.unlink()


def _tidy_wheel(root: Path, package: Package, request: Request) -> None:
    site, label = request.site_packages, vllm_label(package, request)
    (info,) = (root / site).glob("*.dist-info")
    if package.distribution == "vllm":
        # vLLM looks itself up by that name, whatever its package is called.
        (info / "METADATA").write_text(
            metadata_text("vllm", package.version + label, package.requires), "utf-8"
        )
        info = info.rename(info.with_name(f"vllm-{package.version}{label}.dist-info"))
    names = []
    for name, entry in walk(root):
        if _NOT_FROM_WHEELS.search(name) or (label == DEVICELESS and _CUDA_ONLY.search(name)):
            Path(entry).unlink()
        else:
            names.append(name.removeprefix(f"{site}/") if name.startswith(f"{site}/") else f"../../../{name}")
    # Write RECORD without hashes: those from uv cover scripts whose shebangs name the temporary prefix.
    with (info / "RECORD").open("w", newline="", encoding="utf-8") as record:
        csv.writer(record).writerows((name, "", "") for name in sorted(names))


def _make_movable(script: Path) -> None:
    with script.open("rb") as file:
        match = _SHEBANG.match(file.read(8192))
    if match:
        script.write_bytes(_MOVABLE_SHEBANG + script.read_bytes()[match.end() :])
