"""`restart` and `rollback` lose no request, and a version that does not come up costs nothing but time."""

import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from support.bundles import free_port, run, succeeds
from support.hub import tiny_model
from support.scene import COMMIT, SHARD
from support.small import put
from support.stand_in import about, eventually

from ttbundle.runtime.base.processes import children, descendants, is_running
from ttbundle.runtime.base.programs import start
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.control import forget_previous
from ttbundle.runtime.supervise.status import is_alive, read_incoming, read_status

ROOM = {"spare chips": ("p150a", "p150a"), "no spare chips": ("p150a",)}
either_way = pytest.mark.parametrize("cards", ROOM.values(), ids=ROOM)


def ask(port, key="", **body):
    """Return the status of a streamed request, and whether the whole stream came."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        text = json.dumps({"stream": True, **body})
        connection.request("POST", "/v1/completions", text, {"Authorization": f"Bearer {key}"})
        response = connection.getresponse()
        events = response.read().decode().split("\n\n")
        words = [json.loads(each[6:])["choices"][0]["text"] for each in events if each.startswith("data: {")]
        return response.status, "".join(words) == "Paris" and events[-2:] == ["data: [DONE]", ""]


@contextmanager
def steady_requests(port):
    """Keep streams under way throughout the block, and require all of each."""
    outcomes, done = [], threading.Event()

    def client(seconds):
        while not done.is_set():
            try:
                outcomes.append(ask(port, seconds=seconds))
            except (OSError, http.client.HTTPException) as error:
                outcomes.append(repr(error))
                return

    clients = [threading.Thread(target=client, args=(seconds,)) for seconds in (0.05, 0.3, 0.7)]
    for each in clients:
        each.start()
    try:
        yield
    finally:
        done.set()
    for each in clients:
        each.join()
    assert set(outcomes) == {(200, True)}


def rebuild(scene, version):
    """Build tt with a model whose one tensor is this expression."""
    put(scene / "adapter/version.py", f"import os, time\nV = {version}\n")
    scene.must("build", "tt.toml")


def serving(scene, cards, *args):
    scene.cards(*cards)
    put(scene / "adapter/version.py", "V = 1\n")
    scene.tt_bundle('__import__("version").V')
    return scene.serve("tt", *args)[0]


def version_on(port):
    """The version that answers, once the one before it has stopped accepting."""
    return eventually(
        lambda: len(seen := {about(port)["model"]["loaded"] for _ in range(8)}) == 1 and seen.pop()
    )


@either_way
def test_ten_restarts_and_a_rollback_lose_no_request_and_keep_the_pid(scene, cards):
    port = serving(scene, cards)
    before = read_status(scene / "tt", port)
    with steady_requests(port):
        for count in range(1, 11):
            if count in (1, 9):
                rebuild(scene, count + 1)
            succeeds(scene.run_sh("tt", "--restart"))
        assert version_on(port) == "10"
        assert "still contains the other version" in scene.must("rollback", "tt").stderr
        assert version_on(port) == "2"
    after = read_status(scene / "tt", port)
    assert (after.state, after.pid, after.started_at) == ("ready", before.pid, before.started_at)
    processes = descendants(after.pid)
    scene.must("stop", "tt")
    assert not any(map(is_running, processes))
    assert read_status(scene / "tt", port).state == "stopped"
    assert not [*Path(scene.env["TTBUNDLE_RUNTIME_DIR"]).glob("*/tmp-*")]


@either_way
def test_a_restart_into_a_broken_adapter_leaves_the_old_version_serving(scene, cards):
    port = serving(scene, cards)
    engine = about(port)["engine"]
    rebuild(scene, "1 / 0")
    with steady_requests(port):
        failed = scene.ttbundle("restart", "tt")
    assert failed.returncode == 1
    assert "ZeroDivisionError" in scene.must("logs", "tt").stdout
    assert "The old version is serving" in failed.stderr
    assert version_on(port) == "1"
    assert (about(port)["engine"] == engine) == (len(cards) == 2)
    assert "no earlier version" in scene.ttbundle("rollback", "tt").stderr
    rebuild(scene, 3)
    scene.must("restart", "tt")
    assert version_on(port) == "3"


def test_with_no_spare_chips_the_imports_come_before_the_old_version_ends(scene):
    port = serving(scene, ROOM["no spare chips"])
    old, vllm = about(port), next((scene / "tt/venv").rglob("vllm.py"))
    good = vllm.read_text()
    vllm.write_text("raise ImportError('no such vLLM')")
    assert "no such vLLM" in scene.ttbundle("restart", "tt").stderr
    assert about(port)["engine"] == old["engine"]
    noted = f"print(os.path.exists('/proc/{old['engine']}'), file=open({str(scene / 'imports')!r}, 'a'))"
    vllm.write_text(f"{good}\n{noted}\n")
    scene.must("restart", "tt")
    assert (scene / "imports").read_text() == "True\n"


def test_with_spare_chips_and_no_spare_memory_the_old_version_ends_first(scene):
    put(scene / "host/proc/meminfo", "MemAvailable: 1 kB\n")
    serving(scene, ROOM["spare chips"])
    scene.must("restart", "tt")
    assert "no room for both" in scene.must("logs", "tt").stdout


def test_a_start_that_waits_for_the_chips_does_not_get_them_during_a_restart(scene):
    port = serving(scene, ROOM["no spare chips"])
    shutil.copytree(scene / "tt", scene / "other", symlinks=True, ignore=shutil.ignore_patterns(".run"))
    other = free_port()
    succeeds(scene.run_sh("other", "--detach", "--no-wait", "--port", other, "--wait", "600"))
    eventually(lambda: read_status(scene / "other", other).state == "waiting for chips")
    rebuild(scene, "1 / 0")  # The chips then pass to the new version, and back to the old.
    scene.run_sh("tt", "--restart")
    assert (read_status(scene / "tt", port).state, version_on(port)) == ("ready", "1")
    assert read_status(scene / "other", other).state == "waiting for chips"
    scene.must("stop", "tt")
    eventually(lambda: read_status(scene / "other", other).state == "ready")


def test_a_rollback_outlasts_a_crash_until_a_restart_or_a_change(scene):
    def start_again():
        status = read_status(scene / "tt", port)
        os.kill(status.pid, signal.SIGKILL)
        eventually(lambda: not is_alive(Path(status.log).parent))
        return succeeds(scene.run_sh("tt", "--detach", "--port", port)).stderr, version_on(port)

    port = serving(scene, ROOM["spare chips"])
    rebuild(scene, 2)
    scene.must("restart", "tt")
    scene.must("rollback", "tt")
    for _ in range(2):
        said, version = start_again()
        assert ("that a rollback returned to" in said, version) == (True, "1")
    shown = scene.must("status", "tt").stdout
    assert "It was rolled back" in shown and "restart is due" not in shown
    scene.must("restart", "tt")
    assert (version_on(port), "rolled back" in scene.must("status", "tt").stdout) == ("2", False)
    scene.must("rollback", "tt")
    put(Path(read_status(scene / "tt", port).snapshot, "vllm_models/tt/version.py"), "V = 9\n")
    said, version = start_again()
    assert ("Serving the version that was rolled back" in said, version) == (True, "2")
    rebuild(scene, 3)
    scene.must("restart", "tt")
    scene.must("rollback", "tt")
    rebuild(scene, 4)
    assert "restart is due" in scene.must("status", "tt").stdout
    assert start_again()[1] == "4"


def test_a_rollback_outlasts_a_stop_whatever_was_built_before_it_and_started_since(scene):
    port = serving(scene, ROOM["spare chips"])
    rebuild(scene, 2)
    scene.must("restart", "tt")
    rebuild(scene, 3)
    scene.must("rollback", "tt")
    scene.must("stop", "tt")
    for number in range(1, 11):  # So many later records push out any other.
        put(scene / f"tt/.run/{number}/status.json")
    assert scene.serve("tt")[1]["model"]["loaded"] == "3"
    succeeds(scene.run_sh("tt", "--detach", "--port", port))
    assert version_on(port) == "1"


def test_a_rollback_that_was_undone_does_not_outlast_a_change(scene):
    port = serving(scene, ROOM["spare chips"])
    rebuild(scene, 2)
    for command in ("restart", "rollback", "rollback", "stop"):
        scene.must(command, "tt")
    put(scene / "adapter/version.py", "V = 1\n")
    scene.must("build", "tt.toml")
    succeeds(scene.run_sh("tt", "--detach", "--port", port))
    assert version_on(port) == "1"


def test_a_restart_keeps_the_arguments_and_the_key_and_applies_the_new_settings(scene):
    scene.cpu_bundle("a", more="[serve]\nmax_model_len = 1024\n")
    started = scene.run_sh(
        "a", "--detach", "--json", "--port", "0", "--max-num-seqs", "7", VLLM_API_KEY="mine"
    )
    port = json.loads(succeeds(started).stdout)["port"]
    scene.edit("a.toml", "1024", "2048")
    scene.must("build", "a.toml")
    assert not json.loads(scene.must("restart", "a", "--json").stdout)["restart_due"]
    eventually(lambda: {"2048", "7"} <= {*about(port)["argv"]})
    assert (ask(port)[0], ask(port, "mine")[0]) == (401, 200)
    assert "restart is due" not in scene.must("status", "a").stdout


def test_a_request_that_outlasts_a_stops_patience_finishes_in_a_restart(scene):
    scene.cpu_bundle("a")
    port, _ = scene.serve("a", "--shutdown-timeout", "0")
    outcome = []
    client = threading.Thread(target=lambda: outcome.append(ask(port, seconds=5)))
    client.start()
    eventually(lambda: about(port)["requests"])
    scene.must("restart", "a")
    client.join()
    assert outcome == [(200, True)]


@contextmanager
def stuck_restart(scene, port):
    """Yield the command, and the incoming inner launcher, while the new model loads for ever."""
    rebuild(scene, f"[open({str(scene / 'loading')!r}, 'w').write(str(os.getppid())), time.sleep(600)]")
    command = [scene / "tt/run.sh", "--restart"]
    with subprocess.Popen(command, env=scene.env, stderr=subprocess.PIPE, text=True) as restart:
        try:
            yield (
                restart,
                int(eventually(lambda: (scene / "loading").exists() and (scene / "loading").read_text())),
            )
        finally:
            restart.kill()


@either_way
def test_killing_the_incoming_launcher_leaves_the_old_version_and_no_stray(scene, cards):
    port = serving(scene, cards)
    with steady_requests(port), stuck_restart(scene, port) as (restart, incoming):
        assert read_incoming(scene / f"tt/.run/{port}").state == "loading"
        assert read_status(scene / "tt", port).state == ("ready" if len(cards) == 2 else "restarting")
        strays = descendants(incoming)
        os.kill(incoming, signal.SIGKILL)
        assert "The old version is serving" in restart.communicate()[1]
    assert version_on(port) == "1"
    assert not any(map(is_running, strays))


def test_a_failed_restart_says_so_though_a_prune_waits_behind_it(scene):
    port = serving(scene, ROOM["spare chips"])
    with stuck_restart(scene, port) as (restart, incoming):
        prune = threading.Thread(target=forget_previous, args=[open_bundle(scene / "tt", {})])
        prune.start()
        prune.join(0.5)
        os.kill(incoming, signal.SIGKILL)
        assert "The old version is serving" in restart.communicate()[1]
    prune.join()


@either_way
def test_a_stop_during_a_restart_ends_both_versions(scene, cards):
    port = serving(scene, cards)
    with stuck_restart(scene, port) as (restart, _):
        processes = descendants(read_status(scene / "tt", port).pid)
        scene.must("stop", "tt")
        assert "the server ended meanwhile" in restart.communicate()[1]
    assert read_status(scene / "tt", port).state == "stopped"
    assert not any(map(is_running, processes))


def test_new_weights_go_beside_the_old_which_stay_until_the_next_update_or_a_prune(scene):
    def update(fill):
        scene.spec("a", f'repo = "org/model"\nrevision = "{scene.hub.add("org/model", tiny_model(fill))}"')
        scene.must("build", "a.toml")
        folder = Path(
            succeeds(run(sys.executable, scene / "a/prepare_model_dir.py", env=scene.env)).stdout.strip()
        )
        assert served() != folder
        scene.must("restart", "a")
        assert served() == folder
        assert (folder / SHARD).read_bytes() == tiny_model(fill)[SHARD]
        return folder

    def served():
        return Path(read_status(scene / "a", port).weights[0])

    scene.cpu_bundle("a", f'repo = "org/model"\nrevision = "{COMMIT}"')
    port, _ = scene.serve("a")
    first, second = served(), update(2)
    put(first / "notes.md", "my own notes")
    downloads = len(scene.hub.downloads)
    scene.must("rollback", "a")
    eventually(lambda: about(port)["argv"][0] == str(first))
    assert (first / SHARD).read_bytes() == tiny_model()[SHARD]
    scene.must("rollback", "a")
    assert (served(), len(scene.hub.downloads)) == (second, downloads)
    eventually(lambda: len(children(read_status(scene / "a", port).pid)) == 1)
    third = update(3)
    assert {*(scene / "a").glob("model-dir*")} == {second, third}
    assert len(scene.holding("a/.saved", b"my own notes")) == 1
    eventually(lambda: len(children(read_status(scene / "a", port).pid)) == 1)
    scene.must("caches", "a", "--prune")
    assert [*(scene / "a").glob("model-dir*")] == [third]
    assert "no earlier version" in scene.ttbundle("rollback", "a").stderr


def test_a_restart_takes_up_the_weights_that_an_archive_brought(scene):
    scene.cpu_bundle("a", f'repo = "org/model"\nrevision = "{COMMIT}"')
    shutil.copytree(scene / "a", scene / "newer", symlinks=True)
    port, _ = scene.serve("a")
    scene.edit("a.toml", COMMIT, scene.hub.add("org/model", tiny_model(2)))
    scene.must("build", "a.toml", "-o", "newer")
    succeeds(scene.prepare("newer"))
    scene.must("pack", "newer", "--weights", "-o", "a.tar.zst")
    downloads = len(scene.hub.downloads)
    scene.must("unpack", "a.tar.zst", "-o", "a")
    for command, fill in (("restart", 2), ("rollback", 1)):
        (folder,) = json.loads(scene.must(command, "a", "--json").stdout)["weights"]
        assert Path(folder, SHARD).read_bytes() == tiny_model(fill)[SHARD]
    assert (ask(port), len(scene.hub.downloads)) == ((200, True), downloads)


@contextmanager
def reloading(scene):
    """Run `serve --reload`. Yield its port, and a function that makes an edit and waits for these words."""
    scene.started.add("tt")
    port, output = free_port(), scene / "output"
    command = [sys.executable, "-m", "ttbundle", "serve", "tt.toml", "--reload", "--port", str(port)]

    def edit(name, text, outcome):
        count = output.read_text().count(outcome)
        put(scene / name, text)
        eventually(lambda: output.read_text().count(outcome) > count, 60)

    with output.open("w") as file, start(command, env=scene.env, cwd=scene.folder, stderr=file) as reload:
        yield port, edit
        processes = descendants(reload.pid)
        reload.send_signal(signal.SIGINT)
        assert reload.wait(60) == 128 + signal.SIGINT
    assert not any(map(is_running, processes))


def test_reload_follows_edits_and_new_files_and_survives_broken_ones(scene):
    scene.cards("p150a", "p150a")
    put(scene / "adapter/version.py", "V = 1 / 0\n")
    scene.tt_bundle('__import__("version").V')
    with reloading(scene) as (port, edit):
        eventually(lambda: "Waiting for an edit" in (scene / "output").read_text(), 60)
        assert f'File "{scene / "adapter/version.py"}", line 1' in (scene / "output").read_text()
        edit("adapter/version.py", "V = 1\n", "is ready at")
        spec = (scene / "tt.toml").read_text()
        with steady_requests(port):
            edit("tt.toml", "not a spec", "Not reloaded")
            edit("tt.toml", spec, "the same as before")
            edit("adapter/version.py", "from added import V\n", "Not reloaded")
            assert version_on(port) == "1"
            edit("adapter/added.py", "V = 2\n", "Restarted in")
            assert version_on(port) == "2"


def test_reload_takes_up_an_edit_that_another_command_has_built(scene):
    scene.cards("p150a", "p150a")
    put(scene / "adapter/version.py", "V = 1\n")
    scene.tt_bundle('__import__("version").V')
    with reloading(scene) as (port, edit):
        eventually(lambda: "is ready at" in (scene / "output").read_text(), 60)
        wait = f"os.system('until [ -e {scene / 'built'} ]; do sleep .1; done')"
        edit("adapter/version.py", f"import os\nV = {wait}\n", "Reloading")
        eventually(lambda: (new := read_incoming(scene / f"tt/.run/{port}")) and new.state == "loading")
        rebuild(scene, 2)
        put(scene / "built")
        eventually(lambda: version_on(port) == "2")


@either_way
def test_reload_imports_vllm_ahead_and_again_if_more_than_the_adapter_changed(scene, cards):
    def importers():
        return [*map(int, (scene / "imports").read_text().split())]

    def reuses_imports(name, text, before=lambda: None):
        serving = about(port)["server"]
        standby = eventually(lambda: (last := importers()[-1]) != serving and is_running(last) and last)
        before()
        edit(name, text, "Restarted in")
        eventually(lambda: len(children(read_status(scene / "tt", port).pid)) == 2)
        return about(port)["server"] == standby

    scene.cards(*cards)
    put(scene / "adapter/version.py", "V = 1\n")
    scene.tt_bundle('__import__("version").V')
    vllm = next((scene / "tt/venv").rglob("vllm.py"))
    vllm.write_text(f"{vllm.read_text()}\nprint(os.getpid(), file=open({str(scene / 'imports')!r}, 'a'))\n")
    with reloading(scene) as (port, edit):
        eventually(lambda: "is ready at" in (scene / "output").read_text(), 60)
        assert reuses_imports("adapter/version.py", "V = 2\n")
        assert version_on(port) == "2"  # The last version's tensors would say 1.
        # As with `cp -p`, the time of this change is not the file's time.
        assert not reuses_imports("adapter/version.py", "V = 3\n", lambda: os.utime(vllm, (0, 0)))
        assert not reuses_imports("tt.toml", (scene / "tt.toml").read_text() + 'MORE = "1"\n')
        assert (version_on(port), about(port)["env"]["MORE"]) == ("3", "1")
        assert "Checking that" not in (scene / "output").read_text()
