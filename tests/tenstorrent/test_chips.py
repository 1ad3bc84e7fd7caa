import fcntl
import os
import struct
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cards import Cards, put

from ttbundle.runtime.base.errors import BadUsage, NoDevices
from ttbundle.runtime.base.locks import try_lock
from ttbundle.runtime.targets.tenstorrent import boards, chips
from ttbundle.runtime.targets.tenstorrent.mesh import MESHES, parse_mesh

ONE, TWO = parse_mesh("P150"), parse_mesh("P150x2")


def visible(cards, mesh, grant=None):
    devices, mesh = cards.host.devices(), parse_mesh(mesh)
    granted = chips.resolve(chips.parse_grant(grant), devices) if grant else devices
    return ",".join(chips.visible_devices(mesh, boards.pick(cards.host, mesh, granted)))


def hold(cards, mesh=TWO, wait=0, waiting=print):
    return boards.lock(cards.host, mesh, cards.host.devices(), wait, waiting)


@pytest.mark.parametrize(
    ("text", "name", "count"),
    [("p150X2", "P150x2", 2), (" t3k ", "T3K", 8), ("(2,4)", "(2, 4)", 8), ("1x2", "(1, 2)", 2)],
)
def test_a_mesh_is_read_as_people_type_it(text, name, count):
    assert (parse_mesh(text).name, parse_mesh(text).chips) == (name, count)


@pytest.mark.parametrize("text", ["", "P150x3", "(0, 2)", "(8, 8)", "2"])
def test_an_unknown_mesh_is_refused_with_the_known_ones(text):
    with pytest.raises(BadUsage, match="P150x2"):
        parse_mesh(text)


@pytest.mark.parametrize(
    ("text", "entries"),
    [
        ("2,,3", ["2", "3"]),
        (" 2, 3,\r\n", ["2", "3"]),
        ("1,01,1", ["1"]),
        ("0A:00.0,0000:0a:00.0", ["0000:0a:00.0"]),
        ("/dev/tenstorrent/by-id/blackhole-FCF9BCF9E3C8B89E,0xfcf9bcf9e3c8b89e", ["fcf9bcf9e3c8b89e"]),
    ],
)
def test_a_grant_loses_its_blanks_and_repeats(text, entries):
    assert chips.parse_grant(text) == entries


# UMD would match ":" and "00.0" against every card, and int() takes other scripts' digits.
@pytest.mark.parametrize("text", ["", " , ", "all", "-1", "0-3", "0;1", ":", "00.0", "٣", "²", "9" * 5000])
def test_an_empty_or_junk_grant_is_refused(text):
    with pytest.raises(NoDevices, match="TT_VISIBLE_DEVICES") as refusal:
        chips.parse_grant(text)
    assert len(str(refusal.value)) < 300


@given(st.text("0123456789abcdefABCDEFx:., \t-٣"), st.sampled_from(MESHES))
def test_any_grant_is_refused_or_gives_exactly_the_mesh(text, mesh):
    try:
        grant = chips.parse_grant(text)
        assert chips.parse_grant(",".join(grant)) == grant
        assert len(chips.visible_without_cards(mesh, grant)) == mesh.chips
    except NoDevices:
        pass


def test_positions_addresses_and_asic_ids_name_the_same_chips(tmp_path):
    cards = Cards(tmp_path, *["p150a"] * 4)
    for grant in ("2,3", "03:00.0,0000:04:00.0", f"{cards.asic_id(2)},3", "2,03:00.0,3,0"):
        assert visible(cards, "P150x2", grant) == cards.addresses(2, 3)


def test_one_unknown_entry_voids_the_whole_grant(tmp_path):
    with pytest.raises(NoDevices, match=r"names 7, (?s:.*)1 = 0000:02:00.0"):
        visible(Cards(tmp_path, "p300c"), "P150x2", "0,1,7")


def test_positions_count_only_the_devices_that_a_container_was_given(tmp_path):
    cards = Cards(tmp_path, "p300c", "p300c")
    for position in (0, 1):
        (tmp_path / f"dev/tenstorrent/{cards.number(position)}").unlink()
    assert visible(cards, "P150x2", "0,1") == cards.addresses(2, 3)


@pytest.mark.parametrize(
    ("host", "mesh", "grant", "positions"),
    [
        (["p300c", "p300c"], "P150x2", "1,2,3", (2, 3)),
        (["p300c", "p300c"], "P150x4", None, (0, 1, 2, 3)),
        (["p150a", "p150b", "p300c"], "P150x2", None, (2, 3)),
        (["p300c", "p150a"], "P150", None, (2,)),
        (["p150a", "p100a", "p150b"], "P150x2", None, (0, 2)),
        (["p100a", "p100a", "p150a", "p150a"], "P150x2", None, (2, 3)),
        (["p100a", "p150a"], "P150", None, (1,)),
        (["p150a", "p100a"], "P100", None, (1,)),
        (["p100a"], "P150", None, (0,)),
        (["n300", "n300"], "N300", "1", (1, 1)),
        (["n300"], "N150", None, (0,)),
        (["n300"] * 4, "T3K", None, (0, 0, 1, 1, 2, 2, 3, 3)),
    ],
)
def test_a_mesh_gets_like_cards_on_the_fewest_boards_and_one_entry_per_chip(
    tmp_path, host, mesh, grant, positions
):
    cards = Cards(tmp_path, *host)
    assert visible(cards, mesh, grant) == cards.addresses(*positions)


def test_an_n300_is_known_without_its_firmwares_attributes(tmp_path):
    cards = Cards(tmp_path, "n300")
    for name in ("tt_card_type", "tt_serial", "tt_asic_id", "tt_fw_bundle_ver"):
        cards.attribute(0, name).unlink()
    put(cards.pci(0) / "subsystem_device", "0x0014\n")
    assert visible(cards, "N300") == cards.addresses(0, 0)


def test_one_chip_meshes_share_a_p300_and_leave_whole_boards_free(tmp_path):
    cards = Cards(tmp_path, "p300c", "p300c")
    with boards.lock(cards.host, ONE, cards.host.devices()[2:], 0, print):
        with pytest.raises(NoDevices, match=f"pid {os.getpid()}"):
            visible(cards, "P150x2", "1,3")
        with hold(cards, ONE) as second:
            assert second[0].address == cards.address(3)
            assert visible(cards, "P150x2") == cards.addresses(0, 1)
    assert visible(cards, "P150", "2") == cards.address(2)


def test_a_mesh_of_several_chips_locks_its_whole_boards(tmp_path):
    cards = Cards(tmp_path, "p300c", "p300c")
    with boards.lock(cards.host, TWO, cards.host.devices()[1:3], 0, print), pytest.raises(NoDevices):
        visible(cards, "P150")


def test_a_monitor_outside_the_container_is_told_from_a_ttnn_there(tmp_path):
    cards = Cards(tmp_path, "p300c")
    for position in (0, 1):
        cards.opened_by(position, 0)
    assert visible(cards, "P150x2") == cards.addresses(0, 1)
    cards.started(0, 4242)
    assert visible(cards, "P150") == cards.address(1)
    cards.started(0, 0x40000000)  # The kernel's mark on the mutex of an owner that has died.
    assert visible(cards, "P150x2") == cards.addresses(0, 1)


def test_a_container_that_cannot_see_umds_locks_takes_no_chip_that_is_open_outside(tmp_path):
    cards = Cards(tmp_path, "p150a")
    cards.opened_by(0, 0)
    (tmp_path / "proc/self/ns").mkdir(parents=True)
    (tmp_path / "proc/self/ns/ipc").symlink_to("ipc:[4026532999]")
    with pytest.raises(NoDevices, match="--ipc host"):
        visible(cards, "P150")


def drivers_lock(descriptor, request, argument):
    """tt-kmd's LOCK_CTL on a plain file: one open file has the lock, until it is closed."""
    size, action, index = struct.unpack_from("<IIB", argument)
    assert (request, size, len(argument), 16 <= index < 64) == (0xFA08, 4, 16, True)
    won = try_lock(descriptor)
    if action == 2:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    return argument[:12] + struct.pack("<I", {0: won, 2: 2 * (not won)}[action])


def test_servers_in_two_containers_never_share_a_chip(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "ioctl", drivers_lock)
    mine, other = (Cards(tmp_path / name, "p150a", "p150a") for name in ("mine", "other"))
    (other.root / "dev").rename(other.root / "unused")
    (other.root / "dev").symlink_to(mine.root / "dev")
    with hold(other, ONE):
        # Both have looked at the same moment, and seen no opener.
        with pytest.raises(NoDevices, match="another container"), hold(mine, ONE):
            pass
        mine.opened_by(0, 0)
        with hold(mine, ONE) as chosen:
            assert chosen[0].address == mine.address(1)
    assert visible(mine, "P150") == mine.address(0)


def test_a_galaxy_is_shared_chip_by_chip(tmp_path):
    cards = Cards(tmp_path, *["galaxy-blackhole"] * 4)
    for position in range(4):
        put(cards.attribute(position, "tt_serial"), "0000047131831011\n")
    with hold(cards):
        assert visible(cards, "P150x2") == cards.addresses(2, 3)


def test_a_process_that_takes_no_lock_is_named_but_not_its_arguments(tmp_path):
    cards = Cards(tmp_path, "p300c", "p300c")
    with subprocess.Popen([sys.executable, "-c", "input()", "secret"], stdin=subprocess.PIPE) as other:
        cards.opened_by(1, other.pid)
        assert visible(cards, "P150x2") == cards.addresses(2, 3)
        cards.opened_by(2, 0)
        cards.started(2, 4242)
        with pytest.raises(NoDevices) as refusal:
            visible(cards, "P150x2")
        other.communicate(b"\n")
    assert f"(pid {other.pid}, user" in str(refusal.value)
    assert "another container" in str(refusal.value)
    assert "secret" not in str(refusal.value)


def test_a_monitor_does_not_make_chips_busy(tmp_path):
    cards = Cards(tmp_path / "host", "p300c")
    (tmp_path / "tt-smi").symlink_to("/bin/sh")
    with subprocess.Popen([tmp_path / "tt-smi"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as monitor:
        os.write(monitor.stdin.fileno(), b"echo\n")
        monitor.stdout.readline()
        cards.opened_by(0, monitor.pid)
        assert visible(cards, "P150x2") == cards.addresses(0, 1)


def test_another_ttnn_that_only_glances_at_the_chips_does_not_take_them(tmp_path, monkeypatch):
    cards = Cards(tmp_path, "p300c")
    cards.opened_by(0, os.getpid())
    monkeypatch.setattr(boards.time, "sleep", lambda seconds: seconds and cards.opened_by(0))
    assert visible(cards, "P150x2") == cards.addresses(0, 1)


def test_waiting_gets_the_chips_once_they_are_free(tmp_path):
    cards, queued, got = Cards(tmp_path, "p300c"), threading.Event(), []

    def queue():
        with hold(cards, wait=60, waiting=lambda _: queued.set()) as chosen:
            got.extend(chosen)

    thread = threading.Thread(target=queue)
    with hold(cards):
        thread.start()
        assert queued.wait(30)
        assert not got
    thread.join()
    assert got == cards.host.devices()


def test_waiting_ends_with_the_holders_name(tmp_path):
    cards = Cards(tmp_path, "p300c")
    with hold(cards), pytest.raises(NoDevices, match="is held by"), hold(cards, wait=0.1):
        pass


@pytest.mark.parametrize("opened", [(0,), (2, 3), (0, 1, 2), ()])
def test_a_server_on_other_chips_than_its_own_is_refused(tmp_path, opened):
    cards = Cards(tmp_path, "p300c", "p300c")
    for position in opened:
        cards.opened_by(position, 4242)
    with pytest.raises(NoDevices, match=r"was given 0000:01:00\.0, 0000:02:00\.0, but runs on"):
        boards.confirm(cards.host, cards.host.devices()[:2], {4241, 4242})
