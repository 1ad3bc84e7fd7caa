"""The real ttnn, vLLM and plugin, on a mock mesh."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from support.bundles import clean_env, free_port, run, succeeds, ttbundle, write_spec
from support.plans import prepare_launch
from support.stand_in import eventually, run_sh

from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.launch.host import lay_out
from ttbundle.runtime.targets.tenstorrent.chips import visible_without_cards
from ttbundle.runtime.targets.tenstorrent.mesh import MESHES, parse_mesh

pytestmark = pytest.mark.stack

OPEN_MESH = """
import json, sys, ttnn, yaml
mesh = ttnn.open_mesh_device(ttnn.MeshShape(*json.loads(sys.argv[1])))
cluster = yaml.load(open(ttnn.cluster.serialize_cluster_descriptor()), yaml.BaseLoader)
print("SEEN", mesh.get_num_devices(), *sorted(cluster["chip_pci_bdfs"].values()))
ttnn.close_mesh_device(mesh)
"""
PLUGINS_RULE = """
import json, sys
from vllm_tt_plugin.worker import _resolve_mesh_grid
print("SEEN", json.dumps([_resolve_mesh_grid(*case) for case in json.loads(sys.argv[1])]))
"""
SFPI_LINKS = ("libgmp.so.10", "libmpfr.so.6", "libmpc.so.3", "libisl.so.23", "libexpat.so.1")
CHANGES = (
    "mkdir mkdirat rename renameat renameat2 unlink unlinkat rmdir "
    "symlink symlinkat link linkat mknodat truncate creat"
)
CALLS = f"{CHANGES} open openat bind listen connect sendto sendmsg sendmmsg"


def traced(log):
    assert shutil.which("strace"), "this test needs strace"
    # A filter on the status keeps each call on one line.
    filters = ["-e", f"trace={','.join(CALLS.split())}", "-e", "status=successful,failed"]
    return ["strace", "-f", "--seccomp-bpf", "-qq", "-yy", "-s", "0", *filters, "-o", log]


def leaks(log, *allowed):
    """A trace's writes beyond the allowed folders, and its listeners and calls beyond loopback."""
    found, text = set(), log.read_text()
    assert "O_CREAT" in text
    for line, call in re.findall(r"^(\d+ +(\w+)\(.*)", text, re.MULTILINE):
        if call == "listen":
            addresses = re.findall(r"<TCP(?:v6)?:\[(.*?)\]>", line)
        else:
            addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"(.*?)"', line) * (call != "bind")
        if not all(re.match(r"\[?((::ffff:)?127\.0\.0\.1|::1\b)", address) for address in addresses):
            found.add(line)
        changes = call in CHANGES.split() or re.search(r"O_WRONLY|O_RDWR|bind\(\d+<UNIX", line)
        # glibc's tmpfile() ignores TMPDIR, but its file never has a name.
        if changes and " = -1 " not in line and "O_EXCL|O_TMPFILE" not in line:
            for folder, name in re.findall(r'(?:<(/[^>]*)>, )?"(.+?)"', line)[-1:]:
                path = Path(folder, name)
                if path.parent == Path("/dev/shm"):
                    found.update([f"{path} is left"] if path.exists() else [])
                elif not any(map(path.is_relative_to, (*allowed, "/dev/null", "/dev/tty", "/proc"))):
                    found.add(line)
    return sorted(found)


def seen(done):
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return re.search(r"^SEEN (.*)", done.stdout, re.MULTILINE)[1]


@pytest.fixture
def state(tmp_path, environ):
    """The shared bundles stay as they are."""
    environ["TTBUNDLE_STATE_DIR"] = str(tmp_path / "my state")
    return tmp_path / "my state"


def in_plan(bundle, environ, *args, argv=("--mock-mesh",), prefix=()):
    plan = prepare_launch(open_bundle(bundle, environ), environ, argv)[1]
    lay_out(plan)
    command = [*prefix, plan.argv[0], "-c", *args]
    return subprocess.run(command, env=plan.env, cwd=plan.cwd, capture_output=True, text=True, timeout=300)


def test_ttnn_and_vllm_import_with_the_discovered_preload(installed, environ, state):
    code = "early = '_ttnncpp' in open('/proc/self/maps').read(); import ttnn, vllm; print('SEEN', early)"
    assert seen(in_plan(installed, environ, code, argv=())) == "True"


def test_a_program_of_the_hosts_finds_sfpis_libraries_in_the_bundle(installed, environ, state):
    env = prepare_launch(open_bundle(installed, environ), environ, ["--mock-mesh"])[1].env
    env = {"LD_LIBRARY_PATH": env["LD_LIBRARY_PATH"], "LD_PRELOAD": " ".join(SFPI_LINKS)}
    mapped = succeeds(run("/bin/cat", "/proc/self/maps", env=env)).stdout
    assert [name for name in SFPI_LINKS if f"{installed}/venv/lib/{name}" not in mapped] == []


def test_ttnn_sees_exactly_the_granted_chips_and_leaks_nothing(installed, environ, state, tmp_path):
    environ |= {"TT_VISIBLE_DEVICES": "3,,2,0", "MESH_DEVICE": "P150x2"}
    done = in_plan(installed, environ, OPEN_MESH, "[1, 2]", prefix=traced(tmp_path / "trace"))
    assert seen(done) == "2 0000:03:00.0 0000:04:00.0"
    assert leaks(tmp_path / "trace", state, environ["TTBUNDLE_RUNTIME_DIR"]) == []


def test_the_trace_shows_a_leak_when_there_is_one(tmp_path):
    code = "import socket; open('leak', 'w'); s = socket.socket(); s.bind(('127.0.0.2', 0)); s.listen()"
    code += "; socket.create_connection(s.getsockname())"
    succeeds(run(*traced(tmp_path / "trace"), sys.executable, "-IB", "-c", code, cwd=tmp_path))
    assert sorted(re.findall(r"(?m)^\d+ +(\w+)", "\n".join(leaks(tmp_path / "trace")))) == [
        "connect",
        "listen",
        "openat",
    ]


@pytest.mark.parametrize("name", ["P150", "(2, 4)"])
def test_the_mock_takes_the_shape_of_the_mesh(installed, environ, state, name):
    mesh = parse_mesh(name)
    done = in_plan(installed, environ | {"MESH_DEVICE": name}, OPEN_MESH, f"[{mesh.rows}, {mesh.columns}]")
    assert seen(done).split()[0] == str(mesh.chips)


def test_serving_with_no_plugin_is_refused_naming_wheel(tmp_path, environ):
    succeeds(ttbundle("build", "smollm2-tt", "-o", tmp_path / "bundle"))
    done = run_sh(tmp_path / "bundle", "--mock-mesh", **environ)
    assert (done.returncode, "--wheel" in done.stderr) == (1, True)


def test_smollm2_tt_answers_on_a_mock_mesh_and_leaks_nothing(moved, environ, state, tmp_path):
    port, home, output = free_port(), tmp_path / "home", tmp_path / "output"
    home.mkdir()
    command = [*traced(tmp_path / "trace"), moved / "run.sh", "--mock-mesh", "--port", str(port)]
    env = clean_env(**environ, HOME=str(home), TT_VISIBLE_DEVICES="2,3")

    def status():
        found = json.loads(run_sh(moved, "--status", "--json", **environ).stdout or "[]")
        return found[0] if found else {}

    with output.open("w") as log:
        server = subprocess.Popen(command, env=env, cwd=home, stdout=log, stderr=log, start_new_session=True)
    try:
        eventually(lambda: server.poll() is not None or "is ready" in output.read_text(), seconds=300)
        assert status().get("state") == "ready", output.read_text()[-5000:]
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(
            model="smollm2-tt", messages=question, temperature=0, max_tokens=16
        )
        assert "Paris" in reply.choices[0].message.content
        assert run_sh(moved, "--stop", **environ).returncode == 0
        server.wait(60)
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()
    assert "MEANINGLESS" in output.read_text()
    assert "HostLlama is on a (1, 2) mesh" in output.read_text()
    assert "Closing devices in cluster completed" in output.read_text().partition("Stopping.")[2]
    assert leaks(tmp_path / "trace", state, environ["TTBUNDLE_RUNTIME_DIR"]) == []
    assert not (state / ".tt_cache").exists()


def test_the_plugins_own_rule_turns_what_we_emit_into_the_mesh(moved, environ, state):
    meshes = [*MESHES, parse_mesh("2x4")]
    cases = [(mesh.name, mesh.chips, ",".join(visible_without_cards(mesh, None))) for mesh in meshes]
    grids = json.loads(seen(in_plan(moved, environ, PLUGINS_RULE, json.dumps(cases))))
    assert grids == [[mesh.rows, mesh.columns] for mesh in meshes]


def test_doctor_opens_the_mesh(moved, environ, state):
    done = ttbundle("doctor", moved, "--mock-mesh", env=clean_env(**environ))
    assert done.returncode == 0, done.stdout
    assert "ttnn opened and closed the mock mesh P150x2" in done.stdout


MISFIT = """import os
import not_there
from vllm.inputs import Renamed

class HostLlama:
    @classmethod
    def initialize_vllm_model(cls, *args, **settings):
        return cls()

    def warmup_model_prefill(self, non_greedy, **settings): ...
"""


@pytest.fixture
def rebuild(moved, tmp_path):
    """Build another adapter into the shared bundle for one test."""

    def rebuild(code, *options):
        write_spec(tmp_path / "adapter", code, "host_llama.py")
        path = write_spec(
            tmp_path, 'extends = "smollm2-tt"\nname = "smollm2-tt"\n[adapter]\ncode = "adapter"'
        )
        return ttbundle("build", path, "-o", moved, *options)

    yield rebuild
    succeeds(ttbundle("build", "smollm2-tt", "-o", moved))


def test_the_install_names_every_mismatch_and_who_disagrees(moved, rebuild):
    done = rebuild(MISFIT, "--install")
    assert done.returncode == 1
    assert f"'not_there' ({moved}/vllm_models/smollm2-tt/host_llama.py, line 2)" in done.stderr
    assert "the model's code and vLLM disagree: ImportError: cannot import name 'Renamed'" in done.stderr
    assert "and the plugin disagree: HostLlama.warmup_model_prefill wants `non_greedy`" in done.stderr
    assert "and the plugin disagree: HostLlama.decode_forward is missing" in done.stderr
    assert "Traceback" not in done.stderr


def test_decode_forward_runs_and_a_bare_assert_in_it_is_named(moved, rebuild, environ, state):
    code = (moved / "vllm_models/smollm2-tt/host_llama.py").read_text()
    code += "\n    def decode_forward(self, **settings):\n        assert not settings\n"
    succeeds(rebuild(code))
    done = run_sh(moved, "--mock-mesh", "--port", "0", **environ)
    place = f"{moved}/vllm_models/smollm2-tt/host_llama.py, line {len(code.splitlines())}"
    assert f"error: vLLM failed: AssertionError ({place})" in done.stderr
