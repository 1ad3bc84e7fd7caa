"""Tenstorrent's catalog of supported models, read as data from their wheel. None of its code is imported."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.packages import tools
from ttbundle.runtime.packages.store import Store, open_store
from ttbundle.runtime.targets.interface import Launch, Load, Speed
from ttbundle.runtime.targets.tenstorrent import chips
from ttbundle.runtime.targets.tenstorrent.host import Host
from ttbundle.runtime.targets.tenstorrent.mesh import BLACKHOLE, WORMHOLE
from ttbundle.runtime.targets.tenstorrent.settings import grant_in

_WHEEL = "tenstorrent==1.2.1"
_SHA256 = "ca5616642db7414f845c60648c96bd50525c40683887f8620511866db493d3c0"
_ROWS = "release_model_spec.json"
_SUPPORT = "model_support.json"
"""The file that says which row serves each model on each machine, and marks broken rows and fallbacks."""
_ENGINE = "vLLM"
_USUAL_CARD = {BLACKHOLE: "p150", WORMHOLE: "n150"}


class Machine(NamedTuple):
    """A set of chips in one host that the catalog has rows for."""

    name: str
    """As `--mesh` takes it."""
    device: str
    """As the catalog spells it."""
    cards: tuple[str, ...]
    chips: int


MACHINES = (
    Machine("TG", "GALAXY", ("galaxy-wormhole",), 32),
    Machine("BH-Galaxy", "BLACKHOLE_GALAXY", ("galaxy-blackhole",), 32),
    Machine("Galaxy-T3K", "GALAXY_T3K", ("galaxy-wormhole",), 8),
    Machine("T3K", "T3K", ("n300",), 8),
    Machine("P150x8", "P150X8", ("p150",), 8),
    Machine("P150x4", "P150X4", ("p150",), 4),
    Machine("P300x2", "P300X2", ("p300",), 4),
    Machine("P300", "P300", ("p300",), 2),
    Machine("N300", "N300", ("n300",), 2),
    Machine("P150", "P150", ("p150", "p300"), 1),
    Machine("N150", "N150", ("n150", "n300"), 1),
)
"""The largest first."""


class Row(NamedTuple):
    """How Tenstorrent serves one model on one machine."""

    repo: str
    machine: Machine
    data: Mapping[str, Any]
    """The row as published. With a fallback, it is that of another machine."""
    support: Mapping[str, Any]

    @property
    def broken(self) -> str:
        """Tenstorrent's reason for marking this row broken, or ""."""
        return "" if self.support["supported"] else str(self.support["unsupported"]["details"])

    @property
    def fallback(self) -> str:
        """The machine whose row is used in place of this machine's, or ""."""
        return next((m.name for m in MACHINES if m.device.lower() == self.support.get("serve_as")), "")

    @property
    def status(self) -> str:
        """Complete, functional, experimental or broken, in lower case."""
        return "broken" if self.broken else str(self.data["status"]).lower()


def published(environ: Mapping[str, str]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the catalog's rows by repo, device, engine and implementation, and its list of models."""
    store = open_store(environ)
    folder = tools.made_once(store, "catalog", _SHA256, lambda scratch, into: _fetch(store, scratch, into))
    rows, support = (json.loads((folder / name).read_bytes()) for name in (_ROWS, _SUPPORT))
    return rows["model_specs"], support["models"]


def _fetch(store: Store, scratch: Path, folder: Path) -> None:
    say("Fetching Tenstorrent's list of supported models")
    (pin := scratch / "pin.txt").write_text(f"{_WHEEL} --hash=sha256:{_SHA256}\n")
    options = ["--require-hashes", "--no-deps", "--only-binary", ":all:", "--no-cache"]
    try:
        tools.uv_pip(store, "install", "--target", str(scratch / "wheel"), "-r", str(pin), *options)
    except tools.ToolFailed as failure:
        raise Failure(
            f"cannot get {_WHEEL}, which lists the supported models:\n{failure.message}",
            "Check that your package index has it, or write the spec by hand.",
        ) from None
    for name in (_ROWS, _SUPPORT):
        (scratch / "wheel/tenstorrent/modelhub" / name).rename(folder / name)


def supported_rows(environ: Mapping[str, str]) -> Iterator[Row]:
    """Yield a row for each model that vLLM serves on each machine, the largest machine first."""
    rows, models = published(environ)
    for machine in MACHINES:
        for model in models:
            support = model["devices"].get(machine.device.lower())
            if support and _ENGINE in support["engines"]:
                device = support.get("serve_as", machine.device).upper()
                data = rows[model["hf_repo"]][device][_ENGINE][support["impl_id"]]
                yield Row(model["hf_repo"], machine, data, support)


def published_speeds(launch: Launch, mesh: str | None) -> dict[Load, Speed]:
    """Return Tenstorrent's speed targets on this mesh, for the row of the model's repo or `model_name`."""
    weights = launch.bundle.plan.weights
    names = {(weights.hub.repo if weights.hub else "").lower(), weights.model_name.lower()}
    try:
        rows = [
            row for row in supported_rows(launch.environ) if row.machine.name == mesh and not row.fallback
        ]
    except Failure as failure:
        say(f"Going on without Tenstorrent's targets: {failure.message}")
        return {}
    return {
        Load(each["max_concurrency"], each["isl"], each["osl"]): Speed(target["ttft_ms"], target["tput_user"])
        for row in rows
        if names & {row.repo.lower(), row.data["model_name"].lower()}
        for each in row.data["device_model_spec"].get("perf_reference") or ()
        if each["task_type"] == "text" and (target := each["targets"].get("target"))
    }


def host_chips(environ: Mapping[str, str]) -> dict[str, int]:
    """Return how many chips of each kind of card this process may use."""
    devices = Host.of(environ).devices()
    if devices and (grant := grant_in(environ)) is not None:
        devices = chips.resolve(chips.parse_grant(grant), devices)
    cards = {device: device.family or _USUAL_CARD.get(device.arch, device.arch) for device in devices}
    return Counter(card for device, card in cards.items() for _ in range(device.chips))


def fits(machine: Machine, counts: Mapping[str, int]) -> bool:
    """Whether a host with these chips has enough of the right kind for that machine."""
    return any(counts.get(card, 0) >= machine.chips for card in machine.cards)
