"""smoke on real vLLM, in three boots that share one installed environment."""

import json
import shutil
from pathlib import Path

import pytest
from support.bundles import clean_env, succeeds, ttbundle, write_spec

from ttbundle.runtime.supervise.status import folder_of, is_alive

pytestmark = pytest.mark.stack

KEY = "test-key-0123"
# In float32 its arithmetic differs from the catalog's bfloat16, as a card's does from a CPU's.
COPY = """
name = "copy"
extends = "smollm2"
unset = ["smoke"]
weights.path = "model"
serve.dtype = "float32"
serve.max_model_len = 512
"""
# A damaged model rambles for long, and with this test it is `_against` alone that fails the run.
ALTERED = COPY.replace('unset = ["smoke"]', 'smoke = [{ name = "nothing", command = ["true"] }]')


def zero(shard, tensor):
    with shard.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        start, end = json.loads(file.read(length))[tensor]["data_offsets"]
        file.seek(8 + length + start)
        file.write(bytes(end - start))


def processes_with(text):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [path.parent.name] if text.encode() in path.read_bytes() else []
        except OSError:
            continue
    return found


def test_detach_status_smoke_and_stop_leave_nothing_and_against_tells_altered_tensors(
    cpu_bundle, tmp_path, runtime
):
    env = clean_env(TTBUNDLE_RUNTIME_DIR=runtime, VENV=cpu_bundle / "venv", VLLM_API_KEY=KEY)
    model, copy, spec = tmp_path / "model", tmp_path / "copy", write_spec(tmp_path, COPY)
    shutil.copytree(cpu_bundle / "model-dir", model, copy_function=shutil.copyfile)

    def smoke(bundle, *args):
        done = ttbundle("smoke", bundle, "--json", "-o", tmp_path / "results", *args, env=env)
        assert KEY not in done.stdout + done.stderr
        run = json.loads(done.stdout)
        assert done.returncode == (run["state"] != "passed")
        print(done.stderr)  # With -s, this shows the agreement that the docs quote.
        return run, {result["name"]: result["state"] for result in run["results"]}

    try:
        succeeds(ttbundle("serve", cpu_bundle, "--detach", "--port", 0, env=env))
        status = json.loads(succeeds(ttbundle("status", cpu_bundle, "--json", env=env)).stdout)
        (status,) = [each for each in status if each["state"] == "ready"]
        assert processes_with(str(runtime))

        run, states = smoke(cpu_bundle)
        assert states == {"capital": "passed", "_speed": "passed"}
        assert run["server"]["url"] == status["url"] and all(run["figures"].values())

        succeeds(ttbundle("build", spec, "-o", copy))
        run, states = smoke(copy, "--against", cpu_bundle, "--tier", "full")
        assert states == dict.fromkeys(("capital", "opposite", "json", "_speed", "_against"), "passed")

        zero(model / "model.safetensors", "model.layers.15.mlp.down_proj.weight")
        succeeds(ttbundle("build", write_spec(tmp_path, ALTERED), "-o", copy))
        run, states = smoke(copy, "--against", cpu_bundle)
        assert states == {"nothing": "passed", "_speed": "passed", "_against": "failed"}
        assert run["state"] == "failed" and run["figures"]["agreement"] < 0.9
        assert not (copy / "venv").exists()
        run, _ = smoke(copy, "--url", status["url"], "--model", "smollm2")
        assert "serves other weights" in run["error"]
        assert smoke(cpu_bundle, "--url", status["url"])[0]["state"] == "passed"
        succeeds(ttbundle("status", cpu_bundle, env=env))
    finally:
        stopped = ttbundle("stop", cpu_bundle, env=env)
    succeeds(stopped)
    assert not processes_with(str(runtime)) and not list(runtime.glob("*/tmp-*"))
    assert not is_alive(folder_of(cpu_bundle, status["port"]))
