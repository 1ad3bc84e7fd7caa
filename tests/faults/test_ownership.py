"""ttbundle deletes or overwrites only what is provably its own."""

import os
import threading

from support.bundles import succeeds
from support.scene import PLUGIN, SHARD
from support.small import put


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
