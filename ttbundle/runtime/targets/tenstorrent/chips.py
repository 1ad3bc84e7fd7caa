"""Which devices a mesh gets: reading a grant, and choosing from it."""

import re
from collections.abc import Iterable, Sequence

from ttbundle.runtime.base.errors import BadUsage, NoDevices
from ttbundle.runtime.targets.devices import pci_address
from ttbundle.runtime.targets.tenstorrent.failures import DRIVER_HINT
from ttbundle.runtime.targets.tenstorrent.host import Device, Host
from ttbundle.runtime.targets.tenstorrent.mesh import Mesh
from ttbundle.runtime.targets.tenstorrent.settings import Settings

_POSITION = re.compile(r"[0-9]{1,4}")
_ASIC_ID = re.compile(r"(?:0x|(?:/dev/tenstorrent/by-id/)?(?:wormhole|blackhole)-)?([0-9a-f]{16})")
_SMALL = "p100"
"""The P100 has less memory than any other Blackhole card, and no link to another chip."""
_FORMS = "Give positions (0,1), PCI addresses (0000:01:00.0) or ASIC ids, or unset it to take free chips."


def parse_grant(text: str) -> list[str]:
    """Return the grant's entries, normalised, without blanks or repeats."""
    entries = [_entry(word) for word in text.replace(",", " ").split()]
    if not entries:
        raise NoDevices("TT_VISIBLE_DEVICES is set but grants no chips", _FORMS)
    return list(dict.fromkeys(entries))


def _entry(word: str) -> str:
    lower = word.lower()
    if _POSITION.fullmatch(lower):
        return str(int(lower))
    if address := pci_address(word):
        return address
    if asic_id := _ASIC_ID.fullmatch(lower):
        return asic_id[1]
    raise NoDevices(f"TT_VISIBLE_DEVICES contains {word[:80]!r}, which does not name a chip", _FORMS)


def resolve(grant: Sequence[str], devices: Sequence[Device]) -> list[Device]:
    """Return the granted devices. Any unknown entry refuses the grant, which must be for another host."""
    known = {
        name: device
        for position, device in enumerate(devices)
        for name in (str(position), device.address, device.asic_id)
    }
    if unknown := [entry for entry in grant if entry not in known]:
        present = ", ".join(f"{position} = {device}" for position, device in enumerate(devices))
        raise NoDevices(
            f"TT_VISIBLE_DEVICES names {', '.join(unknown)}, which this host does not have",
            f"It has {present}.",
        )
    return list(dict.fromkeys(known[entry] for entry in grant))


def choose(mesh: Mesh, devices: Sequence[Device]) -> list[Device]:
    """Choose just enough cards of one kind, on as few boards as can be, or none if there are too few."""
    families: dict[str, dict[str, list[Device]]] = {}
    for device in devices:
        # A card that does not report its type is assumed to be like the others.
        family = device.family or next((other.family for other in devices if other.family), "")
        families.setdefault(family, {}).setdefault(device.board, []).append(device)
    if mesh.chips > 1:
        families.pop(_SMALL, None)
    options = [
        (name, chosen) for name, boards in families.items() if (chosen := _fill(mesh, boards.values()))
    ]

    def cost(name: str, chosen: list[Device]) -> tuple[bool, int, int]:
        boards = [families[name][board] for board in {device.board for device in chosen}]
        return (name == _SMALL) != (mesh.name.lower() == _SMALL), len(boards), sum(map(count, boards))

    return min(options, key=lambda option: cost(*option))[1] if options else []


def _fill(mesh: Mesh, boards: Iterable[list[Device]]) -> list[Device]:
    # One chip comes from a half-used board if there is one, which leaves whole boards for larger meshes.
    ordered = sorted(boards, key=lambda board: (-min(count(board), mesh.chips), count(board)))
    chosen = first_chips(mesh, [device for board in ordered for device in board])
    return chosen if count(chosen) >= mesh.chips else []


def first_chips(mesh: Mesh, devices: Sequence[Device]) -> list[Device]:
    """Return the first devices of the list that together have enough chips for the mesh."""
    return [device for n, device in enumerate(devices[: mesh.chips]) if count(devices[:n]) < mesh.chips]


def count(devices: Sequence[Device]) -> int:
    """Count the chips of these devices."""
    return sum(device.chips for device in devices)


def visible_devices(mesh: Mesh, chosen: Sequence[Device]) -> list[str]:
    """Return TT_VISIBLE_DEVICES' entries: a PCI address for each chip, so a two-chip device appears twice.

    The plugin counts the entries, and silently serves on (1, count) if the count does not match the mesh.
    UMD collapses the repeats. Addresses stay right even if UMD cannot open some earlier device.
    """
    return [device.address for device in chosen for _ in range(device.chips)][: mesh.chips]


def visible_without_cards(mesh: Mesh, grant: Sequence[str] | None) -> list[str]:
    """Return `visible_devices` for a host with no card. N300 and T3K are taken to have two-chip devices."""
    each = 2 if mesh.name in ("N300", "T3K") else 1
    entries = [entry for entry in grant or map(str, range(mesh.chips)) for _ in range(each)]
    if len(entries) < mesh.chips:
        raise _too_few(mesh, f"TT_VISIBLE_DEVICES grants {len(entries)} ({','.join(grant or ())})")
    return entries[: mesh.chips]


def _too_few(mesh: Mesh, but: str) -> NoDevices:
    return NoDevices(
        f"the mesh {mesh.name} needs {mesh.chips} chips of one kind of card that can be linked, but {but}",
        "Grant more chips, or set MESH_DEVICE to a smaller mesh if the model runs on one.",
    )


def candidates(settings: Settings, devices: Sequence[Device]) -> list[Device]:
    """Return the devices to choose from, busy or not, or refuse if they are too few for the mesh."""
    granted = list(devices)
    if settings.grant is not None:
        granted = resolve(parse_grant(settings.grant), devices)
    fitting = [device for device in granted if device.arch == settings.arch]
    where = "this host has" if settings.grant is None else "TT_VISIBLE_DEVICES grants"
    listed = f"{where} {', '.join(map(str, granted))}"
    if not fitting:
        raise NoDevices(
            f"this bundle needs {settings.arch} chips, but {listed}",
            f"Serve it on {settings.arch} cards, or try it with --mock-mesh.",
        )
    if not choose(settings.mesh, fitting):
        raise _too_few(settings.mesh, listed)
    if settings.replicas == 1:
        return fitting
    # The plugin gives each replica its chips by numbers from 0, which UMD reads as the host's positions.
    first = first_chips(settings.mesh, devices)
    if not set(first) <= set(fitting) or not choose(settings.mesh, first):
        raise BadUsage(
            "with --data-parallel-size, the plugin takes the host's first chips whatever it is granted",
            "Grant the first chips, or start one server for each replica.",
        )
    return first


def present(host: Host) -> list[Device]:
    """Return the devices visible to this process, or raise NoDevices with the reason why there are none."""
    if devices := host.devices():
        return devices
    if host.all_devices():
        raise NoDevices(
            "this host has Tenstorrent cards, but /dev/tenstorrent has none of them",
            "Give the container the devices (--device /dev/tenstorrent), or try it with --mock-mesh.",
        )
    if host.has_card():
        raise NoDevices("this host has a Tenstorrent card, but no driver has taken it", DRIVER_HINT)
    raise NoDevices(
        "this host has no Tenstorrent card", "To try a Tenstorrent bundle without one: ./run.sh --mock-mesh"
    )
