"""What a target is: the `Target` base class, and the values that pass between it and the rest."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.plan import Profile
from ttbundle.runtime.engine.phases import Evidence
from ttbundle.runtime.targets.drafting import Draft, DraftOptions, Model, SupportedModel, Unsuitable
from ttbundle.runtime.targets.stack import Stack
from ttbundle.runtime.weights import Located

if TYPE_CHECKING:
    from ttbundle.runtime.bundle.parts import Part


class SpecKey(NamedTuple):
    """A key under a spec's [target]. The schema is made from these."""

    type: Any
    description: str
    read: Callable[[Any], Any] | None = None
    """Validates and normalises the value, or raises BadUsage."""
    default: Any = None
    per_profile: bool = True


class TargetOption(NamedTuple):
    """An option of run.sh and `doctor` that only some targets take."""

    flag: str
    help: str
    takes_file: bool = False
    """Whether the flag takes a path. The target gets that path made absolute, or "" for a plain switch."""


class HardwareSummary(NamedTuple):
    """What a profile runs on."""

    description: str
    """For the model card."""
    devices: int = 0
    """How many chips or GPUs."""
    label: str = ""
    """For `list` and `check`, where the target's kind alone would say too little."""
    tags: Sequence[str] = ()
    """For the Hub."""


class Launch(NamedTuple):
    """What is about to be served, and what the operator has asked for."""

    bundle: Bundle
    profile: Profile
    weights: Located
    vllm_args: Sequence[str]
    """The spec's vLLM arguments, then the operator's. If a flag is repeated, the later one wins."""
    extra_env: Mapping[str, str]
    """The operator's `--env`."""
    environ: Mapping[str, str]
    """The caller's environment. A target reads only its `overrides` and its own TTBUNDLE_* variables."""
    private_dir: Path
    """The user's private runtime directory. Its path is short, and has no space or colon."""
    wait: float
    settings: Any = None
    """The result of `Target.resolve`. Only that target reads it."""
    serves: bool = True
    """False under `--exec`, whose command must not write to a tensor cache that a server will load."""


class TargetPlan(NamedTuple):
    """A target's part of the launch plan."""

    env: Mapping[str, str] = {}
    args: Sequence[str] = ()
    """vLLM arguments, placed before the spec's."""
    model_dir: Path | None = None
    """An alias of the weights' folder, which vLLM gets in place of the real path."""
    preload: Sequence[str] = ()
    """Goes into LD_PRELOAD, together with the operator's own."""
    library_path: Sequence[str] = ()
    """Folders of the host driver's libraries. They go into LD_LIBRARY_PATH after the bundle's own."""
    python_path: Sequence[str] = ()
    """Goes into PYTHONPATH, before the bundle's own folders."""
    directories: Sequence[Path] = ()
    links: Mapping[Path, Path] = {}
    """Symlink -> its target. These and `directories` are created before the server starts."""
    files: Mapping[Path, str] = {}
    """Path -> text, written before the server starts. A file that starts with "#!" is made executable."""
    hooks: bool = False
    """Whether vLLM may get the start-up hooks. They fork, so a target turns them on only after real boots."""
    engine_modules: Sequence[str] = ()
    """Modules that the engine's process may import ahead of time. They must open no device."""
    identity: Mapping[str, str] = {}
    """What the server says of its hardware, each in an `x-ttbundle-NAME` header."""
    pending: Sequence[str] = ()
    """The variables whose values are not known until the bundle is installed."""
    notes: Sequence[str] = ()
    """Messages to print at start-up."""


class Finding(NamedTuple):
    """The result of one check of the host."""

    subject: str
    detail: str
    failure: Failure | None = None

    @classmethod
    def of(cls, subject: str, check: Callable[..., str], *arguments: object) -> Finding:
        """Run a check, which returns what it has found or raises a Failure."""
        try:
            return cls(subject, check(*arguments))
        except Failure as failure:
            return cls.failed(subject, failure)

    @classmethod
    def failed(cls, subject: str, failure: Failure) -> Finding:
        """Return the finding of a check that did not pass."""
        return cls(subject, failure.message, failure)


class Claim(NamedTuple):
    """The devices and caches that are locked for one server's life."""

    plan: TargetPlan
    chips: Sequence[str] = ()
    """The devices' names, for the server's status."""
    cpus: Collection[int] = ()
    """The cores next to the devices, if the host says."""
    confirm: Callable[[Collection[int]], None] = lambda pids: None
    """Called with the server's process ids once it has answered. Raises a Failure to stop it."""
    recover: Callable[[], None] = lambda: None
    """Called before each engine starts, to clean up after the previous engine."""
    step_seconds: int = 60
    """How long a busy engine may spend on one step before it counts as unresponsive."""
    evidence: Evidence = Evidence()
    """The log patterns and gauges that show a boot's progress."""


class ImportCheck(NamedTuple):
    """A target's part in the check that ends an install."""

    options: Mapping[str, str] = {}
    """The target's own options that keep the check away from the hardware."""
    check: str = ""
    """A `module:function` to run in the installed environment. It takes a `ModelToCheck`, yields Failures."""
    blocker: Failure | None = None
    """Why the bundle cannot serve even though its install is complete, such as a missing plugin."""
    by_architecture: bool = False
    """Whether `check` needs the model's architectures. With no adapter, config.json is fetched for them."""


class StoredCache(NamedTuple):
    """One cache on disk, as `ttbundle caches` shows it."""

    path: Path
    about: str
    mock: bool
    tensor_bytes: int
    kernel_bytes: int
    profiles: Sequence[str]
    """The profiles that would use this cache now."""
    kept_for: str
    """Why pruning keeps this cache; empty if nothing needs it."""
    pruned: bool = False


class Load(NamedTuple):
    """What a benchmark asks of a server."""

    users: int
    input_tokens: int
    output_tokens: int


class Speed(NamedTuple):
    """The vendor's published speed targets for one `Load`."""

    first_token_ms: float | None
    tokens_per_second_per_user: float | None


class DeployRequirements(NamedTuple):
    """What a server with devices needs from the service manager, container or cluster that starts it."""

    modules: Sequence[str]
    """The kernel modules to load first."""
    device_classes: Sequence[str]
    """The character devices that it opens, by their names in /proc/devices."""
    run_options: Sequence[str]
    """The options of `docker run` that hand a container the devices."""
    after: Sequence[str] = ()
    """The systemd units that prepare the host."""
    host_ipc: bool = False
    """Whether it must share the host's /dev/shm with the other users of the devices."""
    claim: Mapping[str, object] | None = None
    """The `devices` of a Kubernetes ResourceClaim, where a DRA driver hands them out."""
    limits: Mapping[str, int] = {}
    """A pod's extended resources, where a device plugin hands out the devices."""
    hugepages: int = 0
    """How many 1 GiB hugepages the server needs."""


class Target:
    """One kind of hardware. The defaults suit a target with no devices, settings or caches of its own.

    Every command imports every target, so a large target imports its other modules lazily, in its methods.
    """

    kind: str
    """Its name in a spec, a plan and a lock."""
    suffix: str
    """Appended to a drafted spec's name, if the bundle's folder would otherwise be the weights' folder."""
    preference: int = 1
    """A draft goes to the suitable target with the lowest number."""
    stack: Stack
    spec_keys: Mapping[str, SpecKey] = {}
    spec_tables: Collection[str] = ()
    """The optional spec tables that this target accepts, out of "adapter" and "drafter"."""
    options: Sequence[TargetOption] = ()
    owned_variables: Mapping[str, str] = {}
    """The variables that this target sets and a spec or `--env` may not, each with what to do instead."""
    variable_keys: Mapping[str, str] = {}
    """Variable -> the spec key that sets it, such as "target.mesh". `import` converts them back to keys."""
    setting_overrides: Sequence[str] = ()
    """The caller's variables that replace a setting of the spec."""
    device_overrides: Sequence[str] = ()
    """The caller's variables that grant devices."""
    cache_overrides: Sequence[str] = ()
    """The caller's variables that move its caches."""
    late_variables: Mapping[str, str] = {}
    """The variables that change when the adapter is edited, and that a standby can accept after its imports.

    Each maps to "", or, if it is read at import time, to a `module:function` that applies its new JSON value.
    """
    notable_variables: Sequence[str] = ()
    """Prefixes of caller's variables that a user might expect to work. A start warns that it ignores them."""
    installed_folders: Sequence[str] = ()
    """What `after_install` puts into the bundle, beside venv/."""
    known_failures: Sequence[tuple[str, Failure]] = ()
    """A pattern in a dead server's log, and what it means."""

    @property
    def overrides(self) -> Sequence[str]:
        """All the caller's variables that this target honours."""
        return (*self.setting_overrides, *self.device_overrides, *self.cache_overrides)

    def takes(self, key: str) -> bool:
        """Tell whether a spec for this target may have a key, such as "target.mesh" or "adapter"."""
        return key in (*self.spec_tables, *(f"target.{name}" for name in self.spec_keys))

    # The spec

    def with_defaults(self, profile: Profile) -> Profile:
        """Fill in the settings that follow from the others."""
        return profile

    def problems(self, profile: Profile) -> Iterable[tuple[str, str]]:
        """Return each of the spec's keys that cannot work, with what is wrong."""
        return ()

    def describe(self, profile: Profile) -> HardwareSummary:
        """Say what a profile runs on."""
        raise NotImplementedError

    def draft(self, model: Model, options: DraftOptions) -> Draft:
        """Choose a new spec's settings, or raise Unsuitable with the reason why this target is not for it."""
        raise Unsuitable(f"a spec for {self.kind} has to be written by hand")

    def require_host(self, profiles: Iterable[Profile], environ: Mapping[str, str], *, stock: bool) -> None:
        """Refuse a host that can serve none of a spec's profiles, before its packages are resolved.

        `stock` is true if the spec names no package of its own, and so gets only those of `stack`.
        """

    def list_supported(self, environ: Mapping[str, str]) -> Sequence[SupportedModel]:
        """List the models that the vendor supports, for hardware that cannot run every model."""
        return ()

    def needed_wheels(self, imports: Collection[str] | None) -> Mapping[str, str]:
        """Return the packages that a spec needs and no index has. `imports` are its adapter's, if it has one.

        Each maps to a module that `build` refuses to go without, or to "" if only a start needs to refuse.
        """
        return {}

    # The install

    def after_install(self, bundle: Bundle, environ: Mapping[str, str]) -> None:
        """Finish an install with what only this target needs."""

    def parts(self) -> Sequence[Part]:
        """Return the parts that this target adds to a bundle's folder, for `verify`, `pack` and `unpack`."""
        return ()

    def import_check(self, bundle: Bundle) -> ImportCheck:
        """Say how an install checks this target's packages with no device."""
        return ImportCheck()

    # A start

    def resolve(self, launch: Launch, options: Mapping[str, str]) -> object:
        """Return `launch.settings`, or refuse what cannot work on any host. `options` is keyed by flag."""
        return None

    def plan(self, launch: Launch) -> TargetPlan:
        """Return what a start would use now. This writes nothing, and needs no device, weights or install."""
        raise NotImplementedError

    def check(self, launch: Launch) -> Sequence[Finding]:
        """Run the cheap checks. They run before any download, and again once the bundle is installed."""
        return ()

    def claim(self, launch: Launch, waiting: Callable[[str], None]) -> AbstractContextManager[Claim]:
        """Lock the devices and the caches, and tell `waiting` of any delay."""
        return nullcontext(Claim(self.plan(launch)))

    # Other commands

    def is_present(self, environ: Mapping[str, str]) -> bool:
        """Tell whether the host is meant to serve on this target's devices, working or not."""
        return False

    def check_host(self, environ: Mapping[str, str]) -> Sequence[Finding]:
        """Return what `doctor` can say of a host with no bundle."""
        return ()

    def diagnose(self, launch: Launch, env: Mapping[str, str]) -> Sequence[Finding]:
        """Run `doctor`'s slow checks, under the server's planned environment."""
        return ()

    def list_caches(self, launch: Launch, *, prune: bool) -> Sequence[StoredCache]:
        """List the caches of a launch's bundle. `prune` removes those that nothing uses."""
        return ()

    def published_speeds(self, launch: Launch, mesh: str | None) -> Mapping[Load, Speed]:
        """Return the vendor's speed targets for this model, on the `mesh` that its server reports."""
        return {}

    def deploy_requirements(self, launch: Launch) -> DeployRequirements | None:
        """Return what `export` must arrange on any host, or None if the server opens no device."""
        return None
