"""list, check, schema and init."""

import json
import os
import re
import resource
from pathlib import Path

import pytest
import tomli
from jsonschema import Draft202012Validator
from support.bundles import clean_env, ttbundle
from support.hub import LocalHub, tiny_model

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.targets.drafting import DraftOptions, Model
from ttbundle.spec.catalog import catalog
from ttbundle.spec.draft import Choice, choose, init_spec, spec_to_serve
from ttbundle.spec.load import load_spec
from ttbundle.spec.schema import json_schema

DOCS = Path(__file__).parents[2] / "docs"
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "max_position_embeddings": 131072,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
}


NO_CARDS = {"TTBUNDLE_HOST_ROOT": "/-"}


def init(source, output=None, name=None, **choice):
    return init_spec(source, output, name, Choice(**choice), clean_env(**NO_CARDS))


def test_list_shows_each_catalog_spec_under_its_files_name():
    specs = json.loads(ttbundle("list", "--json").stdout)
    assert [spec["name"] for spec in specs] == list(catalog())
    assert all(re.search("@[0-9a-f]{40}$", spec["weights"]) and spec["license"] for spec in specs)
    assert re.search(r"^qwen36 +P150x2 +cc-by-nc-4.0 ", ttbundle("list").stdout, re.MULTILINE)


def test_check_passes_a_good_spec_and_fails_a_bad_one_with_code_2(tmp_path):
    assert "qwen36 is valid" in ttbundle("check", "qwen36").stdout
    (tmp_path / "my.toml").write_text("extends = 'smollm2'\nserve.prot = 1\nnmae = 'x'")
    plain, as_json = (ttbundle("check", "my.toml", *more, cwd=tmp_path) for more in ([], ["--json"]))
    assert (plain.returncode, as_json.returncode) == (2, 2)
    assert "my.toml: serve.prot is not a setting; did you mean port?" in plain.stderr
    assert [problem["key"] for problem in json.loads(as_json.stdout)["problems"]] == ["serve.prot", "nmae"]


def test_the_published_schema_is_current():
    published = json.loads((DOCS / "spec.schema.json").read_text())
    assert published == json.loads(ttbundle("schema").stdout), "ttbundle schema > docs/spec.schema.json"


def test_the_schema_accepts_the_catalog_and_catches_mistakes():
    Draft202012Validator.check_schema(json_schema())
    validator = Draft202012Validator(json_schema())
    for path in catalog().values():
        validator.validate(tomli.loads(path.read_text()))
    validator.validate({"extends": "qwen36", "env": {"A": 1, "B": True}, "adapter": {"code": "."}})
    for wrong in ({"name": "m"}, {"extends": "x", "serve": {"prot": 1}}, {"extends": "x", "drafter": True}):
        assert not validator.is_valid(wrong)


def test_the_manuals_examples_are_valid_and_it_names_every_key(load):
    page = (DOCS / "spec.md").read_text()
    examples = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert len([load(example) for example in examples]) >= 3
    schema = json_schema()
    keys = {key for table in (schema, *schema["$defs"].values()) for key in table["properties"]}
    assert [key for key in keys if not re.search(rf"[`.\[]{key}[`.\]]", page)] == []


def test_init_pins_a_hub_repos_commit_and_fetches_only_its_configs(tmp_path):
    with LocalHub() as hub:
        commit = hub.add("Org/My_Model", tiny_model() | {"config.json": json.dumps(LLAMA_8B).encode()})
        env = clean_env(**hub.env(tmp_path / "hf"))
        result = ttbundle("init", "https://huggingface.co/Org/My_Model", "--json", env=env, cwd=tmp_path)
        missing = ttbundle("init", "Org/Gone", env=env, cwd=tmp_path)
    spec = load_spec(str(tmp_path / json.loads(result.stdout)["spec"])).spec
    assert (spec.name, spec.weights.repo, spec.weights.revision) == ("my_model", "Org/My_Model", commit)
    assert [path for path, _ in hub.downloads] == ["config.json", "tokenizer_config.json"]
    assert "no repo Org/Gone" in missing.stderr


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "tuned").mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA_8B), encoding="utf-8-sig")
    (folder / "README.md").write_bytes(b'---\r\nlicense: "llama3.1"\r\n---\r\nlicense: other')
    return folder


def test_init_reads_a_folders_licence_and_keeps_the_bundle_off_the_weights(model):
    spec = load_spec(str(init("tuned"))).spec
    assert (spec.name, spec.weights.path, spec.weights.license) == ("tuned-cpu", str(model), "llama3.1")
    assert "packages" not in spec.written()


def test_init_drafts_for_a_mesh_wherever_the_file_goes(model):
    spec = load_spec(str(init("tuned", Path("specs/tt.toml"), "mine", mesh="n300"))).spec
    assert (spec.name, spec.target.arch, spec.target.mesh) == ("mine", "wormhole_b0", "N300")
    assert Path(spec.weights.path).resolve() == model


def test_init_overwrites_nothing(model):
    Path("mine.toml").write_text("precious")
    with pytest.raises(BadUsage, match="already exists"):
        init("tuned", name="mine")
    assert Path("mine.toml").read_text() == "precious"


@pytest.mark.parametrize(("source", "said"), [(".", "has no config.json"), ("./gone", "neither a folder")])
def test_init_refuses_what_is_no_model(model, source, said):
    with pytest.raises(BadUsage, match=said):
        init(source)


@pytest.mark.parametrize(
    ("config", "context"),
    [
        (LLAMA_8B, 4096),  # 128 KiB a token: 8192 would leave vLLM no spare block.
        ({"text_config": LLAMA_8B | {"head_dim": 256}}, 2048),
        (LLAMA_8B | {"max_position_embeddings": 512}, 512),
        ({"hidden_size": "wide", "num_attention_heads": 0}, 2048),
    ],
)
def test_a_cpu_drafts_context_fits_the_model_and_a_1_gib_cache(config, context):
    _, draft = choose(Model("a/b", lambda: config, list, {}), Choice(), DraftOptions(NO_CARDS))
    assert draft.tables["serve"] == {"max_model_len": context}
    assert "because this host has no Tenstorrent card" in draft.about


def test_init_says_that_a_peft_folder_is_a_lora_adapter_and_what_to_do(model):
    (model / "config.json").rename(model / "adapter_config.json")
    with pytest.raises(BadUsage, match=r"is a LoRA adapter(?s:.*)\[lora\]\n.*/tuned\"\n.*merge_and_unload"):
        init("tuned")


def test_a_huge_config_is_refused_and_a_huge_card_is_not_read_whole(model):
    def capped():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    os.truncate(model / "README.md", 4 << 30)
    assert ttbundle("init", "tuned", preexec_fn=capped).returncode == 0
    os.truncate(model / "config.json", 4 << 30)
    assert "is 4.3 GB, and the limit is 64 MB" in ttbundle("init", "tuned", preexec_fn=capped).stderr


def test_serve_refuses_a_model_that_is_larger_than_the_memory_and_writes_nothing(model):
    (model / "model.safetensors").touch()
    os.truncate(model / "model.safetensors", 8 * 10**12)
    with pytest.raises(BadUsage, match=r"card\n.* no NVIDIA GPU\non the CPU tuned needs 8.0 TB of memory"):
        spec_to_serve("tuned", Choice(), NO_CARDS)
    assert list(Path().glob("*.toml")) == []


@pytest.mark.parametrize(
    ("source", "choice", "said"),
    [
        ("tuned", Choice("cpu", "N150"), "the target cpu has no mesh"),
        ("tuned", Choice("tenstorent"), "did you mean tenstorrent?"),
        ("tuned", Choice("tenstorrent"), "this host has no Tenstorrent card"),
        ("smollm2", Choice("cpu"), "is a spec already"),
        ("specs/gone.toml", Choice(), "neither a file nor in the catalog"),
    ],
)
def test_serve_refuses_a_choice_that_cannot_be_met(model, source, choice, said):
    with pytest.raises(BadUsage, match=re.escape(said)):
        spec_to_serve(source, choice, NO_CARDS)


def test_serve_takes_a_models_folder_and_leaves_it_as_it_is(scene):
    before = sorted(scene.model("mine").iterdir())
    for _ in range(2):
        plan = json.loads(scene.must("serve", "mine", "--print-json", **NO_CARDS).stdout)
    assert plan["env"]["HF_MODEL"].startswith(str(scene / "mine-bundle"))
    assert sorted((scene / "mine").iterdir()) == before


@pytest.mark.parametrize(
    ("files", "said"), [({"m.gguf": b""}, "contains GGUF files"), ({"config.json": b"{}"}, "no safetensors")]
)
def test_serve_refuses_a_repo_that_holds_no_model_for_it_and_fetches_nothing(scene, files, said):
    scene.hub.add("org/other", files)
    result = scene.ttbundle("serve", "org/other")
    assert (result.returncode, said in result.stderr, scene.hub.downloads) == (2, True, [])
