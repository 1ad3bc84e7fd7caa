"""The spec, the launch plan and the other commands, for a cuda bundle."""

import json
import re
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from support import scripted
from support.bundles import run, succeeds
from support.gpus import H100, L4, V100
from support.small import put

from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.targets.cuda import Cuda
from ttbundle.runtime.targets.cuda.wheels import STOCK, Capabilities, needs_of
from ttbundle.runtime.targets.drafting import DraftOptions, Model, Unsuitable

LIBCUDA = """\
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { return strcmp(getenv("CUDA_VISIBLE_DEVICES"), DEAD) ? 0 : 999; }
int cuGetErrorName(int code, const char **name) { *name = "CUDA_ERROR_UNKNOWN"; return 0; }
int cuDeviceGet(int *device, int index) { return *device = index; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuMemAlloc_v2(void **memory, size_t length) { return !(*memory = malloc(length)); }
int cuMemcpyHtoD_v2(void *to, void *from, size_t length) { return !memcpy(to, from, length); }
int cuMemcpyDtoH_v2(void *to, void *from, size_t length) {
    return !memcpy(to, from, length - (strcmp(getenv("CUDA_VISIBLE_DEVICES"), LOSSY) ? 0 : 64));
}
"""


def fatbin(*entries):
    body = b"".join(
        struct.pack("<HHIQ12xI32x", kind, 0x101, 64, 8, capability) + bytes(8) for kind, capability in entries
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def test_what_is_known_before_an_install_is_about_the_catalogs_wheels(scene):
    scene.must("build", "smollm2-cuda")
    assert needs_of(open_bundle(scene / "smollm2-cuda", {})) == STOCK


def test_other_wheels_are_read_once_they_are_installed(host, build):
    bundle = open_bundle(build("a", 1, host(H100)), {})
    changed = {"vllm": "0.99.0", "nvidia-cuda-runtime": "12.9.79"}
    packages = [replace(each, version=changed.get(each.name, each.version)) for each in bundle.lock.packages]
    bundle = replace(bundle, lock=replace(bundle.lock, packages=packages))
    usual, junk = fatbin((2, 80), (2, 90), (1, 90)), struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 1 << 60)
    (bundle.site_packages / "vllm").mkdir()
    (bundle.site_packages / "vllm/_C.abi3.so").write_bytes(junk + fatbin((2, 75)) + usual + b"\0" + usual)
    needs = needs_of(bundle)
    assert (needs.oldest_driver, needs.code["vllm 0.99.0"]) == (525, Capabilities((80, 90), (90,)))
    assert [each for each in (75, 80, 89, 90, 120) if Capabilities((80, 90), (90,)).runs_on(each)] == [
        80,
        89,
        90,
        120,
    ]
    assert not Capabilities((86, 90)).runs_on(80)
    assert not Capabilities((86, 90)).runs_on(100)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("target.gpus = 0", "target.gpus must be from 1 to 16"),
        ("serve.tensor_parallel_size = 2", "target.gpus"),
        ('serve.args = ["-tp", "2"]', "set target.gpus"),
        ('env.CUDA_VISIBLE_DEVICES = "0"', "in the caller's environment"),
    ],
)
def test_a_spec_chooses_its_gpus_only_by_their_count(scene, text, said):
    checked = scene.ttbundle("check", put(scene / "a.toml", f'extends = "smollm2-cuda"\n{text}\n'))
    assert checked.returncode == 2
    assert said in checked.stderr


def test_the_server_sees_the_drivers_libraries_and_no_others_of_the_host(scene, host, build):
    gpus = host(H100, libraries="opt/driver")
    stub = put(scene / "host/opt/stubs/libcuda.so", "")
    stub.with_name("libcuda.so.1").symlink_to(stub.name)
    scene.env |= {"LD_LIBRARY_PATH": "/opt/stubs:/opt/driver", "XDG_CACHE_HOME": str(scene / "elsewhere")}
    bundle = build("a", 1, gpus)
    env = scene.serve("a")[1]["env"]
    own, driver = (scene / folder for folder in env["LD_LIBRARY_PATH"].split(":"))
    assert (own, str(driver)) == (bundle / "venv/lib", env["TRITON_LIBCUDA_PATH"])
    assert (driver / "libcuda.so.1").samefile(gpus.libraries / "libcuda.so.1")
    assert not list(driver.glob("libstdc++*"))
    assert env["VLLM_CACHE_ROOT"] == str(bundle / ".cache/vllm")
    refused = scene.run_sh("a", "--tensor_parallel_size=2")
    assert (refused.returncode, "target.gpus" in refused.stderr) == (2, True)


def test_the_compile_caches_travel_only_with_warm_and_join_those_that_are_there(scene, host, build):
    build("a", 1, host(H100))
    state = {"TTBUNDLE_STATE_DIR": str(scene / "state")}
    env = json.loads(succeeds(scene.run_sh("a", "--print-json", **state)).stdout)["env"]
    variables = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH")
    names = [put(scene / env[name] / "key/kernel", name).relative_to(scene / "state") for name in variables]
    put(scene / env["TRITON_CACHE_DIR"] / "key/tmp.pid_1_2/kernel", "half")
    group = {"child_paths": {"kernel": f"{env['TRITON_CACHE_DIR']}/key/kernel"}}
    put(scene / env["TRITON_CACHE_DIR"] / "key/__grp__kernel.json", json.dumps(group))
    scene.must("pack", "a", "-o", "cold.tar.zst", **state)
    scene.must("pack", "a", "--warm", "--weights", "-o", "warm.tar.zst", **state)
    scene.must("unpack", "cold.tar.zst", "-o", "b")
    assert not list(scene.folder.glob("b/.cache/**/kernel"))
    own = put(scene / "b/.cache/triton/other/kernel", "own")
    scene.must("unpack", "warm.tar.zst", "-o", "b")
    assert [(scene / "b" / name).read_text() for name in names] == list(variables)
    assert set(scene.folder.glob("b/.cache/**/kernel")) == {own, *(scene / "b" / name for name in names)}
    scene.serve("b")
    moved = json.loads((scene / "b/.cache/triton/key/__grp__kernel.json").read_text())
    assert moved == {"child_paths": {"kernel": str(scene / "b/.cache/triton/key/kernel")}}


def test_doctor_copies_data_through_each_gpu_and_misses_no_tenstorrent_card(scene, host):
    if not (compiler := shutil.which("cc")):
        pytest.skip("building a stand-in libcuda needs a C compiler")
    gpus = host(H100, H100, H100, V100)
    macros = [f'-DDEAD="{gpus.uuids(1)}"', f'-DLOSSY="{gpus.uuids(2)}"']
    library = (gpus.libraries / "libcuda.so.1").resolve()
    succeeds(run(compiler, "-shared", "-fPIC", *macros, put(scene / "cuda.c", LIBCUDA), "-o", library))
    examined = scene.ttbundle("doctor", "--json")
    checks = json.loads(examined.stdout)["checks"]
    assert examined.returncode == 3
    assert [each["ok"] for each in checks if each["subject"] == "copy"] == [True, False, False]
    dead, lossy, old = (each["detail"] for each in checks if not each["ok"])
    assert "cuInit returned 999 (CUDA_ERROR_UNKNOWN)" in dead
    assert "came back changed" in lossy
    assert "compute capability 7.0" in old
    granted = json.loads(scene.must("doctor", "--json", CUDA_VISIBLE_DEVICES=gpus.uuids(0)).stdout)["checks"]
    assert [each["subject"] for each in granted][-2:] == ["GPU 0", "copy"]
    del gpus.rows[1:]
    gpus.set()
    assert "Tenstorrent" not in scene.must("doctor").stdout


def test_smoke_counts_gpus_and_takes_a_gpu_bundle_for_its_reference(scene, host, build):
    entry = '[[smoke]]\nname = "on-{0}"\ncommand = ["true"]\nmin_chips = {0}\n'
    gpus = host(H100, H100)
    for name in "ab":
        site = open_bundle(build(name, 2, gpus, entry.format(2) + entry.format(3)), {}).site_packages
        shutil.copy(scripted.__file__, site)
        swap = f"import scripted\n_handler = lambda *_: scripted.handler(scripted.Script(name={name!r}))\n"
        put(site / "vllm.py", (site / "vllm.py").read_text() + swap)
    results = json.loads(scene.must("smoke", "a", "--against", "b", "--json").stdout)["results"]
    states = {each["name"]: each["state"] for each in results}
    assert (states["on-2"], states["on-3"], states["_against"]) == ("passed", "skipped", "passed")


def test_the_exports_hand_over_the_gpus(scene, build):
    build("a", 2)
    unit = scene.must("export", "systemd", "a", "--user", "me").stdout
    assert "Wants=modprobe@nvidia.service modprobe@nvidia_uvm.service\n" in unit
    assert "DeviceAllow=char-nvidia* rw\n" in unit
    assert " --gpus all " in scene.must("export", "container", "a").stdout
    replicas, _ = yaml.safe_load_all(scene.must("export", "kubernetes", "a", "--image", "a").stdout)
    (server,) = replicas["spec"]["template"]["spec"]["containers"]
    assert server["resources"]["limits"] == {"nvidia.com/gpu": 2}


def test_a_draft_takes_the_fewest_gpus_that_hold_the_weights_and_divide_the_heads(scene, host):
    host(L4, L4, L4, L4)

    def draft(gigabytes, heads=32):
        model = Model(
            "m", lambda: {"num_attention_heads": heads}, list, {"model.safetensors": gigabytes * 10**9}
        )
        return Cuda().draft(model, DraftOptions(scene.env, to_serve=True)).tables

    assert [draft(size) for size in (16, 30, 60)] == [{}, {"target": {"gpus": 2}}, {"target": {"gpus": 4}}]
    with pytest.raises(Unsuitable, match="do not fit"):
        draft(60, heads=14)


def test_a_model_is_drafted_for_the_hosts_gpus_unless_they_cannot_serve(scene, host):
    gpus = host(H100)
    scene.must("init", "org/model", "-o", "a.toml")
    assert 'kind = "cuda"' in (scene / "a.toml").read_text()
    gpus.change(0, V100)
    scene.must("init", "org/model", "-o", "b.toml")
    assert 'kind = "cpu"' in (scene / "b.toml").read_text()
    assert "compute capability 7.0" in (scene / "b.toml").read_text()


@pytest.mark.parametrize(
    ("model", "driver", "more", "said"),
    [
        (H100, "580.95.05", "gpus = 2", "lower target.gpus"),
        (H100, "570.86.15", "", "CUDA 13 need 580"),
        (V100, "580.95.05", "", "compute capability 7.0"),
        (V100, "470.256.02", '[packages]\nvllm = "0.25.1"', "wheels need 525"),
        (V100, "570.86.15", 'gpus = 2\n[packages]\nvllm = "0.25.1"', "lower target.gpus"),
    ],
)
def test_a_spec_is_refused_on_an_unfit_host_before_it_is_built(scene, host, model, driver, more, said):
    host(model, driver=driver)
    spec = scene.spec("a", 'repo = "org/model"', f'[target]\nkind = "cuda"\n{more}\n')
    refused = scene.ttbundle("serve", spec)
    assert (refused.returncode, said in refused.stderr) == (3, True)
    assert not (scene / "a").exists()


def test_ps_shows_a_servers_gpu_and_exec_locks_another(scene, host, build):
    gpus = host(H100, H100)
    build("a", 1, gpus)
    scene.serve("a")
    assert gpus.address(0) in scene.must("ps", "--json").stdout
    script = f'echo "$CUDA_VISIBLE_DEVICES"; flock -n -E 75 {gpus.pci(1)} true'
    inside = scene.ttbundle("exec", "a", "--", "sh", "-c", script)
    assert (inside.stdout.split(), inside.returncode) == ([gpus.uuids(1)], 75)


def test_the_exported_container_shares_the_hosts_locks_on_pci_devices(scene, build):
    """A container has a network namespace, and so a sysfs, of its own. This uses the real kernel's."""
    device = next(Path("/sys/bus/pci/devices").glob("*"), None)
    if not device or run("unshare", "-nm", "mount", "-t", "sysfs", "none", scene.folder).returncode:
        pytest.skip("this needs a PCI device, and the right to mount a sysfs")
    build("a")
    mounts = re.findall(r"-v (/sys\S+):\1:ro", scene.must("export", "container", "a").stdout)
    script = """set -e; new=$1 device=$2; shift 2; mount -t sysfs none "$new/sys"
        for path; do mount --bind -o ro "$path" "$new$path"; done; flock -n -E 75 "$new$device" true"""
    (scene / "sys").mkdir()
    container = ("unshare", "-nm", "sh", "-c", script, "-", scene.folder, device)
    with locked(device, folder=True):
        assert [run(*container, *paths).returncode for paths in ([], mounts)] == [0, 75]
