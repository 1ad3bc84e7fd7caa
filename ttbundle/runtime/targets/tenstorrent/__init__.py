"""Tenstorrent cards, through ttnn and the vLLM plugin.

Every command imports this module, whatever its target, so the other modules are imported lazily.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from ttbundle.runtime.base.console import counted
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.plan import Profile
from ttbundle.runtime.packages.names import FOLDER_PACKAGES
from ttbundle.runtime.targets.interface import (
    Claim,
    DeployRequirements,
    Finding,
    HardwareSummary,
    ImportCheck,
    Launch,
    Load,
    SpecKey,
    Speed,
    StoredCache,
    Target,
    TargetOption,
    TargetPlan,
)
from ttbundle.runtime.targets.stack import Stack
from ttbundle.runtime.targets.tenstorrent import dflash
from ttbundle.runtime.targets.tenstorrent.mesh import parse_mesh

if TYPE_CHECKING:
    from ttbundle.runtime.bundle.parts import Part
    from ttbundle.runtime.targets.drafting import Draft, DraftOptions, Model, SupportedModel

MOCK_MESH = "--mock-mesh"
SIMULATOR = "--simulator"
KEEP_TENSORS = "--keep-tensors"
PLUGIN = "vllm-tt-plugin"
CACHE_PATHS = ("TT_CACHE_PATH", "TT_CACHE_HOME")
KERNEL_CACHE = "TTBUNDLE_KERNEL_CACHE"
"""The real path of the kernel cache, for readers of a launch plan. ttnn itself gets an alias."""
GRANTS = ("TT_VISIBLE_DEVICES", "TT_METAL_VISIBLE_DEVICES")
"""Current ttnn ignores the second, but a user who sets only that one still means it as a grant."""

_SPEC_KEYS = {
    "mesh": SpecKey(
        str, "The chips' shape: N150, P150x2, T3K, (1, 2)...", read=lambda text: parse_mesh(text).name
    ),
    "fixed_mesh": SpecKey(bool, "Refuse a MESH_DEVICE of another shape than the mesh.", default=False),
    "config": SpecKey(dict[str, Any], "The Tenstorrent plugin's settings.", default={}),
    "arch": SpecKey(Literal["blackhole", "wormhole_b0"], "Default: the mesh's.", per_profile=False),
    "extra_models": SpecKey(
        str, "With no [adapter]: a folder of tt-metal's with more classes for the plugin.", per_profile=False
    ),
}
_VARIABLE_KEYS = {"ARCH_NAME": "target.arch", "MESH_DEVICE": "target.mesh", **dflash.VARIABLE_KEYS}
_OWNED_VARIABLES = {
    **dict.fromkeys(GRANTS, "grant chips at start-up, with TT_VISIBLE_DEVICES in the caller's environment"),
    **dict.fromkeys(
        ("TT_METAL_HOME", "TT_METAL_RUNTIME_ROOT"),
        "the launcher finds ttnn in the bundle; supply another under packages.wheels",
    ),
    **dict.fromkeys(
        (*CACHE_PATHS, "TT_METAL_CACHE", KERNEL_CACHE),
        "set TT_CACHE_PATH in the caller's environment to move the caches",
    ),
    "TT_METAL_MOCK_CLUSTER_DESC_PATH": f"start with {MOCK_MESH}",
    "TT_METAL_SIMULATOR": f"start with {SIMULATOR} FILE",
    "TT_METAL_LOGS_PATH": "set TTBUNDLE_STATE_DIR in the caller's environment to move what serving writes",
    "EXTRA_MODELS_DIR": "set adapter.code, or target.extra_models",
    "TT_VLLM_BUILTIN_MODELS": "set [adapter], or leave it out to use the plugin's own models",
    "HF_MODEL": "set weights.repo or weights.path",
    **{name: f"set {key}" for name, key in _VARIABLE_KEYS.items()},
    dflash.SWITCH: "set drafter.kind, or drafter = false",
}


class Tenstorrent(Target):
    """Serves on a mesh of Tenstorrent chips, or on a mock or a simulation of one."""

    kind = "tenstorrent"
    suffix = "tt"
    preference = 0
    stack = Stack(
        glibc="2.34",
        # The sdist's Python files are the device-less build, so nothing needs compiling.
        vllm_distribution="vllm",
        vllm_version="0.25.1",
        vllm_from_sdist=True,
        conda=("gmp", "isl", "mpc", "mpfr"),  # SFPI, the kernel compiler, needs these.
        # tblib is the plugin's one dependency; with it here, adding the plugin needs no network.
        requirements=("tblib", "ttnn==0.81.1"),
        # ttnn needs numpy 1. As an override this would let in packages that were built for numpy 2.
        constraints=("numpy<2",),
        # vLLM asks for a newer opencv, which needs numpy 2.
        overrides=("opencv-python-headless==4.11.0.86",),
        modules=("tracy", "tt_lib", "ttnn", "vllm_tt_plugin"),
    )
    spec_keys = _SPEC_KEYS
    spec_tables = ("adapter", "drafter")
    options = (
        TargetOption(MOCK_MESH, "run a Tenstorrent bundle with no card"),
        TargetOption(SIMULATOR, "run its real kernels with no card, on a ttsim library", True),
        TargetOption(KEEP_TENSORS, "for development: keep the tensor cache across edits of the code"),
    )
    owned_variables = _OWNED_VARIABLES
    variable_keys = _VARIABLE_KEYS
    setting_overrides = ("MESH_DEVICE",)
    device_overrides = GRANTS
    cache_overrides = CACHE_PATHS
    late_variables = dict.fromkeys(
        ("TT_CACHE_PATH", "TT_CACHE_HOME", "HF_MODEL", "MODEL_WEIGHTS_DIR", dflash.WEIGHTS), ""
    ) | {"TTNN_CONFIG_OVERRIDES": "ttnn:load_config_from_dictionary"}
    notable_variables = ("TT_", "TTNN_", "MESH_DEVICE", "ARCH_NAME")
    installed_folders = ("sfpi",)

    @property
    def known_failures(self) -> Sequence[tuple[str, Failure]]:  # type: ignore[override]
        from ttbundle.runtime.targets.tenstorrent.failures import KNOWN_FAILURES

        return KNOWN_FAILURES

    def with_defaults(self, profile: Profile) -> Profile:
        return replace(profile, arch=profile.arch or (profile.mesh and parse_mesh(profile.mesh).arch))

    def problems(self, profile: Profile) -> Iterable[tuple[str, str]]:
        from ttbundle.runtime.targets.tenstorrent import settings

        return settings.problems(profile)

    def describe(self, profile: Profile) -> HardwareSummary:
        mesh = parse_mesh(profile.mesh or "")
        return HardwareSummary(
            description=f"{mesh.name}: {counted(mesh.chips, f'{profile.arch} chip')}",
            devices=mesh.chips,
            label=mesh.name,
            tags=(profile.arch or "", mesh.name.lower()),
        )

    def draft(self, model: Model, options: DraftOptions) -> Draft:
        from ttbundle.runtime.targets.tenstorrent import draft

        return draft.draft(model, options)

    def list_supported(self, environ: Mapping[str, str]) -> Sequence[SupportedModel]:
        from ttbundle.runtime.targets.tenstorrent import draft

        return draft.list_supported(environ)

    def needed_wheels(self, imports: Collection[str] | None) -> Mapping[str, str]:
        # With no adapter, the plugin takes one of tt-metal's classes.
        needs_models = imports is None or "models" in imports
        return {PLUGIN: ""} | ({FOLDER_PACKAGES["models"]: "models"} if needs_models else {})

    def after_install(self, bundle: Bundle, environ: Mapping[str, str]) -> None:
        from ttbundle.runtime.packages.store import open_store
        from ttbundle.runtime.targets.tenstorrent import cache_key, caches, kernels, sfpi_install

        sfpi_install.ensure(bundle, environ)
        cache_key.read_installed(bundle, remember=True)  # Saves the first start from hashing the code.
        # Register the caches in the store, which survives a reboot, unlike the private directory.
        kernels.register_caches(open_store(environ).root, bundle.state / caches.OWN)

    def parts(self) -> Sequence[Part]:
        from ttbundle.runtime.targets.tenstorrent import sfpi_install, stored_caches

        return sfpi_install.SfpiPart(), stored_caches.CachesPart()

    def import_check(self, bundle: Bundle) -> ImportCheck:
        from ttbundle.runtime.targets.tenstorrent import checks

        blocker = checks.plugin(bundle).failure
        function = "ttnn_alone" if blocker else "whole_stack"
        check = f"{__name__}.import_check:{function}"
        return ImportCheck({MOCK_MESH: ""}, check, blocker, by_architecture=not blocker)

    def resolve(self, launch: Launch, options: Mapping[str, str]) -> object:
        from ttbundle.runtime.targets.tenstorrent import settings

        return settings.resolve_settings(launch, options)

    def plan(self, launch: Launch) -> TargetPlan:
        from ttbundle.runtime.targets.tenstorrent import start

        return start.plan(launch)

    def check(self, launch: Launch) -> Sequence[Finding]:
        from ttbundle.runtime.targets.tenstorrent import checks

        return checks.for_launch(launch)

    def claim(self, launch: Launch, waiting: Callable[[str], None]) -> AbstractContextManager[Claim]:
        from ttbundle.runtime.targets.tenstorrent import start

        return start.claim(launch, waiting)

    def is_present(self, environ: Mapping[str, str]) -> bool:
        from ttbundle.runtime.targets.tenstorrent import host

        return host.Host.of(environ).has_card()

    def check_host(self, environ: Mapping[str, str]) -> Sequence[Finding]:
        from ttbundle.runtime.targets.tenstorrent import doctor

        return doctor.check_host(environ)

    def diagnose(self, launch: Launch, env: Mapping[str, str]) -> Sequence[Finding]:
        from ttbundle.runtime.targets.tenstorrent import doctor

        return doctor.diagnose(launch, env)

    def list_caches(self, launch: Launch, *, prune: bool) -> Sequence[StoredCache]:
        from ttbundle.runtime.targets.tenstorrent import stored_caches

        return list(stored_caches.list_caches(launch, prune=prune))

    def published_speeds(self, launch: Launch, mesh: str | None) -> Mapping[Load, Speed]:
        from ttbundle.runtime.targets.tenstorrent import supported

        return supported.published_speeds(launch, mesh)

    def deploy_requirements(self, launch: Launch) -> DeployRequirements | None:
        from ttbundle.runtime.targets.tenstorrent import deploy

        return deploy.requirements(launch.settings)
