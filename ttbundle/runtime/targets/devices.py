"""Helpers for every target with devices: reading the host, locking devices, and naming who holds them.

A device is locked by a flock on a folder that the kernel provides, such as the device's own in sysfs. Every
user can take that lock, it leaves no file behind, and the kernel frees it however the holder dies.
"""

import os
import pwd
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.base.host import read_attribute
from ttbundle.runtime.base.locks import is_locked, locked, mark_on
from ttbundle.runtime.base.processes import command_line
from ttbundle.runtime.bundle import launched_from
from ttbundle.runtime.engine.arguments import within

T = TypeVar("T")
_POLL_SECONDS = 0.25
LOCKED_HERE: list[Path] = []
"""The sysfs folders of the devices that this process has locked.

The outer launcher marks them with its pid, so that no other server takes the devices during a restart.
"""


class Unusable(NoDevices):
    """The devices are free but unsuitable, so waiting would not help."""


def parse_cpu_list(text: str) -> frozenset[int]:
    """Read a list of cores such as 0-7,16, or raise ValueError."""
    cores: set[int] = set()
    for part in text.split(","):
        ends = [within(0, 8191)(end) for end in part.split("-", 1)]
        if ends[0] > ends[-1]:
            raise ValueError(part)
        cores.update(range(ends[0], ends[-1] + 1))
    return frozenset(cores)


def pci_address(text: str) -> str | None:
    """Normalise a PCI address to sysfs's form, or return None. The domain may be padded or left out."""
    found = re.fullmatch(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", text.lower())
    return f"{int(found[1] or '0', 16):04x}:{found[2]}" if found else None


def require_placement(given: Set[str], used: Set[str], hint: str) -> None:
    """Refuse a server that the driver does not see on exactly the devices that it was given."""
    if used != given:
        raise NoDevices(
            f"the server was given {', '.join(sorted(given))}, "
            f"but runs on {', '.join(sorted(used)) or 'none of them'}; it has been stopped",
            hint,
        )


def cpus_near(pci_dirs: Iterable[Path]) -> set[int]:
    """Return the cores on the NUMA nodes of these PCI devices, or none if any device's node is unknown."""
    cores: set[int] = set()
    for folder in pci_dirs:
        near = read_attribute(folder / "local_cpulist")
        if not near or read_attribute(folder / "numa_node") in ("", "-1"):
            return set()
        cores |= parse_cpu_list(near)
    return cores


@contextmanager
def lock_devices(
    queue: Path,
    pick: Callable[[], T],
    folders_of: Callable[[T], Iterable[Path]],
    wait: float,
    waiting: Callable[[str], None],
) -> Iterator[T]:
    """Lock the folders of the devices that `pick` chooses. Retry for `wait` seconds if too few are free.

    A lock on the folder `queue` serialises the choice, or two starts could each take half of what both need.
    Any other caller of `lock_holders` must hold the `queue` lock too.
    """
    deadline, told = time.monotonic() + wait, ""
    with ExitStack() as locks:
        while True:
            try:
                with locked(queue, folder=True):
                    chosen = pick()
                    LOCKED_HERE[:] = folders_of(chosen)
                    for folder in LOCKED_HERE:
                        locks.enter_context(locked(folder, folder=True))
                break
            except NoDevices as error:
                if isinstance(error, Unusable) or time.monotonic() >= deadline:
                    raise
                if error.message != told:
                    waiting(told := error.message)
                time.sleep(_POLL_SECONDS)
        yield chosen


def lock_holders(folder: Path) -> set[int]:
    """Return the pids that have locked or marked a device. 0 means a process in another pid namespace."""
    if not is_locked(folder):
        outer = mark_on(folder)
        return set() if outer is None or outer == os.getppid() else {outer}
    line = rf"FLOCK +ADVISORY +WRITE +(\d+) \w+:\w+:{folder.stat().st_ino} "
    return set(map(int, re.findall(line, Path("/proc/locks").read_text()))) or {0}


def program_name(pid: int) -> str:
    """Return a process's name, which the kernel cuts to 15 characters."""
    return read_attribute(Path(f"/proc/{pid}/comm"))


def describe_holders(pids: Collection[int]) -> str:
    """Name each process by its bundle or its program. Its arguments may have a secret, and are left out."""
    return " and ".join(map(_describe, sorted(pids)))


def _describe(pid: int) -> str:
    try:
        folder, user = launched_from(command_line(pid)), str(Path(f"/proc/{pid}").stat().st_uid)
    except OSError:
        return f"process {pid}" if pid else "a process in another container (pid 0)"
    with suppress(KeyError):
        user = pwd.getpwuid(int(user)).pw_name
    name = folder or program_name(pid)
    return f"{name if name.isprintable() else repr(name)} (pid {pid}, user {user})"
