"""What a bundle's wheels ask of the driver and the GPUs."""

import mmap
import struct
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.lockfile import Lock

_OLDEST_DRIVERS = {12: 525, 13: 580}
"""The oldest driver for each major version of CUDA, from NVIDIA's table. vLLM has dropped CUDA 11."""
_LIBRARIES = {"torch": "torch/lib/libtorch_cuda.so", "vllm": "vllm/_C*.so"}
_FATBIN = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_ENTRY_HEADER = struct.Struct("<H2xIQ12xI")
_PTX, _MACHINE_CODE = 1, 2


class Capabilities(NamedTuple):
    """The compute capabilities that a wheel's kernels were compiled for."""

    machine: tuple[int, ...]
    ptx: tuple[int, ...] = ()

    def runs_on(self, capability: int) -> bool:
        """Tell whether this code runs on a GPU of this compute capability.

        Machine code also runs on later GPUs of its major version, and PTX on any later GPU.
        """
        of_its_major = (each for each in self.machine if each // 10 == capability // 10)
        return any(each <= capability for each in (*of_its_major, *self.ptx))

    def __str__(self) -> str:
        return ", ".join(f"{each / 10}" for each in self.machine) + (" and later" if self.ptx else "")


class Needs(NamedTuple):
    """The CUDA that a set of wheels was built with, and the code that they contain."""

    cuda: int
    """CUDA's major version, or 0 if bundle.lock does not show it."""
    code: Mapping[str, Capabilities | None]
    """By package and version. None stands for a wheel that must be installed before it can be read."""

    @property
    def oldest_driver(self) -> int:
        """Return the oldest driver that runs this CUDA. An unlisted CUDA counts as the nearest listed one."""
        return max(driver for major, driver in _OLDEST_DRIVERS.items() if major <= max(self.cuda, 12))


STOCK = Needs(
    13,
    {
        "torch 2.13.0": Capabilities((75, 80, 86, 90, 100, 120)),
        "vllm 0.32.0": Capabilities((75, 80, 86, 89, 90, 100, 120)),
    },
)
"""`read_code`'s results for the default wheels, so that a GPU can be refused before they are downloaded."""


def needs_of(bundle: Bundle) -> Needs:
    """Return what a bundle's pinned wheels need of the driver and the GPUs."""
    code: dict[str, Capabilities | None] = {}
    for name in _LIBRARIES:
        if package := bundle.lock.find(name):
            wheel = f"{name} {package.version}"
            known = STOCK.code.get(wheel) if package.origin == "index" else None
            code[wheel] = known or (read_code(bundle, name) if bundle.installed else None)
    return Needs(cuda_of(bundle.lock), code)


def cuda_of(lock: Lock) -> int:
    """Return the major version of the CUDA runtime that bundle.lock pins, or 0 if it pins none."""
    runtimes = (each.version for each in lock.packages if each.name.startswith("nvidia-cuda-runtime"))
    return max((int(version.partition(".")[0]) for version in runtimes), default=0)


def read_code(bundle: Bundle, name: str) -> Capabilities | None:
    """Return the capabilities that most of an installed package's kernels have. The rest are GPU-specific."""
    files = bundle.site_packages.glob(_LIBRARIES[name])
    counts = Counter(code for file in files if file.stat().st_size for code in _fatbins(file))
    return max(counts, key=counts.__getitem__, default=None)


def _fatbins(library: Path) -> Iterator[Capabilities]:
    """Yield the capabilities of each fatbin in a library. nvcc embeds one fatbin for each source file."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        end = 0
        while (start := data.find(_FATBIN, end)) >= 0:
            at = start + len(_FATBIN) + 8
            end = at + int.from_bytes(data[at - 8 : at], "little")
            if end > len(data):  # These bytes only looked like a header.
                end = at
            found: dict[int, set[int]] = {_PTX: set(), _MACHINE_CODE: set()}
            while at + _ENTRY_HEADER.size <= end:
                kind, header, payload, capability = _ENTRY_HEADER.unpack_from(data, at)
                found.setdefault(kind, set()).add(capability)
                at += max(header, _ENTRY_HEADER.size) + payload
            if found[_MACHINE_CODE] or found[_PTX]:
                yield Capabilities(tuple(sorted(found[_MACHINE_CODE])), tuple(sorted(found[_PTX])))
