"""`.ttbundle/plan.json`: the spec as the launcher reads it, with every profile and revision resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.base.records import json_bytes, read_record
from ttbundle.runtime.base.tables import Table
from ttbundle.runtime.bundle.recipe_files import REBUILD

FORMAT = 2
"""Format 2 adds LoRA adapters, the task, the model's name and the keys of other targets."""
DEFAULT_PROFILE = "default"
PROFILE = "TTBUNDLE_PROFILE"
UNNAMED = "model-dir"
"""The fallback `model_name`. tt-model and the first release use it for every model's weights."""


@dataclass(frozen=True)
class Weights:
    """Where the model's weights come from."""

    hub: HubRef | None
    """None for local weights, which `build` copies into the bundle's `weights/`."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Local weights only: the sha256 of each file."""
    config_from: HubRef | None = None
    license: str | None = None
    model_name: str = UNNAMED
    """The name of the weights' folder as the model's code sees it, on targets whose code reads that name."""


@dataclass(frozen=True)
class Adapter:
    """The class that runs the model on the target."""

    arch: str
    main_class: str


@dataclass(frozen=True)
class Drafter:
    """The settings of speculative decoding."""

    kind: str
    weights: HubRef
    block: int
    serve_block: int
    fold_seed: bool

    @property
    def needs_tensors(self) -> str:
        """Name the group of the model's own tensors that this kind of drafter builds on, if any."""
        return {"dflash2": "mtp"}.get(self.kind, "")


@dataclass(frozen=True)
class Profile:
    """One way to serve the bundle, with all that it inherits filled in."""

    name: str
    arch: str | None = None
    mesh: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    """`[target.config]`."""
    serve: Mapping[str, Any] = field(default_factory=dict)
    """The `[serve]` settings that are set, except `args`."""
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    drafter: Drafter | None = None
    drafter_off: str | None = None
    """The kind of drafter that `drafter = false` turned off here; its model may have it on by default."""
    hardware: Mapping[str, Any] = field(default_factory=dict)
    """The keys under [target] that have no field above."""


@dataclass(frozen=True)
class Plan:
    """All that the launcher knows of the spec."""

    name: str
    kind: str
    weights: Weights
    profiles: Mapping[str, Profile]
    adapter: Adapter | None = None
    smoke: Sequence[Mapping[str, Any]] = ()
    task: str | None = None
    """The task that the spec names, if any. The task actually served is in a ready server's status."""
    lora: Mapping[str, Weights] = field(default_factory=dict)
    """The LoRA adapters, each by the model id that clients ask for."""

    def profile(self, name: str) -> Profile:
        """Return the profile of that name, or refuse with the names that there are."""
        if name not in self.profiles:
            raise BadUsage(
                f"{self.name} has no profile {name!r}", f"Choose one of: {', '.join(self.profiles)}."
            )
        return self.profiles[name]

    @property
    def hub_sources(self) -> list[tuple[HubRef, str]]:
        """List each repo of the Hub that some profile reads, with what it is for."""
        uses = [
            (self.weights.hub, "weights"),
            (self.weights.config_from, "config"),
            *((each.drafter.weights, "drafter") for each in self.profiles.values() if each.drafter),
            *((adapter.hub, "lora") for adapter in self.lora.values()),
        ]
        return [(ref, role) for ref, role in uses if ref]

    def to_bytes(self) -> bytes:
        """Return the file's content."""
        return json_bytes({"format": FORMAT, **asdict(self)})


def profile_in(environ: Mapping[str, str]) -> str:
    """Return the profile that is meant when no option names one."""
    return environ.get(PROFILE) or DEFAULT_PROFILE


def read_plan(path: Path) -> Plan:
    """Read a bundle's plan."""
    return read_record(path, FORMAT, _plan, REBUILD)


def _plan(data: Table) -> Plan:
    return Plan(
        name=data["name"],
        kind=data["kind"],
        weights=_weights(data["weights"]),
        profiles={name: _profile(profile) for name, profile in data["profiles"].items()},
        adapter=data["adapter"] and Adapter(**data["adapter"]),
        smoke=data["smoke"],
        task=data.get("task"),
        lora={name: _weights(each) for name, each in data.get("lora", {}).items()},
    )


def _weights(data: dict[str, Any]) -> Weights:
    refs: dict[str, Any] = {key: HubRef(**data[key]) for key in ("hub", "config_from") if data[key]}
    return Weights(**data | refs)


def _profile(data: dict[str, Any]) -> Profile:
    if drafter := data["drafter"]:
        data = data | {"drafter": Drafter(**drafter | {"weights": HubRef(**drafter["weights"])})}
    return Profile(**data)
