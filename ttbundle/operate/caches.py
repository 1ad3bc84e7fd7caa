"""A bundle's tensor and kernel caches."""

from __future__ import annotations

from collections.abc import Mapping

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import launch_of
from ttbundle.runtime.targets.tenstorrent.stock import Stored, take_stock


def caches_of(bundle: Bundle, environ: Mapping[str, str], *, prune: bool) -> list[Stored]:
    if prune and not bundle.installed:
        raise Failure(
            "which caches the profiles use depends on the installed code, and the install is not current",
            "Run ./install.sh, then prune.",
        )
    # An override that happens to be exported must not make the spec's own caches look unused.
    plain = {k: v for k, v in environ.items() if k not in ("MESH_DEVICE", "TT_MODEL_WEIGHTS_REVISION")}
    launches = [launch_of(bundle, plain, Options(profile=name)) for name in bundle.plan.profiles]
    return take_stock(launches, prune=prune)
