"""What a launch asks for: the profile, as the operator's variables and arguments change it."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle.plan import Profile
from ttbundle.runtime.engine.arguments import ADDITIONAL_CONFIG, additional_config, last_value, split_options
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent.mesh import Mesh, parse_mesh
from ttbundle.runtime.targets.tenstorrent.rules import DEVICE_SAMPLING, problems

GRANTS = ("TT_VISIBLE_DEVICES", "TT_METAL_VISIBLE_DEVICES")
"""ttnn ignores the second by now, but whoever sets only that one still means those chips."""
SIZES = ("max_num_seqs", "max_model_len")
_REPLICAS = "--data-parallel-size"
_SHAPING_FLAGS = (_REPLICAS, "--dtype", "--hf-overrides", "--quantization")
_SHORT_FLAGS = {"-dp": _REPLICAS, "-q": "--quantization"}


@dataclass(frozen=True)
class Settings:
    profile: Profile
    """Its mesh, serve settings, config and env are the ones in effect."""
    mesh: Mesh
    arch: str
    grant: str | None
    config_args: Sequence[str]
    """The spec's [target.config] as arguments. The launcher merges the operator's own over it."""
    drafter_off: bool
    """Whether the model has a drafter, which is on unless told otherwise."""
    shaping: Sequence[Sequence[str]]
    """The arguments that can change how weights are converted."""
    replicas: int


def settle(launch: Launch) -> Settings:
    profile, adapter = launch.profile, launch.bundle.plan.adapter
    args = [_spelled_out(word) for word in launch.vllm_args]
    mesh = parse_mesh(launch.environ.get("MESH_DEVICE") or profile.mesh or "")
    arch = profile.arch or parse_mesh(profile.mesh or "").arch or ""
    has_drafter = bool(profile.drafter_off) or bool(adapter and "dflash" in adapter.main_class.lower())
    drafter_off = has_drafter and not profile.drafter
    config = dict(profile.config)
    if drafter_off and mesh.chips == 2:
        # Without the drafter, the model can sample on the device only on larger meshes.
        config.pop(DEVICE_SAMPLING, None)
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
    if found := problems(profile):
        raise BadUsage(
            "these settings cannot work:" + "".join(f"\n  {key}: {problem}" for key, problem in found),
            "They are the spec's, as MESH_DEVICE, --env and your arguments change them.",
        )
    return Settings(
        profile=profile,
        mesh=mesh,
        arch=arch,
        grant=next((launch.environ[name] for name in GRANTS if name in launch.environ), None),
        config_args=config_args,
        drafter_off=drafter_off,
        shaping=[
            [flag, *option.keys, *option.values]
            for flag in _SHAPING_FLAGS
            for option in split_options(args)
            if option.means(flag)
        ],
        replicas=_number(last_value(args, _REPLICAS) or "") or 1,
    )


def _spelled_out(word: str) -> str:
    flag, equals, value = word.partition("=")
    return _SHORT_FLAGS.get(flag, flag) + equals + value


def _number(text: str) -> int | None:
    """As vLLM reads a count: 4k is 4000, and 4K is 4096. None for the likes of `auto`."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([kKmMgG]?)", text.strip())
    if not match:
        return None
    power = " kmg".index(match[2].lower() or " ")
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power)
