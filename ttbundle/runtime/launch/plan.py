"""From a bundle, the caller's environment and arguments to exactly what will run. Nothing here writes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine import ENGINE_MODULES, GUARD, SHUTDOWN_SECONDS
from ttbundle.runtime.engine.arguments import (
    ADDITIONAL_CONFIG,
    additional_config,
    profile_args,
    split_options,
    without,
)
from ttbundle.runtime.engine.exposure import KEY, Exposure, exposure_of
from ttbundle.runtime.launch import environment
from ttbundle.runtime.launch.options import Options, parse_options
from ttbundle.runtime.launch.owned import REFUSED_ARGUMENTS, owned_argument
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Launch, TargetPlan
from ttbundle.runtime.weights import Located, locate

_SERVER = "ttbundle.runtime.server"
_LONGEST_PRIVATE_DIR = 56
"""A socket's whole path has 107 characters at most."""


class LaunchPlan(NamedTuple):
    env: Mapping[str, str]
    argv: Sequence[str]
    cwd: Path
    private_dir: Path
    directories: Sequence[Path]
    links: Mapping[Path, Path]
    files: Mapping[Path, str]
    pending: Sequence[str]
    notes: Sequence[str]


def launch_of(
    bundle: Bundle, environ: Mapping[str, str], options: Options, located: Located | None = None
) -> Launch:
    profile = bundle.plan.profile(options.profile)
    located = located or locate(bundle, profile, environ)
    private = environment.private_dir(environ)
    if len(str(private)) > _LONGEST_PRIVATE_DIR or not re.fullmatch(r"[\w./-]+", str(private), re.ASCII):
        raise BadUsage(
            f"{private} cannot hold sockets and aliases",
            "Set TTBUNDLE_RUNTIME_DIR to a short path of plain characters, or unset it.",
        )
    return Launch(
        bundle=bundle,
        profile=profile,
        environ=environ,
        extra_env=options.env,
        vllm_args=(*profile_args(profile), *_operator_args(bundle, located, options.vllm_args)),
        model_dir=located.model_dir,
        weights_id=located.weights_id,
        revision=located.revision,
        drafter_dir=located.drafter_dir,
        drafter_id=located.drafter_id,
        private_dir=private,
        host_root=Path(environ.get("TTBUNDLE_HOST_ROOT") or "/").absolute(),
        mock_mesh=options.mock_mesh,
        wait=options.wait,
    )


def _operator_args(bundle: Bundle, located: Located, args: Sequence[str]) -> list[str]:
    hub = bundle.plan.weights.hub
    ours = (bundle.plan.name, str(located.model_dir), hub.repo if hub else "")
    kept = [
        word
        for option in split_options(args)
        if not (option.flag == "--model" and option.value() in ours)
        for word in option.words
    ]
    for flag, advice in owned_argument(kept, REFUSED_ARGUMENTS):
        raise BadUsage(f"run.sh does not take {flag}", f"Instead: {advice}.")
    return kept


def exposure_for(launch: Launch, options: Options) -> Exposure:
    return exposure_of(launch.vllm_args, launch.environ, no_auth=options.no_auth)


def served_name(launch: Launch) -> str:
    names = [
        option.values for option in split_options(launch.vllm_args) if option.means("--served-model-name")
    ]
    return names[-1][0] if names and names[-1] else launch.bundle.plan.name


def scratch_dir(launch: Launch, port: int) -> Path:
    """One server's sockets."""
    return launch.private_dir / f"tmp-{digest_of([str(launch.bundle.state), port])[:8]}"


def plan_launch(launch: Launch, options: Options, exposure: Exposure, share: TargetPlan) -> LaunchPlan:
    scratch, home = scratch_dir(launch, exposure.port), environment.home_of(launch.bundle)
    env = {**environment.base_env(launch, scratch), **launch.profile.env, **share.env, **launch.extra_env}
    extras = {
        "LD_PRELOAD": ":".join([*environment.operator_preload(launch.environ), *share.preload]),
        KEY: exposure.key,
        GUARD: json.dumps(_guard_settings(launch, options, exposure, env)),
        ENGINE_MODULES: ",".join(share.engine_modules),
    }
    env.update((name, value) for name, value in extras.items() if value)
    overrides = target_for(launch.bundle.plan.kind).overrides
    return LaunchPlan(
        env=env,
        argv=(str(launch.bundle.python), "-m", _SERVER, *_server_args(launch, exposure, share)),
        cwd=home,
        private_dir=launch.private_dir,
        directories=(home, scratch, *share.directories),
        links={**environment.aliases(launch), **share.links},
        files=share.files,
        pending=share.pending,
        notes=(*environment.notes_on(launch, env, overrides), *share.notes),
    )


def _server_args(launch: Launch, exposure: Exposure, share: TargetPlan) -> list[str]:
    given = [*share.args, *launch.vllm_args]
    defaults = {
        "--served-model-name": launch.bundle.plan.name,
        # At its default of 0, vLLM kills the engine before it can close the chips.
        "--shutdown-timeout": str(SHUTDOWN_SECONDS),
        "--disable-access-log-for-endpoints": "/health",
    }
    fixed = {
        "--host": exposure.host,
        "--port": str(exposure.port),
        "--allowed-origins": json.dumps(exposure.origins),
    }
    if config := additional_config(given):
        fixed[ADDITIONAL_CONFIG] = json.dumps(config)
    options = split_options(given)
    unset = {flag: value for flag, value in defaults.items() if not any(o.means(flag) for o in options)}
    return [
        str(launch.model_dir),
        *(word for pair in (unset | fixed).items() for word in pair),
        *without(given, *fixed, ADDITIONAL_CONFIG),
        # The last middleware is the outermost.
        *("--middleware", "ttbundle.runtime.engine.guard.Guard"),
    ]


def _guard_settings(
    launch: Launch, options: Options, exposure: Exposure, env: Mapping[str, str]
) -> dict[str, object]:
    identity = {"weights": launch.weights_id, "mesh": env.get("MESH_DEVICE")}
    settings: dict[str, object] = {
        "origins": exposure.origins,
        "no_auth": options.no_auth,
        "identity": {name: value for name, value in identity.items() if value},
    }
    if launch.profile.drafter:
        plain = [name for name, profile in launch.bundle.plan.profiles.items() if not profile.drafter]
        settings["greedy"] = "force" if options.force_greedy else "refuse"
        settings["sampling_profile"] = "sampling" if "sampling" in plain else next(iter(plain), None)
    return settings


def prepare_launch(
    bundle: Bundle, environ: Mapping[str, str], argv: Sequence[str] = ()
) -> tuple[Launch, LaunchPlan]:
    """What `./run.sh ARGV` would start now. Writes nothing, and needs no card, weights or install."""
    options = parse_options(argv, environ)
    launch = launch_of(bundle, environ, options)
    exposure = exposure_for(launch, options)
    return launch, plan_launch(launch, options, exposure, target_for(bundle.plan.kind).plan(launch))
