"""A digest of ttnn and the model's code as they lie on disk. People edit both, so the lock is not enough."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import json_bytes, read_versioned, write_atomic
from ttbundle.runtime.base.hashes import digest_of, sha256_file
from ttbundle.runtime.bundle import Bundle

TT_METAL_MODELS = "models"
"""The package that tt-metal's own models are in."""
_KERNEL_SOURCES = ("ttnn/runtime", "ttnn/tt_metal", "ttnn/ttnn")
"""ttnn notices edits to these by itself."""
_NOT_THE_MODEL = ("ttnn", "vllm", "vllm-tt-plugin")
_MEMO = ".cache/code-digest.json"

_File = tuple[str, str, os.stat_result]
"""A name that is the same wherever the bundle lies, the path, and the status."""


def code_digest(bundle: Bundle, *, remember: bool = False) -> str:
    """The files are read only when one of them has been touched since the digest was last remembered."""
    files = [file for name, path in _roots(bundle) for file in _walk(name, str(path), ())]
    # Each start copies the adapter, whose names start with a dot, so its times say nothing.
    seen = digest_of(
        [
            (name, sha256_file(path)) if name[0] == "." else (name, s.st_size, s.st_mtime_ns, s.st_ctime_ns)
            for name, path, s in files
        ]
    )
    for folder in (bundle.state, bundle.root):
        with suppress(OSError, Failure, KeyError):
            return str(read_versioned(folder / _MEMO, 1, "")[seen])
    digest = digest_of([(name, sha256_file(path)) for name, path, _ in files if os.access(path, os.R_OK)])
    if remember:
        with suppress(OSError):
            write_atomic(bundle.state / _MEMO, json_bytes({"format": 1, seen: digest}))
    return digest


def adapter_package(bundle: Bundle) -> str:
    """With no adapter, the plugin takes one of tt-metal's."""
    adapter = bundle.plan.adapter
    return adapter.main_class.partition(":")[0].partition(".")[0] if adapter else TT_METAL_MODELS


def _roots(bundle: Bundle) -> Iterator[tuple[str, Path]]:
    folders = {
        # A bundle's name shapes nothing.
        "." if folder.name == bundle.plan.name else f"./{folder.name}": folder
        for folder in bundle.code.glob("vllm_models/*/")
    }
    yield from sorted(folders.items())
    site = bundle.site_packages
    entries = sorted(os.listdir(site)) if site.is_dir() else []  # noqa: PTH208 - hundreds, at every start
    # The server also imports from the bundle's root, and from a checkout that `pip install -e` has named.
    search = [bundle.root, site]
    for name in (name for name in entries if name.endswith(".pth")):
        search += [site / line for line in _lines(site / name) if line.startswith(("/", "."))]
    package = adapter_package(bundle)
    for name in sorted({"ttnn", TT_METAL_MODELS, package, f"{package}.py", *_from_wheels(bundle, entries)}):
        yield from ((name, folder / name) for folder in search)


def _from_wheels(bundle: Bundle, entries: list[str]) -> set[str]:
    """The top-level names that the author's wheels have installed."""
    prefixes = tuple(
        f"{package.name.replace('-', '_')}-"
        for package in bundle.lock.wheels
        if package.name not in _NOT_THE_MODEL
    )
    names = {
        line.partition(",")[0].partition("/")[0]
        for entry in entries
        if entry.lower().startswith(prefixes)
        for line in _lines(bundle.site_packages / entry / "RECORD")
    }
    return {name for name in names if name.removesuffix(".py").isidentifier() and name != "__pycache__"}


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines() if path.is_file() else []


def _walk(name: str, path: str, above: tuple[tuple[int, int], ...]) -> Iterator[_File]:
    """Follows links, as Python does."""
    try:
        status = os.stat(path)  # noqa: PTH116 - thousands, at every start
        place = (status.st_dev, status.st_ino)
        entries = os.listdir(path) if stat.S_ISDIR(status.st_mode) and place not in above else []  # noqa: PTH208
    except OSError:
        return
    if stat.S_ISREG(status.st_mode):
        yield name, path, status
    for entry in sorted(entries):
        # Editors' droppings are not code, and the metadata only repeats the plan.
        stray = entry.startswith((".", "#")) or entry.endswith(("~", "__pycache__", "vllm_metadata.json"))
        if not stray and f"{name}/{entry}" not in _KERNEL_SOURCES:
            yield from _walk(f"{name}/{entry}", f"{path}/{entry}", (*above, place))
