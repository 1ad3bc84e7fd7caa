"""The variables, arguments and paths that ttnn, the plugin and the model get."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

from ttbundle.runtime.bundle.plan import UNNAMED
from ttbundle.runtime.engine import NO_COMPILER
from ttbundle.runtime.targets.interface import Launch, TargetPlan
from ttbundle.runtime.targets.tenstorrent import aliases, chips, dflash, kernels, sfpi, tensors
from ttbundle.runtime.targets.tenstorrent.caches import KERNEL_CACHE, Pair
from ttbundle.runtime.targets.tenstorrent.host import Device
from ttbundle.runtime.targets.tenstorrent.library import find_ttnn, find_ttnncpp
from ttbundle.runtime.targets.tenstorrent.settings import Settings

_MESH_GRAPH = "TT_MESH_GRAPH_DESC_PATH"
_ONE_CHIP_GRAPH = "tt_metal/fabric/mesh_graph_descriptors/p150_mesh_graph_descriptor.textproto"
_DEVICE_SECONDS = 300
"""Without a limit, ttnn waits for a hung chip for ever. Limits of seconds have ended healthy servers."""
_CONTAINED = {
    # Open MPI would listen on every interface, and leave a file in /dev/shm.
    "OMPI_MCA_btl": "self",
    "TT_METAL_SHM_TRACKING_DISABLED": "1",
    # The inspector's server has one fixed port for the whole host, and no key.
    "TT_METAL_INSPECTOR_RPC": "0",
    # The chips run no compiled torch, and a bundle has no C++ compiler. Tenstorrent's catalog sets it too.
    NO_COMPILER: "1",
}


def target_plan(
    launch: Launch, chosen: Sequence[Device], caches: Pair, model_alias: Path, alias: Path
) -> TargetPlan:
    """Put together the target's plan. `chosen` is empty when there is no card to look at.

    The aliases are the folders of links for the model and for ttnn.
    """
    settings: Settings = launch.settings
    ttnn = find_ttnn(launch.bundle)
    named = _named_weights(launch, model_alias)
    converted = caches.tensors.tensors / tensors.card_of(chosen)
    parts = [
        _defaults(launch, settings, chosen, converted, alias),
        _model(launch, settings, alias),
        named,
        _chips(settings, chosen),
        _caches(launch, caches, converted, alias),
        _ttnn(launch, ttnn, alias),
        dflash.plan(launch, model_alias),
    ]
    if not kernels.is_inherited(caches.kernels):
        parts.append(aliases.common_path(alias))
    if settings.simulator:
        from ttbundle.runtime.targets.tenstorrent import simulator

        parts.append(
            simulator.plan(settings.simulator, settings.mesh, chosen, ttnn, caches.kernels.folder.parent)
        )
    if settings.mock:
        parts.append(_mock(settings, chosen, ttnn, caches.kernels.folder.parent, alias))
    elif ttnn and (toolchain := sfpi.find(launch.bundle, ttnn, settings.host)):
        parts.append(TargetPlan(links={alias / "root/runtime/sfpi": toolchain}))
    return TargetPlan(
        env={name: value for part in parts for name, value in part.env.items()},
        args=[word for part in parts for word in part.args],
        model_dir=named.model_dir,
        preload=[library for part in parts for library in part.preload],
        python_path=[folder for part in parts for folder in part.python_path],
        directories=[folder for part in parts for folder in part.directories],
        files={path: text for part in parts for path, text in part.files.items()},
        links={path: target for part in parts for path, target in part.links.items()},
        engine_modules=["vllm_tt_plugin.worker"],
        identity={"mesh": settings.mesh.name},
        pending=[name for part in parts for name in part.pending],
        notes=[note for part in parts for note in part.notes],
    )


def bare_ttnn(launch: Launch, ttnn: Path, devices: Sequence[Device], scratch: str) -> dict[str, str]:
    """Return an environment in which ttnn can look at any set of devices, and writes only to `scratch`."""
    return {
        **_CONTAINED,
        **dict.fromkeys(("HOME", "TMPDIR", "TT_METAL_CACHE", "TT_METAL_LOGS_PATH"), scratch),
        "LD_LIBRARY_PATH": str(launch.bundle.venv / "lib"),
        "GLIBC_TUNABLES": "glibc.rtld.optional_static_tls=8192",  # This does the preload's job.
        "TT_METAL_RUNTIME_ROOT": str(ttnn),
        "TT_VISIBLE_DEVICES": ",".join(device.address for device in devices),
        # Without some graph, ttnn refuses a number of cards that Tenstorrent does not sell.
        _MESH_GRAPH: str(ttnn / _ONE_CHIP_GRAPH),
    }


def _defaults(
    launch: Launch, settings: Settings, chosen: Sequence[Device], converted: Path, alias: Path
) -> TargetPlan:
    """Return the variables that a spec's [env] may set otherwise."""
    scratch = launch.bundle.state / ".cache/ttnn"
    # ttnn's own cache of converted weights goes by the model's name alone.
    paths = {"cache_path": scratch, "model_cache_path": converted / "ttnn", "tmp_dir": scratch / "tmp"}
    env = _CONTAINED | {"TTNN_CONFIG_OVERRIDES": json.dumps(paths, default=str, ensure_ascii=False)}
    if settings.uses_cards:
        env["TT_METAL_OPERATION_TIMEOUT_SECONDS"] = str(_DEVICE_SECONDS)
    if settings.mesh.chips == 1 and chosen and chosen[0].family == "p300":
        # ttnn knows a P300 only as a whole.
        env[_MESH_GRAPH] = str(alias / "root" / _ONE_CHIP_GRAPH)
    given = launch.profile.env
    # The runtime root stands for tt-metal's own folder, which a spec's relative path starts from.
    rooted = {_MESH_GRAPH: str(alias / "root" / given[_MESH_GRAPH])} if given.get(_MESH_GRAPH) else {}
    return TargetPlan(
        env={name: given.get(name, value) for name, value in env.items()} | rooted,
        pending=[] if launch.bundle.installed else ["TTNN_CONFIG_OVERRIDES", "PYTHONPATH"],
    )


def _named_weights(launch: Launch, alias: Path) -> TargetPlan:
    """tt-metal's code tells one model from another by the path of its weights."""
    name = launch.bundle.plan.weights.model_name
    if name == UNNAMED:
        return TargetPlan()
    path = alias / "model" / name
    misleading = f"tt-metal's code takes the letters `it` in {alias.parent} to mean an instruct model"
    return TargetPlan(
        env=dict.fromkeys(("HF_MODEL", "MODEL_WEIGHTS_DIR"), str(path)),
        model_dir=path,
        links={path: launch.weights.model_dir},
        notes=[f"{misleading}. Set TTBUNDLE_RUNTIME_DIR to another folder."] * ("it" in str(alias).lower()),
        pending=[] if launch.bundle.installed else ["HF_MODEL", "MODEL_WEIGHTS_DIR"],
    )


def _model(launch: Launch, settings: Settings, alias: Path) -> TargetPlan:
    if launch.bundle.plan.adapter is None:
        extra = launch.profile.hardware.get("extra_models")
        env = {"EXTRA_MODELS_DIR": str(alias / "root" / extra)} if extra else {}
        return TargetPlan(env=env, args=settings.config_args)
    env = {"EXTRA_MODELS_DIR": str(launch.bundle.code / "vllm_models"), "TT_VLLM_BUILTIN_MODELS": "0"}
    return TargetPlan(env=env, args=settings.config_args)


def _chips(settings: Settings, chosen: Sequence[Device]) -> TargetPlan:
    if chosen:
        visible = chips.visible_devices(settings.mesh, chosen)
    else:
        grant = None if settings.grant is None else chips.parse_grant(settings.grant)
        visible = chips.as_written(settings.mesh, grant)
    env = {
        "ARCH_NAME": settings.arch,
        "MESH_DEVICE": settings.mesh.name,
        "TT_VISIBLE_DEVICES": ",".join(visible),
        # Older builds choose by this one, among the devices that the other leaves, numbered from 0.
        "TT_METAL_VISIBLE_DEVICES": ",".join(map(str, range(len(set(visible))))),
    }
    return TargetPlan(env=env)


def _caches(launch: Launch, caches: Pair, converted: Path, alias: Path) -> TargetPlan:
    logs = launch.bundle.state / ".cache/tt-metal-logs"
    keyed = {
        "TT_CACHE_PATH": str(converted),
        "TT_CACHE_HOME": str(converted),
        KERNEL_CACHE: str(caches.kernels.folder),
        "TT_METAL_CACHE": str(alias / "kernels"),
        "TT_METAL_RUNTIME_ROOT": str(alias / "root"),
    }
    return TargetPlan(
        env=keyed | {"TT_METAL_LOGS_PATH": str(logs)},
        directories=[converted, caches.kernels.kernels, logs],
        links={alias / "kernels": caches.kernels.kernels},
        pending=[] if launch.bundle.installed else list(keyed),
        notes=[tensors.KEPT] * launch.settings.keep_tensors,
    )


def _ttnn(launch: Launch, ttnn: Path | None, alias: Path) -> TargetPlan:
    site = seen = launch.bundle.site_packages
    links = {}
    if re.search(r"[^\w/.+-]", str(site)):
        # LD_PRELOAD cannot quote. The whole folder is linked, as the library finds others from there.
        seen = alias / "site"
        links[seen] = site
    env = {"TT_METAL_HOME": str(seen / "ttnn")}
    if ttnn is None:
        return TargetPlan(env=env, pending=["LD_PRELOAD"])
    # ttnn looks for SFPI under its root. A root made of links gives it one without touching venv/.
    for entry in (*ttnn.iterdir(), *ttnn.glob("runtime/*")):
        name = str(entry).removeprefix(f"{ttnn}/")
        if name not in ("runtime", "runtime/sfpi") and not name.endswith((".py", "__pycache__")):
            links[alias / "root" / name] = entry
    if (site / "models").is_dir():  # tt-metal's models look for their data and kernels there.
        links[alias / "root/models"] = site / "models"
    preload = seen / find_ttnncpp(ttnn).relative_to(site)
    return TargetPlan(env=env, preload=[str(preload)], links=dict(sorted(links.items())))


def _mock(
    settings: Settings, chosen: Sequence[Device], ttnn: Path | None, folder: Path, alias: Path
) -> TargetPlan:
    from ttbundle.runtime.targets.tenstorrent import mock

    release = ttnn and sfpi.wanted(ttnn)
    version = release.version if release else "0"
    mesh = f"{settings.arch}-{settings.mesh.rows}x{settings.mesh.columns}"
    # Servers with different meshes and grants may share the folder, and each needs its own cabling.
    cluster = folder / f"cluster-{mesh}-{sum(1 << device.number for device in chosen):x}.yaml"
    graph, toolchain = folder / f"mesh-{mesh}.textproto", folder / f"stand-in-sfpi-{version}"
    return TargetPlan(
        env={"TT_METAL_MOCK_CLUSTER_DESC_PATH": str(cluster), _MESH_GRAPH: str(graph)},
        files={
            cluster: mock.cluster_descriptor(settings.arch, settings.mesh, chosen),
            graph: mock.mesh_graph(settings.arch, settings.mesh),
            toolchain / sfpi.COMPILER: mock.compiler(version),
        },
        links={alias / "root/runtime/sfpi": toolchain},
        notes=[mock.WARNING],
    )
