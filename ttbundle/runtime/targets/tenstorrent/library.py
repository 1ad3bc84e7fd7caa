"""Finding ttnn in a bundle, without importing it."""

from __future__ import annotations

from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import Bundle


def find_ttnn(bundle: Bundle) -> Path | None:
    """Return ttnn's folder, or None until the bundle is installed from its lock."""
    if not bundle.installed:
        return None
    if (ttnn := bundle.site_packages / "ttnn").is_dir():
        return ttnn
    raise Failure(f"ttnn is missing from {bundle.venv}", "Delete that folder and run ./install.sh again.")


def find_ttnncpp(ttnn: Path) -> Path:
    """Return the library to preload: loaded late, it can overflow glibc's static TLS block.

    A wheel that auditwheel repaired may hold two, and it is the one in `.libs` that ttnn loads.
    """
    for folder in ("ttnn.libs", "*.libs", "ttnn/build/lib"):
        if found := sorted(ttnn.parent.glob(f"{folder}/_ttnncpp*.so")):
            return found[0]
    raise Failure(
        f"_ttnncpp.so is in neither {ttnn}.libs nor {ttnn}/build/lib",
        "Build the bundle with a complete ttnn wheel: `ttbundle build SPEC --wheel FILE`.",
    )
