"""What a launch asks for: the profile as the operator changes it, and the rules that it must meet."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle.plan import Profile
from ttbundle.runtime.engine.arguments import ADDITIONAL_CONFIG, additional_config, last_value, split_options
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent import GRANTS, KEEP_TENSORS, MOCK_MESH, SIMULATOR, dflash
from ttbundle.runtime.targets.tenstorrent.host import Host
from ttbundle.runtime.targets.tenstorrent.mesh import ARCHES, BLACKHOLE, Mesh, parse_mesh

SIZES = ("max_num_seqs", "max_model_len", "block_size")
_REPLICAS = "--data-parallel-size"
_SHAPING_FLAGS = (
    *(_REPLICAS, "--dtype", "--kv-cache-dtype", "--quantization", "--hf-overrides"),
    *("--load-format", "--model-loader-extra-config"),
)


class Settings(NamedTuple):
    """This target's `Launch.settings`."""

    profile: Profile
    """The profile, with the operator's changes to its mesh, serve settings, config and env applied."""
    mesh: Mesh
    arch: str
    host: Host
    mock: bool
    simulator: Path | None
    """The library of ttsim to run on."""
    grant: str | None
    config_args: Sequence[str]
    """The spec's [target.config] as arguments. The launcher merges the operator's own over it."""
    shaping: Sequence[Sequence[str]]
    """The arguments that can change how weights are converted."""
    replicas: int
    keep_tensors: bool

    @property
    def uses_cards(self) -> bool:
        """Whether the chips are real ones, and neither a mock nor simulated."""
        return not (self.mock or self.simulator)


def problems(profile: Profile) -> Iterator[tuple[str, str]]:
    """Yield the settings that cannot work together. Each would fail late in a boot, or go wrong silently."""
    if profile.mesh is None:
        yield "target.mesh", 'is missing; name the mesh that the model runs on, such as "P150x2"'
        return
    mesh, arch = parse_mesh(profile.mesh), profile.arch
    if (arch or mesh.arch) not in ARCHES:
        yield "target.arch", f"must be {' or '.join(ARCHES)} for the mesh {mesh.name}"
    elif arch and mesh.arch and arch != mesh.arch:
        yield "target.mesh", f"{mesh.name} is a {mesh.arch} mesh, but target.arch is {arch}"
    yield from dflash.problems(profile, mesh)


def can_simulate(profile: Profile) -> bool:
    """Tell whether ttsim has enough chips of the right kind for a profile's mesh."""
    return profile.arch == BLACKHOLE and parse_mesh(profile.mesh or "").chips <= 2


def grant_in(environ: Mapping[str, str]) -> str | None:
    """Return the caller's grant of chips, or None if there is none. An empty one grants no chip."""
    return next((environ[name] for name in GRANTS if name in environ), None)


def resolve_settings(launch: Launch, options: Mapping[str, str]) -> Settings:
    """Apply the operator's variables and arguments to the profile, and refuse a result that cannot work."""
    profile, args = launch.profile, launch.vllm_args
    own = parse_mesh(profile.mesh or "")
    mesh, arch = parse_mesh(launch.environ.get("MESH_DEVICE") or own.name), profile.arch or own.arch or ""
    if profile.hardware.get("fixed_mesh") and mesh.shape != own.shape:
        raise BadUsage(
            f"these settings are for the mesh {own.name} alone, but MESH_DEVICE is {mesh.name}",
            f"Unset it, or draft the model for that mesh: ttbundle serve MODEL --mesh {quote(mesh.name)}",
        )
    config = dflash.plugin_config(launch, mesh)
    serve = dict(profile.serve)
    for key in SIZES:
        if value := last_value(args, f"--{key.replace('_', '-')}"):
            serve[key] = _number(value)
    config_args = [ADDITIONAL_CONFIG, json.dumps({"tt": config})] if config else []
    merged = additional_config([*config_args, *args]).get("tt", {})
    if not isinstance(merged, dict):
        raise BadUsage(
            f'"tt" in {ADDITIONAL_CONFIG} must be an object', "Give it the plugin's settings by name."
        )
    env = {**profile.env, **launch.extra_env}
    profile = replace(profile, arch=arch, mesh=mesh.name, serve=serve, config=merged, env=env)
    if found := list(problems(profile)):
        raise BadUsage(
            "these settings cannot work:" + "".join(f"\n  {key}: {problem}" for key, problem in found),
            "They are the spec's, as MESH_DEVICE, --env and your arguments change them.",
        )
    if SIMULATOR in options and MOCK_MESH in options:
        raise BadUsage(f"{SIMULATOR} runs the kernels, and {MOCK_MESH} skips them", "Give one of the two.")
    if SIMULATOR in options and not can_simulate(profile):
        raise BadUsage(
            f"{SIMULATOR} runs one or two {BLACKHOLE} chips, but {mesh.name} has {mesh.chips} of {arch}",
            f"Set MESH_DEVICE to a smaller mesh if the model runs on one, or try it with {MOCK_MESH}.",
        )
    return Settings(
        profile=profile,
        mesh=mesh,
        arch=arch,
        host=Host.of(launch.environ),
        mock=MOCK_MESH in options,
        simulator=Path(options[SIMULATOR]) if SIMULATOR in options else None,
        grant=grant_in(launch.environ),
        config_args=config_args,
        shaping=[
            [flag, *option.keys, *option.values]
            for flag in _SHAPING_FLAGS
            for option in split_options(args)
            if option.means(flag)
        ],
        replicas=_number(last_value(args, _REPLICAS) or "") or 1,
        keep_tensors=KEEP_TENSORS in options,
    )


def _number(text: str) -> int | None:
    """Read a count as vLLM does: 4k is 4000, and 4K is 4096. None for the likes of `auto`."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([kKmMgG]?)", text.strip())
    if not match:
        return None
    power = " kmg".index(match[2].lower() or " ")
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power)
