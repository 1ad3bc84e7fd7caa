import hashlib
import json
import shutil
from dataclasses import replace

from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from support.bundles import offline_env, succeeds, ttbundle

from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.bundle.lockfile import Package
from ttbundle.ship.export.sbom import sbom


def valid(text):
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    return json.loads(text)


def having(document, name):
    """The components with that property, by their name and its value."""
    return {
        (each["name"], row["value"]): each
        for each in document["components"]
        for row in each["properties"]
        if row["name"] == f"ttbundle:{name}"
    }


def test_it_has_every_package_and_model_and_says_what_is_not_pinned(qwen36):
    done = succeeds(ttbundle("export", "sbom", qwen36.root, env=offline_env()))
    document = valid(done.stdout)
    hashes = {each["hashes"][0]["content"] for each in having(document, "file").values()}
    assert hashes == {package.sha256 for package in qwen36.lock.packages}
    assert len(set(document["dependencies"][0]["dependsOn"])) == len(document["components"])
    plan, roles = qwen36.plan, having(document, "role")
    refs = {
        "weights": plan.weights.hub,
        "config": plan.weights.config_from,
        "drafter": plan.profile("default").drafter.weights,
    }
    for role, ref in refs.items():
        assert roles[ref.repo, role]["purl"] == f"pkg:huggingface/{ref}"
    assert roles[plan.weights.hub.repo, "weights"]["licenses"] == [{"expression": "CC-BY-NC-4.0"}]
    assert dict(list(having(document, "unpinned"))) == qwen36.lock.unpinned != {}
    assert document["compositions"][0]["aggregate"] == "incomplete"
    assert "not pinned yet" in done.stderr


def test_a_moved_copy_gives_the_same_bytes(qwen36, tmp_path):
    copy = shutil.copytree(qwen36.root, tmp_path / "elsewhere")
    assert succeeds(ttbundle("export", "sbom", copy)).stdout == sbom(qwen36).text


def test_local_weights_are_listed_by_their_hashes(tiny):
    document = json.loads(sbom(tiny).text)
    files = having(document, "role")["tiny", "weights"]["components"]
    assert len(files) == 3
    for file in files:
        assert (
            file["hashes"][0]["content"]
            == hashlib.sha256((tiny.root / file["name"]).read_bytes()).hexdigest()
        )
    assert "compositions" not in document


def test_a_cuda_bundle_lists_its_packages_and_its_local_lora_adapter(gpus):
    document = valid(sbom(gpus).text)
    assert len(having(document, "file")) == len(gpus.lock.packages) > 0
    assert len(having(document, "role")["sql", "lora"]["components"]) == 2


def test_the_adapter_is_listed_as_it_is_served_and_not_as_it_was_built(qwen36, tmp_path):
    copy = replace(qwen36, root=shutil.copytree(qwen36.root, tmp_path / "copy"))
    (copy.root / "vllm_models/qwen36/fix.py").write_bytes(b"edited")
    files = having(json.loads(sbom(copy).text), "role")[qwen36.plan.adapter.main_class, "adapter"][
        "components"
    ]
    assert hashlib.sha256(b"edited").hexdigest() in [file["hashes"][0]["content"] for file in files]


def test_an_authors_wheel_is_not_taken_for_the_indexs(tiny):
    packages = [
        Package("a", "1.0+local", "local", "a.whl", "a" * 64),
        Package("b", "1", "hub", f"org/repo@{'b' * 40}/wheels/b.whl", "b" * 64),
        Package("c", "1", "index", "c.whl", "c" * 64),
        Package("d", "1", "conda", "linux-64/d-1-h1_0.conda", "d" * 64, license="Some terms"),
    ]
    document = valid(sbom(replace(tiny, lock=replace(tiny.lock, packages=packages))).text)
    assert [each["purl"] for each in document["components"][1:]] == [
        f"pkg:generic/a@1.0%2Blocal?checksum=sha256:{'a' * 64}",
        f"pkg:huggingface/org/repo@{'b' * 40}#wheels/b.whl",
        "pkg:pypi/c@1",
        "pkg:conda/d@1?build=h1_0&channel=conda-forge&subdir=linux-64&type=conda",
    ]
    assert document["components"][-1]["licenses"] == [{"license": {"name": "Some terms"}}]


def test_a_branch_is_not_passed_off_as_a_pin(qwen36):
    weights = replace(qwen36.plan.weights, hub=HubRef("org/model", "main"))
    document = json.loads(sbom(replace(qwen36, plan=replace(qwen36.plan, weights=weights))).text)
    assert "purl" not in having(document, "unpinned")["org/model", "hf://org/model@main"]


def test_licences_that_the_spec_leaves_out_come_from_the_hub_when_asked(qwen36, monkeypatch):
    config, drafter = qwen36.plan.weights.config_from, qwen36.plan.profile("default").drafter.weights
    assert {name for name, _ in having(json.loads(sbom(qwen36).text), "licence")} == {
        config.repo,
        drafter.repo,
    }
    cards = {config: {"cardData": {"license": "apache-2.0"}}, drafter: {"tags": ["license:llama3"]}}
    monkeypatch.setattr("ttbundle.ship.export.sbom.repo_info", cards.__getitem__)
    text, notes = sbom(qwen36, ask_hub=True)
    roles = having(json.loads(text), "role")
    assert roles[config.repo, "config"]["licenses"] == [{"expression": "Apache-2.0"}]
    assert roles[drafter.repo, "drafter"]["licenses"] == [{"license": {"name": "llama3"}}]
    assert not any("licence" in note for note in notes)
