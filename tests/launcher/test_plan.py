import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.bundles import ttbundle
from support.plans import prepare_launch
from support.stand_in import SPEC, run_sh, stand_in_bundle

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.engine.arguments import last_value, split_options
from ttbundle.runtime.launch.options import parse_options
from ttbundle.runtime.launch.printing import as_shell


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen") / "qwen36"
    assert ttbundle("build", "qwen36", "-o", folder).returncode == 0
    return folder


def plan_of(folder, *args, **environ):
    environ.setdefault("TTBUNDLE_HOST_ROOT", str(folder / "no-cards"))
    return prepare_launch(open_bundle(folder, environ), environ, args)[1]


def test_the_defaults_are_loopback_the_specs_name_and_no_telemetry(tiny):
    plan = plan_of(tiny)
    values = [last_value(plan.argv, f"--{flag}") for flag in ("host", "port", "served-model-name")]
    assert values == ["127.0.0.1", "8000", "tiny"]
    assert plan.env["VLLM_NO_USAGE_STATS"] == plan.env["DO_NOT_TRACK"] == plan.env["HF_HUB_OFFLINE"] == "1"
    assert plan.argv[3] == plan.env["HF_MODEL"] == plan.env["MODEL_WEIGHTS_DIR"]


def test_callers_share_a_prefix_cache_only_with_a_key_or_by_choice(tiny):
    def flags(*args, **environ):
        return [word for word in plan_of(tiny, *args, **environ).argv if word.endswith("-prefix-caching")]

    assert flags() == ["--no-enable-prefix-caching"]
    assert flags("--enable-prefix-caching")[-1] == "--enable-prefix-caching"
    assert flags(VLLM_API_KEY="a-long-enough-key") == flags("--no-auth") == []


def test_stray_variables_change_nothing_and_are_named(tiny):
    stray = dict.fromkeys(["PYTHONPATH", "PYTHONHOME", "HOME", "TMPDIR", "HF_TOKEN", "https_proxy"], "/x")
    named = dict.fromkeys(["VLLM_PLUGINS", "TINY_SWITCH", "TINY_OTHER", "TT_METAL_HOME"], "")
    plan = plan_of(tiny, **stray, **named)
    assert plan._replace(notes=()) == plan_of(tiny)
    assert "TINY_OTHER, TINY_SWITCH, TT_METAL_HOME, VLLM_PLUGINS" in plan.notes[0]


def test_overrides_and_the_operators_preload_are_kept_and_named(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = plan_of(tiny, "--env", "TINY_SWITCH=a=b", HF_HOME="hf", LD_PRELOAD="libm.so.6 ./x.so", LC_ALL="C")
    assert plan.env["HF_HOME"] == str(tmp_path / "hf")
    assert plan.env["LD_PRELOAD"] == f"libm.so.6:{tmp_path}/x.so"
    assert (plan.env["LC_ALL"], plan.env["TINY_SWITCH"]) == ("C", "a=b")
    assert "HF_HOME=hf" in plan.notes[0]


def test_the_operator_wins_over_the_profile(tiny):
    assert last_value(plan_of(tiny, TTBUNDLE_PROFILE="small").argv, "--max-num-seqs") == "2"
    assert last_value(plan_of(tiny, "--profile=small", "--max_num_seq=3").argv, "--max-num-seqs") == "3"


def test_a_relative_path_still_means_the_callers_file(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.jinja").touch()
    assert (
        last_value(plan_of(tiny, "--chat_template=t.jinja").argv, "--chat-template") == f"{tmp_path}/t.jinja"
    )


def test_naming_the_bundles_own_model_changes_nothing(qwen):
    assert plan_of(qwen, "--model", "Altworld/Hemmingway-1") == plan_of(qwen)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--model other", "does not take --model"),
        ("--mode=other", "does not take --model"),
        ("other/model", "bare word"),
        ("-- other/model", "bare word"),
        ("--hf_config_path x", "weights.config_from"),
        ("--config x.yaml", "does not take --config"),
        ("--api_k=s3cret", "VLLM_API_KEY"),
        ("--uds /x", "one guarded HTTP server"),
        ("-asc 4", "does not take --api-server-count"),
        ("-as=4", "does not take --api-server-count"),
        ("-dpm", "one guarded HTTP server"),
        ("--host 0.0.0.0", "--no-auth"),
        ("--host 127.0.0.1 --hos=::", "--no-auth"),
        ("--host=", "an IP address"),
        ("--port 70000", "up to 65535"),
        ("--port", "takes one value"),
        ("--profile big", "default, small"),
        ("--env VLLM_PLUGINS=", "the launcher owns"),
        ("--env s3cret", "KEY=VALUE"),
        ("--cpus 3-1", "list of cores"),
        ("--wait nan", "seconds"),
        ("--mock-mesh", "cpu bundle, which does not take --mock-mesh"),
        ("--status --stop", "do not go together"),
        ("--force", "goes with --stop"),
        ("--allowed-origins *", "a list such as"),
        ("--additional-config 3", "JSON object"),
    ],
)
def test_bad_arguments_are_refused_with_the_next_step(tiny, args, message):
    with pytest.raises(BadUsage, match=message) as caught:
        plan_of(tiny, *args.split())
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(("args", "environ"), [(["--no-auth"], {}), ([], {"VLLM_API_KEY": "k"})])
def test_a_key_or_no_auth_allows_listening_beyond_loopback(tiny, args, environ):
    assert last_value(plan_of(tiny, "--ho", "0.0.0.0", *args, **environ).argv, "--host") == "0.0.0.0"


def test_the_operators_additional_config_is_merged_over_the_specs(qwen):
    own = json.loads(last_value(plan_of(qwen).argv, "--additional-config"))["tt"]
    plan = plan_of(qwen, '--additional_conf={"x": 1}', "--additional-config.tt.l1_small_size", "5")
    [merged] = [option.value() for option in split_options(plan.argv) if option.means("--additional-config")]
    assert json.loads(merged) == {"tt": own | {"l1_small_size": 5}, "x": 1}
    assert own["fabric_config"] == "FABRIC_1D"
    with pytest.raises(BadUsage, match="would replace all the settings"):
        plan_of(qwen, "--additional-config", '{"tt": null}')


def test_the_guard_is_told_of_the_drafter(qwen):
    def guard(*args):
        return json.loads(plan_of(qwen, *args).env["TTBUNDLE_GUARD"])

    assert (guard()["greedy"], guard()["sampling_profile"]) == ("refuse", "sampling")
    assert guard()["identity"]["mesh"] == "P150x2"
    assert guard("--force-greedy")["greedy"] == "force"
    assert "greedy" not in guard("--profile", "sampling")


def test_printing_needs_no_install_writes_nothing_and_masks_secrets(qwen, host):
    before = sorted(qwen.rglob("*"))
    done = run_sh(qwen, "--print-json", "--env", "MY_TOKEN=s3cret", **host.env)
    plan = json.loads(done.stdout)
    assert list(plan) == ["env", "argv", "cwd", "pending"]
    assert "LD_PRELOAD" in plan["pending"]
    assert (plan["env"]["MY_TOKEN"], plan["env"]["QWEN36_MAX_TOKENS_ALL_USERS"]) == ("********", "262144")
    assert sorted(qwen.rglob("*")) == before
    assert not host.state.exists()
    assert not host.private.exists()


def test_the_operators_secrets_are_masked_and_a_specs_token_id_is_passed(tmp_path):
    bundle = stand_in_bundle(tmp_path, SPEC.replace("[env]", '[env]\nEOS_TOKEN = "2"'))
    shell = run_sh(bundle, "--print", "--env", "WANDB_APIKEY=s3cret", "--env", "DB_PASSWORD=1234").stdout
    assert "EOS_TOKEN=2 " in shell
    assert 'WANDB_APIKEY="${WANDB_APIKEY:?}"' in shell
    assert 'DB_PASSWORD="${DB_PASSWORD:?}"' in shell


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)


@given(value=TEXT, word=TEXT)
def test_printed_shell_keeps_any_text_as_text(tiny, tmp_path_factory, value, word):
    folder = tmp_path_factory.getbasetemp() / "printed"
    argv = ("/bin/sh", "-c", 'printf "%s|%s" "$X" "$1"', "sh", word)
    plan = plan_of(tiny)._replace(
        env={"X": value}, argv=argv, cwd=folder, private_dir=folder, directories=[folder]
    )
    printed = subprocess.check_output(["sh", "-c", as_shell(plan)], env={"PATH": os.defpath})
    assert printed.decode() == f"{value}|{word}"


@given(st.lists(st.sampled_from(["--env", "--cpus", "--nice", "--wait", "--help", "-f", "--", "-"]) | TEXT))
def test_any_command_line_is_parsed_or_refused_clearly(argv):
    try:
        options = parse_options(argv, {})
    except BadUsage as error:
        assert error.hint
    else:
        assert "--env" not in options.vllm_args
