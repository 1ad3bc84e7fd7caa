"""run.sh itself, on a simulated four-chip host, around a stand-in vLLM."""

import json
import os
import signal
import subprocess

import pytest
from support.bundles import clean_env, ttbundle
from support.cards import put
from support.stand_in import about, eventually, run_sh, stand_in_bundle

from ttbundle.runtime.bundle import open_bundle

SPEC = 'name = "{}"\n[weights]\npath = "model"\n[target]\nkind = "tenstorrent"\nmesh = "P150x2"\n'
SPEC += '[adapter]\narch = "LlamaForCausalLM"\nmain_class = "mine:Model"\n'
# What the driver would do when ttnn opens a chip.
OPEN_CHIPS = """
for address in os.environ.get("OPEN", os.environ["TT_VISIBLE_DEVICES"]).split(","):
    Path({files!r}[address]).write_text(str(os.getpid()))
"""


@pytest.fixture
def served(tmp_path, cards, environ):
    """Makes bundles, and stops whatever they serve."""
    made = []

    def make(name):
        made.append(bundle := stand_in_bundle(tmp_path / name, SPEC.format(name)))
        for file in ("ttnn/__init__.py", "ttnn/build/lib/_ttnncpp.so", "vllm_tt_plugin/__init__.py"):
            put(open_bundle(bundle, {}).site_packages / file, "")
        with (bundle / "vllm.py").open("a") as code:
            code.write(OPEN_CHIPS.format(files={cards.address(n): str(cards.pids_file(n)) for n in range(4)}))
        return bundle

    yield make
    for bundle in made:
        run_sh(bundle, "--stop", "--force", **environ)


def detach(bundle, environ, *args):
    command = [bundle / "run.sh", "--detach", "--json", "--port", "0", *args]
    return subprocess.Popen(command, env=clean_env(**environ), stdout=subprocess.PIPE)


def ready(process):
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 0
    return json.loads(output)


def test_two_bundles_get_a_board_each_a_third_is_refused_and_kill_9_frees_the_chips(served, cards, environ):
    one, two, three = map(served, ("one", "two", "three"))
    first, second = map(ready, [detach(one, environ), detach(two, environ)])
    seen = [about(status["port"]) for status in (first, second)]
    assert {each["env"]["TT_VISIBLE_DEVICES"] for each in seen} == {
        cards.addresses(0, 1),
        cards.addresses(2, 3),
    }

    # From here on only the locks tell who contains what, as early in a boot.
    for position in range(4):
        cards.opened_by(position)
    refused = run_sh(three, "--port", "0", **environ)
    assert refused.returncode == 3
    assert f"held by {one} (pid" in refused.stderr
    assert f"held by {two} (pid" in refused.stderr

    queued = detach(three, environ, "--wait", "60")
    eventually(lambda: '"waiting' in run_sh(three, "--status", "--json", **environ).stdout)
    os.kill(first["pid"], signal.SIGKILL)
    assert ready(queued)["chips"] == first["chips"]


def test_a_server_that_opens_other_chips_is_stopped(served, cards, environ):
    args = ("--port", "0", "--env", f"OPEN={cards.addresses(0, 1)}")
    done = run_sh(served("stray"), *args, TT_VISIBLE_DEVICES="2,3", **environ)
    assert done.returncode == 3
    assert "was given 0000:03:00.0, 0000:04:00.0, but runs on 0000:01:00.0, 0000:02:00.0" in done.stderr


def test_with_no_card_run_sh_points_to_the_mock_before_any_download(tmp_path, environ):
    assert ttbundle("build", "qwen36", "-o", tmp_path / "q").returncode == 0
    before = set((tmp_path / "q").rglob("*"))
    done = run_sh(tmp_path / "q", **environ)
    assert (done.returncode, "--mock-mesh" in done.stderr) == (3, True)
    printed = json.loads(run_sh(tmp_path / "q", "--print-json", **environ).stdout)
    assert printed["env"]["MESH_DEVICE"] == "P150x2"
    assert "LD_PRELOAD" in printed["pending"]
    assert set((tmp_path / "q").rglob("*")) == before
