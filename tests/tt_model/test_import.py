import json
import sys

import pytest
import tomli
from hypothesis import given, settings
from hypothesis import strategies as st
from support.bundles import clean_env, run, succeeds, ttbundle
from support.hub import LocalHub

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.ship.tt_model.importer import import_bundle, translate
from ttbundle.spec.load import load_spec
from ttbundle.spec.resolve import dump_toml, to_plan

MANIFEST = "tt_kernel_manifest.json"
PLUGIN = "wheels/vllm_tt_plugin-0.1.0-py3-none-any.whl"
MODELS = "wheels/tt_metal_models-0.79-py3-none-any.whl"
BASE = {
    "schema_version": "6",
    "name": "org/Thin",
    "tt_metal_version": "0.79",
    "arch": "blackhole",
    "device_count": 2,
    "producer": {"tt_kernel_version": "0.1", "created_at": "then", "hostname": "theirs"},
    "weights": {"repo": "org/weights", "revision": "abc", "allow_patterns": None, "repo_type": "model"},
    "mesh": {"devices": 2, "topology": "P150x2", "fabric": None},
    "entrypoint": {"class": "model:Model", "arch_name": "LlamaForCausalLM"},
    "resources": {"max_model_len": 4096, "extra_args": ["--no-enable-prefix-caching", "--swap-space", "0"]},
    "capabilities": {"tool_parser": "hermes"},
    "env": {"FAST": "1"},
    "bundled": None,
    "deps": {"python": "3.12", "wheels": [PLUGIN], "wheels_dir": "wheels", "vllm": {"version": "0.26.0"}},
}
FILES = {
    PLUGIN: b"plugin",
    MODELS: b"models",
    "requirements.txt": b"\xef\xbb\xbfttnn>=0.77 # x\r\ntt_metal_models==0.79\r\ntorch==2.13.0+cpu\r\n",
    "model.py": b"import ops",
    "ops/__init__.py": b"",
    "ops/kernel.cpp": b"kernel",
    "vllm_models/thin/vllm_metadata.json": b"{}",
    "vllm_models/thin/helper.py": b"",
    "install.sh": b"",
    "venv/lib/site.py": b"",
    ".hf/token": b"",
}


def files(changes=None, more=None):
    return FILES | {MANIFEST: json.dumps(BASE | (changes or {})).encode()} | (more or {})


def script(exports="", args="", model="org/weights"):
    command = f'CMD=("$PYBIN" -m vllm.entrypoints.openai.api_server --model "{model}" {args} "$@")'
    return {"run.sh": f'export HF_HOME="${{HF_HOME:-$HERE/.hf}}"  # cache\n{exports}\n{command}\n'.encode()}


@pytest.fixture
def imported(tmp_path):
    def imported(changes=None, more=None):
        for name, content in files(changes, more).items():
            (tmp_path / "theirs" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "theirs" / name).write_bytes(content)
        return import_bundle(str(tmp_path / "theirs"), tmp_path / "out")

    return imported


def test_a_folder_becomes_a_valid_spec_with_its_own_wheels_and_code(imported, tmp_path):
    result = imported()
    assert (result.not_carried_over, result.problems) == ([], [])
    spec, out = load_spec(str(result.spec)).spec, tmp_path / "out"
    assert (spec.name, spec.weights.repo, spec.weights.revision) == ("thin", "org/weights", "abc")
    assert spec.packages.written() == {
        "python": "3.12",
        "vllm": "0.26.0",
        "torch": "2.13.0",
        "requirements": ["ttnn>=0.77"],
        "wheels": {"vllm-tt-plugin": str(out / PLUGIN), "tt-metal-models": str(out / MODELS)},
    }
    assert spec.serve.written() == {
        "max_model_len": 4096,
        "max_num_seqs": 32,
        "block_size": 64,
        "tool_call_parser": "hermes",
        "enable_prefix_caching": False,
        "args": ["--swap-space", "0"],
    }
    assert (spec.env, spec.target.mesh, spec.adapter.main_class) == ({"FAST": "1"}, "P150x2", "model:Model")
    code = {str(path.relative_to(spec.adapter.code)) for path in (out / "adapter").rglob("*.*")}
    assert code == {"model.py", "helper.py", "ops/__init__.py", "ops/kernel.cpp"}


@pytest.mark.parametrize(
    ("more", "weights"),
    [
        (script('export HF_MODEL="${HF_MODEL:-org/weights}"'), {"repo": "org/weights", "revision": "abc"}),
        (script(model="me/tuned"), {"repo": "me/tuned"}),
        (
            script('export HF_MODEL="${HF_MODEL:-me/tuned}"'),
            {"repo": "me/tuned", "config_from": "org/weights@abc"},
        ),
        (
            script(
                'export HF_MODEL=org/weights\nexport MODEL_WEIGHTS_DIR="$HF_MODEL"',
                "--revision v2",
                "org/base",
            ),
            {"repo": "org/weights", "revision": "abc", "config_from": "org/base@v2"},
        ),
        (
            script(args="--hf-config-path org/base"),
            {"repo": "org/weights", "revision": "abc", "config_from": "org/base"},
        ),
    ],
)
def test_the_spec_has_the_weights_that_the_chips_load_under_the_config_that_vllm_reads(
    imported, more, weights
):
    assert load_spec(str(imported(more=more).spec)).spec.weights.written() == weights | {
        "model_name": "model-dir"
    }


@pytest.mark.parametrize(
    "more",
    [
        script(model="$HERE/model-dir"),
        script('export MODEL_WEIGHTS_DIR="$HERE/model-dir"'),
        script(args='--hf-config-path "$HERE/config"'),
        {"run.sh": b"exec something-else", "prepare_model_dir.py": b""},
    ],
)
def test_a_folder_that_the_bundle_prepares_stops_the_build_until_its_config_is_named(imported, more):
    result = imported(more=more)
    assert "weights.config_from" in result.problems[0]
    assert any("weights.config_from" in line for line in result.not_carried_over)
    with pytest.raises(BadUsage, match=r"weights\.config_from"):
        load_spec(str(result.spec))
    result.spec.write_text(result.spec.read_text().replace('config_from = ""', 'config_from = "org/base"'))
    assert load_spec(str(result.spec)).spec.weights.config_from == "org/base"


def test_an_edited_script_outranks_the_manifest_and_gives_the_catalogs_settings(imported):
    wanted = to_plan(load_spec("qwen36").spec, {}).profiles["default"]
    env = wanted.env | {
        "MESH_DEVICE": "${MESH_DEVICE:-P150x2}",
        "TT_VLLM_BUILTIN_MODELS": "0",
        "QWEN36_DRAFTER": "dflash2",
        "DFLASH_WEIGHTS": wanted.drafter.weights,
        "QWEN36_DFLASH_TP": "1",
        "QWEN36_DFLASH_BLOCK": "8",
        "QWEN36_DFLASH_SERVE_BLOCK": "32",
        "QWEN36_DFLASH_FOLD_SEED": "1",
    }
    exports = "\n".join(f'export {name}="{value}"' for name, value in env.items())
    args = " ".join(f"--{key} {value}" for key, value in wanted.serve.items())
    args += f" --additional-config '{json.dumps({'tt': wanted.config})}' --enable-auto-tool-choice \\\n"
    result = imported({"mesh": None}, script(exports, args + " --no-async-scheduling", "$HERE/model-dir"))
    result.spec.write_text(result.spec.read_text().replace('config_from = ""', ""))
    assert to_plan(load_spec(str(result.spec)).spec, {}).profiles["default"] == wanted
    assert len(result.not_carried_over) == 2
    assert "FAST: in the manifest, but run.sh does not set it" in result.not_carried_over[0]
    assert "weights.config_from" in result.not_carried_over[1]


@pytest.mark.parametrize("given", ['"$HERE/chat/my.j2"', "${HERE}/chat/my.j2", "'{{ $ mine }}'"])
def test_the_bundles_chat_template_is_served(imported, given):
    own = {"chat/my.j2": b"{{ $ mine }}"} if "HERE" in given else {}
    result = imported({"env": {}}, script(args=f"--chat-template {given}") | own)
    assert load_spec(str(result.spec)).spec.serve.args == ["--chat-template", "{{ $ mine }}"]
    assert result.not_carried_over == []


def test_a_chat_template_that_the_bundle_lacks_stops_the_build(imported):
    result = imported({"env": {}}, script(args='--chat-template "$HOME/my.j2"'))
    assert "--chat-template" in result.not_carried_over[0]
    with pytest.raises(BadUsage, match=r"chat_template\.jinja"):
        load_spec(str(result.spec))


def test_a_drafter_that_is_turned_off_stays_off(imported):
    assert load_spec(str(imported({"env": {"QWEN36_DRAFTER": ""}}).spec)).spec.drafter is False


def test_what_cannot_be_carried_is_listed_and_no_secret_is_copied(imported, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "private.txt").write_text("s3cret")
    (tmp_path / "theirs/link.py").symlink_to(tmp_path / "private.txt")
    exports = f'export HF_TOKEN=s3cret\nexport VLLM_PLUGINS=tt\nexport WHEN="$(touch {tmp_path}/ran)"'
    result = imported(
        {"auxiliary_weights": [{"repo_id": "org/vae"}], "future": {"a": 1}},
        script(exports, '--api-key s3cret --host 0.0.0.0 --download-dir "$HERE/x"')
        | {
            "requirements.txt": b"--extra-index-url https://me:s3cret@example.org\ntt-model",
            "chat.jinja": b"",
        },
    )
    listed = "\n".join(result.not_carried_over)
    named = "HF_TOKEN VLLM_PLUGINS WHEN --api-key --host --download-dir chat.jinja org/vae future link.py"
    assert [word for word in [*named.split(), "line 1 of", "tt-model"] if word not in listed] == []
    assert all(line in result.spec.read_text() for line in result.not_carried_over)
    assert not [path for path in (tmp_path / "out").rglob("*.*") if b"s3cret" in path.read_bytes()]
    assert not (tmp_path / "ran").exists()
    assert load_spec(str(result.spec)).spec.env == {}


def test_paths_in_the_manifest_cannot_reach_outside_the_bundle(imported, tmp_path):
    (tmp_path / "x-1-py3-none-any.whl").write_text("mine")
    (tmp_path / "pins.txt").write_text("mine")
    deps = {"wheels": ["../x-1-py3-none-any.whl"], "requirements": "../pins.txt", "model_dir": ".."}
    result = imported({"deps": deps})
    assert "wheel ../x-1-py3-none-any.whl: not in the bundle" in result.not_carried_over
    assert not [path for path in (tmp_path / "out").rglob("*.*") if b"mine" in path.read_bytes()]


def test_a_spec_that_needs_fixing_is_written_and_says_so(imported):
    assert imported({"weights": None}).problems == ["weights is required"]


@pytest.mark.parametrize(
    ("changes", "more", "said"),
    [
        ({"schema_version": "5.1"}, None, "only 6 can be imported"),
        ({"deps": {"kind": "tt-dit-server"}}, None, "only with vLLM"),
        ({"deps": None}, None, "deps: Field required"),
        ({"name": "\ud800"}, None, "damaged"),
        (None, {MANIFEST: b"[" * 100_000}, "damaged"),
        (None, {MANIFEST: b" " * 300_000}, "larger than 256 KiB"),
        (None, {".ttbundle/plan.json": b"{}"}, "already a ttbundle bundle"),
    ],
)
def test_what_cannot_be_imported_is_refused_and_nothing_is_written(imported, tmp_path, changes, more, said):
    with pytest.raises(BadUsage, match=said):
        imported(changes, more)
    assert [path.name for path in tmp_path.iterdir()] == ["theirs"]


def test_an_import_fills_an_empty_folder_and_overwrites_no_other(imported, tmp_path):
    (tmp_path / "out").mkdir()
    imported().spec.write_text("edited")
    with pytest.raises(BadUsage, match="already exists"):
        imported()
    assert (tmp_path / "out/thin.toml").read_text() == "edited"


def test_a_hub_repos_wheels_are_named_at_its_commit_and_not_fetched(tmp_path):
    with LocalHub() as hub:
        commit = hub.add("org/thin", files())
        result = ttbundle("import", "org/thin", env=clean_env(**hub.env(tmp_path / "hf")), cwd=tmp_path)
    assert "Next: ttbundle build thin-spec/thin.toml" in result.stdout
    spec = load_spec(str(tmp_path / "thin-spec/thin.toml")).spec
    assert spec.packages.wheels["vllm-tt-plugin"] == f"hf://org/thin@{commit}/{PLUGIN}"
    assert (tmp_path / "thin-spec/adapter/ops/kernel.cpp").read_bytes() == b"kernel"
    assert not [path for path, _ in hub.downloads if path.endswith(".whl")]


@settings(max_examples=50)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0$")))
def test_any_text_in_a_variable_arrives_unchanged(value):
    content = files({"env": {"ANY": value}})
    draft = translate(content, lambda name: content.get(name, b""), None)
    assert tomli.loads(dump_toml(draft.data))["env"] == {"ANY": value}


def test_an_import_clears_up_after_one_that_was_killed(imported, tmp_path):
    dying = """if True:
        import os, sys, ttbundle.cli
        sys.addaudithook(lambda event, _: event == "os.rename" and os._exit(9))
        ttbundle.cli.main()
    """
    imported()
    before = set(tmp_path.iterdir())
    arguments = ("import", tmp_path / "theirs", "-o", tmp_path / "second")
    assert run(sys.executable, "-B", "-c", dying, *arguments).returncode == 9
    succeeds(ttbundle(*arguments))
    assert set(tmp_path.iterdir()) == before | {tmp_path / "second"}
