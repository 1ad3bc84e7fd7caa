"""A server runs one version of its bundle, and a start never passes an edit over in silence."""

import json
import shutil
import subprocess
from pathlib import Path

from support.bundles import free_port, succeeds
from support.small import put
from support.stand_in import about, eventually

from ttbundle.runtime.base.files import swap_in
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.supervise.status import read_status


def test_an_edit_of_the_bundles_spec_is_not_ignored(scene):
    scene.cpu_bundle("a", more="[serve]\nmax_model_len = 1024\n")
    scene.edit("a/bundle.toml", "1024", "4096")
    result = scene.run_sh("a", "--detach", "--port", "0")
    assert result.returncode
    assert "bundle.toml" in result.stderr
    assert "ttbundle build" in result.stderr


def test_a_server_keeps_its_version_through_a_rebuild(scene):
    scene.cards("p150a")
    paused, resume, port = scene / "paused", scene / "resume", free_port()
    pause = f"os.system('touch {paused}; until [ -e {resume} ]; do sleep .1; done')"
    scene.tt_bundle(f'[__import__("early").V, {pause}, __import__("late").V][::2]')

    def build(version):
        for name in ("early", "late"):
            put(scene / f"adapter/{name}.py", f"V = {version}")
        scene.must("build", "tt.toml")

    build(1)
    succeeds(scene.run_sh("tt", "--detach", "--no-wait", "--port", port))
    eventually(paused.exists)
    build(2)
    resume.touch()
    assert about(port)["model"]["loaded"] == "[1, 1]"
    assert "restart" in scene.run_sh("tt", "--status").stdout


def test_a_start_that_waits_keeps_its_launcher_and_plan_whatever_replaces_them(scene):
    scene.cards("p150a")
    shutil.copytree(scene.tt_bundle(), scene / "other", symlinks=True)
    scene.serve("other")
    port = free_port()
    succeeds(scene.run_sh("tt", "--detach", "--no-wait", "--port", port, "--wait", "60"))
    eventually(lambda: "waiting" in scene.run_sh("tt", "--status").stdout)
    assert "restart" not in scene.run_sh("tt", "--status").stdout
    (scene / "tt/.ttbundle").rename(scene / "aside")
    try:
        succeeds(scene.run_sh("other", "--stop"))
        eventually(lambda: read_status(scene / "tt", port).state in ("ready", "failed"))
    finally:
        (scene / "aside").rename(scene / "tt/.ttbundle")
    scene.must("status", "tt")
    scene.edit("tt.toml", "1024", "2048")
    scene.must("build", "tt.toml")
    assert json.loads(scene.must("status", "tt", "--json").stdout)[0]["restart_due"]


def test_a_start_that_meets_a_rebuild_runs_the_new_launcher(scene):
    root = scene.cpu_bundle("a")
    command = [root / "run.sh", "--detach", "--port", "0"]
    with locked(root, folder=True):
        start = subprocess.Popen(command, env=scene.env, stderr=subprocess.PIPE, text=True)
        assert "Waiting" in start.stderr.readline()
        shutil.copytree(root / ".ttbundle", scene / "new")
        (scene / "new/ttbundle/runtime/run.py").write_text("raise SystemExit('the new launcher')")
        swap_in(scene / "new", root / ".ttbundle")
    assert "the new launcher" in start.communicate()[1]


def test_a_traceback_names_the_bundles_file_and_not_its_copy(scene):
    scene.cards("p150a")
    scene.tt_bundle("1 / 0")
    assert scene.run_sh("tt", "--detach", "--port", "0").returncode
    assert f'File "{scene / "tt/vllm_models/tt/mine.py"}", line' in scene.must("logs", "tt").stdout


def test_an_edit_inside_a_snapshot_is_saved_when_the_next_start_replaces_it(scene):
    root = scene.cpu_bundle("a")
    (root / "vllm_models").mkdir(exist_ok=True)
    (root / "vllm_models/checkout").symlink_to(scene / "a-model")
    port, _ = scene.serve("a")
    put(Path(read_status(root, port).snapshot, "notes.txt"), "mine")
    put(Path(read_status(root, port).snapshot, ".ttbundle/main.py"), "edited")
    (link := Path(read_status(root, port).snapshot, "vllm_models/checkout")).unlink()
    put(link, "in place of a link")
    scene.must("stop", "a")
    scene.serve("a")
    saved = {path.read_text() for path in (root / ".saved").rglob("*") if path.is_file()}
    assert saved == {"mine", "edited", "in place of a link"}


def test_a_start_copies_the_code_again_only_if_either_side_was_touched(scene):
    root = scene.cpu_bundle("a")

    def start():
        port, _ = scene.serve("a")
        scene.must("stop", "a")
        return Path(read_status(root, port).snapshot, ".ttbundle/main.py")

    copied = start().stat().st_ctime_ns
    assert start().stat().st_ctime_ns == copied
    original = root / ".ttbundle/main.py"
    original.write_text(original.read_text().replace("Where", "WHERE"))
    assert start().read_text() == original.read_text()


def test_a_changed_source_is_rebuilt_by_its_name_refused_by_its_folder_and_said_by_run_sh(scene):
    scene.cards("p150a")
    scene.tt_bundle('"first"')
    scene.edit("adapter/mine.py", "first", "second")
    refused = scene.ttbundle("serve", "./tt", "--detach", "--port", "0")
    assert refused.returncode == 2
    assert "adapter/mine.py has changed" in refused.stderr
    assert "ttbundle build" in refused.stderr
    assert "adapter/mine.py has changed" in succeeds(scene.run_sh("tt", "--detach", "--port", "0")).stderr
    scene.must("stop", "tt")
    started = scene.must("serve", "tt", "--detach", "--json", "--port", "0")
    assert "has changed" not in started.stderr
    assert about(json.loads(started.stdout)["port"])["model"]["loaded"] == "second"
    assert scene.holding("tt/.ttbundle", bytes(scene / "adapter")) == []


def test_a_venv_of_another_lock_is_said(scene):
    scene.cpu_bundle("a")
    started = succeeds(scene.run_sh("a", "--detach", "--port", "0", VENV=str(scene / "elsewhere")))
    assert f"Ignoring VENV={scene / 'elsewhere'}" in started.stderr


def test_an_added_adapter_file_and_a_new_checkpoint_are_noticed_but_litter_and_deleted_weights_are_not(scene):
    def said():
        return scene.ttbundle("serve", "./tt", "--profile", "none").stderr  # Nothing starts.

    scene.tt_bundle()
    for name in ("adapter/__pycache__/mine.pyc", "adapter/.mine.py.swp", "model/train.log"):
        put(scene / name)
    assert "has changed" not in said()
    added = put(scene / "adapter/kernels/new.cpp")
    assert f"{added} has changed" in said()
    added.unlink()
    assert f"{scene.model('model', 2)}/" in said()
    shutil.rmtree(scene / "model")
    assert "has changed" not in said()
