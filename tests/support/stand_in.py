"""A real bundle around a stand-in vLLM, which starts in a fraction of a second."""

import json
import shutil
import time
import urllib.request
from pathlib import Path

from support.bundles import clean_env, mark_installed, run, succeeds, ttbundle, write_spec

SPEC = """
name = "tiny"
[weights]
path = "model"
[target]
kind = "cpu"
[env]
TINY_SWITCH = "1"
[profiles.small.serve]
max_num_seqs = 2
"""


def stand_in_bundle(folder, spec=SPEC):
    """Build `folder`/bundle. It answers "Paris" to any POST."""
    model = folder / "model"
    model.mkdir(parents=True)
    header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    (model / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    (model / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    (model / "tokenizer.json").write_text("{}")
    bundle = folder / "bundle"
    succeeds(ttbundle("build", write_spec(folder, spec), "-o", bundle))
    mark_installed(bundle)
    # The bundle's root is on the server's PYTHONPATH.
    shutil.copy(Path(__file__).with_name("stand_in_vllm.py"), bundle / "vllm.py")
    return bundle


def run_sh(bundle, *args, cwd=None, **env):
    return run(bundle / "run.sh", *args, env=clean_env(**env), cwd=cwd)


def eventually(look, seconds=30):
    """The first true value that `look` returns."""
    deadline = time.monotonic() + seconds
    while not (value := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def about(port):
    """What the stand-in's processes see."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/about", timeout=30) as response:
        return json.load(response)
