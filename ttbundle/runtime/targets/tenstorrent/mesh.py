"""The values of MESH_DEVICE. A name is a shape and an architecture: P150x2 also runs on a P300."""

import re
from typing import NamedTuple

from ttbundle.runtime.base.errors import BadUsage

WORMHOLE = "wormhole_b0"
BLACKHOLE = "blackhole"
ARCHES = (BLACKHOLE, WORMHOLE)
MOST_CHIPS = 32


class Mesh(NamedTuple):
    """A grid of linked chips."""

    name: str
    """As the plugin spells it; its lookup is case-sensitive."""
    arch: str | None
    rows: int
    columns: int

    @property
    def chips(self) -> int:
        """How many chips the mesh has."""
        return self.rows * self.columns

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows and columns."""
        return self.rows, self.columns


MESHES = (
    Mesh("N150", WORMHOLE, 1, 1),
    Mesh("N300", WORMHOLE, 1, 2),
    Mesh("N150x4", WORMHOLE, 1, 4),
    Mesh("T3K", WORMHOLE, 1, 8),
    Mesh("TG", WORMHOLE, 8, 4),
    Mesh("P100", BLACKHOLE, 1, 1),
    Mesh("P150", BLACKHOLE, 1, 1),
    Mesh("P150x2", BLACKHOLE, 1, 2),
    Mesh("P300", BLACKHOLE, 1, 2),
    Mesh("P150x4", BLACKHOLE, 1, 4),
    Mesh("P300x2", BLACKHOLE, 1, 4),
    Mesh("P150x8", BLACKHOLE, 1, 8),
    Mesh("BH-Galaxy", BLACKHOLE, 8, 4),
)


def parse_mesh(text: str) -> Mesh:
    """Read a mesh's name in any case, or a shape such as `(2, 4)` or `2x4`."""
    word = text.strip().lower()
    for mesh in MESHES:
        if mesh.name.lower() == word:
            return mesh
    if shape := re.fullmatch(r"[(\[]?\s*([1-9][0-9]?)\s*[,x]\s*([1-9][0-9]?)\s*[)\]]?", word):
        rows, columns = map(int, shape.groups())
        if rows * columns <= MOST_CHIPS:
            return Mesh(f"({rows}, {columns})", None, rows, columns)
    names = ", ".join(mesh.name for mesh in MESHES)
    raise BadUsage(
        f"{text!r} is not a mesh", f'Use one of {names}, or a shape of up to {MOST_CHIPS} chips: "(2, 4)".'
    )
