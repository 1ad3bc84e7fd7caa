"""ttbundle deletes or overwrites only what is provably its own."""

import hashlib
import json
import os
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from support.bundles import succeeds
from support.hub import tiny_model
from support.scene import PLUGIN, SHARD
from support.small import flip, put, saved_in, snapshot, write_recipe

from ttbundle.runtime.base.ownership import save_aside
from ttbundle.runtime.bundle import PLAN
from ttbundle.smoke.journal import emptied


def test_an_edit_survives_a_build_in_place_and_then_a_pull(scene):
    scene.tt_bundle(weights='repo = "org/model"')
    scene.must("push", "tt", "me/tt")
    scene.must("pull", "me/tt", "-o", "b")
    scene.edit("b/vllm_models/tt/mine.py", "import os", "# a week of work\nimport os")
    put(scene / "b/vllm_models/tt/new_kernel.py", "# a week of work\n")
    scene.edit("b/bundle.toml", "max_num_seqs = 4", "max_num_seqs = 8")
    scene.must("build", "./b")
    said = scene.must("pull", "me/tt", "-o", "b").stderr
    assert {path.name for path in scene.holding("b", b"a week of work")} == {"mine.py", "new_kernel.py"}
    assert "mine.py" in said


def test_build_refuses_the_folder_of_another_bundle(scene):
    scene.cpu_bundle("a")
    scene.model("other", 2)
    result = scene.ttbundle("build", scene.spec("b", 'path = "other"'), "-o", "a")
    assert (scene / "a/weights" / SHARD).read_bytes() == (scene / "a-model" / SHARD).read_bytes()
    assert result.returncode == 2


def test_a_refused_build_leaves_the_weights_alone(scene):
    before = (scene.tt_bundle() / "weights" / SHARD).read_bytes()
    scene.model("model", 2)
    put(scene / "adapter/deploy.env")
    assert scene.ttbundle("build", "tt.toml").returncode == 2
    assert (scene / "tt/weights" / SHARD).read_bytes() == before
    succeeds(scene.prepare("tt"))


def test_files_written_during_an_unpack_are_kept(scene):
    bundle = scene.cpu_bundle("a")
    scene.must("pack", "a", "-o", "a.tar.zst")
    for number in range(5000):
        put(bundle / f"results/old/{number}")
    written, done = [], threading.Event()

    def write():
        while not done.wait(0.002):
            written.append(put(bundle / f"results/{len(written)}.json").name)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        scene.must("unpack", "a.tar.zst", "-o", "a")
    finally:
        done.set()
        writer.join()
    assert set(written) <= {name for _, _, names in os.walk(bundle) for name in names}


def test_upgrade_saves_a_wheel_that_it_drops(scene):
    bundle = scene.tt_bundle()
    said = scene.must("build", "tt.toml", "--upgrade").stderr
    assert list(bundle.glob(f".saved/*/wheels/{PLUGIN}"))
    assert PLUGIN in said


def test_a_spec_that_changes_only_its_name_renames_its_bundle(scene):
    bundle = scene.cpu_bundle("a")
    scene.must("build", scene.spec("b", 'path = "a-model"'), "-o", "a")
    assert json.loads((bundle / ".ttbundle/plan.json").read_text())["name"] == "b"
    assert not saved_in(bundle)


def test_local_weights_that_a_rebuild_replaces_are_saved(scene):
    bundle = scene.cpu_bundle("a")
    before = (bundle / "weights" / SHARD).read_bytes()
    scene.model("a-model", 2)
    assert SHARD in scene.must("build", "a.toml").stderr
    assert saved_in(bundle)[f"weights/{SHARD}"] == before != (bundle / "weights" / SHARD).read_bytes()
    assert "weights/config.json" not in saved_in(bundle)


def test_a_folder_in_a_files_place_refuses_the_build_and_changes_nothing(scene):
    bundle = scene.cpu_bundle("a")
    (bundle / "README.md").unlink()
    put(bundle / "README.md/draft")
    scene.model("a-model", 2)
    before = snapshot(bundle)
    assert "is in the way" in scene.ttbundle("build", "a.toml").stderr
    assert snapshot(bundle) == before


def test_a_rebuild_leaves_other_files_in_a_pycache(scene):
    put(scene / "adapter/sub/old.py", "")
    bundle = scene.tt_bundle()
    notes = put(bundle / "vllm_models/tt/sub/__pycache__/notes.txt")
    compiled = put(notes.with_name("old.cpython-312.pyc"))
    (scene / "adapter/sub/old.py").unlink()
    scene.must("build", "tt.toml")
    assert (notes.exists(), compiled.exists()) == (True, False)


def test_pack_replaces_only_an_archive_and_labels_its_hashes(scene):
    scene.cpu_bundle("a")
    theirs = put(scene / "a.tar.zst")
    assert (scene.ttbundle("pack", "a").returncode, theirs.read_text()) == (2, "mine")
    theirs.unlink()
    scene.must("pack", "a", "--weights")
    said = scene.must("pack", "a").stdout.splitlines()
    assert f"Archive's sha256: {hashlib.sha256(theirs.read_bytes()).hexdigest()}" in said
    assert f"Bundle's digest:  {scene.must('verify', 'a').stdout.split()[-1]}" in said


def test_an_export_saves_the_file_that_it_replaces(scene):
    bundle = scene.cpu_bundle("a")
    put(scene / "Containerfile")
    for _ in range(2):
        scene.must("export", "container", "a", "-o", "Containerfile")
    assert [path.read_text() for path in bundle.glob(".saved/*/*")] == ["mine"]
    assert "FROM" in (scene / "Containerfile").read_text()


def test_a_smoke_run_removes_only_its_own_results(tmp_path):
    with emptied(tmp_path):
        ours = put(tmp_path / "entries/paris.json", '{"format": 1, "name": "paris"}')
    theirs = [put(tmp_path / "entries" / name) for name in ("mine.json", "plots/a.png")]
    with emptied(tmp_path):
        assert [path.exists() for path in (ours, *theirs)] == [False, True, True]


def test_a_repair_that_is_killed_as_it_puts_a_script_in_place_leaves_nothing_behind(scene):
    dying = """if True:
        import os, sys, ttbundle.cli
        sys.addaudithook(lambda e, a: e == "os.rename" and str(a[1]).endswith("run.sh") and os._exit(9))
        ttbundle.cli.main()
    """
    bundle = scene.cpu_bundle("a")
    before = set(bundle.iterdir())
    put(bundle / "run.sh")
    assert scene.run(sys.executable, "-c", dying, "verify", "a", "--repair").returncode == 9
    scene.must("verify", "a", "--repair")
    assert set(bundle.iterdir()) == before | {bundle / ".saved"}


def test_a_cached_tensor_that_is_cut_short_is_named_and_removed_and_no_file_outside_is(scene):
    cache = scene.tt_bundle() / ".tt_cache" / ("0" * 16)
    cut, whole, notes = put(cache / "tensors/cut", "1"), put(cache / "tensors/whole"), put(scene / "notes")
    sizes = {"cut": 4, "whole": 4, "../../../../notes": 9}
    put(cache / "cache.json", json.dumps({"format": 1, "about": "tt", "tensors": sizes}))
    problems = json.loads(scene.ttbundle("verify", "tt", "--json").stdout)["problems"]
    assert [(each["part"], each["path"]) for each in problems] == [
        ("caches", f".tt_cache/{'0' * 16}/tensors/cut")
    ]
    scene.must("verify", "tt", "--repair")
    assert (cut.exists(), whole.exists(), notes.exists()) == (False, True, True)


def test_a_large_save_says_how_much_is_kept_and_how_to_free_it(tmp_path, capsys):
    for number in (1, 2):
        os.truncate(put(tmp_path / f"checkpoint-{number}"), 80_000_000)
        save_aside(tmp_path, [f"checkpoint-{number}"], tmp_path)
    (said,) = (line for line in capsys.readouterr().err.splitlines() if "so far" in line)
    assert said.startswith("160 MB") and said.endswith(f"rm -r {tmp_path}/.saved")


def test_damage_to_local_weights_is_not_taken_in_by_a_build_in_place(scene):
    bundle = scene.cpu_bundle("a")
    flip(bundle / "weights" / SHARD)
    before = snapshot(bundle)
    refused = scene.ttbundle("build", "./a")
    assert (refused.returncode, SHARD in refused.stderr, snapshot(bundle)) == (1, True, before)
    scene.must("build", "./a", "--upgrade")
    scene.must("verify", "a")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_build_over_what_root_left_names_the_way_to_take_it_back(scene):
    as_user = """if True:
        import os, pathlib, sys
        from ttbundle.recipe.build import build
        from ttbundle.spec.load import load_spec
        spec = load_spec("smollm2")
        os.setuid(4242)
        build(spec, pathlib.Path(sys.argv[1]), None)
    """
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chown(home, 4242, 0)
        scene.must("build", "smollm2", "-o", f"{home}/a")
        said = scene.run(sys.executable, "-c", as_user, f"{home}/a").stderr
    assert f"sudo chown -R 4242:{os.getegid()} {home}/a" in said


def test_a_killed_build_leaves_local_weights_and_their_recipe_together(scene):
    dying = """if True:
        import os, sys, ttbundle.cli
        def hook(event, args):
            moving = event == "os.rename" and str(args[1]).endswith("/weights")
            if moving or (event == "ctypes.dlsym" and args[1] == "renameat2"):
                left.pop() and os._exit(9)
        left = [True, *[False] * int(sys.argv.pop())]
        sys.addaudithook(hook)
        ttbundle.cli.main()
    """
    bundle = scene.cpu_bundle("a")
    for step, served in ((0, 1), (1, 2)):
        scene.model("a-model", 2)
        assert scene.run(sys.executable, "-c", dying, "build", "a.toml", step).returncode == 9
        scene.must("verify", "a")
        assert (bundle / "weights" / SHARD).read_bytes() == tiny_model(served)[SHARD]
    assert saved_in(bundle)[f"weights/{SHARD}"] == tiny_model(1)[SHARD]


@pytest.mark.parametrize("old", [None, b"old"])
def test_a_recipe_is_on_the_disk_before_it_is_committed(tmp_path, monkeypatch, old):
    def note(descriptor):
        if (path := Path(f"/proc/self/fd/{descriptor}")).is_file():
            flushed[path.read_bytes()] = script.read_bytes() if script.exists() else None

    flushed, script = {}, tmp_path / "b/run.sh"
    if old:
        write_recipe({PLAN: b"old plan", "run.sh": old}, tmp_path / "b")
    monkeypatch.setattr(os, "fsync", note)
    write_recipe({PLAN: b"new plan", "run.sh": b"new"}, tmp_path / "b")
    assert flushed[b"new"] == flushed[b"new plan"] == old
