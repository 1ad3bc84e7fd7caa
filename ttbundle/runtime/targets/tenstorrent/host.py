"""The cards and their driver, as sysfs, /proc and /dev show them."""

from __future__ import annotations

import fcntl
import os
import re
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.base.host import host_root, in_container, read_attribute
from ttbundle.runtime.targets.tenstorrent.mesh import BLACKHOLE, WORMHOLE

_VENDOR = "0x1e52"
_ARCHES = {"0x401e": WORMHOLE, "0xb140": BLACKHOLE}
_CARDS = {"0x0014": "n300", "0x0018": "n150", "0x0044": "p300b", "0x0045": "p300a", "0x0046": "p300c"}
"""The card's type by PCI subsystem id, for firmware that does not report the type."""
HUGEPAGES = "/dev/hugepages-1G"
MONITORS = "TTBUNDLE_MONITORS"
_LOCK_CTL, _ACQUIRE, _TEST = 0xFA08, 0, 2
_LOCK_CALL = struct.Struct("<IIB3xB3x")
"""tt-kmd's tenstorrent_lock_ctl: the answer's size, the action, the lock's number, and the answer."""
_OUR_LOCK = 63
"""The driver lock that we take. Each device has 64, and the first 16 are reserved for its Ethernet cores."""
_OWNER_BITS = 0x3FFFFFFF
"""The owner's thread id in the first word of a robust mutex. The kernel clears it when the owner dies."""


class Device(NamedTuple):
    """One PCI device. An N300 is one device with two chips; a P300 is two devices on one board."""

    number: int
    """Its name under /dev/tenstorrent, which can change at a reset."""
    address: str
    arch: str
    card: str
    board: str
    asic_id: str = ""
    firmware: str = ""

    @property
    def chips(self) -> int:
        """How many chips the device has."""
        return 2 if self.card == "n300" else 1

    @property
    def family(self) -> str:
        """The kind of card without its revision: p150a and p150b differ only in their cooling."""
        return self.card.rstrip("abc")

    def __str__(self) -> str:
        return f"{self.address} ({self.card or self.arch})"


class Host(NamedTuple):
    """A host's cards, read from below `root`."""

    root: Path = Path("/")
    monitors: Collection[str] = ()
    """The names or pids in TTBUNDLE_MONITORS: processes that keep chips open without using them."""

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> Host:
        """Return the host as the caller's environment describes it."""
        return cls(host_root(environ), environ.get(MONITORS, "").replace(",", " ").split())

    @property
    def class_dir(self) -> Path:
        """The driver's folder in sysfs."""
        return self.root / "sys/class/tenstorrent"

    def pci_dir(self, device: Device) -> Path:
        """Return a device's PCI folder in sysfs."""
        return self.class_dir / f"tenstorrent!{device.number}/device"

    def node(self, device: Device) -> Path:
        """Return a device's file under /dev."""
        return self.root / f"dev/tenstorrent/{device.number}"

    def all_devices(self) -> list[Device]:
        """List the devices in the order of their PCI addresses. A container sees the whole host's here."""
        found = (_device(folder) for folder in self.class_dir.glob("tenstorrent!*"))
        return sorted(found, key=lambda device: device.address)

    def devices(self) -> list[Device]:
        """List the devices that have a file in /dev. As in UMD, a grant's integers index into this list."""
        return [device for device in self.all_devices() if self.node(device).exists()]

    def has_card(self) -> bool:
        """Whether a Tenstorrent card is on the PCI bus, with or without a driver."""
        return any(read_attribute(file) == _VENDOR for file in self.root.glob("sys/bus/pci/devices/*/vendor"))

    def driver_version(self) -> str:
        """Return the version of the loaded driver, or ""."""
        return read_attribute(self.root / "sys/module/tenstorrent/version")

    def openers(self, device: Device) -> set[int] | None:
        """Return the pids that have a device open (0 if in another container), or None if not reported."""
        path = self.root / f"proc/driver/tenstorrent/{device.number}/pids"
        return set(map(int, read_attribute(path).split())) if path.exists() else None

    @contextmanager
    def lock(self, devices: Iterable[Device]) -> Iterator[None]:
        """Take the driver's lock on each device. Unlike a flock in sysfs, every container sees this lock."""
        with ExitStack() as files:
            for device in devices:
                if self._call_lock(device, _ACQUIRE, files) == 0:
                    hint = "Stop it, or queue for the chips with --wait SECONDS."
                    raise NoDevices(f"{device} is held by a server in another container", hint)
            yield

    def is_locked(self, device: Device) -> bool:
        """Whether any process has the lock that `lock` takes."""
        with ExitStack() as files:
            return bool(self._call_lock(device, _TEST, files))

    def _call_lock(self, device: Device, action: int, files: ExitStack) -> int | None:
        """Make the lock ioctl and return its result, or None if it fails, as ttnn's own open then would."""
        with suppress(OSError):
            descriptor = os.open(self.node(device), os.O_RDWR | os.O_NONBLOCK)
            files.callback(os.close, descriptor)
            answer = fcntl.ioctl(descriptor, _LOCK_CTL, _LOCK_CALL.pack(4, action, _OUR_LOCK, 0))
            return int(_LOCK_CALL.unpack(answer)[-1])
        return None

    def shares_ipc(self) -> bool:
        """Whether this process has the host's /dev/shm, where UMD keeps its locks."""
        return not in_container(self.root, "ipc")

    def is_started(self, device: Device) -> bool:
        """Whether some ttnn is running on a device, judging by the mutex that UMD holds meanwhile."""
        try:
            mutex = (self.root / f"dev/shm/TT_UMD_LOCK.CHIP_IN_USE_{device.number}_PCIe").read_bytes()
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return bool(int.from_bytes(mutex[:4], "little") & _OWNER_BITS)

    def has_iommu(self, device: Device) -> bool:
        """Whether an IOMMU translates for a device, as UMD needs. Passthrough does not count."""
        return read_attribute(self.pci_dir(device) / "iommu_group/type").startswith("DMA")

    def hugepages(self) -> int:
        """Return how many 1 GiB pages there are at the one mount point where UMD looks."""
        mounted = f" {HUGEPAGES} hugetlbfs " in read_attribute(self.root / "proc/mounts")
        count = read_attribute(self.root / "sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages")
        return int(count or 0) if mounted else 0

    def is_fedora_like(self) -> bool:
        """Whether the host runs Fedora or a distribution made from it."""
        return bool(
            re.search(r"^ID(_LIKE)?=.*fedora", read_attribute(self.root / "etc/os-release"), re.MULTILINE)
        )


def _device(folder: Path) -> Device:
    pci = folder / "device"
    address = Path(os.path.realpath(pci)).name
    card = read_attribute(folder / "tt_card_type").removeprefix("unknown")
    card = card or _CARDS.get(read_attribute(pci / "subsystem_device"), "")
    serial = read_attribute(folder / "tt_serial").lower()
    # All 32 chips of a Galaxy report one serial, yet they are handed out one by one.
    shares_a_board = serial.strip("0") and not card.startswith("galaxy")
    return Device(
        number=int(folder.name.partition("!")[2]),
        address=address,
        arch=_ARCHES.get(read_attribute(pci / "device"), "unknown"),
        card=card,
        board=serial if shares_a_board else address,
        asic_id=read_attribute(folder / "tt_asic_id").lower(),
        firmware=read_attribute(folder / "tt_fw_bundle_ver"),
    )
