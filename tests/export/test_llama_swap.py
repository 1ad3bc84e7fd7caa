import json
import os
import re
import shlex
import signal
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from support.bundles import clean_env, free_port, succeeds, ttbundle
from support.words import arguments

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle import open_bundle
from ttbundle.ship.export.llama_swap import configuration

KEY = 'a "made-up" \\key'


def loaded(text):
    """llama-swap puts its environment into the text before it parses it."""
    return yaml.safe_load(text.replace("${env.VLLM_API_KEY}", json.dumps(KEY)[1:-1]))


def command_of(model, port):
    """It drops comment lines, joins continued lines and fills in macros with no regard for quotes."""
    lines = [line for line in model["cmd"].split("\n") if not line.strip().startswith("#")]
    lines = [line.strip()[:-1] + " " if line.strip().endswith("\\") else line for line in lines]
    text = "\n".join(lines).replace("${PORT}", str(port))
    assert not re.search(r"\$\{[\w.-]+\}", text), "it expands or refuses any other macro"
    return shlex.split(text)


def ask(url, body=None, **headers):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def first_answer(url, process):
    while True:
        time.sleep(0.25)
        assert process.poll() is None
        with suppress(OSError):
            return ask(url)[0]


@contextmanager
def swapped_in(model, env):
    """Start a model, wait for its health check and stop it, as llama-swap does. Yield its URL."""
    port = free_port()
    url = model["proxy"].replace("${PORT}", str(port))
    with subprocess.Popen(command_of(model, port), env=env, start_new_session=True) as process:
        try:
            while first_answer(url + model["checkEndpoint"], process) != 200:
                pass
            yield url
        finally:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(model["unloadTimeout"])
    with pytest.raises(OSError, match="refused"):
        ask(url)


def test_it_fits_llama_swaps_schema(qwen36, tiny, gpus):
    if not (path := os.environ.get("TTBUNDLE_TEST_LLAMA_SWAP_SCHEMA")):
        pytest.skip("name mostlygeek/llama-swap's config-schema.json in TTBUNDLE_TEST_LLAMA_SWAP_SCHEMA")
    schema = json.loads(Path(path).read_bytes())
    config = loaded(succeeds(ttbundle("export", "llama-swap", qwen36.root, tiny.root, gpus.root)).stdout)
    jsonschema.Draft7Validator(schema).validate(config)
    # The schema lets a misspelt key pass.
    assert config.keys() <= schema["properties"].keys()
    for model in config["models"].values():
        assert model.keys() <= schema["properties"]["models"]["additionalProperties"]["properties"].keys()


def test_each_model_starts_answers_its_callers_and_stops_gently(scene):
    roots = [scene.cpu_bundle(name) for name in ("first", "second")]
    config = loaded(scene.must("export", "llama-swap", *roots).stdout)
    assert config["apiKeys"] == [KEY]
    assert list(config["models"]) == ["first", "second"]
    for name, model in config["models"].items():
        with swapped_in(model, scene.env | {"VLLM_API_KEY": KEY}) as url:
            # It passes the caller's Host and key on as they came.
            body, headers = {"model": name}, {"Host": "models.example:8080", "Authorization": f"Bearer {KEY}"}
            assert b"Paris" in ask(f"{url}/v1/chat/completions", body, **headers)[1]
            assert ask(f"{url}/v1/chat/completions", body)[0] == 401
        assert "closing gently" in scene.must("logs", name).stdout


def test_llama_swap_itself_swaps_the_models_and_routes_an_adapters_name(scene, gpus):
    if not (program := os.environ.get("TTBUNDLE_TEST_LLAMA_SWAP")):
        pytest.skip("name mostlygeek/llama-swap's program in TTBUNDLE_TEST_LLAMA_SWAP")
    first = scene.cpu_bundle("first")
    second = scene.cpu_bundle("second").rename(scene / "a 'b' ${PORT} \\\n#é")
    # The stand-in serves no adapter, but answers to any name.
    adapted = replace(bundle := open_bundle(first, {}), plan=replace(bundle.plan, lora=gpus.plan.lora))
    text = configuration([adapted, open_bundle(second, {})], []).text
    (scene / "models.yaml").write_text(f"{text}startPort: {free_port()}\n")
    address, key = f"127.0.0.1:{free_port()}", 'a"made-up"\\key'
    url, headers = (
        f"http://{address}/v1",
        {"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
    )
    command = [program, "-config", scene / "models.yaml", "-listen", address]
    with subprocess.Popen(command, env=scene.env | {"VLLM_API_KEY": key}) as proxy:
        try:
            assert first_answer(f"{url}/models", proxy) == 401
            listed = json.loads(ask(f"{url}/models", **headers)[1])["data"]
            assert {each["id"] for each in listed} == {"first", "second", "sql"}
            for name, running in (("sql", first), ("first", first), ("second", second)):
                assert b"Paris" in ask(f"{url}/chat/completions", {"model": name}, **headers)[1]
                assert [
                    root for root in (first, second) if not scene.ttbundle("status", root).returncode
                ] == [running]
        finally:
            proxy.terminate()
    assert all("closing gently" in scene.must("logs", root).stdout for root in (first, second))


def test_a_lora_adapters_name_leads_to_its_bundle_and_to_no_other(gpus, tiny):
    assert loaded(configuration([tiny, gpus], []).text)["models"]["gpus"]["aliases"] == ["sql"]
    with pytest.raises(BadUsage, match="both serve sql"):
        configuration([gpus, replace(gpus, plan=replace(gpus.plan, name="other"))], [])


def test_only_no_auth_leaves_the_key_out_and_the_callers_key_is_never_written(tiny):
    env = clean_env(VLLM_API_KEY="PRIVATE")
    assert "PRIVATE" not in succeeds(ttbundle("export", "llama-swap", tiny.root, env=env)).stdout
    config = loaded(succeeds(ttbundle("export", "llama-swap", tiny.root, "--", "--no-auth")).stdout)
    assert "apiKeys" not in config
    assert all("--no-auth" in command_of(model, 1) for model in config["models"].values())


@settings(max_examples=40)
@given(args=arguments)
def test_paths_and_arguments_stay_text(tiny, args):
    args = [args[0], "a: #b", *args[1:], "${PORT}\n #${env.HOME} \\\n"]
    text = configuration([tiny], args).text
    assert text.count("${env.") == 1
    words = ["/bin/bash", str(tiny.root / "run.sh"), *args, "--host", "127.0.0.1", "--port", "5800"]
    assert command_of(loaded(text)["models"]["a: #b"], 5800) == words


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["."], "both serve"),
        (["--", "--port", "9"], "--port cannot be given"),
        (["--", "--served-model-name", "${env.HOME}"], "cannot call a model"),
    ],
)
def test_what_llama_swap_would_misread_is_refused(tiny, more, said):
    done = ttbundle("export", "llama-swap", ".", *more, cwd=tiny.root)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr
