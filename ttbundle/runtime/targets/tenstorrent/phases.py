"""What shows how far a boot on Tenstorrent chips is: the plugin's log, and the growth of the two caches."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from ttbundle.runtime.base.progress import BYTES
from ttbundle.runtime.engine.phases import LOADING_MODEL, Evidence, Gauge
from ttbundle.runtime.targets.tenstorrent.caches import Pair, files_in

_SIGNS = {
    r"Opening user mode device driver|Attempting to open mesh device": "Opening the mesh",
    r"multidevice with \d+ devices and grid .* is created": LOADING_MODEL,
}


def evidence_of(caches: Pair) -> Evidence:
    """Return the evidence of a boot with these caches. Neither's final size is known beforehand."""
    tensors = Gauge("Converting tensors", partial(_bytes_written, caches.tensors.tensors), BYTES)
    kernels = Gauge("Compiling kernels", partial(_kernels_linked, caches.kernels.kernels))
    return Evidence(_SIGNS, (tensors, kernels))


def _bytes_written(folder: Path, since: float) -> int:
    return sum(file.st_size for file in files_in(folder).values() if file.st_mtime >= since)


def _kernels_linked(folder: Path, since: float) -> int:
    """Count the folders, kernels/NAME/HASH, with a new binary, which is not under a temporary name."""
    binaries = folder.glob("tt-metal-cache*/kernels/*/*/*/*.elf")
    new = (path for path in binaries if len(path.suffixes) == 1 and path.stat().st_mtime >= since)
    return len({path.parents[1] for path in new})
