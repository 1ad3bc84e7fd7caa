"""What people really type."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttbundle.runtime.base.hub import HubRef, split_hub
from ttbundle.spec.catalog import catalog
from ttbundle.spec.load import load_spec

CPU = 'extends = "smollm2"\n'
TT = 'extends = "qwen36"\n'


def test_a_name_and_weights_are_enough(plan):
    result = plan('name = "m"\nweights.repo = "org/model"')
    assert (result.kind, result.weights.hub) == ("cpu", HubRef("org/model", "main"))


def test_a_file_saved_on_windows_means_the_same(load):
    text = catalog()["qwen36"].read_text()
    assert load(text.replace("\n", "\r\n").encode("utf-8-sig")) == load_spec("qwen36").spec


def test_a_mesh_in_any_case_gets_the_plugins_spelling_and_its_arch(plan):
    profile = plan('name = "m"\nweights.repo = "a/b"\ntarget = {kind = "Tenstorrent", mesh = "p150X2"}')
    assert (profile.profiles["default"].mesh, profile.profiles["default"].arch) == ("P150x2", "blackhole")


def test_numbers_and_booleans_become_the_text_that_was_meant(load):
    spec = load(
        CPU
        + "packages.python = 3.10\nserve.args = ['--x', 0.50]\n[env]\nA = 8\nB = true\nC = false\nD = 1.10"
    )
    assert spec.env == {"A": "8", "B": "1", "C": "0", "D": "1.10"}
    assert (spec.packages.python, spec.serve.args) == ("3.10", ["--x", "0.50"])


@pytest.mark.parametrize(
    ("text", "revision"),
    [
        (" org/m.1 ", "main"),
        ("org/m.1@v2", "v2"),
        ("hf://org/m.1", "main"),
        ("https://huggingface.co/org/m.1/", "main"),
        ("huggingface.co/org/m.1?library=transformers", "main"),
        ("https://hf.co/org/m.1/tree/v2", "v2"),
        ("https://huggingface.co/org/m.1/tree/refs%2Fpr%2F3", "refs/pr/3"),
    ],
)
def test_a_repo_may_be_given_by_its_address(plan, text, revision):
    assert plan(f'name = "m"\nweights.repo = "{text}"').weights.hub == HubRef("org/m.1", revision)


def test_a_branch_with_a_slash_stays_whole(plan):
    result = plan('name = "m"\nweights = {repo = "a/b", revision = "release/v2"}')
    assert result.weights.hub == HubRef("a/b", "release/v2")


def test_a_wheel_may_be_given_by_its_address_and_any_spelling_of_its_name(load):
    spec = load(TT + 'packages.wheels.vLLM_TT_plugin = "https://huggingface.co/a/b/blob/v1/w/x.whl"')
    assert spec.packages.wheels["vllm-tt-plugin"] == "hf://a/b@v1/w/x.whl"
    assert len(spec.packages.wheels) == 3


def test_variables_that_only_sound_secret_are_allowed(load):
    assert load(CPU + "env = {MAX_TOKENS = 'all', EOS_TOKEN = '2'}").env == {
        "MAX_TOKENS": "all",
        "EOS_TOKEN": "2",
    }


word = st.from_regex(r"[a-z][a-z0-9_-]{0,8}", fullmatch=True)


@given(word, word, word)
def test_every_way_to_write_a_revision_reads_the_same(org, name, revision):
    forms = [f"{org}/{name}@{revision}", f"https://huggingface.co/{org}/{name}/commit/{revision}"]
    assert {split_hub(form) for form in forms} == {(f"{org}/{name}", revision, "")}
