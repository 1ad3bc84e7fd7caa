"""Real kernels with no card: what ttsim, Tenstorrent's simulator, needs around its library."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.targets.interface import Finding, TargetPlan
from ttbundle.runtime.targets.tenstorrent import mock
from ttbundle.runtime.targets.tenstorrent.cache_key import key_of
from ttbundle.runtime.targets.tenstorrent.host import Device
from ttbundle.runtime.targets.tenstorrent.mesh import BLACKHOLE, Mesh

_NOTE = "SIMULATOR: no card is used. The kernels are real, and one token can take minutes."
_CHANNELS = ((2, 9), (3, 8))
"""ttsim links its two chips as a P300 does, and ends the process if ttnn uses any other channel."""


def check(library: Path) -> Finding:
    """Check that the file is a shared library, as ttnn finds that out only far into a boot."""
    if library.is_file() and os.access(library, os.R_OK):
        with library.open("rb") as file:
            if file.read(4) == b"\x7fELF":
                return Finding("simulator", str(library))
    hint = "Give --simulator a libttsim.so of tenstorrent/ttsim: the one for `bh`, or `bh_x2` for two chips."
    return Finding.failed("simulator", BadUsage(f"{library} is not a shared library that you can read", hint))


def plan(library: Path, mesh: Mesh, chosen: Sequence[Device], ttnn: Path | None, base: Path) -> TargetPlan:
    """Describe the simulated host in a folder below `base`. UMD looks beside the link to the library."""
    folder = base / f"host-{key_of([str(library), str(ttnn), len(chosen)])}"
    links = {folder / "libttsim.so": library}
    if ttnn:
        links[folder / "soc_descriptor.yaml"] = ttnn / "tt_metal/soc_descriptors/blackhole_140_arch.yaml"
    cables = [mock.cable(0, out, 1, back) for out, back in _CHANNELS if len(chosen) == 2]
    return TargetPlan(
        env={"TT_METAL_SIMULATOR": str(folder / "libttsim.so"), "TT_METAL_DISABLE_SFPLOADMACRO": "1"},
        files={folder / "cluster_descriptor.yaml": mock.cluster_descriptor(BLACKHOLE, mesh, chosen, cables)},
        links=links,
        notes=[_NOTE],
    )
