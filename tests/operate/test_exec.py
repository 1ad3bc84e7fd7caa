import json
import signal
import subprocess
import sys

import pytest
from support.bundles import succeeds

POISON = ["sh", "-c", 'ls "$TT_CACHE_PATH"; echo 666 > "$TT_CACHE_PATH/w.tensorbin"']


@pytest.fixture
def tt(scene):
    scene.tt_bundle()
    scene.cards("p150")
    return scene


def test_a_command_gets_the_servers_environment_and_adapter_where_the_caller_stands(tt):
    planned = json.loads(tt.run_sh("tt", "--print-json").stdout)["env"]
    code = "import json, os, mine; open(os.environ['HF_MODEL'] + '/config.json');"
    code += "print(json.dumps([os.getcwd(), mine.__file__, dict(os.environ)]))"
    done = tt.must("exec", "tt", "--env", "A=b", "--", "python", "-c", code, STRAY="1", TERM="vt100")
    cwd, adapter, env = json.loads(done.stdout)
    assert (cwd, adapter) == (str(tt.folder), str(tt / "tt/vllm_models/tt/mine.py"))
    for name in ("MESH_DEVICE", "TT_VISIBLE_DEVICES", "TTBUNDLE_KERNEL_CACHE", "STAND_IN_MODEL"):
        assert env[name] == planned[name]
    assert (env["A"], env["TERM"], env.get("STRAY")) == ("b", "vt100", None)


def test_its_words_its_input_and_its_ending_are_its_own(scene):
    root = scene.cpu_bundle("m")
    words = ["--help", "--", "", "--exec", "a b", "--json", "--detach"]
    for command in (["ttbundle", "exec", "m", "--"], [root / "run.sh", "--exec"]):
        assert scene.run(*command, "printf", "%s\n", *words).stdout.splitlines() == words
        assert scene.run(*command, "sh", "-c", "exit 42").returncode == 42
    assert scene.ttbundle("exec", "m", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    assert (
        scene.run("sh", "-c", "echo 'type -P python' | ttbundle exec m").stdout == f"{root}/venv/bin/python\n"
    )
    missing = scene.ttbundle("exec", "m", "--", "no-such-program")
    assert (missing.returncode, "uv pip install" in missing.stderr) == (127, True)


def test_the_chips_are_locked_for_exactly_as_long_as_it_runs(tt):
    script = "exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-; echo up; read line"
    command = [sys.executable, "-m", "ttbundle", "exec", tt / "tt", "--", "sh", "-c", script]
    with subprocess.Popen(command, env=tt.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        assert shell.stdout.readline() == b"up\n"
        refused = tt.run_sh("tt", "--detach", "--port", "0")
        assert (refused.returncode, f"pid {shell.pid}" in refused.stderr) == (3, True)
    tt.must("exec", "tt", "true")


def test_what_it_writes_among_the_tensors_never_reaches_a_server(tt):
    for options in ([], ["--keep-tensors"]):
        for _ in ("cold", "warm"):
            tt.must("exec", "tt", *options, "--", *POISON)
            port, seen = tt.serve("tt", *options)
            assert seen["model"] == {"needed": "1", "loaded": "1"}
            succeeds(tt.run_sh("tt", "--stop", "--port", port))


def test_it_starts_with_no_tensors_unless_asked_to_keep_them_and_pruning_takes_them(tt):
    name = "w_dtype_BFLOAT16_layout_TILE.tensorbin"
    convert = [word.replace("w.tensorbin", name) for word in POISON]
    found = [
        tt.must("exec", "tt", *more, "--", *convert).stdout for more in [[]] * 2 + [["--keep-tensors"]] * 2
    ]
    assert found == ["", "", "", f"{name}\n"]
    tt.must("caches", "tt", "--prune")
    assert not tt.holding("tt/.tt_cache", b"666\n")


def test_what_it_leaves_there_that_is_not_a_converted_weight_is_saved(tt):
    assert [tt.must("exec", "tt", "--", *POISON).stdout for _ in range(2)] == ["", ""]
    tt.must("caches", "tt", "--prune")
    assert len(tt.holding("tt/.tt_cache", b"666\n")) == 2


def test_it_never_runs_an_adapter_that_is_older_than_its_source(tt):
    tt.edit("adapter/mine.py", "import os", "EDITED = 'yes'\nimport os")
    code = "import mine; print(mine.EDITED)"
    assert "has changed since" in tt.ttbundle("exec", "./tt", "python", "-c", code).stderr
    assert tt.must("exec", "tt", "python", "-c", code).stdout == "yes\n"
