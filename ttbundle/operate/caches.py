"""A bundle's tensor and kernel caches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ttbundle.runtime import control
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import launch_of, without_overrides
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import StoredCache


def caches_of(bundle: Bundle, environ: Mapping[str, str], *, prune: bool) -> Sequence[StoredCache]:
    """List the caches of a bundle, and with `prune` remove those that nothing uses, and earlier versions."""
    if prune and not bundle.installed:
        raise Failure(
            "which caches the profiles use depends on the installed code, and the install is not current",
            "Run ./install.sh, then prune.",
        )
    if prune:
        control.forget_previous(bundle)
    # An override that happens to be exported must not make the spec's own caches look unused.
    plain = without_overrides(bundle, environ)
    launches = [launch_of(bundle, plain, Options(profile=name)) for name in bundle.plan.profiles]
    return target_for(bundle.plan.kind).list_caches(launches, prune=prune)
