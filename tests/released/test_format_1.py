"""What users stored with ttbundle 0.1.0 opens whole.

format-1.tar.zst is a folder in which that release built, served and stopped two bundles around the stand-in
vLLM: `tt`, with weights from a Hub and a warm cache, and `local`, with local weights. It also contains their
specs, a lock, and `tt` as packed by `pack --weights --warm`. Never make it again with later code.
"""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import zstandard
from support.bundles import succeeds
from support.hub import tiny_model
from support.scene import COMMIT, SHARD
from support.stand_in import eventually

from ttbundle.runtime import control
from ttbundle.runtime.bundle import open_bundle

pytestmark = pytest.mark.skipif(
    not Path("/usr/bin/python3").exists(), reason="the samples' environments run on /usr/bin/python3"
)


@pytest.fixture
def stored(scene):
    with zstandard.open(Path(__file__).with_name("format-1.tar.zst")) as archive:
        subprocess.run(["tar", "-xC", scene.folder], input=archive.read(), check=True)
    scene.env["HF_HUB_OFFLINE"] = "1"
    scene.cards("p150a")
    return scene


def report(scene, *args):
    return json.loads(scene.ttbundle(*args, "--json").stdout)


def test_a_spec_and_its_lock_build_with_no_network(stored):
    stored.must("build", "tt.toml", "-o", "new")
    bundle, lock = open_bundle(stored / "new", {}), json.loads((stored / "tt.lock").read_text())
    assert bundle.plan.weights.hub.revision == COMMIT
    assert {each.sha256 for each in bundle.lock.packages} == {row["sha256"] for row in lock["packages"]}


@pytest.mark.parametrize("name", ["tt", "local"])
def test_a_bundle_verifies_and_shows_its_last_server(stored, name):
    verdict = report(stored, "verify", name)
    assert verdict["ok"], verdict
    assert all(verdict["checked"][part] for part in ("recipe", "packages", "weights"))
    assert [(each["state"], each["port"]) for each in report(stored, "status", name)] == [("stopped", 18000)]
    assert "engine is up" in stored.must("logs", name).stdout


def test_a_cache_is_listed_and_kept_for_the_launcher_that_made_it(stored):
    stored.must("caches", "tt", "--prune")
    assert [each["tensor_bytes"] for each in report(stored, "caches", "tt")] == [len("converted")]


def test_a_bundle_is_packed_with_the_cache_of_its_own_launcher(stored):
    stored.must("pack", "tt", "--weights", "--warm", "-o", "again.tar.zst")
    stored.must("unpack", "again.tar.zst", "-o", "other")
    assert Path(stored.serve("other")[1]["env"]["TT_CACHE_PATH"], "w.tensorbin").read_text() == "converted"


def test_an_archive_unpacks_serves_warm_and_stops(stored):
    stored.must("unpack", "tt.tar.zst", "-o", "other")
    (tensor,) = (stored / "other").glob(".tt_cache/*/tensors/w.tensorbin")
    assert stored.serve("other")[1]["env"]["TT_CACHE_PATH"] == str(tensor.parent)
    assert control.find(open_bundle(stored / "other", {})).state == "ready"
    stored.must("stop", "other")
    assert report(stored, "status", "other")[0]["state"] == "stopped"


@pytest.mark.parametrize("name", ["tt", "local"])
def test_a_rebuilt_bundle_serves_with_nothing_fetched_again(stored, name):
    stored.must("build", f"{name}.toml")
    # The samples' stand-in ignores --middleware, which real vLLM does not and the launcher refuses.
    stand_in = Path(
        shutil.copy(Path(__file__).parents[1] / "support/stand_in_vllm.py", stored / name / "vllm.py")
    )
    model = Path(stored.serve(name)[1]["env"]["HF_MODEL"])
    assert (model / SHARD).read_bytes() == tiny_model()[SHARD]
    succeeds(stored.run_sh(name, "--stop"))
    stand_in.unlink()
    assert report(stored, "verify", name)["ok"]
    assert stored.hub.downloads == []


def test_a_lock_that_does_not_record_its_target_gets_the_right_one(stored):
    bundles = [open_bundle(stored / name, {}) for name in ("tt", "local")]
    assert [each.lock.request.target for each in bundles] == ["tenstorrent", "cpu"]


def test_the_released_launcher_reads_a_lock_that_records_its_target(stored):
    text = open_bundle(stored / "tt", {}).lock.to_bytes().decode()
    assert json.loads(text)["target"] == "tenstorrent"
    (stored / "tt/bundle.lock").write_text(text)
    assert json.loads(succeeds(stored.run_sh("tt", "--print-json")).stdout)["pending"] == []


def test_a_released_launcher_is_told_apart_in_a_shared_state_and_stopped_with_its_output_blocked(stored):
    stored.env["TTBUNDLE_STATE_DIR"], (reader, writer) = str(stored / "state"), os.pipe()
    command = [stored / "local/run.sh", "--port", "0"]
    with subprocess.Popen(command, env=stored.env, stdout=writer, stderr=writer) as server:
        try:
            eventually(lambda: stored.run_sh("local", "--status").returncode == 0)
            assert report(stored, "status", "tt") == []
            assert "launcher of an older ttbundle" in stored.ttbundle("restart", "local").stderr
            filler = os.open(f"/proc/self/fd/{writer}", os.O_WRONLY | os.O_NONBLOCK)
            with suppress(BlockingIOError):
                while os.write(filler, b"x"):
                    pass
            stored.must("stop", "local", "--force")
            assert server.wait(1) == -9
            assert report(stored, "status", "local")[0]["state"] == "stopped"
        finally:
            os.close(reader)
            server.terminate()
