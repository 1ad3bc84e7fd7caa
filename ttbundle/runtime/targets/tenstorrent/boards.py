"""Who has which board, and locking whole boards for one server's life."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.targets.devices import describe_holders, lock_devices, lock_holders, program_name
from ttbundle.runtime.targets.tenstorrent.chips import choose
from ttbundle.runtime.targets.tenstorrent.host import MONITORS, Device, Host
from ttbundle.runtime.targets.tenstorrent.mesh import Mesh

_MONITORS = re.compile(r"tt[-_](smi|top|telemetry)")
"""These keep every chip open, only to read its sensors."""
_GLANCE_SECONDS = 0.1
_NAME_LENGTH = 15
"""The kernel keeps no more of a program's name."""


def pick(host: Host, mesh: Mesh, candidates: Sequence[Device]) -> list[Device]:
    """Return the devices that a start would take now."""
    with locked(host.class_dir, folder=True):
        return _pick(host, mesh, candidates)


def busy(host: Host) -> dict[Device, str]:
    """Return each device that is not free, with its holders."""
    with locked(host.class_dir, folder=True):
        return _busy(host)


def lock(
    host: Host, mesh: Mesh, candidates: Sequence[Device], wait: float, waiting: Callable[[str], None]
) -> AbstractContextManager[list[Device]]:
    """Choose free devices for the mesh, and lock every device on their boards."""

    def folders_of(chosen: list[Device]) -> list[Path]:
        boards = {device.board for device in chosen}
        return [host.pci_dir(each) for each in host.all_devices() if each.board in boards or each in chosen]

    return lock_devices(host.class_dir, lambda: _pick(host, mesh, candidates), folders_of, wait, waiting)


def confirm(host: Host, chosen: Collection[Device], pids: Collection[int]) -> None:
    """Refuse a server that the driver does not see on exactly the chosen devices."""
    openers = {device: host.openers(device) for device in host.all_devices()}
    given = {device.address for device in chosen}
    opened = {device.address for device, by in openers.items() if by and not by.isdisjoint(pids)}
    unknown = {device.address for device, by in openers.items() if by is None}
    if opened != given - unknown:
        raise NoDevices(
            f"the server was given {', '.join(sorted(given))}, "
            f"but holds {', '.join(sorted(opened)) or 'no chip'}; it has been stopped",
            "Check that the adapter opens no device itself, and that its ttnn honours TT_VISIBLE_DEVICES.",
        )


def _pick(host: Host, mesh: Mesh, candidates: Sequence[Device]) -> list[Device]:
    # While any ttnn starts, it opens every device of the host for an instant, to read its address.
    for pause in (0, _GLANCE_SECONDS):
        time.sleep(pause)
        taken = _busy(host)
        if chosen := choose(mesh, [device for device in candidates if device not in taken]):
            return chosen
    held = "".join(f"\n  {device} is held by {taken[device]}" for device in candidates if device in taken)
    hint = "Stop one of them, or queue for the chips with --wait SECONDS."
    if not any(lock_holders(host.pci_dir(device)) for device in candidates):
        hint += f"\nIf one only reads the sensors, put its name or pid in {MONITORS}."
    raise NoDevices(f"too few chips are free for the mesh {mesh.name}:{held}", hint)


def _busy(host: Host) -> dict[Device, str]:
    devices = host.all_devices()
    holders: dict[str, set[int]] = {}
    for device in devices:
        pids = lock_holders(host.pci_dir(device)) or {
            pid for pid in host.openers(device) or () if not _is_monitor(host, pid)
        }
        holders.setdefault(device.board, set()).update(pids)
    return {device: describe_holders(holders[device.board]) for device in devices if holders[device.board]}


def _is_monitor(host: Host, pid: int) -> bool:
    name = program_name(pid)
    named = {monitor[:_NAME_LENGTH] for monitor in host.monitors}
    return bool(_MONITORS.match(name) or named & {name, str(pid)})
