"""Real bundles that ttbundle 0.1.0 installs and packs, in the hands of today's code."""

import json
import os
import shutil
from urllib.request import Request, urlopen

import pytest
from support.bundles import clean_env, run, succeeds, ttbundle

pytestmark = pytest.mark.stack
RELEASED = os.environ.get("TTBUNDLE_TEST_RELEASED")


def answer_of(folder, name, options, env):
    started = succeeds(ttbundle("serve", folder, "--detach", "--json", "--port", "0", *options, env=env))
    try:
        question = {"role": "user", "content": "What is the capital of France?"}
        body = json.dumps({"model": name, "messages": [question], "max_tokens": 8, "temperature": 0})
        url = f"http://127.0.0.1:{json.loads(started.stdout)['port']}/v1/chat/completions"
        with urlopen(Request(url, body.encode(), {"Content-Type": "application/json"})) as response:
            return json.load(response)["choices"][0]["message"]["content"]
    finally:
        succeeds(ttbundle("stop", folder, env=env))


@pytest.mark.skipif(not RELEASED, reason="name the command of ttbundle 0.1.0 in TTBUNDLE_TEST_RELEASED")
@pytest.mark.parametrize("name", ["smollm2", "smollm2-tt"])
def test_it_is_verified_unpacked_served_stopped_and_rebuilt_with_no_hub(name, tmp_path, request):
    on_mesh = name == "smollm2-tt"
    wheel = ["--wheel", request.getfixturevalue("plugin_wheel")] if on_mesh else []
    options = ["--mock-mesh"] if on_mesh else []
    old, unpacked, archive = tmp_path / "old", tmp_path / "unpacked", tmp_path / "old.tar.zst"
    env = clean_env(HF_HOME=tmp_path / "hf", TTBUNDLE_CACHE_DIR=tmp_path / "store")
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    succeeds(run(RELEASED, "build", name, "-o", old, "--install", *wheel, env=env))
    succeeds(run(old / "prepare_model_dir.py", env=env))
    succeeds(run(RELEASED, "pack", old, "--weights", "-o", archive, env=env))

    shutil.rmtree(tmp_path / "hf", ignore_errors=True)
    env["HF_HUB_OFFLINE"] = "1"
    succeeds(ttbundle("verify", old, env=env))
    succeeds(ttbundle("unpack", archive, "-o", unpacked, env=env))
    assert "Paris" in answer_of(unpacked, name, options, env)
    succeeds(ttbundle("verify", unpacked, env=env))
    shutil.rmtree(unpacked)

    succeeds(ttbundle("build", name, "-o", old, "--install", *wheel, env=env))
    assert "Paris" in answer_of(old, name, options, env)
    succeeds(ttbundle("verify", old, env=env))
