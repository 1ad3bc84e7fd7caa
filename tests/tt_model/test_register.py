import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.bundles import clean_env, free_port, run, ttbundle
from support.stand_in import about, eventually, stand_in_bundle

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.supervise.status import read_status
from ttbundle.ship.tt_model.register import register


@pytest.fixture
def env(tmp_path):
    return clean_env(XDG_CACHE_HOME=str(tmp_path / "their cache"), HF_HUB_OFFLINE="1")


@pytest.fixture
def index(env):
    return Path(env["XDG_CACHE_HOME"], "tt-model/installed.json")


@pytest.fixture
def bundle(tmp_path, env):
    folder = tmp_path / "it's a $(folder) é"
    assert ttbundle("build", "qwen36", "-o", str(folder), env=env).returncode == 0
    return open_bundle(folder, {})


def test_the_real_tt_model_prints_and_lists_a_bundle_and_cannot_delete_it(tt_model, bundle, env):
    shim = Path(json.loads(ttbundle("register", str(bundle.root), "--json", env=env).stdout)["shim"])
    before = sorted(bundle.root.rglob("*"))

    printed = run(tt_model, "serve", "local/qwen36", "--print", "--local-only", "--port", "8123", env=env)
    for part in ("MESH_DEVICE=P150x2", "QWEN36_DRAFTER=dflash2", "--max-model-len 262144", "--port 8123"):
        assert part in printed.stdout, printed.stderr
    assert "--started-by" not in printed.stdout
    assert "local/qwen36  backend=vllm  arch=blackhole" in run(tt_model, "list", env=env).stdout

    assert run(tt_model, "rm", "local/qwen36", env=env).returncode == 0
    assert not shim.exists()
    assert sorted(bundle.root.rglob("*")) == before


def test_tt_models_steps_for_serve_and_stop_end_the_whole_server(tmp_path, env, index):
    """The version that has `stop` is on no index, so this repeats its steps."""
    bundle, port = open_bundle(stand_in_bundle(tmp_path), {}), free_port()
    register(bundle, None, env)
    entry = json.loads(index.read_text())["local/tiny"]
    with tempfile.TemporaryDirectory(dir="/tmp") as runtime:
        # It notes the pid of the shell that becomes run.sh.
        command = ["bash", entry["run_script"], "--port", str(port)]
        server = subprocess.Popen(command, env=env | {"TTBUNDLE_RUNTIME_DIR": runtime})
        try:
            eventually(lambda: getattr(read_status(bundle.state, port), "state", "") == "ready")
            seen = about(port)
            assert entry["install_dir"] in Path(f"/proc/{server.pid}/cmdline").read_text()
        finally:
            os.kill(server.pid, signal.SIGTERM)
            code = server.wait(60)
    assert code == 0
    assert not any(Path(f"/proc/{seen[name]}").exists() for name in ("server", "engine"))


def test_other_entries_stay_and_one_that_is_not_ours_is_not_replaced(bundle, env, index):
    theirs = {"org/model": {"install_dir": "/somewhere"}, "local/qwen36": {"install_dir": "/elsewhere"}}
    index.parent.mkdir(parents=True)
    index.write_text(json.dumps(theirs))
    with pytest.raises(Failure, match="--name"):
        register(bundle, None, env)
    register(bundle, "mine", env)
    entries = json.loads(index.read_text())
    assert entries.pop("local/mine")["self_contained"]
    assert entries == theirs


def test_a_damaged_index_is_left_as_it_is(bundle, env, index):
    index.parent.mkdir(parents=True)
    index.write_text('{"org/model": ')
    with pytest.raises(Failure, match="damaged"):
        register(bundle, None, env)
    assert index.read_text() == '{"org/model": '


def test_an_index_under_tt_models_former_name_is_not_hidden(bundle, env, index):
    (former := index.parents[1] / "tt-kernel").mkdir(parents=True)
    register(bundle, None, env)
    assert "local/qwen36" in json.loads((former / "installed.json").read_text())
    assert not index.parent.exists()


def test_a_name_cannot_lead_out_of_the_shims_folder(bundle, env):
    with pytest.raises(Failure, match="cannot be a tt-model name"):
        register(bundle, "..", env)


def test_after_a_move_the_shim_says_so_and_registering_again_mends_it(bundle, env, tmp_path):
    script = register(bundle, None, env).shim / "run.sh"
    bundle.root.rename(tmp_path / "moved")
    stale = run("bash", script, "--print", env=env)
    assert (stale.returncode, "ttbundle register" in stale.stderr) == (1, True)
    assert register(open_bundle(tmp_path / "moved", {}), None, env).replaced == str(bundle.root)
    assert run("bash", script, "--print", env=env).returncode == 0
