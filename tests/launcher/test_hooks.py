"""The start-up hooks give way wherever they might change what vLLM does."""

import os
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from support.bundles import run, succeeds
from support.stand_in import about

import ttbundle

IN_FORK = """
import os, threading, time
from ttbundle.runtime.engine.fork import run_in_fork
{before}
print(run_in_fork(lambda: {work}))
"""
SPAWN = """
import multiprocessing, os, signal, sys, time
from ttbundle.runtime.engine.fork import open_descriptors
from ttbundle.runtime.engine.prefork import prefork_engine
import early

def engine(name):
    print("SEEN", early.PID != os.getpid(), os.environ.get(name), os.environ.get("SET_BY_IMPORT"), flush=True)
    if name == "LOCAL_WORLD_SIZE":
        os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    prefork_engine(["late"], open_descriptors(), None)
    os.environ[sys.argv[1]] = "1"
    process = multiprocessing.get_context("spawn").Process(target=engine, args=sys.argv[1:])
    process.start()
    while any(thread.daemon for thread in early.threading.enumerate()):
        time.sleep(0.01)
    process.join()
"""


def python(*args, **env):
    env |= {"PYTHONPATH": str(Path(ttbundle.__file__).parents[1]), "PATH": os.defpath}
    return succeeds(run(sys.executable, "-B", *args, env=env))


@pytest.mark.parametrize(
    ("before", "work", "result"),
    [
        ("ours = os.getpid()", "os.getpid() != ours", "True"),
        ("", "1 / 0", "None"),
        ("", "os.kill(os.getpid(), 9)", "None"),
        ("threading.Thread(target=time.sleep, args=(60,), daemon=True).start()", "1", "None"),
        ("device = open('/dev/zero')", "1", "None"),
    ],
    ids=["clean", "fails", "killed", "thread", "device"],
)
def test_work_in_a_fork_counts_only_if_the_fork_was_safe_and_finished(before, work, result):
    assert python("-c", IN_FORK.format(before=before, work=work)).stdout.strip() == result


@pytest.fixture
def spawn(tmp_path):
    (tmp_path / "early.py").write_text("import os, threading\nPID = os.getpid()")
    (tmp_path / "late.py").write_text("import os\nos.environ['SET_BY_IMPORT'] = 'kept'")
    (tmp_path / "server.py").write_text(SPAWN)
    return lambda name, **env: python(tmp_path / "server.py", name, **env)


@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "VLLM_NEW", "TORCHINDUCTOR_CPP_DYNAMIC_THREADS"])
def test_the_early_fork_gives_way_to_a_variable_that_is_not_known_to_be_harmless(spawn, name):
    done = spawn(name)
    assert "SEEN False 1" in done.stdout
    assert f"{name} changed after the fork" in done.stderr


@pytest.mark.parametrize("name", ["VLLM_USE_V2_MODEL_RUNNER", "TORCHINDUCTOR_CPP_DYNAMIC_THREADS"])
def test_the_early_fork_gets_harmless_variables_and_keeps_those_that_its_imports_set(spawn, name):
    assert "SEEN True 1 kept" in spawn(name, TORCHDYNAMO_DISABLE="1").stdout


def test_the_signal_that_ends_the_engine_is_logged(spawn):
    assert "The engine was ended by signal 9" in spawn("LOCAL_WORLD_SIZE").stderr


@pytest.mark.parametrize(
    "args", [["--plain"], ["--env", "STAND_IN_VERSION=0.99.0"]], ids=["asked", "unbooted"]
)
def test_a_plain_start_has_no_early_fork_and_keeps_the_key(host, args):
    host.spawn(*args, VLLM_API_KEY="key")
    url = host.reach("ready").url
    with pytest.raises(HTTPError, match="401") as refused:
        build_opener(ProxyHandler({})).open(f"{url}/v1/models")
    refused.value.close()
    assert about(host.port)["imported_again"]
    assert ("hooks are off" in host.output) == ("--plain" not in args)
