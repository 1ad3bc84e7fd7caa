"""The status is true, and a stop stops."""

import fcntl
import os
import shutil
import signal
import socket
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import ThreadingHTTPServer
from pathlib import Path
from threading import Timer

import pytest
from support.scene import COMMIT
from support.scripted import Script, handler
from support.stand_in import about, eventually

from ttbundle.runtime import control
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.locks import is_in_use, not_in_use
from ttbundle.runtime.base.processes import is_running
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.engine.exposure import Exposure
from ttbundle.runtime.engine.readiness import wait_for_first_answer
from ttbundle.runtime.supervise import snapshot


def test_two_bundles_that_share_a_state_see_only_their_own_servers(scene):
    scene.env["TTBUNDLE_STATE_DIR"] = str(scene / "state")
    scene.cpu_bundle("a")
    scene.cpu_bundle("b", fill=2)
    scene.serve("b")
    assert scene.ttbundle("status", "a").returncode == 1
    scene.ttbundle("stop", "a")
    scene.must("status", "b")


def test_a_server_whose_output_nobody_reads_can_be_stopped(scene):
    bundle, (reader, writer) = scene.cpu_bundle("a"), os.pipe()
    command = [bundle / "run.sh", "--port", "0"]
    with subprocess.Popen(command, env=scene.env, stdout=writer, stderr=writer) as server:
        try:
            eventually(lambda: scene.run_sh("a", "--status").returncode == 0)
            filler = os.open(f"/proc/self/fd/{writer}", os.O_WRONLY | os.O_NONBLOCK)
            with suppress(BlockingIOError):
                while os.write(filler, b"x"):
                    pass
            assert scene.run("timeout", "20", bundle / "run.sh", "--stop", "--force").returncode == 0
        finally:
            os.close(reader)
            server.terminate()


def test_a_frozen_engine_with_work_is_unresponsive_until_it_moves_and_then_fails_in_time(host):
    process, seen = host.serve("--hang-timeout", "5")
    os.kill(seen["engine"], signal.SIGSTOP)
    with pytest.raises(TimeoutError):  # The hang is noticed though its only client has given up.
        host.ask(timeout=0.1)
    host.reach("unresponsive")
    eventually(lambda: host.ask("/health") == 503)
    os.kill(seen["engine"], signal.SIGCONT)
    host.reach("ready")
    eventually(lambda: host.ask("/health") == 200)
    os.kill(seen["engine"], signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        host.ask(timeout=0.1)
    assert "made no progress" in host.reach("failed").detail
    assert process.wait() == 1
    assert not is_running(seen["engine"])


def test_a_frozen_api_server_is_unresponsive_and_status_exits_1(host):
    _, seen = host.serve("--hang-timeout", "9")
    os.kill(seen["server"], signal.SIGSTOP)
    host.reach("unresponsive")
    assert host.run("--status").returncode == 1


def test_a_long_answer_or_compilation_is_no_hang_and_an_idle_engine_is_left_alone(host):
    host.serve("--hang-timeout", "3")
    assert host.ask(seconds=4) == 200
    assert host.ask(compilers=12) == 200
    time.sleep(1)
    steps = about(host.port)["steps"]
    time.sleep(1)
    assert (about(host.port)["steps"], host.status().state) == (steps, "ready")


@pytest.mark.parametrize("key", ["", "k3y"])
def test_a_vllm_that_ignores_the_guard_is_never_ready(host, key):
    done = host.run("--port", host.port, "--env", "STAND_IN=unguarded", VLLM_API_KEY=key)
    assert (done.returncode, host.status().seconds_to_ready) == (1, None)
    assert "without the guard" in host.status().detail


def test_the_first_request_outwaits_a_listen_queue_that_health_checks_have_filled(monkeypatch):
    def impatient(self, address, connect=socket.socket.connect):
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_SYNCNT, 1)  # The kernel gives up in 3 s, not 127.
        connect(self, address)

    script = Script()
    with ThreadingHTTPServer(("127.0.0.1", 0), handler(script)) as server:
        server.socket.listen(0)
        socket.create_connection(server.server_address).close()
        monkeypatch.setattr(socket.socket, "connect", impatient)
        Timer(4, server.serve_forever, [0.01]).start()
        try:
            wait_for_first_answer(Exposure(*server.server_address, ""), "completion", lambda: True)
        finally:
            server.shutdown()
    assert len(script.seen) == 1


def test_a_stop_refuses_new_requests_and_lets_those_under_way_finish_for_as_long_as_asked(host):
    process, _ = host.serve("--shutdown-timeout", "3")
    with ThreadPoolExecutor() as pool:
        short, endless = (pool.submit(host.ask, seconds=seconds) for seconds in (2, 600))
        eventually(lambda: about(host.port)["requests"] == 2)
        process.terminate()
        began = time.monotonic()
        assert host.reach("stopping").stop_seconds == 53
        eventually(lambda: host.ask("/health") == 503)
        assert (host.ask(), short.result()) == (503, 200)
        assert isinstance(endless.exception(), ConnectionError)
        assert 3 <= time.monotonic() - began < 9
    assert process.wait() == 0
    # vLLM would kill an engine that still had a request, which it does at once with data parallelism.
    assert "closing gently" in host.output


def test_a_shutdown_timeout_lets_a_request_outlast_the_usual_ten_seconds(host):
    process, _ = host.serve("--shutdown-timeout", "300")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(host.ask, seconds=11.5)
        eventually(lambda: about(host.port)["requests"])
        assert host.run("--stop").returncode == 0
    assert (answer.result(), process.wait()) == (200, 0)


def test_a_data_parallel_stop_waits_for_the_requests_of_every_api_server(host):
    process, first = host.serve("--data-parallel-size", "2")
    with ThreadPoolExecutor() as pool:
        os.kill(first["server"], signal.SIGSTOP)  # The other one then accepts the connections.
        answer = pool.submit(host.ask, seconds=3)
        eventually(lambda: about(host.port)["requests"])
        os.kill(first["server"], signal.SIGCONT)
        process.terminate()
    assert (answer.result(), process.wait()) == (200, 0)
    assert host.output.count("closing gently") == 2


def test_a_stop_during_loading_lets_the_engine_close_its_chips(host):
    process = host.spawn("--env", "STAND_IN=slow-engine")
    eventually(lambda: "the engine has its chips open" in host.output)
    process.terminate()
    assert (process.wait(30), "the engine has closed its chips" in host.output) == (143, True)


def test_a_stop_that_arrives_inside_a_finalizer_is_not_lost(host, tmp_path):
    host.bundle = shutil.copytree(host.bundle, tmp_path / "bundle", symlinks=True)
    with (host.bundle / ".ttbundle/ttbundle/runtime/supervise/inner.py").open("a") as module:
        module.write(
            "import weakref\ndef seed_caches(_): weakref.finalize({*()}, os.kill, os.getpid(), 15)\n"
        )
    assert (host.spawn().wait(30), host.status().state) == (143, "stopped")


def test_a_server_on_another_host_of_a_network_disk_is_seen_and_its_files_are_kept(scene, monkeypatch):
    def flock_as_on_nfs(descriptor, operation, flock=fcntl.flock):
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):  # The lock on a folder stays on its own host.
            flock(descriptor, operation)

    root = scene.cpu_bundle("a", f'repo = "org/model"\nrevision = "{COMMIT}"')
    port, _ = scene.serve("a")
    monkeypatch.setattr(fcntl, "flock", flock_as_on_nfs)
    status = control.find(open_bundle(root, {}))
    assert (status.state, status.port) == ("ready", port)
    for folder in map(Path, (status.venv, *status.weights)):
        assert is_in_use(folder)
        with pytest.raises(Failure, match="a server is running"):
            not_in_use(folder)
    assert snapshot._claim_folder(root) != Path(status.snapshot)
    scene.must("stop", "a")
    assert not is_in_use(Path(status.venv))


def test_a_stop_ends_a_launcher_that_is_suspended_and_was_started_deaf_to_signals(host):
    deaf = ["bash", "-c", 'trap "" TERM INT QUIT CHLD; exec "$@"', "-"]
    process, seen = host.serve(prefix=deaf)
    for pid in (process.pid, seen["supervisor"], seen["server"]):
        os.kill(pid, signal.SIGSTOP)
    assert host.run("--stop").returncode == 0
    assert (process.wait(), "closing gently" in host.output) == (0, True)


def test_a_crashed_or_hung_engine_is_restarted_on_the_same_socket(host):
    process, seen = host.serve("--restart-on-failure", "--hang-timeout", "2")
    for count, number in enumerate((signal.SIGKILL, signal.SIGSTOP), 1):
        os.kill(seen["engine"], number)
        with suppress(OSError):
            host.ask(timeout=0.1)
        assert host.reach("restarting").restarts == count
        eventually(lambda pid=seen["server"]: not is_running(pid))
        assert host.ask() == 200  # It waits in the socket's queue.
        host.reach("ready")
        before, seen = seen, about(host.port)
        assert not any(is_running(before[name]) for name in ("engine", "stray"))
    assert "Restarting in 2 s: the engine has had work and made no progress" in host.output
    assert host.run("--stop").returncode == process.wait() == 0


def test_restarts_give_up_on_an_engine_that_never_comes_up(host, tmp_path):
    arguments = ("--restart-on-failure", "--env", f"STAND_IN_BROKEN_IF={tmp_path / 'broken'}")
    process, seen = host.serve(*arguments)
    (tmp_path / "broken").touch()
    os.kill(seen["server"], signal.SIGKILL)
    assert process.wait() == 1
    assert (host.status().state, host.status().restarts) == ("failed", 3)
    assert "gave up" in host.status().hint
    assert host.run("--port", host.port, *arguments).returncode == 1
    assert host.status().restarts == 0


def test_a_refused_start_reaches_python_as_its_own_failure(host):
    with pytest.raises(Failure) as refused:
        control.start(open_bundle(host.bundle, host.env), ["--profile", "none"], host.env)
    failure = refused.value
    assert (failure.message, failure.exit_code) == ("tiny has no profile 'none'", 2)
    assert failure.hint.startswith("Choose one of")
