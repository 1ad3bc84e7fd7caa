import json
import os
import shutil
import signal

import pytest
from support.bundles import succeeds


def rows_of(scene, *options):
    rows = json.loads(scene.must("ps", "--json", *options).stdout)
    return [row for row in rows if row["folder"].startswith(f"{scene.folder}/")]


def test_a_server_with_a_separate_state_is_reached_by_its_name_from_anywhere(scene, name, elsewhere):
    root, state = scene.cpu_bundle(name), str(scene / "state")
    started = scene.run_sh(name, "--detach", "--json", "--port", "0", TTBUNDLE_STATE_DIR=state)
    url = json.loads(succeeds(started).stdout)["url"]
    try:
        line = next(line for line in elsewhere("ps").stdout.splitlines() if line.startswith(name))
        assert line.split()[:3] == [name, "ready", url]
        assert line.endswith(root.name)
        assert url in succeeds(elsewhere("status", name)).stdout
    finally:
        succeeds(elsewhere("stop", name))
    assert "closing gently" in succeeds(elsewhere("logs", name)).stdout
    assert rows_of(scene) == []
    [row] = rows_of(scene, "--all")
    assert (row["name"], row["state"], row["state_dir"]) == (name, "stopped", state)
    assert row["bytes"] > (root / "bundle.lock").stat().st_size


def test_an_ambiguous_name_is_refused_with_the_choices_and_a_folder_wins(scene, name, elsewhere):
    scene.cpu_bundle(name)
    scene.must("build", f"{name}.toml", "-o", "copy")
    scene.install_stand_in("copy")
    refused = elsewhere("verify", name)
    assert refused.returncode == 2
    assert f"\n  {scene / 'copy'}\n  {scene / name}\n" in refused.stderr

    port, _ = scene.serve("copy")
    running = succeeds(elsewhere("status", name))
    assert f"\n{port}  ready" in running.stdout
    assert str(scene / "copy") in running.stderr
    assert f"no server has run from {scene / name}" in scene.ttbundle("status", name).stderr

    scene.serve(name)
    assert "2 bundles are called" in elsewhere("stop", name).stderr
    assert [row["state"] for row in rows_of(scene)] == ["ready", "ready"]


def test_serve_takes_a_name_and_builds_no_second_bundle(scene, name, elsewhere):
    scene.cpu_bundle(name)
    scene.started.add(name)
    succeeds(elsewhere("serve", name, "--detach", "--port", "0"))
    assert [row["folder"] for row in rows_of(scene)] == [str(scene / name)]
    assert not any((scene / "elsewhere").iterdir())


def test_stale_damaged_and_deleted_bundles_never_break_ps(scene, name, elsewhere):
    scene.cpu_bundle(name)
    for copy in ("gone", "damaged"):
        scene.must("build", f"{name}.toml", "-o", copy)
    shutil.rmtree(scene / "gone")
    (scene / "damaged/.ttbundle/plan.json").write_text("[")
    (scene / "damaged/.run/1").mkdir(parents=True)
    (scene / "damaged/.run/1/status.json").write_text('{"format": 2}')
    for number, text in enumerate(["", "[]", '{"format": 1, "bundle": 3}', '{"format": 99}']):
        (scene / f"store/known/{number}.json").write_text(text)
    scene.serve(name)
    [pid] = [row["pid"] for row in rows_of(scene)]
    try:
        shutil.rmtree(scene / name)
        found = [(row["name"], row["state"]) for row in rows_of(scene, "--all")]
        assert found == [(name, "deleted"), ("damaged", "stopped")]
        succeeds(elsewhere("ps", "--all"))
        assert f"`kill {pid}`" in elsewhere("stop", name).stderr
    finally:
        os.kill(pid, signal.SIGTERM)


def test_a_server_whose_folder_was_moved_is_still_reached_by_its_name(scene, name, elsewhere):
    scene.cpu_bundle(name)
    port, _ = scene.serve(name)
    (scene / name).rename(scene / "moved")
    scene.started.add("moved")
    assert f"\n{port}  ready" in elsewhere("status", name).stdout


@pytest.mark.parametrize("words", [("ps",), ("status", "m"), ("exec", "m", "--", "true")])
def test_the_everyday_commands_load_nothing_that_is_slow_to_import(scene, words):
    scene.cpu_bundle("m")
    said = scene.ttbundle(*words, PYTHONPROFILEIMPORTTIME="1").stderr
    imported = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "ttbundle.operate.names" in imported
    assert not imported & {"click", "pydantic", "ssl", "shutil", "tempfile"}


def test_status_and_exec_do_the_same_whether_or_not_click_parses_them(scene, name, elsewhere):
    scene.cpu_bundle(name)

    def outcome(*words):
        done = elsewhere(*words)
        return done.returncode, done.stdout, done.stderr

    for command, *words in (
        ("status", name),
        ("status", "nothing"),
        ("status", f"../{name}.toml"),
        ("exec", name, "--env", "A=b", "--", "sh", "-c", 'echo "$A" "$@"; exit 7', "-", "--help"),
        ("exec", name, "--status"),
    ):
        assert outcome(command, *words) == outcome(command, "--", *words)
    assert outcome("exec", name, "--help") == outcome("exec", "--help")


def test_serve_leaves_a_commands_own_short_flags_to_it(scene):
    scene.cpu_bundle("m")
    assert scene.must("serve", "m", "--exec", "--", "echo", "-o").stdout == "-o\n"
    assert "--output" in scene.ttbundle("serve", "m", "-o", "elsewhere").stderr
