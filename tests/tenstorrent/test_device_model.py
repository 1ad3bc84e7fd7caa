"""smollm2-ttnn with the real ttnn, vLLM and plugin: on the mock mesh, and with real kernels on ttsim."""

import json
import os
import re
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import openai
import pytest
from support.bundles import clean_env, run, succeeds, ttbundle, write_spec
from support.stand_in import eventually, run_sh

pytestmark = pytest.mark.stack

# The name is that of the shared install, which saves another.
SPEC = 'extends = "smollm2-ttnn"\nname = "smollm2-tt"\n'
HOUR = 3600


@pytest.fixture
def serve(moved, environ, tmp_path, tmp_path_factory):
    """Serve a spec from the shared install. The tests share one state, and so their compiled kernels."""
    environ["TTBUNDLE_STATE_DIR"] = str(tmp_path_factory.getbasetemp() / "device model")

    def status():
        return json.loads(run_sh(moved, "--status", "--json", "--port", port, **environ).stdout)[0]

    @contextmanager
    def serve(spec, *options, **variables):
        nonlocal port
        succeeds(ttbundle("build", write_spec(tmp_path, spec), "-o", moved))
        start = ("--detach", "--no-wait", "--json", "--port", "0", *options)
        started = json.loads(succeeds(run_sh(moved, *start, **environ, **variables)).stdout)
        port, log = started["port"], Path(started["log"])
        try:
            eventually(lambda: re.search(r"is ready|^error: ", log.read_text(), re.MULTILINE), seconds=HOUR)
            assert status()["state"] == "ready", log.read_text()[-5000:]
            yield openai.OpenAI(base_url=f"{started['url']}/v1", api_key="none", timeout=HOUR, max_retries=0)
            assert "unresponsive" not in log.read_text()
        finally:
            run_sh(moved, "--stop", **environ)

    port = None
    yield serve
    succeeds(ttbundle("build", "smollm2-tt", "-o", moved))


@pytest.fixture
def simulator(environ):
    """The options that start ttsim, on a host with no card that has the real SFPI."""
    library, sfpi = (os.environ.get(f"TTBUNDLE_TEST_{name}") for name in ("SIMULATOR", "SFPI"))
    if not (library and sfpi):
        pytest.skip(
            "ttsim and SFPI are on no package index: name ttsim's library for bh_x2 in "
            "TTBUNDLE_TEST_SIMULATOR, and SFPI's folder in TTBUNDLE_TEST_SFPI"
        )
    link = Path(environ["TTBUNDLE_HOST_ROOT"], "opt/tenstorrent/sfpi")
    link.parent.mkdir(parents=True)
    link.symlink_to(Path(sfpi).resolve(strict=True))
    return "--simulator", Path(library).resolve(strict=True)


def complete(client, prompts, count):
    """Send the prompts in one call, so that the engine has them all at once."""
    extra = {"ignore_eos": True, "return_token_ids": True}
    reply = client.completions.create(
        model="smollm2-tt", prompt=prompts, max_tokens=count, temperature=0, extra_body=extra
    )
    return sorted(reply.choices, key=lambda choice: choice.index)


def steps_taken(client):
    with urlopen(str(client.base_url.join("/metrics"))) as metrics:
        found = re.search(rb"^vllm:iteration_tokens_total_count\S* (\S+)", metrics.read(), re.MULTILINE)
    return float(found[1])


def test_the_adapter_prefills_and_decodes_on_two_mock_chips(serve):
    with serve(SPEC, "--mock-mesh", MESH_DEVICE="P150x2") as client:
        assert [len(choice.token_ids) for choice in complete(client, [[5] * 7, [9] * 9], 3)] == [3, 3]


@pytest.mark.timeout(HOUR)
def test_a_random_model_gives_torchs_tokens_on_two_simulated_chips(simulator, serve, moved, tmp_path):
    script, env = Path(__file__).with_name("tiny_llama.py"), clean_env(LD_LIBRARY_PATH=moved / "venv/lib")
    made = run(moved / "venv/bin/python", "-B", script, tmp_path / "tiny", moved / "model-dir", env=env)
    prompts, expected = zip(*json.loads(succeeds(made).stdout), strict=True)
    with serve(f'{SPEC}[weights]\npath = "tiny"', *simulator, MESH_DEVICE="P150x2") as client:
        assert complete(client, [prompts[0]], 6)[0].token_ids == expected[0]
        before = steps_taken(client)
        assert tuple(choice.token_ids for choice in complete(client, list(prompts), 6)) == expected
        assert steps_taken(client) - before < 12, "the two requests did not run together"


@pytest.mark.timeout(HOUR)
def test_smollm2_knows_the_capital_of_france_on_a_simulated_chip(simulator, serve):
    with serve(SPEC, *simulator) as client:
        assert complete(client, ["The capital of France is"], 1)[0].text == " Paris"
