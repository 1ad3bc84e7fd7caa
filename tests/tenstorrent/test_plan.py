import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.cards import Cards, put
from support.plans import prepare_launch

from ttbundle.runtime.base.errors import BadUsage, Failure, NoDevices
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.engine.arguments import last_value
from ttbundle.runtime.launch.environment import owned_variable
from ttbundle.runtime.launch.host import lay_out, seed_caches
from ttbundle.runtime.targets.tenstorrent import Tenstorrent


@pytest.fixture
def plan_of(environ):
    return lambda bundle, *argv, **env: prepare_launch(bundle, environ | env, argv)[1]


def tt_config(plan):
    return json.loads(last_value(plan.argv, "--additional-config"))["tt"]


def test_qwen36_gets_every_variable_and_argument_of_its_tt_model_launcher(make_bundle, plan_of):
    bundle = make_bundle()
    root, ttnn, plan = bundle.root, bundle.site_packages / "ttnn", plan_of(bundle)
    same = {
        "LD_PRELOAD": f"{ttnn}/build/lib/_ttnncpp.so",
        "TT_METAL_HOME": f"{ttnn}",
        "EXTRA_MODELS_DIR": f"{root}/vllm_models",
        "TT_VLLM_BUILTIN_MODELS": "0",
        "MESH_DEVICE": "P150x2",
        "TT_METAL_VISIBLE_DEVICES": "0,1",
        "HF_HOME": f"{root}/.hf",
        "XDG_CACHE_HOME": f"{root}/.cache",
        "TRITON_CACHE_DIR": f"{root}/.cache/triton",
        "TORCHINDUCTOR_CACHE_DIR": f"{root}/.cache/inductor",
        "HF_MODEL": plan.argv[3],
        "MODEL_WEIGHTS_DIR": plan.argv[3],
        "TT_MODEL_WEIGHTS_REVISION": "1a5f363a3dd2d1cc456c28b8abbb403b9555efaf",
        "ARCH_NAME": "blackhole",
        "QWEN36_SKIP_VISION": "1",
        "QWEN_SDPA_BF8": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "TT_QWEN35_TEXT_VER": "qwen36_blackhole",
        "VLLM_RPC_TIMEOUT": "900000",
        "VLLM_CONFIGURE_LOGGING": "1",
        "QWEN36_DRAFTER": "dflash2",
        "QWEN36_DFLASH_TP": "1",
        "QWEN36_DFLASH_BLOCK": "8",
        "QWEN36_DFLASH_FOLD_SEED": "1",
        "QWEN36_DFLASH_SERVE_BLOCK": "32",
        "QWEN36_PREFILL_BUCKET_TRACE": "0",
        "TT_METAL_PINNED_MEMORY_CACHE_LIMIT_BYTES": "0",
        "QWEN36_GDN_SPEC_FUSED": "1",
        "QWEN36_MAX_TOKENS_ALL_USERS": "262144",
    }
    assert {name: plan.env.get(name) for name in same} == same
    assert "VLLM_PLUGINS" not in plan.env
    assert str(root) in plan.env["PYTHONPATH"].split(":")
    assert plan.env["TT_CACHE_PATH"] == plan.env["TT_CACHE_HOME"]
    assert Path(plan.env["TT_CACHE_PATH"]).is_relative_to(root / ".tt_cache")
    drafter = bundle.plan.profiles["default"].drafter.weights
    assert str(drafter) == "incoai/Qwen3.8-27B-DFlash2@dedf8df68adfb1afeaf7b7480c0a0243108177b4"
    assert plan.links[Path(plan.env["DFLASH_WEIGHTS"], "config.json")].is_relative_to(root)

    arguments = {
        "--max-num-seqs": "4",
        "--block-size": "64",
        "--max-model-len": "262144",
        "--max-num-batched-tokens": "65536",
        "--tool-call-parser": "qwen3_coder",
        "--reasoning-parser": "qwen3",
    }
    assert {flag: last_value(plan.argv, flag) for flag in arguments} == arguments
    assert {"--enable-auto-tool-choice", "--no-async-scheduling"} <= set(plan.argv)
    assert (Path(plan.argv[3]).name, plan.links[Path(plan.argv[3])]) == ("model-dir", root / "model-dir")
    assert tt_config(plan) == {
        "l1_small_size": 24576,
        "fabric_config": "FABRIC_1D",
        "trace_region_size": 1073741824,
        "sample_on_device_mode": "decode_only",
    }


def test_before_the_install_the_plan_names_what_may_still_change(make_bundle, plan_of):
    before = plan_of(make_bundle(at="b", installed=False))
    after = plan_of(make_bundle(at="b"))
    assert {name for name, value in after.env.items() if before.env.get(name) != value} == set(before.pending)
    assert not after.pending


def test_a_repaired_wheels_library_is_preferred(make_bundle, plan_of):
    bundle = make_bundle()
    repaired = put(bundle.site_packages / "ttnn.libs/_ttnncpp-1a2b3c.so", "")
    assert plan_of(bundle).env["LD_PRELOAD"] == str(repaired)


def test_a_ttnn_without_its_library_is_refused(make_bundle, plan_of):
    bundle = make_bundle()
    (bundle.site_packages / "ttnn/build/lib/_ttnncpp.so").unlink()
    with pytest.raises(Failure, match="--wheel"):
        plan_of(bundle)


@pytest.mark.parametrize("folder", ["my models", "a:b", "$LIB", "it's"])
def test_ttnn_sees_plain_paths_wherever_the_folder_is(make_bundle, plan_of, folder):
    bundle = make_bundle(at=folder)
    lay_out(plan := plan_of(bundle))
    for name in ("LD_PRELOAD", "TT_METAL_HOME", "TT_METAL_RUNTIME_ROOT", "TT_METAL_CACHE"):
        assert folder not in plan.env[name]
    assert Path(plan.env["LD_PRELOAD"]).samefile(bundle.site_packages / "ttnn/build/lib/_ttnncpp.so")
    assert Path(plan.env["TT_METAL_RUNTIME_ROOT"], "runtime/hw/a").is_file()


@pytest.mark.parametrize(
    ("env", "visible"),
    [
        ({"TT_VISIBLE_DEVICES": "2,,3,1"}, "2,3"),
        ({"TT_VISIBLE_DEVICES": "2,2,3"}, "2,3"),
        ({"TT_VISIBLE_DEVICES": "0,1,2,3", "TT_METAL_VISIBLE_DEVICES": "2,3"}, "0,1"),
        ({"TT_METAL_VISIBLE_DEVICES": "2,3"}, "2,3"),
        ({"TT_VISIBLE_DEVICES": "4,5,6,7,8", "MESH_DEVICE": "p150X4"}, "4,5,6,7"),
    ],
)
def test_with_no_card_a_grant_is_sliced_as_written(make_bundle, plan_of, env, visible):
    assert plan_of(make_bundle(), **env).env["TT_VISIBLE_DEVICES"] == visible


@pytest.mark.parametrize("grant", ["", "2", "2,2", "0,x"])
def test_a_grant_that_cannot_make_the_mesh_is_refused(make_bundle, plan_of, grant):
    with pytest.raises(NoDevices):
        plan_of(make_bundle(), TT_VISIBLE_DEVICES=grant)


def test_with_no_card_an_n300_is_still_named_twice(make_bundle, plan_of):
    bundle = make_bundle('[target]\narch = "wormhole_b0"\nmesh = "N300"')
    assert plan_of(bundle, TT_VISIBLE_DEVICES="1,2").env["TT_VISIBLE_DEVICES"] == "1,1"


def test_a_plan_prints_on_a_host_with_other_cards(make_bundle, plan_of, tmp_path):
    Cards(tmp_path / "host", "n150")
    assert plan_of(make_bundle()).env["TT_VISIBLE_DEVICES"] == "0,1"


def test_one_chip_of_a_p300_gets_the_one_chip_mesh_graph(make_bundle, plan_of, cards):
    bundle = make_bundle()
    alone = plan_of(bundle, "--profile", "sampling", MESH_DEVICE="P150").env
    assert alone["TT_MESH_GRAPH_DESC_PATH"].endswith("/p150_mesh_graph_descriptor.textproto")
    assert "TT_MESH_GRAPH_DESC_PATH" not in plan_of(bundle).env


def test_replicas_are_refused_on_chips_that_the_plugin_would_stray_from(make_bundle, plan_of, cards):
    bundle = make_bundle()
    assert plan_of(bundle, "-dp", "2").env["TT_VISIBLE_DEVICES"] == cards.addresses(0, 1)
    with pytest.raises(BadUsage, match="first chips"):
        plan_of(bundle, "--data_parallel_size=2", TT_VISIBLE_DEVICES="2,3")


def test_drafter_false_turns_it_off_completely(make_bundle, plan_of):
    bundle = make_bundle()
    plan = plan_of(bundle, "--profile", "sampling")
    assert plan.env["QWEN36_DRAFTER"] == ""
    assert not [name for name in plan.env if "DFLASH" in name]
    assert "sample_on_device_mode" not in tt_config(plan)
    assert "sample_on_device_mode" in tt_config(
        plan_of(bundle, "--profile", "sampling", MESH_DEVICE="P150x4")
    )


@pytest.mark.parametrize(
    ("argv", "env", "cause"),
    [
        (["--max_num_seqs=8"], {}, "max_num_seqs"),
        (["--max-num-se", "5"], {"MESH_DEVICE": "P150x4"}, "max_num_seqs"),
        ([], {"MESH_DEVICE": "P150"}, "2 or 4 chips"),
        ([], {"MESH_DEVICE": "N300"}, "wormhole_b0 mesh"),
        (["--additional-config.tt.sample_on_device_mode", "null"], {}, "sample_on_device_mode"),
        (["--max-model-len", "257K", "--profile", "sampling"], {}, "does not fit"),
        (["--env", "QWEN36_MAX_TOKENS_ALL_USERS=4096"], {}, "does not fit"),
    ],
)
def test_the_rules_hold_against_the_operators_arguments(make_bundle, plan_of, argv, env, cause):
    with pytest.raises(BadUsage, match=cause):
        plan_of(make_bundle(), *argv, **env)


def test_a_spec_cannot_set_a_variable_that_would_be_overwritten(make_bundle, environ):
    launch, _ = prepare_launch(make_bundle(), environ)
    unowned = [name for name in Tenstorrent().plan(launch).env if not owned_variable(name)]
    own = make_bundle("[env]\n" + "".join(f'{name} = "mine"\n' for name in unowned))
    env = prepare_launch(own, environ)[1].env
    assert {env[name] for name in unowned} == {"mine"}


def test_nothing_of_a_mock_lies_where_a_real_run_looks(make_bundle, plan_of, cards, tmp_path):
    bundle, shared = make_bundle(), str(tmp_path / "shared")
    lay_out(mock := plan_of(bundle, "--mock-mesh", TT_CACHE_PATH=shared))
    lay_out(real := plan_of(bundle, TT_CACHE_PATH=shared))
    assert any("MEANINGLESS" in note for note in mock.notes)
    assert "TT_METAL_MOCK_CLUSTER_DESC_PATH" not in real.env
    for plan, is_mock in ((mock, True), (real, False)):
        sfpi = plan.env["TT_METAL_RUNTIME_ROOT"] + "/runtime/sfpi"
        for path in (plan.env["TT_CACHE_PATH"], plan.env["TT_METAL_CACHE"], sfpi):
            assert Path(path).resolve(strict=True).is_relative_to(bundle.root / ".cache/mock-mesh") == is_mock
    compiler = mock.env["TT_METAL_RUNTIME_ROOT"] + "/runtime/sfpi/compiler/bin/riscv-tt-elf-g++"
    assert os.spawnve(os.P_WAIT, compiler, [compiler, "--version"], {}) == 1


def test_a_separate_state_gets_writable_copies_of_the_folders_compile_caches(make_bundle, tmp_path):
    root = make_bundle().root
    put(root / ".cache/triton/a/b.so", "compiled").chmod(0o444)
    seed_caches(open_bundle(root, {"TTBUNDLE_STATE_DIR": str(tmp_path / "state")}))
    copy = tmp_path / "state/.cache/triton/a/b.so"
    assert (copy.read_text(), bool(copy.stat().st_mode & 0o200)) == ("compiled", True)


def test_a_start_imports_only_what_it_needs_of_this_target():
    def imported(*modules):
        code = f"import sys, ttbundle.runtime.supervise.start, {', '.join(modules)}; print(*sys.modules)"
        names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
        return {name.removeprefix(f"{package}.") for name in names if name.startswith(f"{package}.")}

    package = Tenstorrent.__module__
    assert imported(package) == {"dflash", "mesh"}
    others = {"calls", "deploy", "doctor", "draft", "sfpi_install", "stored_caches", "supported"}
    assert not imported(f"{package}.checks", f"{package}.start") & others
