import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.cards import Cards, put
from support.plans import prepare_launch

from ttbundle.cli.maintain import doctor
from ttbundle.operate.maintain import examine_bundle, examine_host
from ttbundle.runtime.base.files import make_private
from ttbundle.runtime.engine.diagnosis import diagnose
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.targets.tenstorrent import Tenstorrent


def failures(findings):
    return {finding.subject: str(finding.failure) for finding in findings if finding.failure}


@pytest.fixture
def cheap_failures(make_bundle, environ):
    return lambda *argv, **how: failures(
        Tenstorrent().check(prepare_launch(make_bundle(**how), environ, argv)[0])
    )


def test_a_healthy_host_passes(cards, environ, cheap_failures):
    assert cheap_failures() == {}
    findings = examine_host(environ)
    assert failures(findings) == {}
    assert [finding.subject for finding in findings].count("open") == 4


@pytest.mark.parametrize(
    ("boards", "host", "subject", "remedy"),
    [
        ([], {}, "cards", "--mock-mesh"),
        (["n300"], {}, "chips", "blackhole cards"),
        (["p150a"], {}, "chips", "MESH_DEVICE"),
        (["p300c"], {"driver": "1.34"}, "driver", "tt-kmd"),
        (["p300c"], {"firmware": "18.4.0.0"}, "firmware", "tt-flash"),
        (["p300c"], {"firmware": "80.17.0.0"}, "firmware", "tt-flash"),
        (["p300c"], {"firmware": "255.255.255.255"}, "firmware", "tt-smi -r"),
        (["p100a", "p100a"], {}, "chips", "can be linked"),
        (["p300c"], {"iommu": "identity"}, "hugepages", "tenstorrent-tools"),
    ],
)
def test_each_fault_of_a_host_has_its_remedy(tmp_path, cheap_failures, boards, host, subject, remedy):
    Cards(tmp_path / "host", *boards, **host).with_sfpi("7.89.0")
    found = cheap_failures()
    assert list(found) == [subject]
    assert remedy in found[subject]


@pytest.mark.parametrize(("missing", "remedy"), [("sys/class", "modprobe"), ("dev", "--device")])
def test_a_card_that_cannot_be_reached_is_told_from_no_card(cards, cheap_failures, missing, remedy):
    shutil.rmtree(cards.root / missing)
    assert remedy in cheap_failures()["cards"]


def test_hugepages_stand_in_for_the_iommu(tmp_path, cheap_failures):
    cards = Cards(tmp_path / "host", "p300c", iommu="identity").with_sfpi("7.89.0")
    cards.with_hugepages(1)
    assert list(cheap_failures()) == ["hugepages"]
    cards.with_hugepages(2)
    assert cheap_failures() == {}


def test_an_n300_needs_a_hugepage_for_each_of_its_chips(tmp_path, environ):
    cards = Cards(tmp_path / "host", "n300", iommu="identity")
    cards.with_hugepages(1)
    assert "needs 2 hugepages" in failures(examine_host(environ))["hugepages"]


def test_a_start_that_waits_needs_hugepages_only_for_its_own_mesh(tmp_path, cheap_failures):
    Cards(tmp_path / "host", "p300c", "p300c", iommu="identity").with_sfpi("7.89.0").with_hugepages(2)
    assert cheap_failures("--wait", "5") == {}


@pytest.mark.parametrize("installed", [False, True])
def test_a_bundle_with_no_plugin_is_refused_naming_wheel(cheap_failures, installed):
    assert "--wheel" in cheap_failures("--mock-mesh", plugin=False, installed=installed)["plugin"]


def test_busy_chips_fail_at_once_unless_the_start_may_wait(cards, cheap_failures):
    cards.opened_by(0, 1)
    cards.opened_by(3, 1)
    assert "--wait" in cheap_failures()["chips"]
    assert cheap_failures("--wait", "5") == {}


def test_an_operator_names_the_monitors_that_cannot_be_recognised(cards, environ, cheap_failures):
    for position in range(4):
        cards.opened_by(position, 0, os.getpid())
        cards.started(position, 4242)
    assert "TTBUNDLE_MONITORS" in cheap_failures()["chips"]
    environ["TTBUNDLE_MONITORS"] = "0"
    assert "container" not in cheap_failures()["chips"]
    environ["TTBUNDLE_MONITORS"] = f"0, {Path('/proc/self/comm').read_text()}"
    assert cheap_failures() == {}


def test_a_server_is_pinned_to_its_cards_numa_node(cards, make_bundle, environ):
    for position in (2, 3):
        put(cards.pci(position) / "numa_node", "1\n")
        put(cards.pci(position) / "local_cpulist", "8-9,24\n")
    for grant, cpus in (("2,3", {8, 9, 24}), ("0,1", set())):
        launch, _ = prepare_launch(make_bundle(), environ | {"TT_VISIBLE_DEVICES": grant})
        make_private(launch.private_dir)
        with Tenstorrent().claim(launch, print) as claim:
            assert claim.cpus == cpus


def test_a_card_that_looks_healthy_and_does_not_open_fails(cards, make_bundle, environ):
    bundle = make_bundle()
    put(
        bundle.python,
        "#!/bin/sh\necho 'Device 0 init: failed to initialize FW! Try resetting the board.'; exit 1",
    )
    found = failures(examine_bundle(bundle, environ, Options()))
    assert list(found) == ["open"]
    assert "tt-smi -r" in found["open"]


def test_too_little_memory_fails(cards, environ):
    put(cards.root / "proc/meminfo", "MemTotal: 9000000 kB\nMemAvailable:  500000 kB\nSwapFree: 0 kB\n")
    assert "512 MB of memory is free" in failures(examine_host(environ))["memory"]


def test_a_cpu_bundle_needs_no_card(make_bundle, environ):
    assert failures(examine_bundle(make_bundle(kind="cpu"), environ, Options())) == {}


def test_doctor_reports_as_json_and_exits_with_3_for_no_card(make_bundle, environ):
    args = [str(make_bundle().root), "--json"]
    result = CliRunner().invoke(doctor, args, env=environ, standalone_mode=False)
    [failed] = [check for check in json.loads(result.stdout)["checks"] if not check["ok"]]
    assert (result.return_value, failed["subject"]) == (3, "cards")
    assert "--mock-mesh" in failed["remedy"]


@pytest.mark.parametrize(
    ("log", "remedy"),
    [
        ("Out of Memory: Not enough space to allocate 9 B DRAM buffer across 8 banks", "--max-model-len"),
        ("sfpi not found at /a/runtime/sfpi or /opt/tenstorrent/sfpi", "install.sh"),
        ("TIMEOUT: device timeout, potential hang detected, the device is unrecoverable", "tt-smi -r"),
        ("libttsim.so exposes 1 PCI endpoint(s), so chip 1 has none of its own.", "bh_x2"),
        ("open_hugepage_file failed", "tenstorrent-tools"),
        ("Graph specified in MGD could not fit in the discovered physical topology.", "cables"),
        ('  File "/v/vllm_tt_plugin/worker.py", line 9, in f\n    a.b\nAttributeError: b', "packages.vllm"),
    ],
)
def test_a_known_death_has_its_remedy(log, remedy):
    assert remedy in diagnose(log.splitlines(), 1, Tenstorrent().known_failures).hint


def test_the_models_own_error_is_not_blamed_on_the_plugin_or_on_a_warning():
    log = [
        "Insufficient NumHugepages: 2 should be at least NumMMIODevices: 4, bumping to 1.",
        '  File "/v/vllm_tt_plugin/loader.py", line 9',
        '  File "/v/models/a.py", line 1',
        "TypeError: mine",
    ]
    assert "TypeError: mine" in diagnose(log, 1, Tenstorrent().known_failures).message
