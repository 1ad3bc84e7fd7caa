"""Where on this host a launch may run."""

from __future__ import annotations

from collections.abc import Sequence

from ttbundle.runtime.base.errors import BadUsage, NoDevices
from ttbundle.runtime.targets.tenstorrent import chips
from ttbundle.runtime.targets.tenstorrent.failures import DRIVER_HINT
from ttbundle.runtime.targets.tenstorrent.host import Device, Host
from ttbundle.runtime.targets.tenstorrent.settings import Settings


def candidates(settings: Settings, devices: Sequence[Device]) -> list[Device]:
    """The devices to choose from, busy or not. There are enough of them for the mesh."""
    granted = list(devices)
    if settings.grant is not None:
        granted = chips.resolve(chips.parse_grant(settings.grant), devices)
    fitting = [device for device in granted if device.arch == settings.arch]
    where = "this host has" if settings.grant is None else "TT_VISIBLE_DEVICES grants"
    listed = f"{where} {', '.join(map(str, granted))}"
    if not fitting:
        raise NoDevices(
            f"this bundle needs {settings.arch} chips, but {listed}",
            f"Serve it on {settings.arch} cards, or try it with --mock-mesh.",
        )
    if chips.choose(settings.mesh, fitting) is None:
        raise chips.too_few(settings.mesh, listed)
    if settings.replicas == 1:
        return fitting
    # The plugin gives each replica its chips by numbers from 0, which UMD reads as the host's positions.
    first = [device for n, device in enumerate(devices) if chips.count(devices[:n]) < settings.mesh.chips]
    if not set(first) <= set(fitting) or chips.choose(settings.mesh, first) is None:
        raise BadUsage(
            "with --data-parallel-size, the plugin takes the host's first chips whatever it is granted",
            "Grant the first chips, or start one server for each replica.",
        )
    return first


def no_cards(host: Host) -> NoDevices:
    if host.all_devices():
        return NoDevices(
            "this host has Tenstorrent cards, but /dev/tenstorrent has none of them",
            "Give the container the devices (--device /dev/tenstorrent), or try it with --mock-mesh.",
        )
    if host.has_card():
        return NoDevices("this host has a Tenstorrent card, but no driver has taken it", DRIVER_HINT)
    return NoDevices(
        "this host has no Tenstorrent card", "To try a Tenstorrent bundle without one: ./run.sh --mock-mesh"
    )
