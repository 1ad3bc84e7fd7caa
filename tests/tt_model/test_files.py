"""The manifest, the plugin's metadata and the model card."""

import json
from dataclasses import replace

import pytest
import yaml

from ttbundle.recipe.card import licence_notice, model_card
from ttbundle.recipe.tt_model import tt_model_files
from ttbundle.runtime.bundle.lockfile import Lock, Package, Request
from ttbundle.ship.tt_model.importer import translate
from ttbundle.spec.load import load_spec
from ttbundle.spec.resolve import to_plan

WHEEL = "vllm_tt_plugin-0.1.0-py3-none-any.whl"
LOCK = Lock(
    Request(python="3.12", glibc="2.34", conda=(), vllm="vllm==0.26.0", vllm_from_sdist=True),
    [
        Package("ttnn", "0.81.1", "index", "ttnn.whl", "0"),
        Package("vllm", "0.26.1", "hub", "vllm.whl", "2"),
        Package("vllm-tt-plugin", "0.1.0", "local", WHEEL, "1"),
    ],
)


def plan_of(name):
    return to_plan(load_spec(name).spec, {})


def test_the_manifest_has_what_tt_model_requires():
    manifest = json.loads(tt_model_files(plan_of("qwen36"), LOCK)["tt_kernel_manifest.json"])
    required = [
        manifest[key] for key in ("schema_version", "name", "tt_metal_version", "arch", "device_count")
    ]
    assert required == ["6", "qwen36", "0.81.1", "blackhole", 2]
    assert set(manifest["producer"]) == {"tt_kernel_version", "created_at"}
    assert manifest["deps"]["vllm"]["version"] == "0.26.1"
    assert manifest["deps"]["wheels"] == [f"wheels/{WHEEL}"]
    assert [each["repo_id"] for each in manifest["auxiliary_weights"]] == ["incoai/Qwen3.8-27B-DFlash2"]


def test_the_manifest_reads_back_as_the_specs_settings():
    spec, files = load_spec("qwen36").spec.written(), tt_model_files(plan_of("qwen36"), LOCK)
    data = translate(files, lambda name: files.get(name, b""), None).data
    assert all(data[key] == spec[key] for key in ("name", "target", "adapter", "serve", "env"))


def test_the_plugin_finds_the_adapter_in_a_child_of_vllm_models():
    metadata = tt_model_files(plan_of("qwen36-base"), LOCK)["vllm_models/qwen36-base/vllm_metadata.json"]
    assert json.loads(metadata) == {
        "arch": "Qwen3_5ForConditionalGeneration",
        "main_class": "models.demos.blackhole.qwen36.tt.qwen36_vllm_dflash:Qwen36DFlashForCausalLM",
    }


def test_a_cpu_bundle_does_not_pose_as_one_of_tt_models():
    assert tt_model_files(plan_of("smollm2"), LOCK) == {}
    assert "tt-model" not in model_card(plan_of("smollm2"), LOCK)


def test_the_card_states_the_licence_the_hardware_and_tt_models_tags():
    _, front, body = model_card(plan_of("qwen36"), LOCK).split("---\n", 2)
    metadata = yaml.safe_load(front)
    assert (metadata["license"], metadata["base_model"]) == ("cc-by-nc-4.0", "Altworld/Hemmingway-1")
    assert {"tt-model-cache", "blackhole", "vllm", "thin", "p150x2"} <= set(metadata["tags"])
    assert "non-commercial" in body
    assert "| `sampling` | P150x2: 2 blackhole chips | 262144 | none |" in body


@pytest.mark.parametrize(
    ("licence", "warned"),
    [
        ("CC-BY-NC-SA-4.0", True),
        ("fair-noncommercial-research-license", True),
        ("ncsa", False),
        (None, False),
    ],
)
def test_only_a_non_commercial_licence_gets_a_notice(licence, warned):
    plan = plan_of("smollm2")
    assert bool(licence_notice(replace(plan, weights=replace(plan.weights, license=licence)))) == warned
