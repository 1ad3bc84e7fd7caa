"""One way to serve a bundle, with run.sh's arguments validated at export time."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.secrets import has_secret, may_be_secret_variable
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.plan import DEFAULT_PROFILE
from ttbundle.runtime.engine import BOOT_SECONDS
from ttbundle.runtime.engine.arguments import split_options
from ttbundle.runtime.engine.command import stop_seconds
from ttbundle.runtime.engine.exposure import KEY, Exposure, exposure_in, is_loopback
from ttbundle.runtime.launch.options import Options, parse_options
from ttbundle.runtime.launch.plan import launch_of, plan_launch, served_name
from ttbundle.runtime.supervise.protocol import BRIEF_GRACE
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import DeployRequirements, TargetPlan

START_TIMEOUT = 2 * BOOT_SECONDS
"""Twice the time for a boot, since a first start fetches the weights and then boots cold."""
_LONGEST_NAME = 52
"""The longest name for a StatefulSet that leaves room for the suffix in its pods' labels."""


class Export(NamedTuple):
    """A generated file."""

    text: str
    notes: Sequence[str] = ()
    """What the user has yet to do for the file to work."""


@dataclass(frozen=True)
class Service:
    """What every kind of export needs to know of a server."""

    bundle: Bundle
    name: str
    """A name that is valid for a systemd unit, an image and a Kubernetes object."""
    model: str
    """The model's id in the API."""
    options: Options
    exposure: Exposure
    needs_key: bool
    stop_timeout: int
    """Seconds to wait for a stop: longer than the launcher's timeout, so that it can clean up."""
    needs: DeployRequirements | None

    @property
    def paths(self) -> list[Path]:
        """List the files of this host that the arguments name."""
        return [Path(word) for word in self.options.words if word.startswith("/") and os.path.lexists(word)]

    @property
    def not_installed(self) -> list[str]:
        """Return a note for the user, if the bundle has yet to be installed."""
        return [] if self.bundle.installed else [f"Run {self.bundle.root / 'install.sh'} first."]


def service_of(bundle: Bundle, args: Sequence[str]) -> Service:
    """Describe the server that `./run.sh ARGS` starts. The caller's environment plays no part."""
    options = parse_options(args, {})
    if options.action != "serve":
        raise BadUsage(f"a service only serves, so it cannot take --{options.action}", "Leave that out.")
    secrets = [f"--env {name}" for name, text in options.env.items() if may_be_secret_variable(name, text)]
    secrets += [each.flag for each in split_options(options.vllm_args) if any(map(has_secret, each.values))]
    if secrets:
        raise BadUsage(
            f"{secrets[0]} would write a secret into a file that anyone may read",
            f"Leave it out. The service reads {KEY} and HF_TOKEN from its environment.",
        )
    launch = launch_of(bundle, {}, options)
    exposure = exposure_in(launch.vllm_args)
    # Plan a launch only to validate the arguments. The target's part is empty, as it depends on the host.
    plan_launch(launch, options, exposure, TargetPlan())
    if exposure.port == 0:
        raise BadUsage("with --port 0, no client could find the service", "Give it a port of its own.")
    profile = "" if options.profile == DEFAULT_PROFILE else f"-{options.profile}"
    return Service(
        bundle=bundle,
        name=_label(bundle.plan.name + profile),
        model=served_name(launch),
        options=options,
        exposure=exposure,
        stop_timeout=stop_seconds(launch.vllm_args) + 3 * BRIEF_GRACE,
        needs_key=not (options.no_auth or is_loopback(exposure.host)),
        needs=target_for(bundle.plan.kind).deploy_requirements(launch),
    )


def require_utf8(words: Sequence[str]) -> None:
    """Refuse a path or an argument that JSON and YAML cannot contain."""
    for word in words:
        if re.search("[\ud800-\udfff]", word):
            raise BadUsage(f"{word!r} is not UTF-8, as all in this file must be", "Rename that file.")


def _label(text: str) -> str:
    label = re.sub(r"^(?![a-z])", "model-", re.sub(r"[^a-z0-9]+", "-", text.lower())).strip("-")
    return label if len(label) <= _LONGEST_NAME else f"{label[: _LONGEST_NAME - 9]}-{digest_of(text)[:8]}"
