"""Grants, locks and placement, with real launchers around a stand-in vLLM on a simulated host."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.bundles import succeeds
from support.gpus import H100, L4, V100, Gpus
from support.small import put
from support.stand_in import eventually

from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.supervise.status import WAITING
from ttbundle.runtime.targets.cuda.gpus import candidates, confirm, pick
from ttbundle.runtime.targets.cuda.host import Host
from ttbundle.runtime.targets.cuda.wheels import STOCK

GRANT = "CUDA_VISIBLE_DEVICES"
MIG = H100 | {"mig.mode.current": "Enabled", "memory.used": "[Insufficient Permissions]"}


def taken(gpus, count=1, **environ):
    """The UUIDs that a start would get."""
    host = Host({"TTBUNDLE_HOST_ROOT": str(gpus.root), **environ})
    return ",".join(gpu.uuid for gpu in pick(host, candidates(host, STOCK, count), count))


def states(scene, name):
    return [each["state"] for each in json.loads(scene.run_sh(name, "--status", "--json").stdout or "[]")]


def test_two_bundles_started_together_get_different_pairs_and_a_third_waits_for_one(scene, host, build):
    gpus = host(H100, H100, H100, H100)
    for name in "abc":
        build(name, 2, gpus)
    with ThreadPoolExecutor() as pool:
        (_, a), (_, b) = pool.map(scene.serve, "ab")
    assert {a["env"][GRANT], b["env"][GRANT]} == {gpus.uuids(0, 1), gpus.uuids(2, 3)}
    assert a["argv"][a["argv"].index("--tensor-parallel-size") + 1] == "2"
    assert a["imported_again"], "the start-up hooks ran"

    third = scene.run_sh("c", "--port", "0")
    assert third.returncode == 3
    assert third.stderr.count(f"held by {scene / 'a'} (pid ") == 2
    assert third.stderr.count(f"held by {scene / 'b'} (pid ") == 2

    succeeds(scene.run_sh("c", "--port", "0", "--wait", "60", "--detach", "--no-wait"))
    eventually(lambda: states(scene, "c") == [WAITING])
    freed = json.loads(scene.run_sh("a", "--status", "--json").stdout)[0]["chips"]
    succeeds(scene.run_sh("a", "--stop"))
    eventually(lambda: states(scene, "c") == ["ready"])
    assert json.loads(scene.run_sh("c", "--status", "--json").stdout)[0]["chips"] == freed


def test_a_restart_with_no_spare_gpu_takes_over_the_one_that_it_has(scene, host, build):
    gpus = host(H100)
    build("a", 1, gpus)
    scene.serve("a")
    [before] = json.loads(scene.must("status", "a", "--json").stdout)
    scene.must("restart", "a")
    [after] = json.loads(scene.must("status", "a", "--json").stdout)
    assert (after["state"], after["chips"]) == ("ready", [gpus.address(0)])
    assert after["changed_at"] > before["changed_at"]
    with pytest.raises(NoDevices, match="held by"):
        taken(gpus)


@pytest.mark.parametrize(
    ("really", "in_container"),
    [((1,), ""), ((0, 1), ""), ((1,), "no ids"), ((0, 1), "host's ids")],
    ids=["other", "more", "unseen", "more-in-a-container"],
)
def test_a_server_on_the_wrong_gpu_is_stopped(scene, host, build, really, in_container):
    gpus = host(H100, H100)
    gpus.set(in_container=in_container)
    build("a", 1, gpus)
    started = scene.run_sh("a", "--port", "0", "--env", f"STAND_IN_GPUS={gpus.uuids(*really)}")
    assert started.returncode == 3
    assert f"was given {gpus.address(0)}, but runs on " in started.stderr
    assert states(scene, "a") == ["failed"]
    assert taken(gpus, 2) == gpus.uuids(0, 1)


def test_in_a_container_a_server_is_confirmed_by_its_memory_and_pinned_near_its_gpu(scene, host, build):
    gpus, core = host(H100), max(os.sched_getaffinity(0))
    gpus.set(in_container="no ids")
    put(gpus.pci(0) / "numa_node", "1\n")
    put(gpus.pci(0) / "local_cpulist", f"{core}\n")
    build("a", 1, gpus)
    _, about = scene.serve("a")
    assert about["cpus"] == [core]
    assert "the others go unchecked" in scene.run_sh("a", "--logs").stdout


@pytest.mark.parametrize(
    ("models", "how", "remove", "said"),
    [
        ([], {}, "proc", "has no NVIDIA GPU"),
        ([H100], {}, "proc", "driver is not loaded"),
        ([H100], {}, "usr/lib", "name their folder in LD_LIBRARY_PATH"),
        ([H100], {}, "usr/bin", "no nvidia-smi"),
        ([H100, H100], {"driver": "570.86.15"}, "", "CUDA 13 need 580 or later"),
        ([H100], {}, "", "lower target.gpus"),
        ([H100, L4], {}, "", "2 GPUs of one kind"),
        ([V100, V100], {}, "", "compute capability 7.0, and torch"),
        ([H100, MIG], {}, "", "0000:1b:00.0 (NVIDIA H100 80GB HBM3) is split into MIG"),
        ([H100, H100 | {"compute_cap": "[GPU requires reset]"}], {}, "", "--gpu-reset"),
    ],
)
def test_an_unfit_host_is_refused_before_anything_is_fetched(scene, host, build, models, how, remove, said):
    gpus, bundle = host(*models, **how), build("a", 2)
    if remove:
        shutil.rmtree(gpus.root / remove)
    before, began = sorted(scene.folder.rglob("*")), time.monotonic()
    started = scene.run_sh("a", "--port", "0", "--wait", "600")
    assert time.monotonic() - began < 30, "it waited"
    assert started.returncode == 3
    assert said in started.stderr
    assert not (bundle / "venv").exists()
    assert sorted(scene.folder.rglob("*")) == before


def test_what_nvidia_smi_says_when_it_fails_is_shown(tmp_path):
    gpus = Gpus(tmp_path, H100)
    gpus.set(error="Failed to initialize NVML: Driver/library version mismatch")
    with pytest.raises(NoDevices, match="version mismatch"):
        taken(gpus)


def test_any_spelling_of_a_grant_gives_its_first_gpus_in_order(tmp_path):
    gpus = Gpus(tmp_path, H100, H100, H100, H100)

    def spellings(index):
        uuid, address = gpus.uuids(index), gpus.address(index)
        names = [str(index), uuid, uuid[:12], address, address[5:], f"0000{address.upper()}"]
        return st.tuples(st.just(index), st.sampled_from(names))

    host = Host({"TTBUNDLE_HOST_ROOT": str(tmp_path)})

    @settings(max_examples=20)
    @given(st.lists(st.integers(0, 3).flatmap(spellings), min_size=1), st.sampled_from([",", ", ", ",,"]))
    def check(entries, comma):
        host.environ = {GRANT: comma.join(name for _, name in entries)}
        wanted = gpus.uuids(*dict.fromkeys(index for index, _ in entries))
        assert ",".join(gpu.uuid for gpu in candidates(host, STOCK, 1)) == wanted

    check()
    assert taken(gpus, 2, **{GRANT: "3,1,0"}) == gpus.uuids(3, 1)


@pytest.mark.parametrize(
    ("grant", "said"),
    [
        ("", "grants no GPU"),
        ("0,-1", "'-1', which is not one GPU"),
        ("0,3", "'3', which is not one GPU"),
        ("0,GPU-", "'GPU-', which is not one GPU"),
        ("0,0000:99:00.0", "not one GPU"),
        ("0,²", "not one GPU"),
        ("0,MIG-4c1f2a9e", "MIG device 'MIG-4c1f2a9e'"),
        ("0,2", "split into MIG"),
    ],
)
def test_one_bad_entry_refuses_the_whole_grant(tmp_path, grant, said):
    with pytest.raises(NoDevices, match=said):
        taken(Gpus(tmp_path, H100, H100, MIG), **{GRANT: grant})


def test_an_index_among_different_models_needs_the_order_to_be_said(tmp_path):
    gpus = Gpus(tmp_path, L4, H100)
    with pytest.raises(NoDevices, match="GPUs differently"):
        taken(gpus, **{GRANT: "0"})
    assert taken(gpus, **{GRANT: "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == gpus.uuids(0)


def test_with_no_grant_the_largest_usable_gpus_of_one_numa_node_are_chosen(tmp_path):
    gpus = Gpus(tmp_path, L4, MIG, H100, H100, H100)
    for index, node in ((2, 0), (3, 1), (4, 1)):
        put(gpus.pci(index) / "numa_node", f"{node}\n")
    assert [taken(gpus, count) for count in (1, 2, 3)] == [
        gpus.uuids(2),
        gpus.uuids(3, 4),
        gpus.uuids(2, 3, 4),
    ]


@pytest.mark.parametrize("user", ["desktop", "stranger"])
def test_the_memory_of_another_does_not_confirm_a_server(tmp_path, user):
    gpus = Gpus(tmp_path, H100 | {"memory.used": 600, "display_active": "Enabled"})
    if user == "desktop":
        gpus.set(in_container="no ids")
    else:
        gpus.used_by(0, os.getppid())
    host = Host({"TTBUNDLE_HOST_ROOT": str(gpus.root)})
    with pytest.raises(NoDevices, match="runs on none of them"):
        confirm(host, host.gpus(), [os.getpid()])


def test_a_gpu_is_busy_by_a_process_or_by_its_memory_alone_but_not_by_a_desktop(tmp_path):
    gpus = Gpus(tmp_path, H100, H100 | {"memory.used": 600})
    gpus.used_by(0, os.getpid())
    with pytest.raises(NoDevices, match=rf"(?s)pid {os.getpid()}.*cannot be seen from here has 629 MB"):
        taken(gpus)
    gpus.change(1, {"display_active": "Enabled"})
    assert taken(gpus) == gpus.uuids(1)
