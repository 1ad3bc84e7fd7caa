import json
import re
import shutil
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from support.bundles import clean_env, free_port, offline_env, run, succeeds, ttbundle
from support.stand_in import run_sh
from support.words import arguments

from ttbundle.runtime.bundle import open_bundle
from ttbundle.ship.export.container import containerfile


def steps(text, verb):
    return re.findall(rf"^{verb} (.*)", text, re.MULTILINE)


def lay_out_image(text, context, image):
    """The file's own COPY and RUN steps, with `image` for the root, but for those that need a real one."""
    for verb, step in re.findall(r"^(COPY|RUN) (.*)", text, re.MULTILINE):
        step = re.sub(r" (/recipe|/opt)", rf" {image}\1", step.removeprefix("--from=recipe"))
        if verb == "COPY":
            *sources, target = step.split()
            succeeds(run("mkdir", "-p", target))
            succeeds(run("cp", "-a", *(re.sub("/$", "/.", s) for s in sources), target, cwd=context))
        elif "install" not in step:
            succeeds(run("sh", "-c", step))
    return image / "opt/bundle"


def test_what_is_copied_serves_and_holds_no_weights_state_or_secret(tiny, tmp_path):
    context = shutil.copytree(tiny.root, tmp_path / "context", symlinks=True)
    beside = (f"vllm_models/a/{name}" for name in (".env", "hf_token.txt", "tls.KEY", "id_rsa", "run.log"))
    for name in (".hf/token", ".saved/1/a", "model-dir/a", ".tt_cache/a", ".env", *beside):
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).write_text("PRIVATE-1234")
    (context / "vllm_models/a/model.py").touch(mode=0o600)
    (context / "vllm_models/a/tokens.txt").touch()
    port = free_port()
    text = containerfile(open_bundle(context, {}), ["--port", str(port)], "base").text
    root = lay_out_image(text, context, tmp_path / "image")
    assert run("grep", "-rl", "PRIVATE-1234", root).stdout == ""
    assert not list(root.rglob("*.safetensors"))
    assert (root / "vllm_models/a/model.py").stat().st_mode & 0o004
    assert (root / "vllm_models/a/tokens.txt").exists()

    assert "-v BUNDLE/weights:/opt/bundle/weights:ro" in text
    shutil.copytree(context / "weights", root / "weights")
    shutil.copy(context / "vllm.py", root)
    _, *args = json.loads(steps(text, "ENTRYPOINT")[0])
    _, *health = json.loads(steps(text, "HEALTHCHECK .* CMD")[0])
    state = {"TTBUNDLE_STATE_DIR": tmp_path / "state"}
    assert "Set VLLM_API_KEY" in run_sh(root, *args, "--print", **state).stderr
    assert run_sh(root, *health, **state).returncode == 1
    succeeds(run_sh(root, *args, "--host", "127.0.0.1", "--detach", VLLM_API_KEY="key", **state))
    try:
        succeeds(run_sh(root, *health, **state))
    finally:
        run_sh(root, "--stop", **state)
    assert run_sh(root, *health, **state).returncode == 1


def test_the_image_is_checked_on_its_own_base_though_the_bundle_passed_on_its_host(tiny, tmp_path):
    context = shutil.copytree(tiny.root, tmp_path / "context", symlinks=True)
    check = "import os, sys; from pathlib import Path; from ttbundle.runtime.bundle import open_bundle\n"
    check += "from ttbundle.runtime.launch.import_check import check_imports\n"
    check += "check_imports(open_bundle(Path(sys.argv[1]), {}), os.environ)"
    host = offline_env(TTBUNDLE_CACHE_DIR=tmp_path / "the host's store")
    succeeds(run(sys.executable, "-c", check, context, env=host))
    text = containerfile(open_bundle(context, {}), [], "base").text
    root = lay_out_image(text, context, tmp_path / "image")
    [install] = [
        step.replace("/opt/bundle", str(root)) for step in steps(text, "RUN") if "install.sh" in step
    ]
    env = offline_env(TTBUNDLE_CACHE_DIR=tmp_path / "the image's store")
    # The stand-in vLLM is not among what is copied, so this base is one on which vLLM does not import.
    assert "vLLM does not import" in run("sh", "-c", install, env=env).stderr
    shutil.copy(context / "vllm.py", root)
    succeeds(run("sh", "-c", install, env=env))


def test_the_packages_layers_come_before_anything_that_an_edit_changes(qwen36, tmp_path):
    (tmp_path / "sfpi").mkdir()
    _, _, final = containerfile(replace(qwen36, root=tmp_path), [], "base").text.rpartition("\nFROM ")
    assert [step.split()[0] for step in steps(final, "COPY")] == ["venv/", "sfpi/", "--from=recipe"]
    assert steps(final, "USER") == ["10001:10001"]
    assert steps(final, "VOLUME") == ["/state"]
    assert "TTBUNDLE_STATE_DIR=/state" in steps(final, "ENV")[0]


def test_a_key_in_the_callers_environment_stays_out_of_the_file(qwen36):
    env = clean_env(VLLM_API_KEY="PRIVATE", HF_TOKEN="PRIVATE")
    done = succeeds(ttbundle("export", "container", qwen36.root, "--profile", "sampling", env=env))
    assert "PRIVATE" not in done.stdout
    assert "--device /dev/tenstorrent" in done.stdout
    assert json.loads(steps(done.stdout, "ENTRYPOINT")[0])[-2:] == ["--profile", "sampling"]
    assert "install.sh first" in done.stderr


@pytest.fixture(scope="module")
def plain_lines(tiny):
    return containerfile(tiny, [], "base").text.splitlines()


@settings(max_examples=30)
@given(args=arguments)
def test_arguments_stay_text_on_one_line(tiny, plain_lines, args):
    *before, last = containerfile(tiny, args, "base").text.splitlines()
    assert before == plain_lines[:-1]
    assert json.loads(last.removeprefix("ENTRYPOINT "))[3:] == args
