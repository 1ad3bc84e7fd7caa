"""The name of a cache: a digest of all that shapes it, and of nothing else."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import json_bytes, read_versioned, write_atomic
from ttbundle.runtime.base.hashes import digest_of, sha256_file
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.lockfile import Lock
from ttbundle.runtime.bundle.plan import UNNAMED
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent.settings import SIZES, Settings

_KEY_LENGTH = 16
_DEVICE_ONLY = (
    "enable_model_warmup",
    "fabric_config",
    "fabric_reliability_mode",
    "l1_small_size",
    "sample_on_device_mode",
    "trace_mode",
    "trace_region_size",
    "worker_l1_size",
)
"""[target.config] keys that set the device up. They reach no tensor, and ttnn keys each kernel on them."""
_TT_METAL_MODELS = "models"
"""The package that tt-metal's own models are in."""
_KERNEL_SOURCES = ("ttnn/runtime", "ttnn/tt_metal", "ttnn/ttnn")
"""ttnn notices edits to these by itself."""
_NOT_THE_MODEL = ("ttnn", "vllm", "vllm-tt-plugin")
_MEMO = ".cache/code-digest.json"

_File = tuple[str, str, os.stat_result]
"""A name that is the same wherever the bundle lies, the path, and the status."""


def cache_key(launch: Launch, *, remember: bool = False) -> str:
    """Return the name of a launch's cache. With `remember`, keep the code's digest for next time."""
    settings: Settings = launch.settings
    bundle, profile = launch.bundle, settings.profile
    # The plugin hands these to the model as it loads. tt-metal's models are written for one cache at every
    # size, and put a size in a tensor's name where it matters. Another author's may not.
    sizes = () if _adapter_package(bundle) == _TT_METAL_MODELS else SIZES
    name = bundle.plan.weights.model_name
    return digest_of(
        {
            # Leaving it out keeps the caches that were made before models had names.
            **({} if name == UNNAMED else {"model_name": name}),
            "weights": launch.weights.weights_id,
            "drafter": profile.drafter and asdict(profile.drafter) | {"weights": launch.weights.drafter_id},
            "adapter": bundle.plan.adapter and asdict(bundle.plan.adapter),
            "packages": _packages(bundle.lock),
            "code": code_digest(bundle, remember=remember),
            "mesh": [settings.arch, settings.mesh.name, settings.mock],
            "switches": profile.env,
            "config": {key: value for key, value in profile.config.items() if key not in _DEVICE_ONLY},
            "arguments": settings.shaping,
            "sizes": [profile.serve.get(key) for key in sizes],
        }
    )[:_KEY_LENGTH]


def _packages(lock: Lock) -> list[str]:
    """Return the hashes of the packages asked for by name, as any of them may hold the model's code."""
    asked = re.findall(r"[\w-]+", re.sub(r"[_.]", "-", " ".join(lock.request.requirements).lower()))
    named = [package for package in lock.packages if package.name in ("ttnn", *asked)]
    return sorted({package.sha256 for package in (*named, *lock.wheels)})


def code_digest(bundle: Bundle, *, remember: bool = False) -> str:
    """Return a digest of ttnn and the model's code as they lie on disk, since people edit both.

    The files are read only if one of them has been touched since the digest was last remembered.
    """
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


def _adapter_package(bundle: Bundle) -> str:
    """Return the package of the model's class. With no adapter, the plugin takes one of tt-metal's."""
    adapter = bundle.plan.adapter
    return adapter.main_class.partition(":")[0].partition(".")[0] if adapter else _TT_METAL_MODELS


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
    package = _adapter_package(bundle)
    for name in sorted({"ttnn", _TT_METAL_MODELS, package, f"{package}.py", *_from_wheels(bundle, entries)}):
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
    """Yield the code files at `path`. Unlike `tree.walk`, this follows links, as Python's imports do."""
    try:
        status = os.stat(path)  # noqa: PTH116 - thousands, at every start
        place = (status.st_dev, status.st_ino)
        entries = os.listdir(path) if stat.S_ISDIR(status.st_mode) and place not in above else []  # noqa: PTH208
    except OSError:
        return
    if stat.S_ISREG(status.st_mode):
        yield name, path, status
    for entry in sorted(entries):
        # Editors' backup files are not code, and the metadata only repeats the plan.
        stray = entry.startswith((".", "#")) or entry.endswith(("~", "__pycache__", "vllm_metadata.json"))
        if not stray and f"{name}/{entry}" not in _KERNEL_SOURCES:
            yield from _walk(f"{name}/{entry}", f"{path}/{entry}", (*above, place))
