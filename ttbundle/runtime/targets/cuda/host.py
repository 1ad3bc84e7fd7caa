"""The GPUs and their driver, as /proc, sysfs and nvidia-smi show them.

nvidia-smi is the driver's own front end to NVML. Unlike nvidia-ml-py, it is there before any install.
"""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.base.host import host_root, in_container, read_attribute
from ttbundle.runtime.base.programs import ProgramFailed, run
from ttbundle.runtime.targets.devices import pci_address

LIBCUDA = "libcuda.so.1"
_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_PROGRAMS = "/usr/bin:/usr/local/nvidia/bin:/run/current-system/sw/bin"
_LIBRARIES = "/usr/lib/x86_64-linux-gnu:/usr/lib64:/usr/lib:/usr/local/nvidia/lib64:/run/opengl-driver/lib"
_DRIVER_LIBRARY = re.compile(r"lib(cuda|nvidia-(ml|ptxjitcompiler|nvvm\d*|gpucomp))\.so\.[\d.]+")
_FIELDS = "uuid,pci.bus_id,compute_cap,mig.mode.current,display_active,memory.used,memory.total,name"
_SECONDS = 60
_INSTALL_HINT = "Install NVIDIA's driver. In a container, start it with --gpus all."


class Gpu(NamedTuple):
    """One GPU. A number that the driver does not report is 0."""

    uuid: str
    address: str
    name: str
    capability: int
    """The compute capability times ten: 86 for 8.6, as in sm_86."""
    mig: bool
    has_screen: bool
    used_bytes: int
    total_bytes: int

    def __str__(self) -> str:
        return f"{self.address} ({self.name})"


class Host:
    """A host's GPUs, as the caller's environment describes it."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.root, self.environ = host_root(environ), environ
        self.driver_dir = self.root / "sys/bus/pci/drivers/nvidia"

    def pci_dir(self, gpu: Gpu) -> Path:
        """Return a GPU's folder in sysfs."""
        return self.root / "sys/bus/pci/devices" / gpu.address

    def has_card(self) -> bool:
        """Tell whether a GPU is on the bus, with or without a driver."""
        return any(
            read_attribute(folder / "vendor") == _VENDOR
            and read_attribute(folder / "class").startswith(_DISPLAY_CLASS)
            for folder in self.root.glob("sys/bus/pci/devices/*")
        )

    def driver_version(self) -> str:
        """Return the version of the loaded driver, or raise the reason why there is none."""
        text = read_attribute(self.root / "proc/driver/nvidia/version")
        if found := re.match(r"NVRM version:.*? (\d+\.[\d.]+)", text):
            return found[1]
        if self.has_card():
            raise NoDevices("this host has an NVIDIA GPU, but NVIDIA's driver is not loaded", _INSTALL_HINT)
        raise NoDevices("this host has no NVIDIA GPU", "Use a host that has one, or another target.")

    def libraries(self) -> list[Path]:
        """Return the loaded driver's libraries. A toolkit's stub, or another driver's, does not count."""
        version = self.driver_version()
        for folder in self._search_path("LD_LIBRARY_PATH", _LIBRARIES):
            libcuda = folder / LIBCUDA
            if libcuda.exists() and libcuda.resolve().name in (LIBCUDA, f"libcuda.so.{version}"):
                return sorted(path for path in folder.iterdir() if _DRIVER_LIBRARY.fullmatch(path.name))
        raise NoDevices(
            f"the driver {version} is loaded, but its {LIBCUDA} is not in the usual folders",
            "After an update of the driver, reboot. In a container, start it with --gpus all. "
            "Otherwise install the driver's compute libraries, or name their folder in LD_LIBRARY_PATH.",
        )

    def gpus(self) -> list[Gpu]:
        """List the GPUs visible to this process, in nvidia-smi's order, which is PCI bus order."""
        rows = (line.split(", ", _FIELDS.count(",")) for line in self._query(f"--query-gpu={_FIELDS}"))
        return [_gpu(*row) for row in rows if len(row) == _FIELDS.count(",") + 1]

    def processes(self) -> dict[str, set[int]]:
        """Return the pids that compute on each GPU, by UUID. A container sees none, or the host's pids."""
        found: dict[str, set[int]] = {}
        for line in self._query("--query-compute-apps=gpu_uuid,pid"):
            uuid, _, pid = line.partition(", ")
            found.setdefault(uuid, set()).add(_number(pid))
        return found

    def in_container(self) -> bool:
        """Tell whether this may be a pid namespace, where pids differ from those that the driver reports."""
        return in_container(self.root, "pid") is not False

    def _search_path(self, variable: str, usual: str) -> list[Path]:
        entries = f"{self.environ.get(variable, '')}:{usual}".split(":")
        return [self.root / entry.lstrip("/") for entry in entries if entry.startswith("/")]

    def _query(self, query: str) -> list[str]:
        folders = ":".join(map(str, self._search_path("PATH", _PROGRAMS)))
        if not (program := shutil.which("nvidia-smi", path=folders)):
            raise NoDevices(
                "NVIDIA's driver is loaded, but there is no nvidia-smi on the PATH", _INSTALL_HINT
            )
        env = {"LD_LIBRARY_PATH": str(self.libraries()[0].parent)}
        try:
            answer = run([program, query, "--format=csv,noheader,nounits"], env=env, timeout=_SECONDS)
        except ProgramFailed as failure:
            hint = "Make `nvidia-smi` work first. A reboot fixes a driver update and most lost GPUs."
            raise NoDevices(failure.message, hint) from None
        return [line for line in answer.stdout.splitlines() if line.startswith("GPU-")]


def _gpu(
    uuid: str, bus_id: str, capability: str, mig: str, screen: str, used: str, total: str, name: str
) -> Gpu:
    return Gpu(
        uuid=uuid,
        address=pci_address(bus_id) or bus_id,
        name=name,
        capability=_number(capability.replace(".", "")),
        mig=mig == "Enabled",
        has_screen=screen == "Enabled",
        used_bytes=_number(used) << 20,
        total_bytes=_number(total) << 20,
    )


def _number(text: str) -> int:
    """Parse a number from nvidia-smi, or return 0 for a placeholder such as [N/A]."""
    return int(text) if text.isdecimal() else 0
