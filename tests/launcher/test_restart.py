"""`restart` and `rollback` lose no request, and a version that does not come up costs nothing but time."""

import http.client
import json
import os
import signal
import subprocess
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from support.bundles import succeeds
from support.small import put
from support.stand_in import about, eventually

from ttbundle.runtime.base.processes import descendants, is_running
from ttbundle.runtime.supervise.status import read_incoming, read_status

ROOM = {"spare chips": ("p150a", "p150a"), "no spare chips": ("p150a",)}
either_way = pytest.mark.parametrize("cards", ROOM.values(), ids=ROOM)


def ask(port, key="", **body):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {key}"})
        response = connection.getresponse()
        return response.status, b"Paris" in response.read()


@contextmanager
def steady_requests(port):
    """Keep requests under way throughout the block, and require a whole answer to each."""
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


def test_a_released_launcher_is_refused_and_not_signalled(scene):
    root = scene.cpu_bundle("a")
    port, _ = scene.serve("a")
    record = root / f".run/{port}/status.json"
    record.write_text(
        json.dumps({name: value for name, value in json.loads(record.read_text()).items() if name != "venv"})
    )
    assert "older ttbundle" in scene.ttbundle("restart", "a").stderr
    assert not record.with_name("restart.json").exists()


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
        assert "still holds the other version" in scene.must("rollback", "tt").stderr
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


@either_way
def test_a_stop_during_a_restart_ends_both_versions(scene, cards):
    port = serving(scene, cards)
    with stuck_restart(scene, port) as (restart, _):
        processes = descendants(read_status(scene / "tt", port).pid)
        scene.must("stop", "tt")
        assert "the server ended meanwhile" in restart.communicate()[1]
    assert read_status(scene / "tt", port).state == "stopped"
    assert not any(map(is_running, processes))
