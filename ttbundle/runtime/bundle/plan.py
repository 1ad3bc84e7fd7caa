"""`.ttbundle/plan.json`: the spec as the launcher reads it, with every profile and revision resolved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import json_bytes, read_versioned
from ttbundle.runtime.base.hub import HubRef

FORMAT = 1
DEFAULT_PROFILE = "default"
_REMEDY = "Make the bundle again with `ttbundle build`."


@dataclass(frozen=True)
class Weights:
    hub: HubRef | None
    """None for local weights, which `build` copies into the bundle's `weights/`."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Local weights only: the sha256 of each file."""
    config_from: HubRef | None = None
    license: str | None = None


@dataclass(frozen=True)
class Adapter:
    arch: str
    main_class: str


@dataclass(frozen=True)
class Drafter:
    kind: str
    weights: HubRef
    block: int
    serve_block: int
    fold_seed: bool


@dataclass(frozen=True)
class Profile:
    name: str
    arch: str | None = None
    mesh: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    """`[target.config]`."""
    serve: Mapping[str, Any] = field(default_factory=dict)
    """The `[serve]` settings that are set, but for `args`."""
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    drafter: Drafter | None = None
    drafter_off: str | None = None
    """The kind of drafter that `drafter = false` turned off here; its model may have it on by default."""


@dataclass(frozen=True)
class Plan:
    name: str
    kind: str
    weights: Weights
    profiles: Mapping[str, Profile]
    adapter: Adapter | None = None
    smoke: Sequence[Mapping[str, Any]] = ()

    def profile(self, name: str) -> Profile:
        if name not in self.profiles:
            raise BadUsage(
                f"{self.name} has no profile {name!r}", f"Choose one of: {', '.join(self.profiles)}."
            )
        return self.profiles[name]

    def to_bytes(self) -> bytes:
        return json_bytes({"format": FORMAT, **asdict(self)})


def read_plan(path: Path) -> Plan:
    data = read_versioned(path, FORMAT, _REMEDY)
    try:
        return Plan(
            name=data["name"],
            kind=data["kind"],
            weights=_weights(data["weights"]),
            profiles={name: _profile(profile) for name, profile in data["profiles"].items()},
            adapter=data["adapter"] and Adapter(**data["adapter"]),
            smoke=data["smoke"],
        )
    except (KeyError, TypeError, AttributeError):
        raise Failure(f"{path} is damaged", _REMEDY) from None


def _weights(data: dict[str, Any]) -> Weights:
    refs: dict[str, Any] = {key: HubRef(**data[key]) for key in ("hub", "config_from") if data[key]}
    return Weights(**data | refs)


def _profile(data: dict[str, Any]) -> Profile:
    if drafter := data["drafter"]:
        data = data | {"drafter": Drafter(**drafter | {"weights": HubRef(**drafter["weights"])})}
    return Profile(**data)
