import os
import re
import shutil
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from support.bundles import clean_env, free_port, run, succeeds, ttbundle
from support.stand_in import run_sh
from support.words import arguments

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.engine.command import stop_seconds
from ttbundle.ship.export.systemd import unit

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")


def as_systemd_reads(text, folder):
    (folder / "model.service").write_text(text, encoding="utf-8")
    dump = subprocess.run(
        ["systemd-analyze", "verify", folder / "model.service"],
        env=clean_env(SYSTEMD_LOG_LEVEL="debug"),
        capture_output=True,
        check=True,
    )
    return os.fsdecode(dump.stdout)


def command_in(dump):
    """systemd prints it with C's escapes, inside double quotes where a word needs them."""
    line = os.fsencode(re.search(r"Command Line: (.*)", dump)[1])
    words = (quoted or bare for quoted, bare in re.findall(rb'"((?:\\.|[^"\\])*)"|([^ ]+)', line))
    plain = (re.sub(rb"\\(.)", lambda m: m[1] if m[1] in b"$`" else m[0], word) for word in words)
    return [os.fsdecode(word.decode("unicode_escape").encode("latin-1")) for word in plain]


def settings_of(text):
    return dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))


@needs_systemd
@pytest.mark.parametrize("name", ["qwen36", "tiny", "gpus"])
def test_the_unit_passes_verify_without_a_warning(name, request, tmp_path):
    root, file = request.getfixturevalue(name).root, tmp_path / "model.service"
    assert succeeds(ttbundle("export", "systemd", root, "--user", "daemon", "-o", file)).stdout == ""
    assert "model.service" not in succeeds(run("systemd-analyze", "verify", file)).stderr


@needs_systemd
@settings(max_examples=12)
@given(args=arguments)
def test_paths_and_arguments_reach_systemd_as_they_were_given(tiny, tmp_path_factory, args):
    args = [*args, os.fsdecode(b"latin-\xe9")]
    text = unit(tiny, args, "daemon").text
    dump = as_systemd_reads(text, tmp_path_factory.getbasetemp())
    assert command_in(dump) == ["/bin/bash", str(tiny.root / "run.sh"), *args]
    assert settings_of(text)["ExecStart"].startswith(":"), "or $NAME is replaced when it starts"


@needs_systemd
def test_a_chosen_state_is_the_one_writable_folder(qwen36, tmp_path):
    state = Path("/srv/a b%h $HOME \"c' \\é")
    dump = as_systemd_reads(unit(replace(qwen36, root=Path("/opt/q")), [], "daemon", state).text, tmp_path)
    assert re.findall(r"ReadWritePaths: (.*)", dump) == [str(state)]
    assert f"Environment: TTBUNDLE_STATE_DIR={state}\n" in dump
    assert "ProtectSystem: strict" in dump
    assert "PrivateTmp: yes" in dump


def test_the_units_command_tells_systemd_once_it_answers_and_stops_cleanly(tiny, tmp_path):
    port, address = free_port(), f"ttbundle-test-{os.urandom(8).hex()}"
    found = settings_of(unit(tiny, ["--port", str(port), "--profile", "small"], "daemon").text)
    words = ["--port", str(port), "--profile", "small"]
    assert found["Type"] == "notify"
    assert found["ExecStart"].endswith(" ".join(words))
    env = clean_env(NOTIFY_SOCKET=f"@{address}", TTBUNDLE_STATE_DIR=tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{address}")
        manager.settimeout(30)
        with subprocess.Popen(["/bin/bash", tiny.root / "run.sh", *words], env=env) as server:
            try:
                assert b"READY=1" in manager.recv(4096)
                succeeds(run_sh(tiny.root, "--status", TTBUNDLE_STATE_DIR=tmp_path))
            finally:
                server.terminate()
    assert server.returncode in (0, int(found["SuccessExitStatus"]))


def test_systemd_outwaits_a_cold_boot_and_the_launchers_own_stop(qwen36):
    found = settings_of(unit(qwen36, [], "daemon").text)
    assert int(found["TimeoutStartSec"]) > 60 * 60
    assert int(found["TimeoutStopSec"]) > stop_seconds([])
    slowest = sum(int(found[key]) for key in ("TimeoutStartSec", "TimeoutStopSec", "RestartSec"))
    assert int(found["StartLimitIntervalSec"]) > int(found["StartLimitBurst"]) * slowest
    assert found["KillMode"] == "mixed"


def test_a_server_with_cards_still_sees_them_and_the_other_servers_locks(qwen36, tiny):
    found = settings_of(unit(qwen36, [], "daemon").text)
    assert found["DeviceAllow"] == "char-tenstorrent rw"
    hiding = {"PrivateDevices", "ProtectProc", "ProcSubset", "PrivateIPC", "RemoveIPC", "DynamicUser"}
    assert not hiding & found.keys()
    for bundle, args in ((tiny, []), (qwen36, ["--mock-mesh"])):
        assert settings_of(unit(bundle, args, "daemon").text)["PrivateDevices"] == "yes"


def test_a_bundle_under_tmp_is_not_hidden_from_its_own_service(qwen36):
    assert "PrivateTmp" not in settings_of(unit(replace(qwen36, root=Path("/tmp/q")), [], "daemon").text)


def test_a_relative_file_is_found_from_any_directory(qwen36, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("chat.jinja").touch()
    text = unit(qwen36, ["--chat-template", "chat.jinja", "--wait", "9"], "daemon").text
    assert f"--chat-template {tmp_path}/chat.jinja --wait 9\n" in text


@pytest.mark.skipif(os.getuid() != 0, reason="it makes folders of other users")
def test_it_never_runs_as_root_unasked(qwen36, tmp_path):
    tmp_path.chmod(0o700)
    with pytest.raises(BadUsage, match="may not enter"):
        unit(replace(qwen36, root=tmp_path), [])
    assert settings_of(unit(replace(qwen36, root=Path("/usr")), []).text)["User"] == "ttbundle"
    os.chown(tmp_path, 54321, -1)
    assert settings_of(unit(replace(qwen36, root=tmp_path), []).text)["User"] == "54321"


@needs_systemd
@pytest.mark.parametrize("name", ["qwen36", "gpus"])
def test_a_rootless_unit_asks_for_nothing_that_needs_root(name, request, tmp_path):
    root, file = request.getfixturevalue(name).root, tmp_path / "model.service"
    done = succeeds(ttbundle("export", "systemd", root, "--rootless", "--host", "0.0.0.0", "-o", file))
    assert f"~/.config/ttbundle/{name}.env" in done.stderr
    env = clean_env(XDG_RUNTIME_DIR=tmp_path)
    assert "model.service" not in succeeds(run("systemd-analyze", "--user", "verify", file, env=env)).stderr
    found = settings_of(file.read_text())
    assert not [key for key in found if re.match("User|Protect|Private|Capability|Device|.*Paths", key)]
    assert (found["WantedBy"], found["Type"], found["KillMode"]) == ("default.target", "notify", "mixed")
