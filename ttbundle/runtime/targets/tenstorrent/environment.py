"""The variables, arguments and paths that ttnn, the plugin and the model get."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import ADAPTERS
from ttbundle.runtime.engine import NO_COMPILER
from ttbundle.runtime.targets.interface import Launch, TargetPlan
from ttbundle.runtime.targets.tenstorrent import (
    CACHE_PATHS,
    KERNEL_CACHE,
    aliases,
    chips,
    dflash,
    kernels,
    mock,
    sfpi,
    tensors,
)
from ttbundle.runtime.targets.tenstorrent.caches import Pair
from ttbundle.runtime.targets.tenstorrent.host import Device
from ttbundle.runtime.targets.tenstorrent.settings import Settings

ONE_CHIP_GRAPH = "tt_metal/fabric/mesh_graph_descriptors/p150_mesh_graph_descriptor.textproto"
CONTAINED = {
    # Open MPI would listen on every interface, and leave a file in /dev/shm.
    "OMPI_MCA_btl": "self",
    "TT_METAL_SHM_TRACKING_DISABLED": "1",
    # The inspector's server has one fixed port for the whole host, and no key.
    "TT_METAL_INSPECTOR_RPC": "0",
    # The chips run no compiled torch, and a bundle has no C++ compiler. Tenstorrent's catalog sets it too.
    NO_COMPILER: "1",
}
_DEVICE_SECONDS = 300
"""By default ttnn waits for a hung chip for ever. Timeouts of a few seconds have killed healthy servers."""


def target_plan(
    launch: Launch, chosen: Sequence[Device], caches: Pair, model_alias: Path, alias: Path
) -> TargetPlan:
    """Put together the target's plan. `chosen` is empty when there is no card to look at.

    `model_alias` and `alias` are the folders of symlinks for the model and for ttnn; see aliases.py.
    """
    settings: Settings = launch.settings
    ttnn, root, base = sfpi.find_ttnn(launch.bundle), alias / "root", caches.kernels.folder.parent
    converted = caches.tensors.tensors / tensors.card_of(chosen)
    logs = launch.bundle.state / ".cache/tt-metal-logs"
    paths = dict.fromkeys(CACHE_PATHS, converted) | {
        KERNEL_CACHE: caches.kernels.folder,
        "TT_METAL_CACHE": alias / "kernels",
        "TT_METAL_RUNTIME_ROOT": root,
        "TT_METAL_LOGS_PATH": logs,
    }
    env = _defaults(launch, chosen, converted, root) | _model_class(launch, root) | _chips(settings, chosen)
    env |= {name: str(path) for name, path in paths.items()}
    links = {alias / "kernels": caches.kernels.kernels}
    notes = [tensors.KEPT] if settings.keep_tensors else []
    files: dict[Path, str] = {}
    if not settings.mock and ttnn and (toolchain := sfpi.find(launch.bundle, ttnn, settings.host)):
        links[root / "runtime/sfpi"] = toolchain
    weights, library = _named_weights(launch, model_alias), _ttnn(launch, ttnn, alias)
    # Kernels from ttbundle 0.1.0 record the alias's own path, so /proc/self/fd would make them recompile.
    start_up = TargetPlan() if kernels.is_from_first_release(caches.kernels) else aliases.common_path(alias)
    drafter, no_card = dflash.plan(launch, model_alias), mock.plan(settings, chosen, ttnn, base, root)
    for part in (weights, library, start_up, drafter, no_card):
        env |= part.env
        links |= part.links
        files |= part.files
        notes += part.notes
    # The caches' keys depend on the installed code, so paths that contain one are unknown before an install.
    keyed = [name for name, value in env.items() if any(cache.folder.name in value for cache in caches)]
    return TargetPlan(
        env=env,
        args=settings.config_args,
        model_dir=weights.model_dir,
        preload=library.preload,
        python_path=start_up.python_path,
        directories=[converted, caches.kernels.kernels, logs],
        files=files,
        links=links,
        hooks=True,
        engine_modules=["vllm_tt_plugin.worker"],
        identity={"mesh": settings.mesh.name},
        pending=[] if ttnn else [*keyed, "PYTHONPATH", "LD_PRELOAD"],
        notes=notes,
    )


def _defaults(launch: Launch, chosen: Sequence[Device], converted: Path, root: Path) -> dict[str, str]:
    """Return the variables that a spec's [env] may override."""
    scratch, given = launch.bundle.state / ".cache/ttnn", launch.profile.env
    # ttnn keys its model_cache_path on the model's name alone, so that goes inside our keyed tensor cache.
    paths = {"cache_path": scratch, "model_cache_path": converted / "ttnn", "tmp_dir": scratch / "tmp"}
    env = CONTAINED | {"TTNN_CONFIG_OVERRIDES": json.dumps(paths, default=str, ensure_ascii=False)}
    if launch.settings.uses_cards:
        env["TT_METAL_OPERATION_TIMEOUT_SECONDS"] = str(_DEVICE_SECONDS)
    env = {name: given.get(name, value) for name, value in env.items()}
    # One chip of a P300 opens alone only if ttnn is given a one-chip mesh graph.
    half_a_p300 = launch.settings.mesh.chips == 1 and tensors.card_of(chosen) == "p300"
    if graph := given.get(mock.MESH_GRAPH, ONE_CHIP_GRAPH if half_a_p300 else ""):
        # A spec's relative path is relative to tt-metal's folder, which here is the runtime root.
        env[mock.MESH_GRAPH] = str(root / graph)
    return env


def _model_class(launch: Launch, root: Path) -> dict[str, str]:
    if launch.bundle.plan.adapter:
        return {"EXTRA_MODELS_DIR": str(launch.bundle.code / ADAPTERS), "TT_VLLM_BUILTIN_MODELS": "0"}
    extra = launch.profile.hardware.get("extra_models")
    return {"EXTRA_MODELS_DIR": str(root / extra)} if extra else {}


def _chips(settings: Settings, chosen: Sequence[Device]) -> dict[str, str]:
    if chosen:
        visible = chips.visible_devices(settings.mesh, chosen)
    else:
        grant = None if settings.grant is None else chips.parse_grant(settings.grant)
        visible = chips.visible_without_cards(settings.mesh, grant)
    return {
        "ARCH_NAME": settings.arch,
        "MESH_DEVICE": settings.mesh.name,
        "TT_VISIBLE_DEVICES": ",".join(visible),
        # Older ttnn builds select by this variable, which indexes from 0 into TT_VISIBLE_DEVICES' devices.
        "TT_METAL_VISIBLE_DEVICES": ",".join(map(str, range(len(set(visible))))),
    }


def _named_weights(launch: Launch, alias: Path) -> TargetPlan:
    """Symlink the weights under the model's name, as tt-metal's code identifies a model by that path."""
    path = alias / "model" / launch.bundle.plan.weights.model_name
    warning = (
        f"tt-metal's code takes the letters `it` in {alias.parent} to mean an instruct model. "
        "Set TTBUNDLE_RUNTIME_DIR to another folder."
    )
    return TargetPlan(
        env=dict.fromkeys(("HF_MODEL", "MODEL_WEIGHTS_DIR"), str(path)),
        model_dir=path,
        links={path: launch.weights.model_dir},
        notes=[warning] if "it" in str(alias).lower() else [],
    )


def _ttnn(launch: Launch, ttnn: Path | None, alias: Path) -> TargetPlan:
    site = seen = launch.bundle.site_packages
    links = {}
    if re.search(r"[^\w/.+-]", str(site)):
        # LD_PRELOAD has no quoting. Link all of site-packages, as the library finds others by relative paths.
        seen = alias / "site"
        links[seen] = site
    env = {"TT_METAL_HOME": str(seen / "ttnn")}
    if ttnn is None:
        return TargetPlan(env=env)
    # ttnn looks for SFPI under its root. A root made of symlinks can have SFPI added without editing venv/.
    for entry in (*ttnn.iterdir(), *ttnn.glob("runtime/*")):
        name = str(entry).removeprefix(f"{ttnn}/")
        if name not in ("runtime", "runtime/sfpi") and not name.endswith((".py", "__pycache__")):
            links[alias / "root" / name] = entry
    if (site / "models").is_dir():  # tt-metal's models look for their data and kernels there.
        links[alias / "root/models"] = site / "models"
    preload = seen / find_ttnncpp(ttnn).relative_to(site)
    return TargetPlan(env=env, preload=[str(preload)], links=dict(sorted(links.items())))


def find_ttnncpp(ttnn: Path) -> Path:
    """Return the library to preload: loaded late, it can overflow glibc's static TLS block.

    A wheel that auditwheel repaired may contain two, and it is the one in `.libs` that ttnn loads.
    """
    for folder in ("ttnn.libs", "*.libs", "ttnn/build/lib"):
        if found := sorted(ttnn.parent.glob(f"{folder}/_ttnncpp*.so")):
            return found[0]
    raise Failure(
        f"_ttnncpp.so is in neither {ttnn}.libs nor {ttnn}/build/lib",
        "Build the bundle with a complete ttnn wheel: `ttbundle build SPEC --wheel FILE`.",
    )
