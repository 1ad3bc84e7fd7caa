import json
import marshal
import os
import shutil
import sys

import pytest
from support.bundles import offline_env, run, succeeds, ttbundle
from support.small import SITE, TAG, flip, put, saved_in, snapshot

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.verify.outcome import verify

MODULE = f"venv/{SITE}/demo/__init__.py"
COMPILED = f"venv/{SITE}/demo/__pycache__/__init__.{TAG}.pyc"
LAUNCHER = f".ttbundle/ttbundle/runtime/__pycache__/run.{TAG}.pyc"


def named(folder, environ=None):
    rows = verify(folder, environ or {}, repair=False).to_json()["problems"]
    return {row["path"]: row["kind"] for row in rows}


def digest(folder):
    return verify(folder, {}, repair=False).findings.digest


def shard_in(folder):
    return min(folder.glob("*.safetensors"))


def test_a_flipped_byte_in_a_package_a_shard_and_a_script_is_named_offline_and_mended(bundle, original, env):
    hurt = [MODULE, f"model-dir/{shard_in(bundle / 'model-dir').name}", "run.sh"]
    for name in hurt:
        flip(bundle / name)
    flipped = {name: (bundle / name).read_bytes() for name in hurt}
    untouched = {path: path.stat().st_ino for path in (bundle / "install.sh", bundle / "venv/bin/python3")}

    found = ttbundle("verify", bundle, env=offline_env())
    assert found.returncode == 1
    assert {line.split()[1] for line in found.stdout.splitlines() if line.startswith("changed")} == set(hurt)

    report = json.loads(succeeds(ttbundle("verify", bundle, "--repair", "--json", env=env)).stdout)
    assert {row["path"] for row in report["repaired"]} == set(hurt)
    assert report["ok"] and report["digest"] == digest(original)
    assert all(snapshot(bundle)[name] == snapshot(original)[name] for name in hurt)
    assert saved_in(bundle) == flipped
    assert untouched == {path: path.stat().st_ino for path in untouched}


def test_missing_and_extra_files_are_named_and_mended_and_the_users_notes_are_left(bundle, env):
    missing = ["README.md", "venv/bin/python", MODULE, "model-dir/config.json"]
    extra = [
        "torch.py",
        ".ttbundle/x",
        f"venv/{SITE}/evil.pth",
        "model-dir/added_tokens.json",
        "json/tool.py",
    ]
    for name in missing:
        (bundle / name).unlink()
    for name in (*extra, "notes.txt", ".gitattributes", ".cache/x.py"):
        put(bundle / name)
    assert named(bundle) == dict.fromkeys(missing, "missing") | dict.fromkeys(extra, "extra")
    succeeds(ttbundle("verify", bundle, "--repair", env=env))
    assert saved_in(bundle) == dict.fromkeys(extra, b"mine")
    assert (bundle / "notes.txt").exists() and not (bundle / "json").exists()


@pytest.mark.parametrize("damage", [flip, os.unlink, lambda path: path.write_text("{")])
def test_a_plan_that_cannot_be_read_is_mended_and_then_the_rest(bundle, env, damage):
    damage(bundle / ".ttbundle/plan.json")
    put(bundle / f"venv/{SITE}/stray.py")
    assert ".ttbundle/plan.json" in named(bundle)
    assert verify(bundle, env, repair=True).exit_code == 0
    assert f"venv/{SITE}/stray.py" in saved_in(bundle)


def test_a_catalog_bundles_spec_and_lock_are_restored_from_the_catalog(tmp_path):
    folder = tmp_path / "b"
    succeeds(ttbundle("build", "smollm2-tt", "-o", folder))
    before = digest(folder)
    for name in ("bundle.toml", "bundle.lock", "vllm_models/smollm2-tt/host_llama.py"):
        flip(folder / name, 0)
    outcome = verify(folder, {}, repair=True)
    assert (outcome.exit_code, len(outcome.repaired), outcome.findings.digest) == (0, 3, before)


def test_a_file_with_no_source_left_is_said_so_and_left_alone_while_the_others_are_mended(local, env):
    shard = shard_in(local / "weights")
    flip(shard)
    flip(local / "model-dir" / shard.name)
    put(local / "bundle.toml", "name = 3")
    flip(local / "run.sh")
    flip(local / "weights/config.json")
    result = ttbundle("verify", local, "--repair", env=env)
    assert result.returncode == 1
    assert "changed  bundle.toml: no source is left" in result.stdout
    assert "has no other copy" in result.stdout
    assert set(named(local)) == {"bundle.toml", f"weights/{shard.name}", f"model-dir/{shard.name}"}
    assert (local / "bundle.toml").read_text() == "name = 3"


def test_a_shard_that_needs_the_network_stays_as_it_is_and_gives_that_exit_code(bundle, tmp_path):
    flip(shard_in(bundle / "model-dir"))
    before = snapshot(bundle / "model-dir")
    assert ttbundle("verify", bundle, "--repair", env=offline_env(HF_HOME=tmp_path)).returncode == 8
    assert snapshot(bundle / "model-dir") == before


def test_weights_that_lost_their_record_are_not_passed_over(bundle, env):
    put(bundle / "model-dir/.ttbundle-weights.json", "{")
    assert named(bundle) == {"model-dir/.ttbundle-weights.json": "changed"}
    succeeds(ttbundle("verify", bundle, "--repair", env=env))


@pytest.mark.parametrize("name", [COMPILED, LAUNCHER])
def test_bytecode_that_is_not_its_sources_is_named_and_mended(bundle, env, name):
    header = (bundle / name).read_bytes()[:16]
    (bundle / name).write_bytes(header + marshal.dumps(compile("ANSWER = 0", "x", "exec")))
    assert named(bundle) == {name: "changed"}
    assert verify(bundle, env, repair=True).exit_code == 0
    assert b"ANSWER = 0" not in (bundle / name).read_bytes()


def test_a_host_that_cannot_run_the_bundles_python_still_verifies_the_rest(bundle):
    if run("unshare", "-rm", "true").returncode:
        pytest.skip("this host allows no mount namespace")
    script = 'mount --bind -o noexec "$1" "$1" && "$2" -m ttbundle verify "$1"'
    result = succeeds(run("unshare", "-rm", "bash", "-c", script, "-", bundle, sys.executable))
    assert "bytecode was not checked" in result.stdout


def test_an_edit_that_python_compiled_again_is_one_edit(bundle, original, env):
    put(bundle / MODULE, "ANSWER = 43\n")
    succeeds(run(bundle / "venv/bin/python", "-c", "import demo", cwd=bundle / "venv" / SITE))
    succeeds(run(bundle / "venv/bin/python", "-O", "-c", "import other", cwd=bundle / "venv" / SITE))
    assert (bundle / COMPILED).read_bytes() != (original / COMPILED).read_bytes()
    assert named(bundle) == {MODULE: "changed"}
    assert verify(bundle, env, repair=True).exit_code == 0
    assert saved_in(bundle) == {MODULE: b"ANSWER = 43\n"}


def test_the_digest_is_the_same_anywhere_and_in_either_form_and_follows_an_edit(bundle, original):
    assert digest(bundle) == digest(original)
    put(bundle / MODULE, "ANSWER = 43\n")
    first = digest(bundle)
    put(bundle / MODULE, "ANSWER = 44\n")
    assert len({digest(original), first, digest(bundle)}) == 3
    for name in ("venv", "model-dir"):
        shutil.rmtree(bundle / name)
    outcome = verify(bundle, {}, repair=False)
    assert (outcome.exit_code, outcome.findings.digest) == (0, digest(original))
    assert outcome.findings.notes == ["The packages are not installed.", "The weights are not fetched."]


def test_weights_in_a_separate_state_are_checked(bundle, tmp_path):
    state = tmp_path / "state"
    shutil.move(bundle / "model-dir", state / "model-dir")
    flip(state / "model-dir/config.json")
    assert named(bundle, {"TTBUNDLE_STATE_DIR": str(state)}) == {f"{state}/model-dir/config.json": "changed"}


def test_packages_from_another_lock_do_not_pass(bundle, env, monkeypatch):
    monkeypatch.setattr("ttbundle.runtime.install.check_imports", lambda *_: None)
    put(bundle / "venv/.ttbundle/installed.json", '{"format": 1, "lock": "another"}')
    assert named(bundle) == {"venv/.ttbundle/installed.json": "changed"}
    assert verify(bundle, env, repair=True).exit_code == 0


def test_a_folder_that_is_no_bundle_is_refused(tmp_path):
    with pytest.raises(BadUsage, match="is not a bundle"):
        verify(tmp_path, {}, repair=True)
