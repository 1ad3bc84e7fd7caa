"""Finding packages in a bundle, without importing them."""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import Bundle


def find_package(bundle: Bundle, name: str) -> Path | None:
    """Return an installed top-level package's folder, or a module's file."""
    # The finder would remember the folder as it was before this process installed it.
    sys.path_importer_cache.pop(str(bundle.site_packages), None)
    spec = PathFinder.find_spec(name, [str(bundle.site_packages)])
    if spec is None:
        return None
    return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))


def find_ttnn(bundle: Bundle) -> Path | None:
    """Return ttnn's folder, or None until the bundle is installed from its lock."""
    if not bundle.installed:
        return None
    if ttnn := find_package(bundle, "ttnn"):
        return ttnn
    raise Failure(f"ttnn is missing from {bundle.venv}", "Delete that folder and run ./install.sh again.")


def find_ttnncpp(ttnn: Path) -> Path:
    """Return the library to preload: loaded late, it can overflow glibc's static TLS block.

    A wheel that auditwheel repaired may hold two, and it is the one in `.libs` that ttnn loads.
    """
    beside = sorted(name for name in os.listdir(ttnn.parent) if name.endswith(".libs"))  # noqa: PTH208
    for folder in (ttnn.with_name("ttnn.libs"), *map(ttnn.with_name, beside), ttnn / "build/lib"):
        if found := sorted(folder.glob("_ttnncpp*.so")):
            return found[0]
    raise Failure(
        f"_ttnncpp.so is in neither {ttnn}.libs nor {ttnn}/build/lib",
        "Build the bundle with a complete ttnn wheel: `ttbundle build SPEC --wheel FILE`.",
    )
