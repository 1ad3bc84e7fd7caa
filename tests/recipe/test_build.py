import ast
import getpass
import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
from support.bundles import REPO, offline_env, run, succeeds, ttbundle, write_spec
from support.hub import tiny_model
from support.mirror import make_wheel

from ttbundle.runtime.bundle import open_bundle

CHILD = 'extends = "smollm2-tt"\nname = "mine"\n[adapter]\ncode = "adapter"\n'


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mode) for path in files}


def build(*args, **options):
    return succeeds(ttbundle("build", *args, **{"env": offline_env(), **options}))


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/host_llama.py").write_text("class HostLlama: ...\n")
    return write_spec(tmp_path, CHILD)


def test_qwen36_builds_with_no_network_and_says_what_is_not_pinned_or_free(tmp_path):
    said = build("qwen36", cwd=tmp_path).stderr
    assert "Not pinned yet: tt-metal-models, ttnn, vllm-tt-plugin" in said
    assert "cc-by-nc-4.0" in said
    succeeds(run(Path(sys.executable).with_name("shellcheck"), *(tmp_path / "qwen36").glob("*.sh")))


def test_the_bytes_are_the_same_whatever_the_path_user_umask_clock_or_locale(spec, tmp_path):
    (tmp_path / "adapter/.env").write_text("HF_TOKEN=hf_secret")
    wheel = make_wheel(tmp_path, "vllm-tt-plugin", "0.1.0", requires=["tblib>=3"])
    build(spec, "-o", tmp_path / "one", "--wheel", wheel)
    other = tmp_path / "élse where"
    shutil.copytree(tmp_path / "adapter", other / "adapter", copy_function=shutil.copyfile)
    odd = offline_env(
        HOME=other, USER="x", LC_ALL="C", TZ="Asia/Tokyo", HF_TOKEN="hf_secret", PYTHONHASHSEED=5
    )
    build(write_spec(other, CHILD).name, "--wheel", wheel, cwd=other, env=odd, umask=0o077)
    assert contents(tmp_path / "one") == contents(other / "mine")
    written = b"".join(
        data for name, (data, _) in contents(other / "mine").items() if not name.endswith(".py")
    )
    for private in (
        "hf_secret",
        tmp_path,
        REPO,
        Path.home() / "_",
        f"{getpass.getuser()}@{socket.gethostname()}",
    ):
        assert str(private).removesuffix("_").encode() not in written


def test_a_secret_beside_the_adapter_is_refused_by_name_and_a_log_is_left_out(spec, tmp_path):
    secrets = {"hf_token.txt": "x", "prod.env": "x", "login.py": f"KEY = 'hf_{'a' * 34}'"}
    for name, text in (secrets | {"tokens.txt": "a b", "server.log": "x"}).items():
        (tmp_path / "adapter" / name).write_text(text)
    result = ttbundle("build", spec, cwd=tmp_path, env=offline_env())
    assert (result.returncode, (tmp_path / "mine").exists()) == (2, False)
    for name in secrets:
        assert name in result.stderr
        (tmp_path / "adapter" / name).unlink()
    build(spec, cwd=tmp_path)
    shipped = set(contents(tmp_path / "mine/vllm_models/mine"))
    assert shipped == {"host_llama.py", "tokens.txt", "vllm_metadata.json"}


def test_a_rebuild_changes_only_what_differs_and_keeps_the_state(spec, tmp_path):
    bundle = tmp_path / "mine"
    (tmp_path / "adapter/old.py").touch()
    build(spec, "-o", bundle)
    (bundle / ".tt_cache").mkdir()
    (bundle / ".tt_cache/tensor").write_text("slow to make")
    inodes = {path: path.stat().st_ino for path in bundle.rglob("*") if path.is_file()}
    (tmp_path / "adapter/old.py").unlink()
    (tmp_path / "adapter/host_llama.py").write_text("class HostLlama: pass\n")
    report = json.loads(build(spec, "-o", bundle, "--json").stdout)
    assert report["written"] == ["vllm_models/mine/host_llama.py"]
    assert report["removed"] == ["vllm_models/mine/old.py"]
    changed = {
        path.name for path, inode in inodes.items() if not path.exists() or path.stat().st_ino != inode
    }
    assert changed == {"host_llama.py", "old.py", "files.json"}
    assert "up to date" in build(spec, "-o", bundle).stdout


def test_an_edited_file_is_saved_and_named_before_it_is_replaced(tmp_path):
    build("smollm2", cwd=tmp_path)
    (tmp_path / "smollm2/run.sh").write_text("my work")
    assert "Saved your run.sh" in build("smollm2", cwd=tmp_path).stderr
    assert [path.read_text() for path in tmp_path.glob("smollm2/.saved/*/run.sh")] == ["my work"]
    assert os.access(tmp_path / "smollm2/run.sh", os.X_OK)


def test_a_folder_that_is_not_a_bundle_is_never_overwritten(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    result = ttbundle("build", "smollm2", "-o", tmp_path)
    assert (result.returncode, "is not a bundle" in result.stderr) == (2, True)
    assert list(contents(tmp_path)) == ["README.md"]


def test_a_read_only_directory_is_named_with_the_way_around(tmp_path):
    tmp_path.chmod(0o555)
    plain_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    result = run(*plain_user, sys.executable, "-m", "ttbundle", "serve", "smollm2", "--print", cwd=tmp_path)
    assert (result.returncode, "is read-only" in result.stderr, "--output" in result.stderr) == (
        1,
        True,
        True,
    )


def test_serve_leaves_short_flags_to_vllm_and_builds_nothing_for_a_stray_o(tmp_path):
    assert "--output" in ttbundle("serve", "smollm2", "-o", "there", "--print", cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())
    words = ["smollm2", "--output", "there", "--print-json", "-tp", "1", "-O3", "-cc.mode=0"]
    argv = json.loads(succeeds(ttbundle("serve", *words, cwd=tmp_path, env=offline_env())).stdout)["argv"]
    assert argv[0].startswith(str(tmp_path / "there"))
    assert "-tp 1 -O3 -cc.mode=0" in " ".join(argv)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    for name, data in tiny_model().items():
        (tmp_path / "model" / name).write_bytes(data)
    return tmp_path / "model"


def test_local_weights_with_no_config_are_refused_before_they_are_copied(model, tmp_path):
    (model / "config.json").unlink()
    spec = write_spec(tmp_path, 'name = "m"\nweights.path = "model"')
    assert "has no config.json" in ttbundle("build", spec, cwd=tmp_path).stderr
    assert not (tmp_path / "m").exists()


def test_local_weights_that_a_rebuild_leaves_unused_are_kept_and_named(model, tmp_path):
    build(write_spec(tmp_path, 'name = "smollm2"\nweights.path = "model"'), cwd=tmp_path)
    assert "smollm2/weights contains the weights of an earlier build" in build("smollm2", cwd=tmp_path).stderr
    assert (tmp_path / "smollm2/weights/config.json").exists()


def test_a_bundle_built_inside_its_adapters_folder_does_not_ship_itself(model, tmp_path):
    spec = write_spec(
        tmp_path / "adapter", CHILD.replace('"adapter"', '"."') + '[weights]\npath = "../model"'
    )
    build(spec, cwd=spec.parent)
    assert "up to date" in build(spec, cwd=spec.parent).stdout


def test_an_update_that_was_cut_short_is_finished_by_whoever_opens_the_bundle(spec, tmp_path):
    bundle = tmp_path / "mine"
    build(spec, "-o", bundle)
    spec.write_text(CHILD + "[serve]\nmax_num_seqs = 3\n")
    dying = """if True:
        import os, ttbundle.cli, ttbundle.recipe.writer as writer
        writer.apply_pending = lambda root: (root / ".ttbundle/pending").exists() and os._exit(9)
        ttbundle.cli.main()
    """
    assert run(sys.executable, "-c", dying, "build", spec, "-o", bundle).returncode == 9
    assert "max_num_seqs = 3" not in (bundle / "bundle.toml").read_text()
    assert open_bundle(bundle, {}).plan.profile("default").serve["max_num_seqs"] == 3
    assert "max_num_seqs = 3" in (bundle / "bundle.toml").read_text()
    assert "up to date" in build(spec, "-o", bundle).stdout


def test_what_is_copied_into_a_bundle_imports_nothing_that_is_not():
    for part, allowed in (("runtime", ["runtime"]), ("packages", ["runtime", "packages"])):
        for path in (REPO / "ttbundle" / part).rglob("*.py"):
            imports = [
                node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)
            ]
            ours = [node.module.split(".") for node in imports if node.module.startswith("ttbundle.")]
            assert all(module[1] in allowed for module in ours), path
