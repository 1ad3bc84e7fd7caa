"""A tensor cache never reaches a model that it does not fit."""

import os
import shutil
import signal
from pathlib import Path

from support.bundles import succeeds
from support.small import put
from support.stand_in import eventually


def test_pruning_leaves_a_folder_that_only_looks_like_a_cache(scene):
    scene.tt_bundle()
    mine = [put(scene / "data/evals" / name, '{"q": "a"}') for name in ("cache.json", "results.json")]
    scene.must("caches", "tt", "--prune", TT_CACHE_PATH=str(scene / "data"))
    assert all(path.exists() for path in mine)


def test_an_authors_package_named_models_gets_a_cache_for_each_size(scene):
    scene.cards("p150a")
    scene.tt_bundle("args.max_num_seqs", "models.my_llama")
    scene.serve("tt")
    succeeds(scene.run_sh("tt", "--stop"))
    assert scene.serve("tt", "--max-num-seqs", "32")[1]["model"]["loaded"] == "32"


def test_each_kind_of_card_has_its_own_cache(scene):
    scene.cards("p150a", "p100a")
    scene.tt_bundle()
    assert len({scene.serve("tt")[1]["env"]["TT_CACHE_PATH"] for _ in range(2)}) == 2


def test_a_rebuild_during_the_wait_for_chips_does_not_fill_the_old_key(scene):
    scene.cards("p150a")
    shutil.copytree(scene.tt_bundle('"first"'), scene / "other", symlinks=True)
    scene.serve("other")
    succeeds(scene.run_sh("tt", "--detach", "--no-wait", "--port", "0", "--wait", "60"))
    eventually(lambda: "waiting" in scene.run_sh("tt", "--status").stdout)
    scene.edit("adapter/mine.py", "first", "second")
    scene.must("build", "tt.toml")
    succeeds(scene.run_sh("other", "--stop"))
    eventually(lambda: scene.run_sh("tt", "--status").returncode == 0)
    succeeds(scene.run_sh("tt", "--stop"))
    scene.edit("adapter/mine.py", "second", "first")
    scene.must("build", "tt.toml")
    assert scene.serve("tt")[1]["model"]["loaded"] == "first"


def test_a_tensor_damaged_at_the_same_size_is_made_again(scene):
    scene.cards("p150a")
    bundle = scene.tt_bundle("1234")
    scene.serve("tt")
    succeeds(scene.run_sh("tt", "--stop"))
    (tensor,) = bundle.glob(".tt_cache/**/w.tensorbin")
    tensor.write_text("0000")
    assert scene.serve("tt")[1]["model"]["loaded"] == "1234"


def test_an_engine_that_is_started_again_meets_no_half_written_tensor(scene):
    scene.cards("p150a")
    scene.tt_bundle()
    _, seen = scene.serve("tt", "--restart-on-failure")
    half = put(Path(seen["env"]["TT_CACHE_PATH"], "made-for-a-request.tensorbin"), "12")
    os.kill(seen["engine"], signal.SIGKILL)
    eventually(lambda: not half.exists())
    assert half.with_name("w.tensorbin").exists()


def test_the_tensors_of_private_weights_are_private_also_in_an_archive(scene):
    scene.cards("p150a")
    scene.model("model").chmod(0o700)
    bundle = scene.tt_bundle()
    scene.serve("tt")
    assert [folder.stat().st_mode & 0o077 for folder in bundle.glob(".tt_cache/*/tensors")] == [0]
    scene.must("pack", "tt", "--warm")
    scene.must("unpack", "tt.tar.zst", "-o", "there")
    (tensor,) = (scene / "there").rglob("w.tensorbin")
    assert [path.stat().st_mode & 0o077 for path in (scene / "tt.tar.zst", tensor)] == [0, 0]
