"""A host with Tenstorrent cards, laid out as tt-kmd lays out sysfs, /proc and /dev."""

from ttbundle.runtime.targets.tenstorrent.host import Host
from ttbundle.runtime.targets.tenstorrent.sfpi import COMPILER


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


class Cards:
    """`Cards(root, "p300c", "p300c")`: four devices at 0000:01:00.0 to 0000:04:00.0, on two boards.

    Their numbers under /dev run against their PCI order, as they may after a reset.
    """

    def __init__(self, root, *boards, driver="2.9.0", firmware="19.11.0.0", iommu="DMA-FQ"):
        self.root = root
        self.host = Host(root)
        devices = [(n, card) for n, card in enumerate(boards) for _ in range(2 if "p300" in card else 1)]
        self.count = len(devices)
        put(root / "sys/module/tenstorrent/version", f"{driver}\n")
        (root / "sys/class/tenstorrent").mkdir(parents=True)
        for position, (board, card) in enumerate(devices):
            pci, number = self.pci(position), self.number(position)
            folder = pci / f"tenstorrent/tenstorrent!{number}"
            put(pci / "vendor", "0x1e52\n")
            put(pci / "device", "0x401e\n" if card.startswith("n") else "0xb140\n")
            put(pci / "numa_node", "-1\n")
            put(pci / "iommu_group/type", f"{iommu}\n")
            put(folder / "tt_card_type", f"{card}\n")
            put(folder / "tt_serial", f"{0x46131924020 + board:016X}\n")
            put(folder / "tt_asic_id", f"{self.asic_id(position)}\n")
            put(folder / "tt_fw_bundle_ver", f"{firmware}\n")
            (folder / "device").symlink_to(f"../../../{pci.name}")
            (root / "sys/class/tenstorrent" / folder.name).symlink_to(folder)
            put(root / f"dev/tenstorrent/{number}", "")
            self.opened_by(position)

    def number(self, position):
        return self.count - 1 - position

    def address(self, position):
        return f"0000:{position + 1:02x}:00.0"

    def addresses(self, *positions):
        return ",".join(map(self.address, positions))

    def asic_id(self, position):
        return f"{0xFCF9BCF9E3C8B890 + position:016X}"

    def pci(self, position):
        return self.root / "sys/bus/pci/devices" / self.address(position)

    def attribute(self, position, name):
        return self.root / f"sys/class/tenstorrent/tenstorrent!{self.number(position)}" / name

    def pids_file(self, position):
        return self.root / f"proc/driver/tenstorrent/{self.number(position)}/pids"

    def opened_by(self, position, *pids):
        put(self.pids_file(position), "".join(f"{pid}\n" for pid in pids))

    def started(self, position, owner):
        """Write UMD's mutex for a chip that a thread is running on. The owner 0 is nobody."""
        mutex = put(self.root / f"dev/shm/TT_UMD_LOCK.CHIP_IN_USE_{self.number(position)}_PCIe", "")
        mutex.write_bytes(owner.to_bytes(4, "little") + bytes(52))

    def with_hugepages(self, count):
        put(self.root / "proc/mounts", "hugetlbfs /dev/hugepages-1G hugetlbfs rw,pagesize=1024M 0 0\n")
        put(self.root / "sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages", f"{count}\n")

    def with_sfpi(self, version):
        script = f"#!/bin/sh\necho 'riscv-tt-elf-g++ (tenstorrent/sfpi:{version}[1050]) 15.1.0'\n"
        put(self.root / "opt/tenstorrent/sfpi" / COMPILER, script).chmod(0o755)
        return self
