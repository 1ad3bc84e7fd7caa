import json
import shutil
import subprocess
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.bundles import clean_env, free_port, ttbundle, write_spec
from support.hub import TOKEN, LocalHub, tiny_model
from support.mirror import make_wheel
from support.scene import COMMIT
from support.stand_in import run_sh, stand_in_bundle

from ttbundle.runtime.bundle.recipe_files import RECIPE_FILES, read_recipe_files

REPO = "me/tiny"
ADAPTER = "vllm_models/tiny/tiny.py"
SPEC = """
name = "tiny"
[weights]
repo = "org/model"
revision = "{commit}"
license = "apache-2.0"
[target]
kind = "tenstorrent"
mesh = "P150x2"
[adapter]
arch = "LlamaForCausalLM"
main_class = "tiny:Tiny"
code = "adapter"
"""


@dataclass
class Author:
    hub: LocalHub
    home: Path

    @property
    def bundle(self):
        return self.home / "tiny"

    @property
    def env(self):
        return self.hub.env(self.home / "hf", login=True)

    def run(self, *args, code=0, **env):
        done = ttbundle(*args, env=clean_env(**self.env | env), cwd=self.home)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return json.loads(done.stdout) if "--json" in args else done.stdout + done.stderr

    def push(self, *args):
        return self.run("push", self.bundle, REPO, "--json", *args)

    def edit_on_hub(self, changes):
        files = self.hub.files(REPO) | changes
        return self.hub.add(REPO, {name: data for name, data in files.items() if data is not None})


@pytest.fixture(scope="module")
def first_push(tmp_path_factory):
    """An author who has built a bundle, used it, and pushed it once."""
    with LocalHub() as hub:
        author = Author(hub, tmp_path_factory.mktemp("author"))
        (author.home / "adapter").mkdir()
        for name in ("tiny.py", "old.py"):
            (author.home / "adapter" / name).write_text("class Tiny: ...\n")
        spec = write_spec(author.home, SPEC.format(commit=hub.add("org/model", tiny_model())))
        spec.rename(author.home / "tiny.toml")
        author.run("build", "tiny.toml")
        for name in ("venv/x", ".hf/token", ".tt_cache/x", ".env"):
            (author.bundle / name).parent.mkdir(exist_ok=True)
            (author.bundle / name).write_text(TOKEN)
        author.push()
    return author


@pytest.fixture
def author(first_push, tmp_path):
    with LocalHub() as hub:
        hub.add(REPO, first_push.hub.files(REPO), private=True)
        yield Author(hub, Path(shutil.copytree(first_push.home, tmp_path / "author")))


def test_a_push_is_private_and_carries_the_recipe_alone_in_one_commit(first_push):
    hub, files = first_push.hub, first_push.hub.files(REPO)
    assert hub.repos[REPO].private
    assert hub.uploads == [sorted([*read_recipe_files(first_push.bundle), RECIPE_FILES])]
    assert not any(TOKEN.encode() in data for data in files.values())
    for text in ("- tt-model-cache", "- blackhole", "- p150x2", "license: apache-2.0", "bash run.sh"):
        assert text in files["README.md"].decode()


def test_a_second_push_uploads_only_what_changed(author):
    assert author.push()["uploaded"] == author.hub.uploads == []
    (author.home / "adapter/tiny.py").write_text("class Tiny: speed = 2\n")
    author.run("build", "tiny.toml")
    author.push()
    assert author.hub.uploads == [[RECIPE_FILES, ADAPTER]]


def test_a_push_keeps_what_is_the_authors_and_deletes_only_its_own(author):
    card = (
        author.hub.files(REPO)["README.md"].replace(b"tags:\n", b"tags:\n- tt-model-catalog\n") + b"\nMine.\n"
    )
    author.edit_on_hub({"README.md": card, "chart.png": b"png", ".gitignore": ADAPTER.encode()})
    (author.home / "adapter/old.py").unlink()
    author.run("build", "tiny.toml")
    (author.bundle / ADAPTER).write_text("mended in place")

    result = author.push("--public")

    files = author.hub.files(REPO)
    assert (result["deleted"], result["edited"]) == (["vllm_models/tiny/old.py"], [ADAPTER])
    assert (files["chart.png"], files[ADAPTER]) == (b"png", b"mended in place")
    assert b"- tt-model-catalog\n" in files["README.md"]
    assert files["README.md"].endswith(b"Mine.\n")
    assert not author.hub.repos[REPO].private


def test_text_written_in_the_bundles_card_is_pushed_beside_that_on_the_hub(author):
    author.edit_on_hub({"README.md": author.hub.files(REPO)["README.md"] + b"\nFrom the Hub.\n"})
    card = author.bundle / "README.md"
    card.write_text(card.read_text().replace("```sh", "From the middle.\n\n```sh") + "\nFrom the end.\n")
    author.push()
    pushed = author.hub.files(REPO)["README.md"].decode()
    for text in ("From the Hub.", "From the middle.", "From the end.", "bash run.sh --print", "# tiny"):
        assert pushed.count(text) == 1
    assert author.push()["uploaded"] == []


def test_a_pulled_bundle_takes_its_card_to_a_new_repo(author):
    author.edit_on_hub({"README.md": author.hub.files(REPO)["README.md"] + b"\nMine.\n"})
    author.run("pull", REPO)
    author.run("push", author.bundle, "me/fork")
    assert author.hub.files("me/fork")["README.md"] == author.hub.files(REPO)["README.md"]


@pytest.mark.parametrize(("fault", "code"), [("cut", 8), ("forbid", 1), ("race", 1)])
def test_a_push_that_fails_leaves_the_old_bundle(author, fault, code):
    before = author.hub.files(REPO)
    (author.bundle / ADAPTER).write_text("new")
    author.hub.faults["commit"] = [fault]
    author.run("push", author.bundle, REPO, "--public", code=code)
    assert (author.hub.files(REPO), author.hub.repos[REPO].private) == (before, True)


def test_what_would_not_work_elsewhere_is_not_pushed(author, tmp_path):
    assert "not logged in" in author.run("push", author.bundle, REPO, code=1, HF_TOKEN="")
    assert "local weights" in author.run("push", stand_in_bundle(tmp_path), REPO, code=2)
    author.run("build", "qwen36")
    assert "not pinned: hf://episod" in author.run("push", "qwen36", REPO, code=2)
    author.hub.add("me/other", {"run.sh": b"theirs"})
    assert "did not push" in author.run("push", author.bundle, "me/other", code=1)
    (author.bundle / "vllm_models/tiny/kernel.cpp").touch()
    assert "not part of the recipe" in author.run("push", author.bundle, REPO, code=1)
    (author.bundle / "bundle.toml").write_text("edited")
    assert "has changed since it was built" in author.run("push", author.bundle, REPO, code=1)
    assert author.hub.uploads == []


def test_a_pull_updates_in_place_and_keeps_the_caches_and_edits(author):
    first = author.run("pull", f"https://huggingface.co/{REPO}", "-o", "pulled", "--json")
    pulled = author.home / "pulled"
    assert read_recipe_files(pulled) == json.loads(author.hub.files(REPO)[RECIPE_FILES])["files"]
    assert run_sh(pulled, "--print").returncode == 0
    (pulled / ".tt_cache").mkdir()
    (pulled / ".tt_cache/tensor").write_text("slow to make")
    (pulled / ADAPTER).write_text("mine")
    (author.bundle / ADAPTER).write_text("new")
    author.push()
    author.edit_on_hub({"README.md": b"rewritten on the Hub"})

    second = author.run("pull", REPO, "-o", pulled, "--json")

    assert second["downloaded"] == ["README.md", ADAPTER]
    assert [(pulled / name).read_text() for name in (ADAPTER, ".tt_cache/tensor")] == ["new", "slow to make"]
    assert [Path(path).read_text() for path in second["saved"]] == ["mine"]
    author.run("pull", f"{REPO}@{first['commit']}", "-o", pulled)
    assert (pulled / ADAPTER).read_text() == "class Tiny: ...\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run.sh": b"other"}, "run.sh in me/tiny@"),
        ({ADAPTER: None}, f"lacks {ADAPTER}"),
        ({RECIPE_FILES: None}, "contains no bundle"),
        ({RECIPE_FILES: b'{"format": 1, "files": {"venv/x": ""}}', "venv/x": b""}, "no part of a recipe"),
    ],
)
def test_a_repo_that_is_not_what_was_pushed_changes_nothing(author, changes, message):
    def contents():
        return {path: path.read_bytes() for path in author.bundle.rglob("*") if path.is_file()}

    before = contents()
    author.edit_on_hub(changes)
    assert message in author.run("pull", REPO, code=1)
    assert contents() == before


def test_a_pull_never_replaces_another_model_or_loses_a_wheel(author):
    author.run("build", "tiny.toml", "--wheel", make_wheel(author.home, "mine", "1.0"))
    saved = author.run("pull", REPO, "--json")["saved"]
    assert [Path(path).name for path in saved] == ["mine-1.0-py3-none-any.whl"]
    spec = author.home / "tiny.toml"
    spec.write_text(spec.read_text().replace('name = "tiny"', 'name = "other"'))
    author.run("build", spec)
    assert "contains other" in author.run("pull", REPO, "-o", "other", code=2)


def test_a_pull_leaves_an_installed_bundle_with_a_compiled_launcher(scene):
    weights = f'repo = "org/model"\nrevision = "{COMMIT}"'
    root = scene.cpu_bundle("a", weights)
    scene.must("push", "a", REPO)
    (root / ".ttbundle/ttbundle/runtime/run.py").write_text("# An older launcher.")
    scene.must("pull", REPO, "-o", "a")
    assert list(root.glob(".ttbundle/ttbundle/runtime/__pycache__/run.*.pyc"))


def test_a_push_follows_no_link_even_within_the_bundle(author):
    (author.bundle / ADAPTER).unlink()
    (author.bundle / ADAPTER).symlink_to("../../.hf/token")
    assert "through a link" in author.run("push", author.bundle, REPO, code=1)
    assert author.hub.uploads == []


def test_a_pull_never_overwrites_a_folder_that_is_no_bundle(author):
    assert "is not a bundle" in author.run("pull", REPO, "-o", "adapter", code=2)


@pytest.mark.stack
def test_a_pushed_bundle_installs_through_tt_models_steps(author):
    """`tt-model pull` takes a snapshot, copies it with no exec bits, and runs install.sh from elsewhere."""
    script = "import huggingface_hub as h, sys; h.snapshot_download(sys.argv[1], local_dir=sys.argv[2])"
    env, snapshot, dest = clean_env(**author.env), author.home / "snapshot", author.home / "models" / REPO
    subprocess.run([sys.executable, "-c", script, REPO, snapshot], env=env, check=True)
    assert json.loads((snapshot / "tt_kernel_manifest.json").read_text())["schema_version"] == "6"
    shutil.copytree(snapshot, dest)
    try:
        subprocess.run(["bash", dest / "install.sh", dest / "venv"], env=env, cwd=author.home, check=True)
        assert (dest / "venv/bin/python").exists()
        serve = ["bash", dest / "run.sh", "--port", "8123"]
        printed = subprocess.check_output(serve, env=env | {"TT_MODEL_PRINT": "1"}, text=True)
        assert all(text in printed for text in (f"{dest}/venv/bin/python", "8123", "_ttnncpp"))
    finally:
        shutil.rmtree(dest)


@pytest.mark.stack
def test_push_pull_serve(cpu_bundle, tmp_path):
    model_dir, port = cpu_bundle / "model-dir", free_port()
    source = json.loads((cpu_bundle / ".ttbundle/plan.json").read_text())["weights"]["hub"]
    with LocalHub() as hub:
        files = {path.name: path.read_bytes() for path in model_dir.glob("[!.]*")}
        hub.add(source["repo"], files, commit=source["revision"])
        author, pulled = Author(hub, tmp_path), tmp_path / "tiny"
        author.run("push", cpu_bundle, REPO)
        author.run("pull", REPO)
        try:
            # The same lock, so the same environment. The test above installs a pushed bundle.
            started = run_sh(pulled, "--detach", "--port", port, VENV=cpu_bundle / "venv", **author.env)
            assert started.returncode == 0, started.stderr
            question = {"role": "user", "content": "What is the capital of France?"}
            body = json.dumps({"messages": [question], "max_tokens": 12, "temperature": 0}).encode()
            url = f"http://127.0.0.1:{port}/v1/chat/completions"
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
                assert "Paris" in answer.read().decode()
        finally:
            run_sh(pulled, "--stop")
            shutil.rmtree(pulled)
