"""Who holds which board, and taking boards for one server's life.

A board is held by a flock on the sysfs folder of each of its devices. Every user can take that lock, it
leaves no file behind, and the kernel frees it however the holder dies.
"""

from __future__ import annotations

import fcntl
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.targets.tenstorrent.chips import choose
from ttbundle.runtime.targets.tenstorrent.host import MONITORS, Device, Host
from ttbundle.runtime.targets.tenstorrent.mesh import Mesh

_MONITORS = re.compile(r"tt[-_](smi|top|telemetry)")
"""These keep every chip open, only to read its sensors."""
_POLL_SECONDS = 0.25
_GLANCE_SECONDS = 0.1
_NAME_LENGTH = 15
"""The kernel keeps no more of a program's name."""


def pick(host: Host, mesh: Mesh, candidates: Sequence[Device]) -> list[Device]:
    """The devices that a start would take now."""
    with _flock(host.class_dir, fcntl.LOCK_EX):
        return _pick(host, mesh, candidates)


def busy(host: Host) -> dict[Device, str]:
    """Each device that is not free, with its holders."""
    with _flock(host.class_dir, fcntl.LOCK_EX):
        return _busy(host)


@contextmanager
def hold(
    host: Host, mesh: Mesh, candidates: Sequence[Device], wait: float, waiting: Callable[[str], None]
) -> Iterator[list[Device]]:
    deadline, told = time.monotonic() + wait, ""
    with ExitStack() as locks:
        while True:
            try:
                # One start chooses at a time, or two could each take half of what both need.
                with _flock(host.class_dir, fcntl.LOCK_EX):
                    chosen = _pick(host, mesh, candidates)
                    for device in _on_boards(host.all_devices(), chosen):
                        locks.enter_context(_flock(host.pci_dir(device), fcntl.LOCK_EX))
                break
            except NoDevices as error:
                if time.monotonic() >= deadline:
                    raise
                if error.message != told:
                    waiting(told := error.message)
                time.sleep(_POLL_SECONDS)
        yield chosen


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
    if not any(_lockers(host.pci_dir(device)) for device in candidates):
        hint += f"\nIf one only reads the sensors, put its name or pid in {MONITORS}."
    raise NoDevices(f"too few chips are free for the mesh {mesh.name}:{held}", hint)


def _busy(host: Host) -> dict[Device, str]:
    devices = host.all_devices()
    holders: dict[str, set[int]] = {}
    for device in devices:
        pids = _lockers(host.pci_dir(device)) or {
            pid for pid in host.openers(device) or () if not _is_monitor(host, pid)
        }
        holders.setdefault(device.board, set()).update(pids)
    return {
        device: " and ".join(map(_describe, sorted(holders[device.board])))
        for device in devices
        if holders[device.board]
    }


def _on_boards(devices: Sequence[Device], chosen: Sequence[Device]) -> list[Device]:
    boards = {device.board for device in chosen}
    return [device for device in devices if device.board in boards or device in chosen]


@contextmanager
def _flock(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def _lockers(folder: Path) -> set[int]:
    """As for the driver, 0 stands for a process that cannot be seen from here."""
    with suppress(BlockingIOError), _flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        return set()
    line = rf"FLOCK +ADVISORY +WRITE +(\d+) \w+:\w+:{folder.stat().st_ino} "
    return set(map(int, re.findall(line, Path("/proc/locks").read_text()))) or {0}


def _is_monitor(host: Host, pid: int) -> bool:
    name = _name_of(pid)
    named = {monitor[:_NAME_LENGTH] for monitor in host.monitors}
    return bool(_MONITORS.match(name) or named & {name, str(pid)})


def _name_of(pid: int) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return ""


def _describe(pid: int) -> str:
    """A bundle's folder, or a program's name. Never its arguments, which may hold a secret."""
    import pwd

    process = Path(f"/proc/{pid}")
    try:
        words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
        user = str(process.stat().st_uid)
    except OSError:
        return f"process {pid}" if pid else "a process in another container (pid 0)"
    with suppress(KeyError):
        user = pwd.getpwuid(int(user)).pw_name
    shim = "/.ttbundle/main.py"
    name = next((word.removesuffix(shim) for word in words if word.endswith(shim)), _name_of(pid))
    return f"{name if name.isprintable() else repr(name)} (pid {pid}, user {user})"
