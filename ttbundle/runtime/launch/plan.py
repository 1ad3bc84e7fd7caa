"""From a bundle, the caller's environment and arguments to exactly what will run. Nothing here writes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.secrets import may_be_secret_variable
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine.arguments import profile_args
from ttbundle.runtime.engine.command import guard_settings, model_id, server_command, server_variables
from ttbundle.runtime.engine.exposure import Exposure, exposure_of
from ttbundle.runtime.engine.owned import operator_args
from ttbundle.runtime.launch import environment
from ttbundle.runtime.launch.options import Options, parse_options
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Launch, TargetPlan
from ttbundle.runtime.weights import Located, locate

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
    secrets: Sequence[str] = ()
    """The variables whose values must not be shown."""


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
    hub = bundle.plan.weights.hub
    model_names = (bundle.plan.name, str(located.model_dir), hub.repo if hub else "")
    return Launch(
        bundle=bundle,
        profile=profile,
        environ=environ,
        extra_env=options.env,
        vllm_args=(*profile_args(profile), *operator_args(options.vllm_args, model_names)),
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


def exposure_for(launch: Launch, options: Options) -> Exposure:
    return exposure_of(launch.vllm_args, launch.environ, no_auth=options.no_auth)


def served_name(launch: Launch) -> str:
    return model_id(launch.bundle, launch.vllm_args)


def scratch_dir(launch: Launch, port: int) -> Path:
    """One server's sockets."""
    return launch.private_dir / f"tmp-{digest_of([str(launch.bundle.state), port])[:8]}"


def plan_launch(launch: Launch, options: Options, exposure: Exposure, share: TargetPlan) -> LaunchPlan:
    scratch, home = scratch_dir(launch, exposure.port), environment.home_of(launch.bundle)
    env = {**environment.base_env(launch, scratch), **launch.profile.env, **share.env, **launch.extra_env}
    if preload := [*environment.operator_preload(launch.environ), *share.preload]:
        env["LD_PRELOAD"] = ":".join(preload)
    guard = guard_settings(
        launch.bundle,
        launch.profile,
        exposure,
        {"weights": launch.weights_id, "mesh": env.get("MESH_DEVICE")},
        no_auth=options.no_auth,
        force_greedy=options.force_greedy,
    )
    env |= server_variables(exposure, guard, share.engine_modules, plain=options.plain)
    overrides = target_for(launch.bundle.plan.kind).overrides
    return LaunchPlan(
        env=env,
        argv=server_command(launch.bundle, launch.model_dir, [*share.args, *launch.vllm_args], exposure),
        cwd=home,
        private_dir=launch.private_dir,
        directories=(home, scratch, *share.directories),
        links={**environment.aliases(launch), **share.links},
        files=share.files,
        pending=share.pending,
        notes=(*environment.notes_on(launch, env, overrides), *share.notes),
        # A spec holds no secret, or it would not have been built.
        secrets=[
            name
            for name, value in env.items()
            if value != launch.profile.env.get(name) and may_be_secret_variable(name, value)
        ],
    )


def prepare_launch(
    bundle: Bundle, environ: Mapping[str, str], argv: Sequence[str] = ()
) -> tuple[Launch, LaunchPlan]:
    """What `./run.sh ARGV` would start now. Writes nothing, and needs no card, weights or install."""
    options = parse_options(argv, environ)
    launch = launch_of(bundle, environ, options)
    exposure = exposure_for(launch, options)
    return launch, plan_launch(launch, options, exposure, target_for(bundle.plan.kind).plan(launch))
