import json
import os
import re
import time
from itertools import groupby
from pathlib import Path

import pytest
from support.small import put
from support.stand_in import eventually
from support.terminal import on_terminal, screen

from ttbundle.runtime.engine.phases import Boot, Evidence
from ttbundle.runtime.targets.tenstorrent.caches import Cache, Pair
from ttbundle.runtime.targets.tenstorrent.start import evidence_of

KERNELS = "k/kernels/tt-metal-cache912/kernels"


def boot_in(folder):
    return Boot(evidence_of(Pair(Cache(folder / "t"), Cache(folder / "k"))))


def looked(boot):
    boot.look()
    return str(boot.phase())


def test_the_log_of_a_real_boot_goes_through_the_phases_in_order(tmp_path):
    boot = boot_in(tmp_path)
    lines = Path(__file__).with_name("logs").joinpath("boot.txt").read_bytes().splitlines()
    phases = [boot.read(line) or str(boot.phase()) for line in lines]
    assert [phase for phase, _ in groupby(phases)] == [
        "Starting vLLM",
        "Starting the engine",
        "Opening the mesh",
        "Loading the model",
        "Loading the model: part 1 of 21",
        "Loading the model",
        "Warming up",
        "Starting the API server",
        "Warming up on a first request",
    ]


def test_vllms_count_of_shards_becomes_a_bar():
    boot = Boot(Evidence())
    boot.read(b"Loading safetensors checkpoint shards:  25% Completed | 1/4 [00:02<00:06,  2.00s/it]\n")
    assert boot.phase() == ("Loading the model", "part 2 of 4", 0.25)


def test_only_what_this_boot_adds_to_the_caches_is_counted(tmp_path, monkeypatch):
    for name in ("t/tensors/old.tensorbin", f"{KERNELS}/sdpa/1/brisc/brisc.elf"):
        os.utime(put(tmp_path / name, "old"), (0, 0))
    boot = boot_in(tmp_path)
    time.sleep(0.02)  # A file's time is taken from a coarser clock.
    assert looked(boot) == "Starting vLLM"
    put(tmp_path / "t/tensors/p150/new.tensorbin", "x" * 2000)
    time.sleep(0.02)
    assert looked(boot) == "Converting tensors: 2 kB"
    for name in (
        "2/trisc0/trisc0.elf",
        "2/trisc1/trisc1.elf",
        "3/brisc/brisc.elf",
        "4/brisc/brisc.123456.elf",
    ):
        put(tmp_path / KERNELS / "sdpa" / name, "new")
    assert looked(boot) == "Compiling kernels: 2 so far"
    put(tmp_path / "t/tensors/p150/unseen.tensorbin", "x")
    boot.read(b"GPU KV cache size: 768 tokens\n")
    assert looked(boot) == "Warming up"
    time.sleep(0.02)
    put(tmp_path / KERNELS / "matmul/5/brisc/brisc.elf", "new")
    assert looked(boot) == "Compiling kernels: 3 so far"
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    assert looked(boot) == "Warming up"


# The model is at work on a tensor until the file `go` is there.
SLOW_MODEL = """
def load(args):
    import os, pathlib, time
    print("multidevice with 1 devices and grid (1, 1) is created")
    tensor = pathlib.Path(os.environ["TT_CACHE_PATH"], "w.tensorbin")
    tensor.write_text("x" * 2000)
    while not os.path.exists(os.environ["GO"]):
        tensor.touch()
        time.sleep(0.05)
"""
CONVERTING = "Converting tensors: 2 kB"


@pytest.mark.parametrize("detach", [[], ["--detach"]])
def test_the_terminal_and_status_show_the_same_phase_and_none_of_vllms_log(scene, detach):
    bundle = scene.tt_bundle()
    put(scene / "adapter/mine.py", SLOW_MODEL)
    scene.must("build", "tt.toml")
    scene.started.add("tt")

    def act(written):
        if CONVERTING in written and not (scene / "go").exists():
            assert eventually(lambda: f"\n  {CONVERTING}\n" in scene.run_sh("tt", "--status").stdout)
            (scene / "go").touch()
        if "Its log:" in written:
            assert json.loads(scene.run_sh("tt", "--status", "--json").stdout)[0]["phase"] == ""
            scene.run_sh("tt", "--stop")
            return True
        return False

    command = [bundle / "run.sh", "--mock-mesh", "--port", "0", "--env", f"GO={scene / 'go'}", *detach]
    written = on_terminal(*command, until=act, env=scene.env | {"TERM": "xterm"})
    assert re.search(rf"\[\d+:\d\d\] {CONVERTING}", written)
    assert "multidevice" not in written and "engine is up" not in written
    assert any(line.startswith("tt is ready at") for line in screen(written))
    assert not any(line.startswith("[") for line in screen(written))


def test_a_log_gets_the_phase_too(host):
    host.spawn("--env", "STAND_IN=slow")
    eventually(lambda: re.search(r"(?m)^\[\d+:\d\d\] Starting vLLM$", host.output))
    assert "\x1b" not in host.output
