"""All that differs by hardware, as the launcher sees it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.plan import Profile

if TYPE_CHECKING:
    from ttbundle.runtime.targets.needs import Needs


@dataclass(frozen=True)
class Launch:
    """What is about to be served, where, and at whose request."""

    bundle: Bundle
    profile: Profile
    environ: Mapping[str, str]
    """The caller's environment. A target reads only its `overrides` and its own TTBUNDLE_* settings."""
    extra_env: Mapping[str, str]
    """The operator's `--env`."""
    vllm_args: Sequence[str]
    """The spec's vLLM arguments, then the operator's; of two, the later wins."""
    model_dir: Path
    weights_id: str
    """A digest of the weights' content, known before they are fetched."""
    drafter_dir: Path | None
    private_dir: Path
    """The user's short private directory, with no space or colon in its path, for aliases."""
    host_root: Path = Path("/")
    """Where /sys, /proc and /dev are read from."""
    mock_mesh: bool = False
    wait: float = 0
    revision: str | None = None
    """The weights' commit; None for local weights."""
    drafter_id: str | None = None
    """As `weights_id`, for the drafter."""


class TargetPlan(NamedTuple):
    """A target's share of the launch plan."""

    env: Mapping[str, str] = {}
    args: Sequence[str] = ()
    """vLLM arguments, placed before the spec's."""
    preload: Sequence[str] = ()
    """Goes into LD_PRELOAD, together with the operator's own."""
    directories: Sequence[Path] = ()
    links: Mapping[Path, Path] = {}
    """Alias -> what it points to. Made, like `directories`, before the server starts."""
    files: Mapping[Path, str] = {}
    """Generated text, written then too. One that starts with "#!" is made executable."""
    engine_modules: Sequence[str] = ()
    """Modules that the engine's process may import ahead of time. They must open no device."""
    pending: Sequence[str] = ()
    """The variables that only the install can settle."""
    notes: Sequence[str] = ()
    """Said at start-up."""


class Finding(NamedTuple):
    """The result of one check of the host."""

    subject: str
    detail: str
    failure: Failure | None = None

    @classmethod
    def failed(cls, subject: str, failure: Failure) -> Finding:
        return cls(subject, failure.message, failure)


class Claim(NamedTuple):
    """Hardware and caches that are held for one server's life."""

    plan: TargetPlan
    chips: Sequence[str] = ()
    cpus: Collection[int] = ()
    """The cores next to the chips, if the host says."""
    confirm: Callable[[Collection[int]], None] = lambda pids: None
    """Called with the server's process ids once it has answered. Raises a Failure to stop it."""


class Proof(NamedTuple):
    """How an install proves this target's stack."""

    options: Sequence[str] = ()
    """For run.sh: they keep the proof away from the hardware."""
    check: str = ""
    """`module:function`, called with the adapter inside the installed environment."""
    obstacle: Failure | None = None
    """Why the bundle cannot serve, though its install is whole."""


class Target(Protocol):
    overrides: Sequence[str]
    """The caller's variables that this target honours."""
    known_failures: Sequence[tuple[str, Failure]]
    """A pattern in a dead server's log, and what it means."""

    def plan(self, launch: Launch) -> TargetPlan:
        """What a start would use now. Writes nothing, and needs no card, weights or install."""

    def check(self, launch: Launch) -> Sequence[Finding]:
        """The cheap checks. They run before any download, and again once the bundle is installed."""

    def claim(self, launch: Launch, waiting: Callable[[str], None]) -> AbstractContextManager[Claim]:
        """Take the hardware and the caches, telling `waiting` what holds it up."""

    def after_install(self, bundle: Bundle, environ: Mapping[str, str]) -> None:
        """Finish an install with what only this target needs."""

    def needs(self, launch: Launch) -> Needs | None:
        """What `export` must arrange on any host. None if the server opens no device."""

    def proof(self, bundle: Bundle) -> Proof: ...

    def survey(self, host_root: Path) -> Sequence[Finding]:
        """What `doctor` can say of a host with no bundle."""

    def diagnose(self, launch: Launch, env: Mapping[str, str]) -> Sequence[Finding]:
        """`doctor`'s slow checks, under `env`, the server's planned environment."""
