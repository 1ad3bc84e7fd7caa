"""What shows how far a boot on Tenstorrent chips is: the plugin's log, and the growth of the two caches."""

from __future__ import annotations

from collections.abc import Iterable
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
    tensors = Gauge("Converting tensors", partial(_tensors, caches.tensors.tensors), BYTES)
    kernels = Gauge("Compiling kernels", partial(_kernels, caches.kernels.kernels))
    return Evidence(_SIGNS, (tensors, kernels))


def _tensors(folder: Path) -> Iterable[tuple[float, int]]:
    return ((file.st_mtime, file.st_size) for file in files_in(folder).values())


def _kernels(folder: Path) -> Iterable[tuple[float, int]]:
    """List each kernel, which has a folder NAME/HASH with a binary for each processor that it runs on."""
    binaries = folder.glob("tt-metal-cache*/kernels/*/*/*/*.elf")
    # A name with more dots is that of a temporary file, or of a copy.
    return {path.parents[1]: (path.stat().st_mtime, 1) for path in binaries if "." not in path.stem}.values()
