"""From a bundle, the caller's environment and arguments to exactly what will run. Nothing here writes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.secrets import may_be_secret_variable
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine.arguments import profile_args
from ttbundle.runtime.engine.command import (
    lora_args,
    model_id,
    privacy_args,
    server_command,
    server_variables,
)
from ttbundle.runtime.engine.exposure import Exposure, exposure_in, with_key
from ttbundle.runtime.engine.owned import operator_args
from ttbundle.runtime.launch import environment
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Launch, TargetPlan
from ttbundle.runtime.weights import Located, locate, lora
from ttbundle.runtime.weights.folders import REVISION

_LONGEST_PRIVATE_DIR = 56
"""Unix sockets are made below the private directory, and a socket's path has 107 characters at most."""


class LaunchPlan(NamedTuple):
    """The server's command and environment, and what must be on disk before it starts."""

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
    task: str | None = None
    """The task to try first on the server."""


def launch_of(
    bundle: Bundle, environ: Mapping[str, str], options: Options, located: Located | None = None
) -> Launch:
    """Resolve what is to be served, and refuse options that cannot work on any host."""
    _check_options(bundle, options)
    profile = bundle.plan.profile(options.profile)
    located = located or locate(bundle, profile, environ)
    private = environment.private_dir(environ)
    if len(str(private)) > _LONGEST_PRIVATE_DIR or not re.fullmatch(r"[\w./-]+", str(private), re.ASCII):
        raise BadUsage(
            f"{private} cannot contain sockets and aliases",
            "Set TTBUNDLE_RUNTIME_DIR to a short path of plain characters, or unset it.",
        )
    hub = bundle.plan.weights.hub
    model_names = (bundle.plan.name, str(located.model_dir), hub.repo if hub else "")
    launch = Launch(
        bundle=bundle,
        profile=profile,
        weights=located,
        vllm_args=(*profile_args(profile), *operator_args(options.vllm_args, model_names)),
        extra_env=options.env,
        environ=environ,
        private_dir=private,
        wait=options.wait,
    )
    return launch._replace(settings=target_for(bundle.plan.kind).resolve(launch, options.target))


def _check_options(bundle: Bundle, options: Options) -> None:
    name, kind = bundle.plan.name, bundle.plan.kind
    for flag in options.target:
        if all(flag != option.flag for option in target_for(kind).options):
            raise BadUsage(f"{name} is a {kind} bundle, which does not take {flag}", "Leave that out.")
    for variable in options.env:
        if advice := environment.owned_variable(variable, kind):
            raise BadUsage(f"--env cannot set {variable}, which the launcher owns", f"Instead: {advice}.")


def without_overrides(bundle: Bundle, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the caller's environment without the variables that replace a setting of the spec."""
    overrides = (REVISION, *target_for(bundle.plan.kind).setting_overrides)
    return {name: value for name, value in environ.items() if name not in overrides}


def exposure_for(launch: Launch, options: Options) -> Exposure:
    """Return where the server listens and who may call it."""
    return with_key(exposure_in(launch.vllm_args), launch.environ, no_auth=options.no_auth)


def served_name(launch: Launch) -> str:
    """Return the name by which clients ask for the model."""
    return model_id(launch.bundle, launch.vllm_args)


def scratch_dir(launch: Launch, port: int) -> Path:
    """Return the folder for one server's sockets. Two versions of it may run at once, and each has one."""
    version = [launch.bundle.generation] if launch.bundle.generation else []
    return launch.private_dir / f"tmp-{digest_of([str(launch.bundle.state), port, *version])[:8]}"


def plan_launch(launch: Launch, options: Options, exposure: Exposure, target_plan: TargetPlan) -> LaunchPlan:
    """Put the target's plan together with what every target gets."""
    scratch, home = scratch_dir(launch, exposure.port), environment.home_of(launch.bundle)
    base = environment.base_env(launch, scratch, target_plan.library_path)
    env = {**base, **launch.profile.env, **target_plan.env, **launch.extra_env}
    env["PYTHONPATH"] = ":".join([*target_plan.python_path, env["PYTHONPATH"]])
    if preload := [*environment.operator_preload(launch.environ), *target_plan.preload]:
        env["LD_PRELOAD"] = ":".join(preload)
    rules = _guard_rules(launch, options, target_plan)
    plain = options.plain or not target_plan.hooks
    env |= server_variables(exposure, rules, target_plan.engine_modules, plain=plain)
    overrides = target_for(launch.bundle.plan.kind).overrides
    privacy, adapters = privacy_args(exposure, no_auth=options.no_auth), launch.weights.lora_dirs
    rank = max(
        (lora.rank_needed(each) for each in adapters.values() if (each / lora.CONFIG).is_file()), default=None
    )
    return LaunchPlan(
        env=env,
        argv=server_command(
            launch.bundle,
            target_plan.model_dir or launch.weights.model_dir,
            [*privacy, *target_plan.args, *lora_args(adapters, rank), *launch.vllm_args],
            exposure,
        ),
        cwd=home,
        private_dir=launch.private_dir,
        directories=(home, scratch, *target_plan.directories),
        links={**environment.aliases(launch), **target_plan.links},
        files=target_plan.files,
        pending=target_plan.pending,
        task=launch.bundle.plan.task,
        notes=(*launch.weights.notes, *environment.notes_on(launch, env, overrides), *target_plan.notes),
        # The spec's own values need no mask, since `build` refuses a spec that contains a secret.
        secrets=[
            name
            for name, value in env.items()
            if value != launch.profile.env.get(name) and may_be_secret_variable(name, value)
        ],
    )


def _guard_rules(launch: Launch, options: Options, target_plan: TargetPlan) -> dict[str, object]:
    identity = {"weights": launch.weights.weights_id, **target_plan.identity}
    rules = {"no_auth": options.no_auth, "identity": {name: text for name, text in identity.items() if text}}
    if launch.profile.drafter:
        others = [name for name, other in launch.bundle.plan.profiles.items() if not other.drafter]
        rules["greedy"] = "force" if options.force_greedy else "refuse"
        rules["sampling_profile"] = "sampling" if "sampling" in others else next(iter(others), None)
    return rules


def preview(launch: Launch, options: Options) -> LaunchPlan:
    """Return the plan that a start would follow now. This needs no device, weights or install."""
    target_plan = target_for(launch.bundle.plan.kind).plan(launch)
    return plan_launch(launch, options, exposure_for(launch, options), target_plan)


def prepare_launch(bundle: Bundle, environ: Mapping[str, str], options: Options) -> tuple[Launch, LaunchPlan]:
    """Resolve a launch, and return it with its `preview`."""
    launch = launch_of(bundle, environ, options)
    return launch, preview(launch, options)
