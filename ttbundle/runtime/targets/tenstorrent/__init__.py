"""Tenstorrent cards, through ttnn and the vLLM plugin.

The spec loader imports this package for its rules, so each method imports what it needs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.targets.interface import Claim, Finding, Launch, Proof, TargetPlan
from ttbundle.runtime.targets.tenstorrent.failures import KNOWN_FAILURES

if TYPE_CHECKING:
    from ttbundle.runtime.targets.needs import Needs


class Tenstorrent:
    overrides = (
        "MESH_DEVICE",
        "TT_VISIBLE_DEVICES",
        "TT_METAL_VISIBLE_DEVICES",
        "TT_CACHE_PATH",
        "TT_CACHE_HOME",
    )
    known_failures = KNOWN_FAILURES

    def plan(self, launch: Launch) -> TargetPlan:
        from ttbundle.runtime.targets.tenstorrent.start import plan

        return plan(launch)

    def check(self, launch: Launch) -> Sequence[Finding]:
        from ttbundle.runtime.targets.tenstorrent.checks import for_launch

        return for_launch(launch)

    def claim(self, launch: Launch, waiting: Callable[[str], None]) -> AbstractContextManager[Claim]:
        from ttbundle.runtime.targets.tenstorrent.start import claim

        return claim(launch, waiting)

    def after_install(self, bundle: Bundle, environ: Mapping[str, str]) -> None:
        from ttbundle.runtime.targets.tenstorrent.model_code import code_digest
        from ttbundle.runtime.targets.tenstorrent.sfpi import ensure

        ensure(bundle, environ)
        code_digest(bundle, remember=True)

    def needs(self, launch: Launch) -> Needs | None:
        from ttbundle.runtime.targets.tenstorrent.needs import needs

        return needs(launch)

    def proof(self, bundle: Bundle) -> Proof:
        from ttbundle.runtime.targets.tenstorrent.checks import plugin

        obstacle = plugin(bundle).failure
        return Proof(
            ["--mock-mesh"],
            f"{__name__}.import_check:{'ttnn_alone' if obstacle else 'whole_stack'}",
            obstacle,
        )

    def survey(self, host_root: Path) -> Sequence[Finding]:
        from ttbundle.runtime.targets.tenstorrent.checks import for_host
        from ttbundle.runtime.targets.tenstorrent.host import Host

        return for_host(Host(host_root))

    def diagnose(self, launch: Launch, env: Mapping[str, str]) -> Sequence[Finding]:
        from ttbundle.runtime.targets.tenstorrent.probe import cache_state, open_mesh

        return [cache_state(launch), open_mesh(launch, env)]


TARGET = Tenstorrent()
