"""What a mesh needs from systemd, a container runtime, and Kubernetes with tenstorrent/tt-dra-driver."""

from typing import NamedTuple

from ttbundle.runtime.targets.interface import DeployRequirements
from ttbundle.runtime.targets.tenstorrent.host import HUGEPAGES
from ttbundle.runtime.targets.tenstorrent.mesh import BLACKHOLE, MESHES, WORMHOLE, Mesh
from ttbundle.runtime.targets.tenstorrent.settings import Settings

_CLASS = "tenstorrent.com"
_REQUEST = "chips"


class _Card(NamedTuple):
    name: str
    """The DRA driver's `boardName`. Selecting by `chipArch` alone would also match a Galaxy's chips."""
    arch: str
    chips: int
    devices: int
    """How many devices, the unit that the DRA driver hands out, are on one board."""
    meshes: tuple[str, ...]

    def boards_for(self, mesh: Mesh) -> int:
        return -(-mesh.chips // self.chips)


_CARDS = (
    _Card("n300", WORMHOLE, 2, 1, ("N300", "T3K")),
    _Card("n150", WORMHOLE, 1, 1, ("N150", "N150x4")),
    _Card("galaxy-wormhole", WORMHOLE, 1, 1, ("TG",)),
    _Card("p100", BLACKHOLE, 1, 1, ("P100",)),
    # The P300 is preferred to the P150, as its two chips are linked with no cable.
    _Card("p300", BLACKHOLE, 2, 2, ("P300", "P150x2", "P150x4", "P300x2")),
    _Card("p150", BLACKHOLE, 1, 1, ("P150", "P150x2", "P150x4", "P150x8")),
    _Card("p300", BLACKHOLE, 1, 1, ("P150",)),  # One of its two chips.
    _Card("galaxy-blackhole", BLACKHOLE, 1, 1, ("BH-Galaxy",)),
)


def requirements(settings: Settings) -> DeployRequirements | None:
    """Return what a mesh needs on any host. A mock or a simulator needs nothing."""
    if not settings.uses_cards:
        return None
    mesh, cards = settings.mesh, _cards(settings.mesh, settings.arch)
    return DeployRequirements(
        modules=("tenstorrent",),
        device_classes=("tenstorrent",),
        run_options=("--device /dev/tenstorrent", f"-v {HUGEPAGES}:{HUGEPAGES}"),
        # UMD keeps its locks on the chips in /dev/shm.
        host_ipc=True,
        # UMD takes one hugepage for each chip of the devices that it opens.
        hugepages=max(card.boards_for(mesh) * card.chips for card in cards),
        after=("tenstorrent-hugepages.service", r"dev-hugepages\x2d1G.mount"),
        claim=_claim(mesh, cards),
    )


def _cards(mesh: Mesh, arch: str) -> list[_Card]:
    """Return the cards that can form a mesh. A shape like (1, 2) uses the smallest named meshes it fits."""
    names = {mesh.name}
    if mesh.arch is None:
        roomy = [each for each in MESHES if each.arch == arch and each.chips >= mesh.chips]
        names = {each.name for each in roomy if each.chips == min(other.chips for other in roomy)}
    return [card for card in _CARDS if names.intersection(card.meshes)]


def _claim(mesh: Mesh, cards: list[_Card]) -> dict[str, object]:
    """Return a ResourceClaim's `devices`. Like the launcher, a mesh of several chips takes whole boards."""
    wanted = {
        card: {
            "deviceClassName": _CLASS,
            "count": card.boards_for(mesh) * card.devices,
            "selectors": [
                {"cel": {"expression": f'device.attributes["{_CLASS}"].boardName == "{card.name}"'}}
            ],
        }
        for card in cards
    }
    request: dict[str, object]
    if len(cards) == 1:
        request = {"exactly": wanted[cards[0]]}
    else:
        request = {"firstAvailable": [{"name": card.name, **wanted[card]} for card in cards]}
    on_one_board = [
        {
            "requests": [f"{_REQUEST}/{card.name}" if len(cards) > 1 else _REQUEST],
            "matchAttribute": f"{_CLASS}/trayID",
        }
        for card in cards
        if card.devices > 1 and card.boards_for(mesh) == 1
    ]
    return {
        "requests": [{"name": _REQUEST, **request}],
        **({"constraints": on_one_board} if on_one_board else {}),
    }
