"""A mesh with no card behind it: a mock, with a stand-in for SFPI, or ttsim, Tenstorrent's simulator.

ttnn runs no kernel on a mock, and its device operations there return wrong data without an error.
"""

import json
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from ttbundle.runtime.targets.interface import TargetPlan
from ttbundle.runtime.targets.tenstorrent import sfpi
from ttbundle.runtime.targets.tenstorrent.cache_key import key_of
from ttbundle.runtime.targets.tenstorrent.host import Device
from ttbundle.runtime.targets.tenstorrent.mesh import BLACKHOLE, MOST_CHIPS, Mesh
from ttbundle.runtime.targets.tenstorrent.settings import Settings

MESH_GRAPH = "TT_MESH_GRAPH_DESC_PATH"
_WARNING = (
    "MOCK MESH: no card is used, and WHAT THE DEVICE COMPUTES IS MEANINGLESS. "
    "This run checks the packaging, and not the model's kernels."
)
_SIMULATED_CHANNELS = ((2, 9), (3, 8))
"""ttsim links its two chips as a P300 does, and ends the process if ttnn uses any other channel."""
_LINKS = 2
"""Ethernet links between neighbours."""
Cable = list[dict[str, int]]


def plan(
    settings: Settings, chosen: Sequence[Device], ttnn: Path | None, base: Path, root: Path
) -> TargetPlan:
    """Plan a mock or simulated host, if one is asked for. Its files go in `base`; `root` is ttnn's root."""
    if settings.uses_cards:
        return TargetPlan()
    arch, mesh = settings.arch, settings.mesh
    # Servers with different meshes and grants may share `base`, and each needs its own cabling.
    library = settings.simulator and f"{settings.simulator} {ttnn}"
    host = base / f"host-{key_of([arch, mesh.shape, chosen, library])}"
    cluster = host / "cluster_descriptor.yaml"
    if settings.simulator:
        links = {host / "libttsim.so": settings.simulator}  # UMD looks for the descriptors beside this link.
        if ttnn:
            links[host / "soc_descriptor.yaml"] = ttnn / "tt_metal/soc_descriptors/blackhole_140_arch.yaml"
        cables = [cable(0, out, 1, back) for out, back in _SIMULATED_CHANNELS if len(chosen) == 2]
        return TargetPlan(
            env={"TT_METAL_SIMULATOR": str(host / "libttsim.so"), "TT_METAL_DISABLE_SFPLOADMACRO": "1"},
            files={cluster: cluster_descriptor(arch, mesh, chosen, cables)},
            links=links,
            notes=["SIMULATOR: no card is used. The kernels are real, and one token can take minutes."],
        )
    version = release.version if (release := ttnn and sfpi.wanted(ttnn)) else "0"
    graph, toolchain = host / "mesh.textproto", base / f"stand-in-sfpi-{version}"
    return TargetPlan(
        env={"TT_METAL_MOCK_CLUSTER_DESC_PATH": str(cluster), MESH_GRAPH: str(graph)},
        files={
            cluster: cluster_descriptor(arch, mesh, chosen),
            graph: mesh_graph(arch, mesh),
            toolchain / sfpi.COMPILER: compiler(version),
        },
        links={root / "runtime/sfpi": toolchain},
        notes=[_WARNING],
    )


def devices(arch: str) -> list[Device]:
    """Return the one-chip cards of a full mock host, so that a grant works as it does on a real host."""
    card, product = ("p150a", 0x40) if arch == BLACKHOLE else ("n150", 0x18)
    return [
        Device(n, f"0000:{n + 1:02x}:00.0", arch, card, f"{product << 36 | n + 1:016x}", f"{n + 100:016x}")
        for n in range(MOST_CHIPS)
    ]


def cluster_descriptor(arch: str, mesh: Mesh, chosen: Sequence[Device], cables: Sequence[Cable] = ()) -> str:
    """Describe the cards up to the last chosen one, in YAML. By default, `chosen` are cabled as `mesh`."""
    host = devices(arch)[: max(device.number for device in chosen) + 1]
    harvesting = {"noc_translation": True, "harvest_mask": 64}
    if arch == BLACKHOLE:
        harvesting |= {"harvest_mask": 192, "eth_harvesting_mask": 288, "pcie_harvesting_mask": 2}
    return json.dumps(
        {
            "arch": {device.number: arch for device in host},
            "chips": {},
            "chip_unique_ids": {device.number: int(device.asic_id, 16) for device in host},
            "chip_pci_bdfs": {device.number: device.address for device in host},
            "chips_with_mmio": [{device.number: device.number} for device in host],
            "harvesting": {device.number: harvesting for device in host},
            "boards": [
                [{"board_id": int(each.board, 16)}, {"board_type": each.family}, {"chips": [each.number]}]
                for each in host
            ],
            "ethernet_connections": list(cables or _cables(mesh, chosen)),
        }
    )


def cable(chip: int, channel: int, other_chip: int, other_channel: int) -> Cable:
    """Return one Ethernet link as a cluster descriptor has it."""
    return [{"chip": chip, "chan": channel}, {"chip": other_chip, "chan": other_channel}]


def _cables(mesh: Mesh, chosen: Sequence[Device]) -> Iterator[Cable]:
    chips = sorted(device.number for device in chosen)
    east, west, south, north = (4 + side * _LINKS for side in range(4))
    for place, chip in enumerate(chips):
        row, column = divmod(place, mesh.columns)
        for inside, step, out, back in (
            (column + 1 < mesh.columns, 1, east, west),
            (row + 1 < mesh.rows, mesh.columns, south, north),
        ):
            for link in range(_LINKS if inside else 0):
                yield cable(chip, out + link, chips[place + step], back + link)


def mesh_graph(arch: str, mesh: Mesh) -> str:
    """Describe the mesh to ttnn, which has descriptions only of the shapes that Tenstorrent sells."""
    return f"""\
mesh_descriptors {{
  name: "mock"
  arch: {arch.upper()}
  device_topology {{ dims: [{mesh.rows}, {mesh.columns}] }}
  host_topology {{ dims: [1, 1] }}
  channels {{ count: {_LINKS} policy: RELAXED }}
}}
top_level_instance {{ mesh {{ mesh_descriptor: "mock" mesh_id: 0 }} }}
"""


def compiler(version: str) -> str:
    """Return a script that passes for SFPI's g++, and links every kernel to the same idle loop."""
    elf = "".join(f"\\{byte:o}" for byte in _idle_elf())
    return f"""\
#!/bin/sh
if [ -z "$TT_METAL_MOCK_CLUSTER_DESC_PATH" ]; then
  echo "This is the mock mesh's stand-in for SFPI. It cannot compile for a card." >&2
  exit 1
fi
if [ "$1" = --version ]; then
  echo 'riscv-tt-elf-g++ (tenstorrent/sfpi:{version}) stand-in'
  exit
fi
output= rules=
while [ $# -gt 0 ]; do
  case $1 in -o) output=$2 ;; -MF) rules=$2 ;; esac
  shift
done
[ -z "$rules" ] || echo "$output:" >"$rules"
case $output in
  *.elf) printf '{elf}' >"$output" ;;
  *) : >"$output" ;;
esac
"""


def _idle_elf() -> bytes:
    """Make the smallest RV32 executable that ttnn's loader accepts. It needs text, data and a relocation."""
    text_at, data_at, first_offset = 0x10000, 0xFFB01000, 128
    jump_to_self, nop, r_riscv_jal = 0x6F, 0x13, 17
    names = b"\0.text\0.data\0.rela.text\0.symtab\0.strtab\0"
    symbols = bytes(16) + struct.pack("<IIIBBH", 0, text_at, 0, 3, 0, 1)
    # name, content, then the header's type, flags, address, link, info and entry size
    sections = (
        (b".text", struct.pack("<4I", jump_to_self, nop, nop, nop), 1, 6, text_at, 0, 0, 0),
        (b".data", bytes(16), 1, 3, data_at, 0, 0, 0),
        (b".rela.text", struct.pack("<IIi", text_at, 1 << 8 | r_riscv_jal, 0), 4, 0x40, 0, 4, 1, 12),
        (b".symtab", symbols, 2, 0, 0, 5, 2, 16),
        (b".strtab", names, 3, 0, 0, 0, 0, 0),
    )
    body, table = b"", bytes(40)
    for name, content, kind, flags, address, link, info, entry in sections:
        where = (address, first_offset + len(body), len(content))
        table += struct.pack("<10I", names.index(name), kind, flags, *where, link, info, 4, entry)
        body += content + bytes(-len(content) % 16)
    header = b"\x7fELF\1\1\1".ljust(16, b"\0") + struct.pack(
        "<2H5I6H", 2, 243, 1, text_at, 52, first_offset + len(body), 0, 52, 32, 2, 40, 6, 5
    )
    header += struct.pack("<8I", 1, first_offset, text_at, text_at, 16, 16, 5, 16)
    header += struct.pack("<8I", 1, first_offset + 16, data_at, text_at + 16, 16, 16, 6, 16)
    return header.ljust(first_offset, b"\0") + body + table
