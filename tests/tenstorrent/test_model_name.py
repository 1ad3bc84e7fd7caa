"""The name under which a model's code sees its weights, and where it finds its data."""

from pathlib import Path

import pytest
from support.cards import put
from support.plans import prepare_launch

from ttbundle.runtime.launch.host import lay_out
from ttbundle.spec.load import load_spec
from ttbundle.spec.resolve import model_name, to_toml

TARGET = 'name = "m"\ntarget = { kind = "tenstorrent", mesh = "N150" }\n'


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (TARGET + 'weights.repo = "Qwen/Qwen3-8B@v1"', "Qwen3-8B"),
        (TARGET + 'weights = { repo = "me/tune", config_from = "Qwen/Qwen3-8B" }', "Qwen3-8B"),
        (TARGET + 'weights.path = "my model/"', "my-model"),
        (TARGET + 'weights.path = "models--Qwen--Qwen3-8B/snapshots/abc"', "Qwen3-8B"),
        (TARGET + 'format = 1\nweights.repo = "Qwen/Qwen3-8B"', "model-dir"),
        ('extends = "qwen36"\nname = "m"\nweights.repo = "me/tune"', "model-dir"),
        ('extends = "qwen36"\nunset = ["weights.model_name"]', "Qwen3.8-27B"),
    ],
)
def test_a_model_goes_by_its_real_name_unless_it_is_known_to_run_without(tmp_path, text, name):
    for folder in ("my model", "models--Qwen--Qwen3-8B/snapshots/abc", "weights"):
        (tmp_path / folder).mkdir(parents=True)
    spec = load_spec(str(put(tmp_path / "m.toml", text))).spec
    rebuilt = load_spec(str(put(tmp_path / "again.toml", to_toml(spec, {}).decode()))).spec
    assert (model_name(spec), model_name(rebuilt)) == (name, name)


@pytest.mark.parametrize("name", ["Qwen3-8B", "model-dir"])
def test_the_code_sees_the_name_on_a_path_that_says_nothing_of_the_bundles_place(make_bundle, environ, name):
    bundle = make_bundle(f'weights.model_name = "{name}"', at="git/instruct")
    put(bundle.root / "model-dir/config.json", "{}")
    plan = prepare_launch(bundle, environ, [])[1]
    lay_out(plan)
    path = Path(plan.env["HF_MODEL"])
    assert (plan.env["MODEL_WEIGHTS_DIR"], plan.argv[3], path.name) == (str(path), str(path), name)
    assert (path / "config.json").read_text() == "{}"
    assert "it" not in str(path).removeprefix(environ["TTBUNDLE_RUNTIME_DIR"]).lower()
    assert Path(plan.env["TT_METAL_RUNTIME_ROOT"], "models/a.py").is_file()


def test_another_name_gets_another_tensor_cache(make_bundle, environ):
    bundles = [make_bundle(f'weights.model_name = "{name}"') for name in ("A", "A", "B", "model-dir")]
    keys = [
        Path(prepare_launch(each, environ, [])[1].env["TT_CACHE_PATH"]).parents[1].name for each in bundles
    ]
    assert (keys[0] == keys[1], len(set(keys))) == (True, 3)
