"""extends, profiles, pins and bundle.toml."""

import pytest

from ttbundle.runtime.base.hub import HubRef
from ttbundle.spec.catalog import catalog
from ttbundle.spec.load import MAX_LINEAGE, load_spec
from ttbundle.spec.resolve import hub_refs, pinned, to_plan, to_toml

TT = 'extends = "qwen36"\n'
RICH = (
    TT
    + """
[target.config]
nested = {ratio = 1.50, rows = [{a = 1}]}
after = true
[profiles.wide]
unset = ["env.QWEN_SDPA_BF8"]
target = {mesh = "p150x4", config = {l1_small_size = 1}}
serve = {max_num_seqs = 8, args = []}
drafter = {block = 4}
env = {EXTRA = "a 'b' \\"c\\" $d\\né"}
[[smoke]]
name = "json"
prompt = "Answer in JSON"
json_schema = {properties = {city = {type = "string"}}, type = "object"}
[[smoke]]
name = "tool"
tier = "full"
prompt = "Weather?"
tool = {name = "weather"}
[[smoke]]
name = "script"
min_chips = 2
command = ["sleep", 1]
"""
)


def test_tables_merge_and_lists_replace(load):
    spec = load(TT + "serve = {port = 9000, args = ['--x']}")
    assert (spec.serve.port, spec.serve.block_size, spec.serve.args) == (9000, 64, ["--x"])


@pytest.mark.parametrize("source", ["repo = 'me/mine'", "path = '.'"])
def test_other_weights_inherit_nothing_that_described_the_old_ones(load, source):
    weights = load(TT + f"name = 'mine'\nweights.{source}").weights
    assert list(weights.written()) == [source.split()[0], "model_name"]
    assert weights.model_name == "model-dir"  # That is no name, so it describes no weights.


def test_other_weights_are_not_served_under_the_old_name(load, problems):
    load(TT + "serve.served_model_name = 'old'", "base.toml")
    child = "extends = 'base.toml'\nweights.repo = 'me/mine'\n"
    assert problems(child) == ["my.toml: name is required"]
    assert load(child + "name = 'mine'").serve.served_model_name is None


@pytest.mark.parametrize("query", ["", "?library=transformers"])
def test_another_revision_of_the_same_weights_keeps_their_licence(load, query):
    weights = load(
        TT + f"weights.repo = 'https://huggingface.co/Altworld/Hemmingway-1/tree/v2{query}'"
    ).weights
    assert (weights.revision, weights.license) == ("v2", "cc-by-nc-4.0")


def test_the_same_weights_on_the_cpu_leave_the_chips_settings_behind(load):
    spec = load(TT + "target.kind = 'cpu'")
    assert spec.weights == load_spec("qwen36").spec.weights
    assert (spec.target.mesh, spec.adapter, spec.drafter, spec.packages.wheels) == (None, None, None, {})


def test_unset_removes_inherited_keys(load):
    spec = load(TT + "unset = ['env.QWEN_SDPA_BF8', 'profiles.sampling', 'packages.wheels.ttnn']")
    assert "QWEN_SDPA_BF8" not in spec.env
    assert (spec.profiles, sorted(spec.packages.wheels)) == ({}, ["tt-metal-models", "vllm-tt-plugin"])


def test_a_path_is_relative_to_the_file_that_names_it(load, tmp_path):
    for folder in ("a/model", "b/code"):
        (tmp_path / folder).mkdir(parents=True)
    load(TT + "name = 'm'\nweights.path = 'model'", "a/base.toml")
    load("extends = '../a/base.toml'\nadapter.code = './code'", "b/child.toml")
    loaded = load_spec("b/child.toml")
    assert loaded.spec.weights.path == str(tmp_path / "a/model")
    assert loaded.spec.adapter.code == str(tmp_path / "b/code")
    assert loaded.lineage == (tmp_path / "b/child.toml", tmp_path / "a/base.toml", catalog()["qwen36"])
    assert not loaded.in_catalog


def test_a_built_folder_does_not_hide_its_catalog_name(load, tmp_path):
    (tmp_path / "smollm2").mkdir()
    assert load_spec("smollm2").in_catalog


def test_a_chain_of_specs_has_a_limit(load, problems):
    parent = "smollm2"
    for number in range(MAX_LINEAGE - 1):
        load(f"extends = '{parent}'", parent := f"{number}.toml")
    assert "more than 8 files" in problems(f"extends = '{parent}'")[0]


def test_a_profile_changes_only_what_it_names(plan):
    profiles = plan(RICH).profiles
    default, wide = profiles["default"], profiles["wide"]
    assert (default.mesh, wide.mesh) == ("P150x2", "P150x4")
    assert wide.config == {**default.config, "l1_small_size": 1}
    assert wide.serve == {**default.serve, "max_num_seqs": 8}
    assert (default.args, wide.args) == (["--no-async-scheduling"], [])
    assert (wide.drafter.block, wide.drafter.weights) == (4, default.drafter.weights)
    assert set(default.env) ^ set(wide.env) == {"QWEN_SDPA_BF8", "EXTRA"}


def test_turning_off_an_inherited_drafter_reaches_every_profile(plan):
    profiles = plan(TT + "drafter = false").profiles.values()
    assert [(each.drafter, each.drafter_off) for each in profiles] == [(None, "dflash2")] * 2


def test_smoke_entries_reach_the_plan_with_their_defaults(plan):
    assert plan(RICH).smoke[2] == {
        "name": "script",
        "tier": "pr",
        "min_chips": 2,
        "timeout": 120,
        "command": ["sleep", "1"],
    }


def test_pinning_reaches_every_source_and_leaves_the_others(load):
    spec = load(
        TT
        + "name = 'm'\nweights = {repo = 'a/w', config_from = 'a/c@v1'}\nprofiles.p.drafter.weights = 'a/d'"
    )
    kept = HubRef("incoai/Qwen3.8-27B-DFlash2", "dedf8df68adfb1afeaf7b7480c0a0243108177b4")
    assert hub_refs(spec) == [HubRef("a/w", "main"), HubRef("a/c", "v1"), kept, HubRef("a/d", "main")]
    result = pinned(spec, {"a/w@main": "111", "a/c@v1": "222", "a/d@main": "333"})
    assert hub_refs(result) == [HubRef("a/w", "111"), HubRef("a/c", "222"), kept, HubRef("a/d", "333")]


@pytest.mark.parametrize(
    "text", [RICH, TT + "drafter = false", 'extends = "qwen36-base"', 'extends = "smollm2"\n[profiles.same]']
)
def test_bundle_toml_gives_the_same_plan_and_the_same_bytes(load, text):
    spec = load(text)
    written = to_toml(spec, spec.packages.wheels)
    again = load(written, "bundle.toml")
    assert to_plan(again, {}).to_bytes() == to_plan(spec, {}).to_bytes()
    assert to_toml(again, again.packages.wheels) == written


def test_bundle_toml_points_into_the_bundle_and_never_at_the_host(load, tmp_path):
    (tmp_path / "code").mkdir()
    spec = load(TT + "name = 'm'\nweights.path = '.'\nadapter.code = 'code'\npackages.wheels.x = '.'")
    written = to_toml(spec, {"x": "wheels/x.whl"})
    assert str(tmp_path).encode() not in written
    for folder in ("weights", "vllm_models/m", "wheels/x.whl"):
        (tmp_path / "bundle" / folder).mkdir(parents=True)
    again = load(written, "bundle/bundle.toml")
    assert again.adapter.code == str(tmp_path / "bundle/vllm_models/m")
    assert to_toml(again, {"x": "wheels/x.whl"}) == written
