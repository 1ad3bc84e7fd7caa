"""The name of a cache: a digest of all that shapes it, and of nothing else."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.errors import Failure
from ttbundle.runtime.files import digest_of, json_bytes, read_versioned, sha256_file, write_atomic
from ttbundle.runtime.targets.base import Launch
from ttbundle.runtime.targets.tenstorrent.library import find_package
from ttbundle.runtime.targets.tenstorrent.settings import Settings

KEY_LENGTH = 16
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
_KERNEL_SOURCES = ("runtime", "tt_metal", "ttnn")
"""The folders of ttnn whose edits it notices by itself."""
_HASHED_UP_TO = 1 << 22
"""A larger file is a library, which is rebuilt rather than edited. Its size tells."""
_MEMO = ".cache/code-digest.json"


def cache_key(launch: Launch, settings: Settings, *, remember: bool = False) -> str:
    bundle, profile = launch.bundle, settings.profile
    return digest_of(
        {
            "weights": launch.weights_id,
            "drafter": profile.drafter and asdict(profile.drafter) | {"weights": launch.drafter_id},
            "adapter": bundle.plan.adapter and asdict(bundle.plan.adapter),
            "packages": sorted(
                package.sha256
                for package in bundle.lock.packages
                if package.name == "ttnn" or package.origin in ("hub", "local")
            ),
            "code": _code_digest(bundle, remember),
            "mesh": [settings.arch, settings.mesh.name, launch.mock_mesh],
            "switches": profile.env,
            "config": {key: value for key, value in profile.config.items() if key not in _DEVICE_ONLY},
            "arguments": settings.shaping,
        }
    )[:KEY_LENGTH]


def _code_digest(bundle: Bundle, remember: bool) -> str:
    """People edit ttnn and their model in place, so the lock is not enough. Read only after a change."""
    files = {name: (path, os.stat(path)) for name, path in _code_files(bundle)}  # noqa: PTH116 - thousands
    seen = digest_of([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, (_, s) in files.items()])
    memo = bundle.state / _MEMO
    with suppress(OSError, Failure, KeyError):
        return str(read_versioned(memo, 1, "")[seen])
    digest = digest_of(
        {
            name: sha256_file(path) if status.st_size <= _HASHED_UP_TO else status.st_size
            for name, (path, status) in files.items()
        }
    )
    if remember:
        write_atomic(memo, json_bytes({"format": 1, seen: digest}))
    return digest


def _code_files(bundle: Bundle) -> Iterator[tuple[str, str]]:
    for folder in sorted(bundle.root.glob("vllm_models/*/")):
        # A bundle's name shapes nothing.
        yield from _walk("." if folder.name == bundle.plan.name else f"./{folder.name}", str(folder))
    packages = {"ttnn", "models"}
    if adapter := bundle.plan.adapter:
        packages.add(adapter.main_class.partition(":")[0].partition(".")[0])
    for name in sorted(packages):
        if path := find_package(bundle, name):
            yield from _walk(name, str(path), _KERNEL_SOURCES if name == "ttnn" else ())


def _walk(name: str, path: str, skipped: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    if Path(path).is_file():
        yield name, path
    for parent, folders, files in os.walk(path):
        left_out = ("__pycache__", *(skipped if parent == path else ()))
        folders[:] = sorted(each for each in folders if each not in left_out and not each.startswith("."))
        for file in sorted(files):
            # Editors' droppings are not code, and the metadata only repeats the plan.
            is_code = not file.startswith((".", "#")) and not file.endswith(("~", "vllm_metadata.json"))
            if is_code and os.access(f"{parent}/{file}", os.R_OK):
                yield f"{name}{parent[len(path) :]}/{file}", f"{parent}/{file}"
