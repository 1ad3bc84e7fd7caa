"""The weights that are served are whole, and are the ones that were asked for."""

import json
import os
import shutil
import sys

import pytest
from support.bundles import succeeds
from support.hub import tiny_model
from support.scene import COMMIT, MADE_UP_TOKEN, SHARD
from support.small import flip, put, saved_in

from ttbundle.runtime.base.hashes import sha256_file

FROM_HUB = f'repo = "org/model@{COMMIT}"'
SNAPSHOT = f"hf/hub/models--org--model/snapshots/{COMMIT}"


def cache(scene, names):
    code = "import sys, huggingface_hub as h; [h.hf_hub_download('org/model', n) for n in sys.argv[1:]]"
    succeeds(scene.run(sys.executable, "-c", code, *names))


def test_copying_over_a_shard_changes_only_that_file(scene):
    cache(scene, scene.hub.files("org/model"))
    for name, weights in (("a", FROM_HUB), ("b", FROM_HUB), ("c", None)):
        scene.cpu_bundle(name, weights)
        succeeds(scene.prepare(name))
    for name in "ac":
        shutil.copyfile(scene.model("tuned", 2) / SHARD, scene / name / "model-dir" / SHARD)
    for folder in (SNAPSHOT, "b/model-dir", "c/weights"):
        assert (scene / folder / SHARD).read_bytes() == tiny_model()[SHARD]


def test_weights_from_a_partial_hub_cache_are_checked_at_the_next_contact(scene):
    cache(scene, tiny_model())
    (scene / SNAPSHOT / "config.json").unlink()
    put(scene / SNAPSHOT / "config.json", '{"model_type": "edited"}')
    bundle = scene.cpu_bundle("a", FROM_HUB)
    scene.prepare("a", HF_HUB_OFFLINE="1")
    succeeds(scene.prepare("a"))
    for name, content in scene.hub.files("org/model").items():
        assert (bundle / "model-dir" / name).read_bytes() == content


def test_the_sbom_names_unconfirmed_and_edited_files_by_their_content(scene):
    def listed():
        components = json.loads(scene.must("export", "sbom", "a").stdout)["components"]
        files = {file["name"]: file["hashes"] for each in components for file in each.get("components", ())}
        return components[0].get("purl"), {name: hashes[0]["content"] for name, hashes in files.items()}

    cache(scene, tiny_model())
    bundle, commit = scene.cpu_bundle("a", FROM_HUB), f"pkg:huggingface/org/model@{COMMIT}"
    succeeds(scene.prepare("a", HF_HUB_OFFLINE="1"))
    names = [f"model-dir/{name}" for name in tiny_model()]
    assert listed() == (None, {name: sha256_file(bundle / name) for name in names})
    succeeds(scene.prepare("a"))
    assert listed() == (commit, {})
    edited = put(bundle / "model-dir/config.json", '{"model_type": "edited"}')
    assert listed() == (commit, {"model-dir/config.json": sha256_file(edited)})


def test_unconfirmed_weights_are_never_passed_off_as_the_commit(scene):
    def verified(*options):
        return json.loads(scene.ttbundle("verify", "a", "--json", *options).stdout)

    cache(scene, tiny_model())
    (scene / SNAPSHOT / "config.json").unlink()
    put(scene / SNAPSHOT / "config.json", '{"model_type": "edited"}')
    bundle = scene.cpu_bundle("a", FROM_HUB)
    commits_digest = verified()["digest"]
    scene.env["HF_HUB_OFFLINE"] = "1"
    succeeds(scene.prepare("a"))

    printed = succeeds(scene.run_sh("a", "--print-json"))
    assert "TT_MODEL_WEIGHTS_REVISION" not in json.loads(printed.stdout)["env"]
    assert "is not confirmed" in printed.stderr  # `status`, `bench` and `smoke` show the same notes.
    assert json.loads((bundle / "model-dir/.ttbundle-weights.json").read_text())["format"] == 2
    found = verified("--repair")
    assert [each["kind"] for each in found["problems"]] == ["unconfirmed"]
    assert "the Hub has not confirmed" in found["problems"][0]["reason"]
    assert "unconfirmed: model-dir/" in scene.ttbundle("pack", "a", "--weights").stderr
    packed = json.loads(scene.must("pack", "a", "--weights", "--keep-edits", "--json").stdout)
    scene.must("unpack", "a.tar.zst", "-o", "b")
    assert packed["digest"] == found["digest"] != commits_digest
    assert "is not confirmed" in succeeds(scene.prepare("b")).stderr

    scene.env["HF_HUB_OFFLINE"] = "0"
    found = verified("--repair")
    assert (found["ok"], found["digest"]) == (True, commits_digest)


def test_dense_layers_and_licences_are_served(scene):
    model, names = scene.model("m"), ["1_Pooling/config.json", "2_Dense/config.json", "LICENSE", "NOTICE"]
    names.append("tokenizer.jsonl")  # PLaMo's vocabulary, which is named like training data.
    for name in names:
        put(model / name, "{}")
    shutil.copy(model / SHARD, model / "2_Dense/model.safetensors")
    put(model / "modules.json", json.dumps([{"path": "1_Pooling"}, {"path": "2_Dense"}]))
    bundle = scene.cpu_bundle("a", 'path = "m"')
    succeeds(scene.prepare("a"))
    assert all((bundle / "model-dir" / name).exists() for name in (*names, "2_Dense/model.safetensors"))


def test_private_weights_stay_private(scene):
    for path in scene.model("m").iterdir():
        path.chmod(0o600)
    bundle = scene.cpu_bundle("a", 'path = "m"')
    succeeds(scene.prepare("a"))
    assert [path.stat().st_mode & 0o077 for path in bundle.glob(f"*/{SHARD}")] == [0, 0]


def test_weights_that_are_made_private_later_are_private_after_a_rebuild(scene):
    bundle = scene.cpu_bundle("a")
    succeeds(scene.prepare("a"))
    for folder in (scene / "a-model", bundle / "weights"):
        folder.chmod(0o700)
    scene.must("build", "a.toml")
    succeeds(scene.prepare("a"))
    assert [path.stat().st_mode & 0o077 for path in (bundle / "weights", *bundle.glob(f"*/{SHARD}"))] == [
        0
    ] * 3
    assert not (bundle / ".saved").exists()


def test_a_file_written_into_the_weights_just_before_they_are_replaced_is_saved(scene):
    bundle = scene.cpu_bundle("a")
    succeeds(scene.prepare("a"))
    scene.model("a-model", 2)
    scene.must("build", "a.toml")
    files = bundle / ".ttbundle/ttbundle/runtime/base/files.py"
    late = "swap_in = lambda new, old, swap=swap_in: ((old / 'late').write_text('mine'), swap(new, old))"
    put(files, f"{files.read_text()}\n{late}\n")
    succeeds(scene.prepare("a"))
    assert saved_in(bundle)["model-dir/late"] == b"mine"


def test_a_token_beside_local_weights_is_not_bundled(scene):
    put(scene.model("m") / "modeling_mine.py", "class Model: ...")
    put(scene / "m/upload.py", f'login("{MADE_UP_TOKEN}")')
    said = scene.ttbundle("build", scene.spec("a", 'path = "m"')).stderr
    assert scene.holding("a", MADE_UP_TOKEN.encode()) == []
    assert "upload.py" in said


def test_the_remedy_for_damaged_local_weights_works(scene):
    flip(scene.cpu_bundle("a") / "weights" / SHARD)
    assert "ttbundle build" in scene.prepare("a").stderr
    scene.must("build", "a.toml")
    succeeds(scene.prepare("a"))


def test_a_damaged_shard_is_refused(scene):
    bundle = scene.cpu_bundle("a")
    succeeds(scene.prepare("a"))
    flip(bundle / "model-dir" / SHARD)
    result = scene.run_sh("a", "--detach", "--port", "0")
    assert result.returncode == 1
    assert SHARD in result.stderr


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("tokenizer.json", lambda path: put(path, "version https://git-lfs.github.com/spec/v1\nsize 11\n")),
        ("config.json", lambda path: put(path, "")),
        ("tokenizer.json", os.mkfifo),
        ("model.safetensors.index.json", lambda path: os.truncate(put(path), 4 << 30)),
        ("config.json", lambda path: os.truncate(put(path), 4 << 30)),
        ("config.json", lambda path: put(path, "[" + "{}," * 20_000_000 + "0]")),
        (SHARD, lambda path: (path.write_bytes((3 << 30).to_bytes(8, "little")), os.truncate(path, 4 << 30))),
    ],
    ids=[
        "an LFS pointer",
        "empty",
        "a FIFO",
        "a 4 GB index",
        "a 4 GB config",
        "20 million values",
        "a 3 GB header",
    ],
)
def test_an_unusable_local_file_is_refused_by_name(scene, name, spoil):
    (scene.model("m") / name).unlink()
    spoil(scene / "m" / name)
    limited = ("timeout", "20", "prlimit", f"--as={1 << 30}", sys.executable, "-m", "ttbundle")
    result = scene.run(*limited, "build", scene.spec("a", 'path = "m"'))
    assert result.returncode in (1, 2)
    assert name in result.stderr
    assert "Traceback" not in result.stderr


def test_an_install_on_a_bare_python_can_read_the_config_before_the_weights(scene):
    bundle = scene.cpu_bundle("a", FROM_HUB)
    code = """if True:
        import os, pathlib, sys
        sys.path.insert(0, "a/.ttbundle")
        from ttbundle.runtime.bundle import open_bundle
        from ttbundle.runtime.weights.prepare import model_config
        print(*model_config(open_bundle(pathlib.Path("a"), {}), os.environ)["architectures"])
    """
    assert succeeds(scene.run(sys.executable, "-ISB", "-c", code)).stdout == "LlamaForCausalLM\n"
    assert not (bundle / "model-dir").exists()
