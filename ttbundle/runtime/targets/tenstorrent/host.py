"""The cards and their driver, as sysfs, /proc and /dev show them."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent.mesh import BLACKHOLE, WORMHOLE

_VENDOR = "0x1e52"
_ARCHES = {"0x401e": WORMHOLE, "0xb140": BLACKHOLE}
_CARDS = {"0x0014": "n300", "0x0018": "n150", "0x0044": "p300b", "0x0045": "p300a", "0x0046": "p300c"}
"""By PCI subsystem id, for firmware that does not report its card."""
HUGEPAGES = "/dev/hugepages-1G"
MONITORS = "TTBUNDLE_MONITORS"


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
        return 2 if self.card == "n300" else 1

    @property
    def family(self) -> str:
        """p150a and p150b differ only in their cooling."""
        return self.card.rstrip("abc")

    def __str__(self) -> str:
        return f"{self.address} ({self.card or self.arch})"


class Host(NamedTuple):
    root: Path = Path("/")
    monitors: Collection[str] = ()
    """The operator's own, by name or pid: processes that keep chips open without using them."""

    @classmethod
    def of(cls, launch: Launch) -> Host:
        return cls(launch.host_root, launch.environ.get(MONITORS, "").replace(",", " ").split())

    @property
    def class_dir(self) -> Path:
        return self.root / "sys/class/tenstorrent"

    def pci_dir(self, device: Device) -> Path:
        return self.class_dir / f"tenstorrent!{device.number}/device"

    def node(self, device: Device) -> Path:
        return self.root / f"dev/tenstorrent/{device.number}"

    def all_devices(self) -> list[Device]:
        """In the order of their PCI addresses. A container sees the whole host's here."""
        found = (_device(folder) for folder in self.class_dir.glob("tenstorrent!*"))
        return sorted(found, key=lambda device: device.address)

    def devices(self) -> list[Device]:
        """Those that this process is given. An integer in a grant is a position in this list, as in UMD."""
        return [device for device in self.all_devices() if self.node(device).exists()]

    def has_card(self) -> bool:
        """Whether one is on the bus, with or without a driver."""
        return any(_read(file) == _VENDOR for file in self.root.glob("sys/bus/pci/devices/*/vendor"))

    def driver_version(self) -> str:
        return _read(self.root / "sys/module/tenstorrent/version")

    def openers(self, device: Device) -> set[int] | None:
        """The processes that have it open, with 0 for one in another container. None if not listed."""
        path = self.root / f"proc/driver/tenstorrent/{device.number}/pids"
        return set(map(int, _read(path).split())) if path.exists() else None

    def has_iommu(self, device: Device) -> bool:
        """Passthrough (`identity`) does not count: UMD needs the translation."""
        return _read(self.pci_dir(device) / "iommu_group/type").startswith("DMA")

    def hugepages(self) -> int:
        """How many 1 GiB pages there are at the one mount point where UMD looks."""
        mounted = f" {HUGEPAGES} hugetlbfs " in _read(self.root / "proc/mounts")
        count = _read(self.root / "sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages")
        return int(count or 0) if mounted else 0

    def cpus_near(self, device: Device) -> set[int]:
        if _read(self.pci_dir(device) / "numa_node") in ("", "-1"):
            return set()
        spans = re.findall(r"(\d+)(?:-(\d+))?", _read(self.pci_dir(device) / "local_cpulist"))
        return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}

    def is_fedora_like(self) -> bool:
        return bool(re.search(r"^ID(_LIKE)?=.*fedora", _read(self.root / "etc/os-release"), re.MULTILINE))


def _device(folder: Path) -> Device:
    pci = folder / "device"
    address = Path(os.path.realpath(pci)).name
    card = _read(folder / "tt_card_type").removeprefix("unknown")
    card = card or _CARDS.get(_read(pci / "subsystem_device"), "")
    serial = _read(folder / "tt_serial").lower()
    # All 32 chips of a Galaxy report one serial, yet they are handed out one by one.
    shares_a_board = serial.strip("0") and not card.startswith("galaxy")
    return Device(
        number=int(folder.name.partition("!")[2]),
        address=address,
        arch=_ARCHES.get(_read(pci / "device"), "unknown"),
        card=card,
        board=serial if shares_a_board else address,
        asic_id=_read(folder / "tt_asic_id").lower(),
        firmware=_read(folder / "tt_fw_bundle_ver"),
    )


def _read(path: Path) -> str:
    """Any attribute may be missing, and reading one fails while its chip is being reset."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
