"""Which chips are linked. sysfs does not show cables, so ttnn is asked, and its answer is cached."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import make_private
from ttbundle.runtime.base.processes import boot_id
from ttbundle.runtime.base.records import read_memo, write_record
from ttbundle.runtime.base.tables import Table
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent import chips, mock, sfpi
from ttbundle.runtime.targets.tenstorrent.environment import CONTAINED, ONE_CHIP_GRAPH
from ttbundle.runtime.targets.tenstorrent.host import Device
from ttbundle.runtime.targets.tenstorrent.mesh import Mesh

Links = dict[str, list[str]]
"""Each chip's neighbours, by UMD's own ids for chips."""

_FILE, _FORMAT = "cabling.json", 1
_ASK_SECONDS = 120
_ASK = """\
import json, ttnn, yaml
with open(ttnn.cluster.serialize_cluster_descriptor()) as found, open("cluster.json", "w") as answer:
    json.dump(yaml.load(found, yaml.BaseLoader), answer)
"""
_MOST_LAYOUTS = 10_000
"""Caps the search in `_layouts`: a long line of chips fits into a Galaxy in millions of ways."""


class Cabling:
    """What is known of a host's links. Without `may_ask`, it opens no chip and writes nothing."""

    def __init__(self, launch: Launch, *, may_ask: bool = True) -> None:
        self._launch = launch
        self._ttnn = sfpi.find_ttnn(launch.bundle) if may_ask else None
        self._asked: set[Device] = set()
        self._answered: set[Device] = set()

    def choose(self, mesh: Mesh, free: Sequence[Device]) -> list[Device]:
        """Choose linked devices, or return []. The caller must stop other starts from taking `free`."""
        plain = chips.choose(mesh, free)
        # Replicas get fixed chips, and a board's own chips are always linked.
        if self._launch.settings.replicas > 1 or len({each.board for each in plain}) <= 1:
            return plain
        known = self._known()
        self._learn([device for device in free if _key(device) not in known])
        # A cable may have been added since the answer was cached, so ask again before refusing a start.
        if sets := linked_sets(mesh, free, self._known()) or self.fresh_sets(mesh, free):
            return sets[0]
        return [] if self._answered.issuperset(free) else plain

    def fresh_sets(self, mesh: Mesh, free: Sequence[Device]) -> list[list[Device]]:
        """Ask ttnn about these devices, ignoring cached answers, and return each set that forms the mesh."""
        self._learn(free)
        return linked_sets(mesh, free, self._known())

    def _known(self) -> dict[str, Links]:
        def of_this_boot(stored: Table) -> dict[str, Links]:
            return dict(stored["devices"]) if stored["boot"] == boot_id() else {}

        return read_memo(self._launch.private_dir / _FILE, _FORMAT, of_this_boot) or {}

    def _learn(self, free: Sequence[Device]) -> None:
        devices = [device for device in free if device not in self._asked]
        if not (devices and self._ttnn):
            return
        self._asked.update(devices)
        make_private(self._launch.private_dir)
        try:
            found = _ask(self._launch, self._ttnn, devices)
        except Failure as failure:
            say(f"ttnn did not say how the chips are linked, so that goes unchecked: {failure.message}")
            return
        known = self._known()
        for device, links in found.items():
            if known.get(_key(device), links) != links:
                say(f"The cables of {device} have changed.")
            known[_key(device)] = links
        self._answered.update(found)
        write_record(self._launch.private_dir / _FILE, _FORMAT, boot=boot_id(), devices=known)


def forget(launch: Launch) -> None:
    """Drop the cached links. A mesh that fails to open is the only sign of an unplugged cable."""
    (launch.private_dir / _FILE).unlink(missing_ok=True)


def _key(device: Device) -> str:
    return device.asic_id or device.address


def _ask(launch: Launch, ttnn: Path, devices: Sequence[Device]) -> dict[Device, Links]:
    """Ask ttnn, in a subprocess, for these devices' links.

    UMD starts only these devices. It reads the id of a link's far chip from the near one.
    """
    from tempfile import TemporaryDirectory

    from ttbundle.runtime.base.programs import run

    say(f"Asking ttnn how {', '.join(device.address for device in devices)} are linked")
    with launch.settings.host.lock(devices), TemporaryDirectory(dir=launch.private_dir) as scratch:
        env = {
            **CONTAINED,
            **dict.fromkeys(("HOME", "TMPDIR", "TT_METAL_CACHE", "TT_METAL_LOGS_PATH"), scratch),
            "LD_LIBRARY_PATH": str(launch.bundle.venv / "lib"),
            "GLIBC_TUNABLES": "glibc.rtld.optional_static_tls=8192",  # In place of preloading _ttnncpp.so.
            "TT_METAL_RUNTIME_ROOT": str(ttnn),
            "TT_VISIBLE_DEVICES": ",".join(device.address for device in devices),
            # With no mesh graph, ttnn refuses any card count that is not a Tenstorrent product.
            mock.MESH_GRAPH: str(ttnn / ONE_CHIP_GRAPH),
        }
        run([launch.bundle.python, "-IB", "-c", _ASK], env=env, cwd=scratch, timeout=_ASK_SECONDS)
        try:
            return _read_links(json.loads(Path(scratch, "cluster.json").read_bytes()), devices)
        except (OSError, LookupError, TypeError, ValueError):
            raise Failure("its cluster descriptor is not in the form that ttbundle knows") from None


def _read_links(cluster: Mapping[str, Any], devices: Sequence[Device]) -> dict[Device, Links]:
    ids, addresses = cluster["chip_unique_ids"], cluster["chip_pci_bdfs"]
    neighbours: dict[str, set[str]] = {chip: set() for chip in ids}
    for near, far, *_ in cluster["ethernet_connections"]:
        neighbours[near["chip"]].add(ids[far["chip"]])
        neighbours[far["chip"]].add(ids[near["chip"]])
    for near, far in cluster["ethernet_connections_to_remote_devices"]:
        neighbours[near["chip"]].add(far["remote_chip_id"])
    on_device: dict[str, list[str]] = {}
    for *_, board in cluster["boards"]:
        # The second chip of an N300 has no address of its own.
        behind = [chip for chip in board["chips"] if chip not in addresses]
        on_device |= {addresses[chip]: [chip, *behind] for chip in board["chips"] if chip in addresses}
    return {
        device: {ids[chip]: sorted(neighbours[chip]) for chip in on_device[device.address]}
        for device in devices
    }


def linked_sets(mesh: Mesh, devices: Sequence[Device], known: Mapping[str, Links]) -> list[list[Device]]:
    """Return the sets of devices whose links make the mesh, those on the fewest boards first.

    A 1xN mesh also fits in a wider grid. Such sets come first, as Tenstorrent cables its own hosts that way.
    """
    owners = {chip: device for device in devices for chip in known.get(_key(device), ())}
    told = {chip: known[_key(device)][chip] for chip, device in owners.items()}
    links = {chip: [other for other in told[chip] if chip in told.get(other, ())] for chip in told}
    narrow = min(mesh.rows, mesh.columns)
    wider = [width for width in (4, 2) if narrow == 1 and mesh.chips % width == 0 and width**2 <= mesh.chips]
    sets = []
    for width in (*wider, narrow):
        layouts = islice(_layouts(links, width, mesh.chips, ()), _MOST_LAYOUTS)
        places = {frozenset(devices.index(owners[chip]) for chip in layout) for layout in layouts}
        found = [[devices[place] for place in each] for each in sorted(map(sorted, places))]
        # Leave out sets that mix kinds of card, or that have more cards than the mesh needs.
        exact = [each for each in found if len(chips.choose(mesh, each)) == len(each)]
        new = [each for each in exact if each not in sets]
        sets += sorted(new, key=lambda each: len({device.board for device in each}))
    return sets


def _layouts(links: Links, width: int, size: int, laid: tuple[str, ...]) -> Iterator[Collection[str]]:
    """Yield each way to fill a grid, row by row, with each chip linked to those left of it and above it."""
    if len(laid) == size:
        yield laid
        return
    left = [laid[-1]] if len(laid) % width else []
    above = [laid[-width]] if len(laid) >= width else []
    neighbours = [links[other] for other in (*left, *above)]
    for chip in neighbours[0] if neighbours else links:
        if chip not in laid and all(chip in each for each in neighbours):
            yield from _layouts(links, width, size, (*laid, chip))
