"""Tenstorrent's own models by name, from the real catalog in their wheel."""

import json
import os
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
import tomli
from support.bundles import REPO, clean_env, offline_env, succeeds, ttbundle
from support.cards import Cards, put
from support.hub import LocalHub, safetensors, tiny_model
from support.mirror import make_wheel
from support.plans import prepare_launch

from ttbundle.recipe.locking import request_of, starting_lock
from ttbundle.runtime.base.errors import BadUsage, Failure, NoDevices
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.bundle import LOCK, PLAN, open_bundle
from ttbundle.runtime.engine.arguments import split_options
from ttbundle.runtime.targets.drafting import DraftOptions, Model, Unsuitable
from ttbundle.runtime.targets.tenstorrent.mesh import parse_mesh
from ttbundle.runtime.targets.tenstorrent.supported import published
from ttbundle.spec.draft import Choice, choose, spec_text
from ttbundle.spec.load import load_spec
from ttbundle.spec.resolve import to_plan

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
CONFIG = {"architectures": ["LlamaForCausalLM"], "hidden_size": 4096, "num_hidden_layers": 32}


@pytest.fixture
def drafted(environ, tmp_path):
    """The spec that `serve` would draft on the test's host, for a model whose files cannot be read."""

    def unreadable():
        raise Failure("it is gated")

    def drafted(repo, mesh=None, target="tenstorrent", **env):
        wish = DraftOptions(clean_env() | environ | env, to_serve=True)
        chosen = choose(Model(repo, unreadable, list, {}), Choice(target, mesh), wish)
        return put(tmp_path / "draft.toml", spec_text("draft", {"repo": f"{repo}@{'a' * 40}"}, *chosen))

    return drafted


def plan_of(path, environ):
    loaded = load_spec(str(path))
    write_atomic(path.parent / "bundle" / PLAN, to_plan(loaded.spec, {}).to_bytes())
    write_atomic(path.parent / "bundle" / LOCK, starting_lock(loaded, request_of(loaded.spec)).to_bytes())
    return prepare_launch(open_bundle(path.parent / "bundle", {}), environ, [])[1]


def assert_carries(plan, row):
    options = {option.flag: option.values for option in split_options(plan.argv[4:])}
    arguments = {f"--{k.replace('_', '-')}": v for k, v in row["device_model_spec"]["vllm_args"].items()}
    del arguments["--model"]
    config = json.loads(options.get("--additional-config", ['{"tt": {}}'])[0])
    assert config == json.loads(arguments.pop("--additional-config"))
    if "3.1-8B" in row["model_name"] and row["device_type"] == "N150":
        arguments["--max-model-len"] = 32768
    for name in ("tool_call_parser", "reasoning_parser"):
        if parser := row["metadata"].get(f"{name}_name"):
            arguments.setdefault(f"--{name.replace('_', '-')}", parser)
    wanted = {flag: () if value is True else (str(value),) for flag, value in arguments.items()}
    assert {flag: options.get(flag) for flag in wanted} == wanted

    root = plan.env["TT_METAL_RUNTIME_ROOT"]
    env = {name: str(value).replace("../../tt-metal", root) for name, value in row["env_vars"].items()}
    env |= {"MESH_DEVICE": parse_mesh(env["MESH_DEVICE"]).name, "HF_MODEL": plan.argv[3]}
    assert {name: plan.env.get(name) for name in env} == env
    assert Path(plan.argv[3]).name == row["model_name"]
    unlimited = plan.env["TT_METAL_OPERATION_TIMEOUT_SECONDS"] == "0"
    assert unlimited == ("DISABLE_METAL_OP_TIMEOUT" in env)
    switch = {"llama3_70b_galaxy": "TT_LLAMA_TEXT_VER", "qwen3_32b_galaxy": "TT_QWEN3_TEXT_VER"}
    implementation = row["impl"]["impl_id"]
    assert {name for name in switch.values() if plan.env.get(name) == implementation} == {
        name for key, name in switch.items() if key == implementation
    }


def test_each_row_for_one_host_gives_a_plan_with_its_values_or_a_stated_refusal(drafted, environ):
    outcomes = Counter()
    for repo, devices in published(clean_env())[0].items():
        for device in devices.keys() - {"GPU", "DUAL_GALAXY", "QUAD_GALAXY"}:
            for row in devices[device].get("vLLM", {}).values():
                if not row["device_model_spec"]["default_impl"]:
                    outcomes["not the default"] += 1
                    continue
                try:
                    spec = drafted(repo, device)
                except Unsuitable as refusal:
                    assert re.search(r"broken on \w+: \w.*\nIt is supported on .*T3K", str(refusal))
                    outcomes["broken"] += 1
                    continue
                if "which stands in for it" in spec.read_text():
                    outcomes["broken"] += 1
                    row = devices["P300X2"]["vLLM"]["tt_transformers"]
                else:
                    outcomes["served"] += 1
                assert_carries(plan_of(spec, environ), row)
                for part in (row["system_requirements"] or {}).values():
                    assert part["specifier"] in spec.read_text()
                assert f"{row['status'].lower()}. They were checked on tt-metal {row['tt_metal_commit']}" in (
                    spec.read_text()
                )
    assert outcomes == {"served": 84, "broken": 8, "not the default": 3}
    assert "84 give a spec, and 11 do not" in (REPO / "docs/supported-models.md").read_text()
    assert "tenstorrent" not in sys.modules


@pytest.mark.parametrize(
    ("boards", "repo", "grant", "mesh"),
    [
        (["n150"], LLAMA, "", "N150"),
        (["n300"] * 4, LLAMA, "", "T3K"),
        (["n300"] * 4, LLAMA, "2", "N300"),
        (["n300"] * 2, LLAMA, "", "N300"),
        (["p150a"] * 2, LLAMA, "", "P150"),
        (["p300c"], LLAMA, "", "P300"),
        (["p150b"] * 4, "qwen/qwen3-32b", "", "P300x2"),  # Tenstorrent's fallback.
    ],
)
def test_the_mesh_is_the_largest_that_the_host_has_and_the_model_is_supported_on(
    drafted, tmp_path, boards, repo, grant, mesh
):
    Cards(tmp_path / "host", *boards)
    with pytest.raises(NoDevices, match="grants no chips"):  # A start would refuse it too.
        drafted(repo, target=None, TT_VISIBLE_DEVICES="")
    spec = drafted(repo, target=None, **({"TT_VISIBLE_DEVICES": grant} if grant else {}))
    assert tomli.loads(spec.read_text())["target"]["mesh"] == mesh


@pytest.mark.parametrize(
    ("repo", "mesh", "said"),
    [
        (
            "Qwen/Qwen3-32B",
            "n150",
            r"no settings for Qwen/Qwen3-32B on the mesh N150\nIt is supported on P300x2",
        ),
        ("Qwen/Qwen3-32B", None, r"on this host's 1 n150 chip\nIt is supported on"),
        (
            "Qwen/Qwen3-14B",
            "N150",
            r"not one of Tenstorrent's supported models.*\nThe nearest are Qwen/Qwen3-",
        ),
        (LLAMA, "N301", "is not a mesh"),
    ],
)
def test_a_refusal_says_what_would_work(drafted, tmp_path, repo, mesh, said):
    Cards(tmp_path / "host", "n150")
    with pytest.raises(BadUsage, match=said):
        drafted(repo, mesh)


def test_an_exported_mesh_device_gets_its_own_row_and_never_that_of_another_mesh(drafted, tmp_path):
    Cards(tmp_path / "host", *["n300"] * 4)
    spec = tomli.loads(drafted(LLAMA, target=None, MESH_DEVICE="N150").read_text())
    assert (spec["target"]["mesh"], spec["serve"]["max_model_len"]) == ("N150", 32768)
    with pytest.raises(BadUsage, match="on the mesh T3K with MESH_DEVICE=N150 in your environment"):
        drafted(LLAMA, "T3K", MESH_DEVICE="N150")


def test_a_row_is_refused_on_a_mesh_that_is_exported_after_the_draft(drafted, environ):
    spec = drafted(LLAMA, "N300")
    with pytest.raises(BadUsage, match=r"(?s)settings are for the mesh N300.*--mesh N150"):
        plan_of(spec, environ | {"MESH_DEVICE": "N150"})
    assert plan_of(spec, environ | {"MESH_DEVICE": "1x2"}).env["MESH_DEVICE"] == "(1, 2)"


@pytest.mark.parametrize(
    ("boards", "repo", "said"),
    [
        (["n150"], "Qwen/Qwen3-32B", "no settings for"),
        (["p300c"] * 2, "meta-llama/Llama-3.1-70B-Instruct", "broken on P300x2"),
    ],
)
def test_serve_does_not_move_a_supported_model_to_the_cpu_unasked(drafted, tmp_path, boards, repo, said):
    Cards(tmp_path / "host", *boards)
    with pytest.raises(BadUsage, match=rf"(?s){said}.*It is supported on .*T3K.*--target cpu"):
        drafted(repo, target=None)


def test_cards_with_no_driver_do_not_send_a_supported_model_to_the_cpu(drafted, tmp_path):
    put(tmp_path / "host/sys/bus/pci/devices/0000:01:00.0/vendor", "0x1e52\n")
    with pytest.raises(BadUsage, match=r"(?s)cards but no device to open.*doctor.*--target cpu"):
        drafted(LLAMA, target=None)


def test_list_marks_what_fits_this_host_and_needs_the_network_only_once(environ, tmp_path):
    Cards(tmp_path / "host", "p300c")
    succeeds(ttbundle("list", "--supported"))
    listed = json.loads(ttbundle("list", "--supported", "--json", env=offline_env(**environ)).stdout)
    assert len({each["model"] for each in listed}) == 26
    assert {each["mesh"] for each in listed if each["fits_host"]} == {"P300", "P150"}
    assert all(each["note"] for each in listed if each["status"] == "broken")


@pytest.fixture
def user(environ, tmp_path):
    """Runs commands with no Hub login, on a host with an N300 whose config.toml names the two sources."""
    Cards(tmp_path / "host", "n300")
    make_wheel(tmp_path / "wheels", "vllm-tt-plugin", "0.1.0")
    put(tmp_path / "tt-metal/models/llama.py", "")
    sources = 'vllm-tt-plugin = "../wheels"\ntt-metal-models = "../tt-metal/models"'
    put(tmp_path / "ttbundle/config.toml", f"[wheels]\n{sources}")
    with LocalHub() as hub:
        hub.add(LLAMA, tiny_model() | {"config.json": json.dumps(CONFIG).encode()}, gated=True)

        def user(*args, login=False):
            env = clean_env(**environ, **hub.env(tmp_path / "hf", login=login), XDG_CONFIG_HOME=tmp_path)
            return ttbundle(*args, env=env, cwd=tmp_path)

        user.hub = hub
        yield user


def test_a_models_name_is_all_that_serve_needs_and_it_keeps_the_users_edits(user, tmp_path):
    first = succeeds(user("serve", LLAMA, "--print-json", login=True))
    plan, spec = json.loads(first.stdout), tmp_path / "llama-3.1-8b-instruct.toml"
    assert (plan["env"]["MESH_DEVICE"], Path(plan["env"]["HF_MODEL"]).name) == ("N300", LLAMA.split("/")[1])
    assert "It runs on Tenstorrent's N300" in first.stderr
    spec.write_text(edited := spec.read_text().replace("seed = 9472", "seed = 77"))
    user.hub.requests.clear()
    assert "77" in json.loads(succeeds(user("serve", LLAMA, "--print-json")).stdout)["argv"]
    assert (spec.read_text(), user.hub.requests) == (edited, [])
    other = succeeds(user("serve", LLAMA, "--mesh", "N150", "--print-json", login=True))
    assert (json.loads(other.stdout)["env"]["MESH_DEVICE"], spec.read_text()) == ("N150", edited)
    assert "is here already, and is for meta-llama" in user("serve", "other/Llama-3.1-8B-Instruct").stderr


def test_a_gated_model_is_drafted_with_no_login_and_refused_by_serve_before_the_install(user, tmp_path):
    refusals = [user("serve", LLAMA)]
    succeeds(user("init", LLAMA))  # It would not replace a draft that `serve` had left.
    refusals += [user("serve", source) for source in (LLAMA, "llama-3.1-8b-instruct.toml")]
    assert [(each.returncode, "is gated" in each.stderr) for each in refusals] == [(1, True)] * 3
    assert not (tmp_path / "llama-3.1-8b-instruct").exists()


@pytest.mark.parametrize(
    ("change", "kind"),
    [({}, "tenstorrent"), ({"hidden_size": 64}, "cpu"), ({"quantization_config": {}}, "cpu")],
)
def test_a_fine_tune_gets_its_bases_row_and_name_unless_its_tensors_differ(user, tmp_path, change, kind):
    put(tmp_path / "tune/config.json", json.dumps(CONFIG | change))
    put(tmp_path / "tune/README.md", f"---\nbase_model:\n- {LLAMA}\n---\n")
    result = succeeds(user("init", "tune", "-o", "mine.toml", login="hidden_size" in change))
    spec = tomli.loads((tmp_path / "mine.toml").read_text())
    assert spec["target"]["kind"] == kind
    if kind == "cpu":
        assert "That is because tune is not one of Tenstorrent's supported models" in result.stderr
    else:
        assert (spec["weights"]["model_name"], spec["serve"]["seed"]) == ("Llama-3.1-8B-Instruct", 9472)


@pytest.mark.parametrize(
    ("change", "gigabytes", "login", "kind"),
    [
        ({}, 16, True, "tenstorrent"),
        ({}, 16, False, "tenstorrent"),
        ({"hidden_size": 64}, 16, True, "cpu"),
        ({"quantization_config": {}}, 16, False, "cpu"),
        ({"hidden_size": 64}, 2, False, "cpu"),
        ({"model_type": "mistral"}, 15, False, "cpu"),
    ],
)
def test_a_folders_name_gets_it_a_row_only_if_it_is_like_that_model(
    user, tmp_path, change, gigabytes, login, kind
):
    folder = put(tmp_path / "Llama-3.1-8B-Instruct/config.json", json.dumps(CONFIG | change)).parent
    (folder / "model.safetensors").write_bytes(safetensors(["embed.weight"]))
    os.truncate(folder / "model.safetensors", gigabytes * 10**9)
    succeeds(user("init", folder.name, "-o", "mine.toml", login=login))
    assert tomli.loads((tmp_path / "mine.toml").read_text())["target"]["kind"] == kind


def test_a_fine_tune_with_a_shorter_context_does_not_get_its_bases(user, tmp_path):
    put(tmp_path / "tune/config.json", json.dumps(CONFIG | {"max_position_embeddings": 8192}))
    put(tmp_path / "tune/README.md", f"---\nbase_model: {LLAMA}\n---\n")
    assert "context is cut to 8192" in succeeds(user("init", "tune", "-o", "mine.toml")).stderr
    assert tomli.loads((tmp_path / "mine.toml").read_text())["serve"]["max_model_len"] == 8192
