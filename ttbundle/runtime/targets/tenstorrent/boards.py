"""Who has which chips, and locking them for one server's life."""

import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.targets.devices import (
    Unusable,
    describe_holders,
    lock_devices,
    lock_holders,
    program_name,
    require_placement,
)
from ttbundle.runtime.targets.tenstorrent.cabling import Cabling
from ttbundle.runtime.targets.tenstorrent.chips import choose
from ttbundle.runtime.targets.tenstorrent.host import MONITORS, Device, Host
from ttbundle.runtime.targets.tenstorrent.mesh import Mesh

_MONITORS = re.compile(r"tt[-_](smi|top|telemetry)")
"""Monitoring tools. They keep every chip open only to read its sensors, so they do not make a chip busy."""
_OUTSIDE = 0
"""The pid that the driver reports, inside a container, for any process outside the container."""
_GLANCE_SECONDS = 0.1
_NAME_LENGTH = 15
"""The kernel cuts a process's name to this length."""
_SETS_SHOWN = 4


def pick(
    host: Host, mesh: Mesh, candidates: Sequence[Device], cabling: Cabling | None = None
) -> list[Device]:
    """Return the devices that a start would take now."""
    with locked(host.class_dir, folder=True):
        return _pick(host, mesh, candidates, cabling)


def busy(host: Host) -> dict[Device, str]:
    """Return each device that is not free, with its holders."""
    with locked(host.class_dir, folder=True):
        return _busy(host, whole_boards=False)


@contextmanager
def lock(
    host: Host,
    mesh: Mesh,
    candidates: Sequence[Device],
    wait: float,
    waiting: Callable[[str], None],
    cabling: Cabling | None = None,
) -> Iterator[list[Device]]:
    """Choose free devices and lock them. A mesh of several chips takes their whole boards."""

    def take() -> list[Device]:
        chosen = _pick(host, mesh, candidates, cabling)
        in_driver.enter_context(host.lock(chosen))
        return chosen

    def folders_of(chosen: list[Device]) -> list[Path]:
        boards = {device.board for device in chosen if mesh.chips > 1}
        return [host.pci_dir(each) for each in host.all_devices() if each.board in boards or each in chosen]

    with ExitStack() as in_driver, lock_devices(host.class_dir, take, folders_of, wait, waiting) as chosen:
        yield chosen


def confirm(host: Host, chosen: Collection[Device], pids: Collection[int]) -> None:
    """Refuse a server that the driver does not see on exactly the chosen devices."""
    server = set(pids) - {os.getpid()}  # This process has the devices open only to hold the driver's lock.
    openers = {device: host.openers(device) for device in host.all_devices()}
    given = {device.address for device in chosen}
    opened = {device.address for device, by in openers.items() if by and by & server}
    unknown = {device.address for device, by in openers.items() if by is None}
    hint = "Check that the adapter opens no device itself, and that its ttnn honours TT_VISIBLE_DEVICES."
    require_placement(given, opened | (given & unknown), hint)


def _pick(host: Host, mesh: Mesh, candidates: Sequence[Device], cabling: Cabling | None) -> list[Device]:
    # Retry once: any ttnn that is starting briefly opens every device of the host, to read its address.
    for pause in (0, _GLANCE_SECONDS):
        time.sleep(pause)
        taken = _busy(host, whole_boards=mesh.chips > 1)
        free = [device for device in candidates if device not in taken]
        if chosen := (cabling.choose if cabling else choose)(mesh, free):
            return chosen
    if cabling and len(free) == len(candidates):
        alike = [device for device in host.devices() if device.arch == free[0].arch and device not in taken]
        raise _unlinked(host, mesh, free, cabling.fresh_sets(mesh, alike))
    held = "".join(f"\n  {device} is held by {taken[device]}" for device in candidates if device in taken)
    hint = "Stop one of them, or queue for the chips with --wait SECONDS."
    if not any(lock_holders(host.pci_dir(device)) for device in candidates):
        hint += f"\nIf one only reads the sensors, put its name or pid in {MONITORS}."
        if not host.shares_ipc():
            hint += " With --ipc host, a container recognises such a monitor by itself."
    which = "linked chips" if choose(mesh, free) else "chips"
    raise NoDevices(f"too few {which} are free for the mesh {mesh.name}:{held}", hint)


def _unlinked(host: Host, mesh: Mesh, devices: Sequence[Device], sets: Sequence[list[Device]]) -> Unusable:
    positions = {device: str(position) for position, device in enumerate(host.devices())}
    grants = [",".join(positions[device] for device in each) for each in sets[:_SETS_SHOWN]]
    return Unusable(
        f"{', '.join(map(str, devices))} are not linked as the mesh {mesh.name} needs",
        f"These sets are linked and free: TT_VISIBLE_DEVICES={' or '.join(grants)}."
        if grants
        else "No other free chips are either. Check the cables, or set MESH_DEVICE to a smaller mesh.",
    )


def _busy(host: Host, *, whole_boards: bool) -> dict[Device, str]:
    users = {device: _users(host, device) for device in host.all_devices()}
    if whole_boards:
        users = {
            device: {pid for other in users if other.board == device.board for pid in users[other]}
            for device in users
        }
    return {device: describe_holders(pids) for device, pids in users.items() if pids}


def _users(host: Host, device: Device) -> set[int]:
    if holders := lock_holders(host.pci_dir(device)):
        return holders
    openers = host.openers(device) or set()
    if _OUTSIDE in openers:
        if host.is_locked(device):
            return {_OUTSIDE}
        # A process outside the container has no visible name. Assume a monitor if no chip has been started.
        if host.shares_ipc() and not host.is_started(device):
            openers.remove(_OUTSIDE)
    return {pid for pid in openers if not _is_monitor(host, pid)}


def _is_monitor(host: Host, pid: int) -> bool:
    name = program_name(pid)
    named = {monitor[:_NAME_LENGTH] for monitor in host.monitors}
    return bool(_MONITORS.match(name) or named & {name, str(pid)})
