"""Choosing linked chips, on simulated hosts that are cabled like Tenstorrent's own."""

import json
import os
import shlex
import sys
from collections import Counter
from itertools import combinations

import pytest
from support.bundles import run, succeeds
from support.cards import Cards, put
from support.plans import prepare_launch

from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.launch.host import lay_out
from ttbundle.runtime.targets.tenstorrent import Tenstorrent, mock
from ttbundle.runtime.targets.tenstorrent.cabling import linked_sets
from ttbundle.runtime.targets.tenstorrent.mesh import parse_mesh

# Each host's kind of card, how many it has, and the pairs of chips that are linked.
QUIETBOX = "p150b", 4, [(0, 2), (0, 3), (1, 2), (1, 3)]
CUBE = "p150b", 8, [(a, b) for a, b in combinations(range(8), 2) if (a ^ b).bit_count() == 1]
# Card n has the chips n and n + 4. They make two rows: 4 0 2 6, and 5 1 3 7.
T3K = "n300", 4, [(4, 0), (0, 2), (2, 6), (5, 1), (1, 3), (3, 7), (4, 5), (0, 1), (2, 3), (6, 7)]
T3K_COLUMNS = (1, 1, 2, 2, 0, 0, 3, 3)

# It answers as UMD does for the visible cards, and notes which those were.
STAND_IN_TTNN = """
import json, os, pathlib, types
here = pathlib.Path(__file__).parent
def serialize():
    visible = os.environ["TT_VISIBLE_DEVICES"]
    print(visible, file=(here / "asked").open("a"))
    host = json.loads((here / "host.json").read_text())
    seen = {int(chip) for chip, address in host["chip_pci_bdfs"].items() if address in visible}
    links, ids = host["ethernet_connections"], host["chip_unique_ids"]
    host["ethernet_connections"] = [[a, b] for a, b in links if {a["chip"], b["chip"]} <= seen]
    host["ethernet_connections_to_remote_devices"] = [
        [a, {"remote_chip_id": ids[str(b["chip"])]}]
        for link in links for a, b in (link, link[::-1]) if a["chip"] in seen and b["chip"] not in seen
    ]
    host["boards"] = [board for board in host["boards"] if board[2]["chips"][0] in seen]
    pathlib.Path("found").write_text(json.dumps(host))
    return "found"
cluster = types.SimpleNamespace(serialize_cluster_descriptor=serialize)
"""
# One import serves all the meshes. Each is opened as the plugin opens it.
OPEN_EACH = """
import json, os, sys, ttnn
for grant, chips in json.loads(sys.argv[1]):
    if os.fork() == 0:
        os.environ["TT_VISIBLE_DEVICES"] = grant
        ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
        print("OPENED", grant, ttnn.open_mesh_device(ttnn.MeshShape(1, chips)).get_num_devices(), flush=True)
        os._exit(0)
    os.wait()
"""


def describe(card, count, pairs):
    """Write a host as a cluster descriptor, with two Ethernet links for each pair of chips."""
    arch, used, cables = ("wormhole_b0" if card == "n300" else "blackhole"), Counter(), []
    for a, b in sorted(pairs * 2):
        cables.append(mock.cable(a, 4 + used[a], b, 4 + used[b]))
        used.update((a, b))
    chips = mock.devices(arch)[: 8 if card == "n300" else count]
    host = json.loads(mock.cluster_descriptor(arch, parse_mesh(f"1x{len(chips)}"), chips))
    host["ethernet_connections"] = cables
    if card == "n300":
        host["chips"] = {chip: [column, chip % 2, 0, 0] for chip, column in enumerate(T3K_COLUMNS)}
        host["chip_pci_bdfs"] = dict(list(host["chip_pci_bdfs"].items())[:4])
        host["chips_with_mmio"] = host["chips_with_mmio"][:4]
        host["boards"] = [
            [{"board_id": 0x14 << 36 | n}, {"board_type": card}, {"chips": [n, n + 4]}] for n in range(4)
        ]
    return host


class CabledHost:
    def __init__(self, folder, environ, make_bundle, card, count, pairs):
        self.folder, self.environ, self.card = folder, environ, card
        self.cards = Cards(folder / "host", *[card] * count).with_sfpi("7.89.0")
        target = 'arch = "wormhole_b0"\nmesh = "N300"' if card == "n300" else ""
        self.bundle = make_bundle(f"drafter = false\n[target]\n{target}")
        put(folder / "ttnn.py", STAND_IN_TTNN)
        self.python_is(sys.executable, PYTHONPATH=folder)
        self.cable(pairs)

    def python_is(self, python, **env):
        words = ["env", *(f"{name}={value}" for name, value in env.items()), str(python), "-B", "-c"]
        put(self.bundle.python, f'#!/bin/sh\nexec {shlex.join(words)} "$3"\n')

    def cable(self, pairs):
        put(self.folder / "host.json", json.dumps(describe(self.card, self.cards.count, pairs)))

    def launch(self, mesh, grant=None, *argv):
        env = self.environ | {"MESH_DEVICE": mesh} | ({"TT_VISIBLE_DEVICES": grant} if grant else {})
        return prepare_launch(self.bundle, env, argv)

    def refusal(self, *how):
        return Tenstorrent().check(self.launch(*how)[0])[0].failure

    def start(self, *how, answers=True):
        """Return the addresses that a server gets."""
        with Tenstorrent().claim(self.launch(*how)[0], print) as claim:
            given = [self.cards.address(n) in claim.chips for n in range(self.cards.count)]
            for position in (n for n, is_given in enumerate(given) if is_given and answers):
                self.cards.opened_by(position, 4242)
            if answers:
                claim.confirm({4242})
            for position in (n for n, is_given in enumerate(given) if is_given):
                self.cards.opened_by(position)
            return claim.plan.env["TT_VISIBLE_DEVICES"]

    def asked(self):
        return (self.folder / "asked").read_text().split() if (self.folder / "asked").exists() else []


@pytest.fixture
def cabled(tmp_path, environ, make_bundle):
    return lambda *host: CabledHost(tmp_path, environ, make_bundle, *host)


def test_a_quietbox_gets_a_linked_pair_and_is_asked_only_once(cabled):
    host = cabled(*QUIETBOX)
    assert host.start("P150") == host.cards.address(0)
    host.launch("P150x2")
    assert host.asked() == []
    assert host.start("P150x2") == host.start("P150x2") == host.cards.addresses(0, 2)
    assert host.launch("P150x2")[1].env["TT_VISIBLE_DEVICES"] == host.cards.addresses(0, 2)
    assert host.asked() == [host.cards.addresses(0, 1, 2, 3)]


def test_ttnn_is_never_shown_a_chip_that_is_busy(cabled):
    host = cabled(*QUIETBOX)
    host.cards.opened_by(2, os.getpid())
    assert host.start("P150x2") == host.cards.addresses(0, 3)
    host.cards.opened_by(2)
    host.cards.opened_by(3, os.getpid())
    assert host.start("P150x2") == host.cards.addresses(0, 2)
    assert host.asked() == [host.cards.addresses(0, 1, 3), host.cards.address(2)]


@pytest.mark.parametrize("argv", [(), ("--wait", "600")])
def test_an_unlinked_grant_fails_the_early_checks_with_sets_that_work(cabled, argv):
    refusal = cabled(*QUIETBOX).refusal("P150x2", "2,3", *argv)
    assert refusal.exit_code == 3
    assert "TT_VISIBLE_DEVICES=0,2 or 0,3 or 1,2 or 1,3." in refusal.hint


def test_free_chips_that_are_not_linked_can_be_waited_for(cabled):
    host = cabled(*QUIETBOX)
    for position in (0, 1):
        host.cards.opened_by(position, os.getpid())
    assert "too few linked chips are free" in host.refusal("P150x2").message
    assert host.refusal("P150x2", None, "--wait", "5") is None


def test_a_new_cable_is_noticed_before_a_refusal_and_a_lost_one_after_a_failed_boot(cabled, capsys):
    host = cabled("p150a", 3, [])
    assert "Check the cables" in host.refusal("P150x2").hint
    host.cable([(0, 2)])
    assert host.start("P150x2") == host.cards.addresses(0, 2)
    assert "have changed" in capsys.readouterr().err
    host.cable([(1, 2)])
    host.start("P150x2", answers=False)
    assert host.start("P150x2") == host.cards.addresses(1, 2)


def test_a_card_that_has_been_swapped_is_asked_about(cabled):
    host = cabled(*QUIETBOX)
    host.start("P150x2")
    put(host.cards.attribute(2, "tt_asic_id"), "00000000000000AB\n")
    host.cable([(0, 3), (1, 3)])
    assert host.start("P150x2") == host.cards.addresses(0, 3)


def test_a_ttnn_that_does_not_answer_refuses_nothing(cabled, capsys):
    host = cabled(*QUIETBOX)
    put(host.folder / "ttnn.py", "")
    assert host.start("P150x2") == host.cards.addresses(0, 1)
    assert "goes unchecked" in capsys.readouterr().err


@pytest.mark.parametrize(("mesh", "chips"), [("BH-Galaxy", 32), ("P150x8", 8), ("(1, 13)", 13)])
def test_a_galaxys_torus_is_searched_in_good_time(mesh, chips):
    devices, steps = mock.devices("blackhole"), ((0, 1), (0, -1), (1, 0), (-1, 0))
    known = {
        device.asic_id: {str(n): [str((n // 4 + down) % 8 * 4 + (n + right) % 4) for down, right in steps]}
        for n, device in enumerate(devices)
    }
    assert len(linked_sets(parse_mesh(mesh), devices, known)[0]) == chips


@pytest.mark.stack
@pytest.mark.parametrize(
    ("shape", "meshes", "unlinked"),
    [
        (QUIETBOX, ("P150x2", "P150x4"), ("P150x2", "0,1")),
        (CUBE, ("P150x2", "P150x4", "P150x8"), ("P150x4", "0,1,2,4")),
        (T3K, ("N300", "N150x4", "T3K"), ("N150x4", "0,3")),
    ],
    ids=["QuietBox", "eight cards", "T3K"],
)
def test_real_ttnn_opens_every_set_that_is_chosen(cabled, installed, environ, shape, meshes, unlinked):
    host, real = cabled(*shape), open_bundle(installed, {})
    on_host = {"TT_METAL_MOCK_CLUSTER_DESC_PATH": str(host.folder / "host.json")}
    ttnn = host.bundle.site_packages / "ttnn"
    ttnn.rename(host.folder / "unused")
    ttnn.symlink_to(real.site_packages / "ttnn")
    host.python_is(real.python, LD_LIBRARY_PATH=real.venv / "lib", **on_host)

    chosen = set()
    for busy in (0, 1, 2, 3, None):
        for position in range(host.cards.count):
            host.cards.opened_by(position, *[os.getpid()] * (position == busy))
        chosen |= {host.start(mesh) for mesh in (meshes if busy is None else meshes[:-1])}
    assert "are not linked" in host.refusal(*unlinked).message
    refused = ",".join(host.cards.address(int(position)) for position in unlinked[1].split(","))

    environ["TTBUNDLE_STATE_DIR"] = str(host.folder / "state")
    plan = prepare_launch(open_bundle(installed, environ), environ, ["--mock-mesh"])[1]
    lay_out(plan)
    env = {name: value for name, value in plan.env.items() if "MESH" not in name and name != "ARCH_NAME"}
    cases = [(grant, grant.count(",") + 1) for grant in sorted(chosen)]
    tried = json.dumps([*cases, (refused, parse_mesh(unlinked[0]).chips)])
    done = succeeds(run(real.python, "-c", OPEN_EACH, tried, env=env | on_host, cwd=plan.cwd))
    opened = [line for line in done.stdout.splitlines() if line.startswith("OPENED")]
    assert opened == [f"OPENED {grant} {chips}" for grant, chips in cases], done.stderr[-3000:]
