import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from support.bundles import clean_env, ttbundle
from support.stand_in import about, eventually

from ttbundle.runtime import control
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.supervise import logs
from ttbundle.runtime.supervise.status import folder_of, forget_old, is_alive


def assert_nothing_is_left(host, seen):
    eventually(lambda: not is_alive(folder_of(host.state, host.port)))
    assert [name for name in ("server", "engine", "stray") if Path(f"/proc/{seen[name]}").exists()] == []
    assert not Path(seen["shared"]).exists()
    assert not Path(seen["env"]["TMPDIR"]).exists()
    socket.create_server(("127.0.0.1", host.port)).close()


@pytest.mark.parametrize(
    ("number", "code"),
    [(signal.SIGTERM, 0), (signal.SIGINT, 130), (signal.SIGHUP, 129), (signal.SIGKILL, -9)],
)
def test_any_signal_stops_the_server_gently_and_leaves_nothing(host, number, code):
    process, seen = host.serve()
    os.killpg(process.pid, number)
    assert process.wait() == code
    assert_nothing_is_left(host, seen)
    assert host.status().state == "stopped"
    assert "closing gently" in Path(host.status().log).read_text()


def test_killing_the_inner_supervisor_leaves_nothing_either(host):
    process, seen = host.serve()
    os.kill(seen["supervisor"], signal.SIGKILL)
    assert process.wait() == 137
    assert_nothing_is_left(host, seen)
    assert (host.status().state, host.status().detail) == (
        "failed",
        "the inner launcher was ended by signal 9",
    )


def test_a_hangup_is_ignored_under_nohup(host):
    process, _ = host.serve(prefix=["nohup"])
    process.send_signal(signal.SIGHUP)
    process.terminate()
    assert process.wait() == 0


def test_a_stop_while_loading_ends_it_before_it_was_ever_ready(host):
    process = host.spawn("--env", "STAND_IN=slow")
    eventually(lambda: "engine is up" in host.output)
    assert host.status().state == "loading"
    assert host.run("--status").returncode == 1
    assert host.run("--stop").returncode == 0
    assert process.wait() == 143
    assert (host.status().state, host.status().seconds_to_ready) == ("stopped", None)


def test_force_kills_a_server_that_ignores_sigterm(host):
    _, seen = host.serve("--env", "STAND_IN=stubborn")
    assert host.run("--stop", "--force").returncode == 0
    assert_nothing_is_left(host, seen)


def test_an_engine_that_outlives_its_api_server_gets_time_until_force(host):
    process, seen = host.serve("--env", "STAND_IN=stubborn")
    os.kill(seen["server"], signal.SIGKILL)
    assert "signal 9" in host.reach("failed").detail
    assert Path(f"/proc/{seen['engine']}").exists()
    assert host.run("--stop", "--force").returncode == 0
    assert process.wait() == 137
    assert_nothing_is_left(host, seen)


def test_a_dead_engine_fails_the_server_with_the_cause(host):
    process, seen = host.serve()
    os.kill(seen["engine"], signal.SIGKILL)
    assert "engine died" in host.reach("failed").detail
    assert process.wait() == 1
    assert_nothing_is_left(host, seen)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", "the host ran out of memory"),
        ("ValueError: 4 GiB KV cache is needed", "the context does not fit in the KV cache"),
        (
            "(EngineCore pid=1) ERROR [core.py:1] KeyError: 'x'\n"
            "RuntimeError: Engine core initialization failed.",
            "vLLM failed: KeyError: 'x'",
        ),
    ],
)
def test_a_failed_start_gives_the_cause_the_log_and_vllms_code(host, line, cause):
    done = host.run("--detach", "--port", host.port, "--env", f"STAND_IN_ERROR={line}")
    assert done.returncode == 7
    assert f"error: {cause}" in done.stderr
    assert host.status().log in done.stderr
    assert cause in host.run("--status").stdout


def test_an_argument_that_vllm_refuses_is_bad_usage(host):
    done = host.run("--port", host.port, "--no-such-flag")
    assert done.returncode == 2
    assert "error: vLLM refused its arguments: unrecognized arguments: --no-such-flag" in done.stderr


def test_ready_means_that_a_real_request_was_answered(host):
    done = host.run("--port", host.port, "--env", "STAND_IN=mute")
    assert done.returncode == 1
    assert "answered its first request with 500" in host.status().detail
    assert host.status().seconds_to_ready is None


def test_of_two_starts_on_one_port_the_second_fails_while_the_first_still_loads(host, tmp_path):
    host.spawn("--env", "STAND_IN=slow")
    host.reach("loading")
    for state in (host.state, tmp_path / "another"):
        second = host.run("--port", host.port, TTBUNDLE_STATE_DIR=str(state))
        assert (second.returncode, f"port {host.port} is in use" in second.stderr) == (1, True)
    assert host.status().state == "loading"


def test_detach_status_logs_and_stop_work_in_sequence(host):
    started = host.run("--detach", "--port", host.port, "--profile", "small", VLLM_PLUGINS="x")
    assert f"tiny is ready at http://127.0.0.1:{host.port}/v1" in started.stdout
    assert "Ignoring from your environment: VLLM_PLUGINS" in started.stderr
    seen, env = about(host.port), clean_env(**host.env)
    shown = ttbundle("status", host.bundle, "--json", env=env)
    [status] = json.loads(shown.stdout)
    assert (shown.returncode, status["state"], status["profile"]) == (0, "ready", "small")
    assert status["seconds_to_ready"] > 0
    assert str(host.bundle) in Path(f"/proc/{status['pid']}/cmdline").read_text()
    assert "engine is up" in ttbundle("logs", host.bundle, env=env).stdout
    with subprocess.Popen(
        [host.bundle / "run.sh", "--logs", "-f"], env=env, stdout=subprocess.PIPE
    ) as follower:
        follower.stdout.readline()
        assert ttbundle("stop", host.bundle, env=env).stdout == "Stopped.\n"
        assert b"closing gently" in follower.stdout.read()
    assert_nothing_is_left(host, seen)
    assert host.run("--stop").stdout == f"Nothing is running on port {host.port}.\n"


def test_one_folder_runs_several_servers_and_port_says_which(host):
    bundle, env = open_bundle(host.bundle, host.env), clean_env(**host.env)
    first, second = (control.start(bundle, ["--port", "0"], env).port for _ in range(2))
    for port in (first, second):
        assert "engine is up" in control.log_tail(control.wait_until_ready(bundle, port))
    unsure = host.run("--stop")
    assert (unsure.returncode, "Say which with --port" in unsure.stderr) == (2, True)
    assert control.stop(bundle, first).state == "stopped"
    assert control.find(bundle)[:5:4] == ("ready", second)
    with pytest.raises(Failure, match="is in use"):
        control.start(bundle, ["--port", str(second)], env)


def test_a_record_left_by_a_crash_is_not_ready_and_its_pid_is_not_signalled(host, tmp_path):
    process, _ = host.serve()
    # As after a reboot: the file says "ready", and its pid is some other process's.
    shutil.copytree(host.state / ".run", tmp_path / "rebooted/.run")
    after = {"TTBUNDLE_STATE_DIR": str(tmp_path / "rebooted")}
    shown = host.run("--status", **after)
    assert (shown.returncode, "failed" in shown.stdout, "vanished while ready" in shown.stdout) == (
        1,
        True,
        True,
    )
    assert host.run("--stop", **after).returncode == 0
    assert (process.poll(), host.status().state) == (None, "ready")


def test_the_key_shows_nowhere(host):
    key = "s3cret-key"
    process, seen = host.serve("--host", "localhost", VLLM_API_KEY=f"{key}\n")
    assert seen["env"]["VLLM_API_KEY"] == key
    pids = (process.pid, seen["supervisor"], seen["server"], seen["engine"])
    texts = [Path(f"/proc/{pid}/cmdline").read_text() for pid in pids]
    for path in folder_of(host.state, host.port).iterdir():
        with suppress(FileNotFoundError):  # The file of the boot's phase goes once it is ready.
            texts.append(path.read_text())
    texts += [host.run(flag, VLLM_API_KEY=key).stdout for flag in ("--print", "--print-json", "--status")]
    assert "loading with key ********" in host.output
    assert key not in "".join([host.output, *texts])


def test_systemd_is_told_once_it_is_ready(host):
    name = f"ttbundle-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        systemd.settimeout(30)
        host.spawn(NOTIFY_SOCKET=f"@{name}")
        assert systemd.recv(100) == b"READY=1"
    assert host.status().state == "ready"


def test_cpus_and_nice_reach_the_server(host):
    core = max(os.sched_getaffinity(0))
    _, seen = host.serve("--cpus", str(core), "--nice", "19")
    assert (seen["cpus"], seen["nice"]) == ([core], 19)


@pytest.mark.parametrize(
    ("mode", "again"), [("", False), ("thread", True), ("handle", True), ("rebind", True)]
)
def test_the_engine_reuses_the_imports_only_when_forking_is_safe(host, mode, again):
    _, seen = host.serve("--env", f"STAND_IN={mode}")
    assert seen["imported_again"] == again
    assert seen["engine_env"] == seen["env"]


def test_it_serves_through_a_link_from_an_odd_read_only_folder_and_writes_only_state(host, tmp_path):
    moved = tmp_path / "a b:c=d 'e'"
    shutil.copytree(host.bundle, moved, symlinks=True)
    caller = tmp_path / "caller"
    caller.mkdir()
    for name in ("vllm.py", "json.py", "sitecustomize.py"):
        (caller / name).write_text("raise SystemExit('imported from the caller')")
    (caller / "serve").symlink_to(moved / "run.sh")
    subprocess.run(["chmod", "-R", "a-w", moved, caller], check=True)
    before = sorted(moved.rglob("*"))
    stray = {
        "PYTHONPATH": str(caller),
        "PYTHONHOME": "/nowhere",
        "CDPATH": str(tmp_path),
        "HOME": str(caller),
    }
    command = ["./serve", "--detach", "--port", str(host.port)]
    done = subprocess.run(
        command, cwd=caller, env=clean_env(**host.env | stray), capture_output=True, text=True
    )
    subprocess.run(["chmod", "-R", "u+w", moved, caller], check=True)
    assert done.returncode == 0, done.stderr
    assert about(host.port)["argv"][0] == str(moved / "weights")
    assert sorted(moved.rglob("*")) == before
    assert len(list(caller.iterdir())) == 4


def test_the_printed_shell_repeats_the_launch(host):
    args = ["--env", "TEXT=it's $HOME\n`x` é", "--served-model-name", "a b"]
    process, seen = host.serve(*args, VLLM_API_KEY="k")
    process.terminate()
    process.wait()
    script = host.run("--port", host.port, *args, TT_MODEL_PRINT="1", VLLM_API_KEY="k").stdout
    by_hand = subprocess.Popen(["sh", "-c", script], env={"VLLM_API_KEY": "k", "PATH": os.defpath})

    def answer():
        with suppress(OSError):
            return about(host.port)

    again = eventually(answer)
    for name in ("server", "stray"):
        os.kill(again[name], signal.SIGTERM)
    by_hand.wait()
    Path(again["shared"]).unlink()
    # The printed launch runs the folder's own code, and a real one a snapshot of it.
    snapshot = host.status().snapshot
    assert seen["env"].pop("PYTHONPATH") == f"{snapshot}/.ttbundle:{snapshot}:{host.bundle}"
    assert again["env"].pop("PYTHONPATH") == f"{host.bundle}/.ttbundle:{host.bundle}"
    assert [again[key] for key in ("argv", "env", "cwd")] == [seen[key] for key in ("argv", "env", "cwd")]


def test_a_private_folder_that_others_can_write_to_is_refused(host):
    host.private.mkdir(parents=True)
    host.private.chmod(0o777)
    done = host.run("--port", host.port)
    assert (done.returncode, "TTBUNDLE_RUNTIME_DIR" in done.stderr) == (1, True)


def test_a_separate_state_starts_from_the_caches_in_the_folder(host, tmp_path):
    host.bundle = shutil.copytree(host.bundle, tmp_path / "warm", symlinks=True)
    (host.bundle / ".cache/vllm/modelinfos").mkdir(parents=True)
    (host.bundle / ".cache/vllm/modelinfos/a.json").write_text("{}")
    host.serve()
    assert (host.state / ".cache/vllm/modelinfos/a.json").read_text() == "{}"


def test_a_log_is_bounded_and_its_follower_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "LIMIT", 100)
    log, lines = logs.Log(tmp_path / "server.log"), [b"%09d\n" % number for number in range(95)]
    unwritten = lines.copy()

    def write_some():
        for line in unwritten[:4]:
            log.write(line)
        del unwritten[:4]
        return bool(unwritten)

    monkeypatch.setattr(logs.time, "sleep", lambda _: None)
    assert b"".join(logs.stream(log.path, write_some)) == b"".join(lines)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 200


def test_only_the_last_ten_ended_servers_are_remembered(host):
    for port in range(1, 14):
        folder_of(host.state, port).mkdir(parents=True)
        (folder_of(host.state, port) / "status.json").touch()
        os.utime(folder_of(host.state, port), (port, port))
    forget_old(host.state)
    assert sorted(int(folder.name) for folder in (host.state / ".run").iterdir()) == list(range(4, 14))
    shutil.rmtree(host.state)


def test_help_lists_our_options_or_vllms_and_leaves_no_socket_folder(host):
    assert "--force-greedy" in host.run("--help").stdout
    assert "--enforce-eager" in host.run("--help=all").stdout
    assert list(host.private.iterdir()) == []


def test_a_first_start_can_be_stopped_while_it_installs(host, tmp_path):
    host.bundle = shutil.copytree(host.bundle, tmp_path / "recipe", ignore=shutil.ignore_patterns("venv"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        proxy = f"http://127.0.0.1:{silent.getsockname()[1]}"
        proxies = dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], proxy)
        process = host.spawn(**proxies, no_proxy="", NO_PROXY="", TTBUNDLE_CACHE_DIR=tmp_path / "store")
        host.reach("installing")
        assert host.run("--stop").returncode == 0
    assert (process.wait(), host.status().state) == (143, "stopped")
