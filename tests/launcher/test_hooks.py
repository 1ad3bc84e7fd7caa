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
from ttbundle.runtime.base.safe_fork import start_in_fork
{before}
print(start_in_fork(lambda: {work})())
"""
SPAWN = """
import multiprocessing, os, signal, sys, time
from ttbundle.runtime.base.processes import open_files
from ttbundle.runtime.engine.prefork import prefork_engine
import early

def engine(name):
    print("SEEN", early.PID != os.getpid(), os.environ.get(name), os.environ.get("SET_BY_IMPORT"), flush=True)
    if name == "LOCAL_WORLD_SIZE":
        os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    prefork_engine(["late"], open_files(), None)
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


LIBRARIES = {
    "vllm/__init__.py": "import os\n__version__ = os.environ['VERSION']\nimport vllm.env_override",
    "vllm/env_override.py": """
def _patch_inductor_fallback_allow_list():
    print("compiler patched")

_patch_inductor_fallback_allow_list()
print("the rest")
""",
    "server.py": """
import gc, sys
from ttbundle.runtime.engine import hooks
finders = list(sys.meta_path)
print(hooks.import_vllm())
assert sys.meta_path == finders and gc.isenabled()
""",
}


@pytest.mark.parametrize(
    ("version", "compiler_off", "said"),
    [
        ("0.25.1", "1", "the rest; True"),
        ("0.25.1", "0", "compiler patched; the rest; True"),
        ("0.99.0", "1", "compiler patched; the rest; False"),
    ],
)
def test_the_compilers_patch_is_skipped_only_on_a_booted_version_that_compiles_nothing(
    tmp_path, version, compiler_off, said
):
    for name, text in LIBRARIES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    done = python(tmp_path / "server.py", VERSION=version, TORCHDYNAMO_DISABLE=compiler_off)
    assert done.stdout.splitlines() == said.split("; ")


QUICK_EXIT = """
import ctypes, sys, threading, time, types
from ttbundle.runtime.engine.hooks import exit_engine

class WorkerBase: pass
class Worker(WorkerBase):
    def __del__(self):
        print("mesh closed")

sys.modules["vllm.v1.worker.worker_base"] = types.SimpleNamespace(WorkerBase=WorkerBase)
threading.Thread(target=lambda worker: time.sleep(60), args=[Worker()], daemon=True).start()
libc, said = ctypes.CDLL(None), ctypes.create_string_buffer(b"driver closed")
libc.__cxa_atexit(libc.puts, said, None)
exit_engine(0)
"""


def test_the_engines_quick_exit_closes_the_mesh_and_then_the_driver():
    assert python("-c", QUICK_EXIT).stdout == "mesh closed\ndriver closed\n"
