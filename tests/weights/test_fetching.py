import json
import signal
import socket
import time

import pytest
from support.hub import TOKEN, safetensors, tiny_model

from ttbundle.runtime.base.staging import staging_of

REPO = "org/model"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def test_only_serving_files_are_fetched_and_then_no_network_is_needed(hub, folder):
    clutter = {f"runs/{n}.json": b"{}" for n in range(60)} | {
        ".gitattributes": b"",
        "consolidated.safetensors": b"x",
    }
    folder.build((REPO, hub.add(REPO, clutter | tiny_model())))
    before = folder.locate()
    assert not before.ready
    assert not (folder.root / ".hf").exists()

    folder.prepare()

    assert folder.served() == tiny_model()
    assert sorted(path for path, _ in hub.downloads) == sorted(tiny_model())
    assert (folder.locate().model_dir, folder.locate().weights_id) == (
        folder.root / "model-dir",
        before.weights_id,
    )
    hub.requests.clear()
    assert folder.prepare() == ""
    assert hub.requests == []


def test_a_bundle_is_installed_first_if_the_hub_is_needed(hub, folder):
    folder.build((REPO, hub.add(REPO, tiny_model())))
    (folder.root / "venv").rename(folder.root / "packages")
    (folder.root / "install.sh").write_text('cd "$(dirname "$0")" && mv packages venv')
    folder.prepare()
    assert folder.served() == tiny_model()


def test_config_from_supplies_the_configs_and_nothing_else(hub, folder):
    configs = {"config.json": b'{"base": 1}', "preprocessor_config.json": b"{}"}
    base = hub.add("org/base", tiny_model(2) | configs | {"tokenizer.json": b"the base's"})
    folder.build((REPO, hub.add(REPO, tiny_model())), config_from=("org/base", base)).prepare()
    assert folder.served() == tiny_model() | configs


def test_a_killed_download_keeps_its_finished_files_and_leaves_no_process_or_half_folder(hub, folder):
    model, staging = tiny_model(length=400_000), staging_of(folder.root / "model-dir")
    folder.build((REPO, hub.add(REPO, model)))
    hub.faults[FIRST] = ["stall"]
    process = folder.start()
    assert hub.stalled.wait(30)
    while not (staging / SECOND).exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.communicate(timeout=10)  # The child shares these pipes, so it has ended too.
    assert not (folder.root / "model-dir").exists()

    folder.prepare()

    assert [path for path, _ in hub.downloads].count(SECOND) == 1
    assert folder.served() == model
    assert not staging.exists()
    assert not list(folder.root.rglob("*scratch*"))


def test_a_folder_of_the_users_named_like_staging_is_left_alone(hub, folder):
    mine = folder.build((REPO, hub.add(REPO, tiny_model()))).root / ".model-dir.new/notes.txt"
    mine.parent.mkdir()
    mine.write_text("mine")
    folder.prepare()
    assert mine.read_text() == "mine"


def test_ctrl_c_ends_a_stalled_download_quietly(hub, folder):
    hub.faults[FIRST] = ["stall"]
    process = folder.build((REPO, hub.add(REPO, tiny_model()))).start()
    assert hub.stalled.wait(30)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=10)[1].endswith("interrupted\n")
    assert process.returncode == 130


def test_dropped_and_corrupted_downloads_are_retried(hub, folder):
    hub.faults = {FIRST: ["cut"] * 2, SECOND: ["cut", "no-range"], "config.json": ["corrupt"]}
    folder.build((REPO, hub.add(REPO, model := tiny_model(length=400_000)))).prepare()
    assert folder.served() == model
    assert max(first for path, first in hub.downloads if path == FIRST) > 200_000


@pytest.mark.parametrize("name", [FIRST, "config.json"])
def test_a_file_that_never_matches_its_digest_is_refused(hub, folder, name):
    hub.faults[name] = ["corrupt", "corrupt"]
    said = folder.build((REPO, hub.add(REPO, tiny_model()))).prepare(code=1)
    assert f"{name} from org/model@" in said
    assert not folder.locate().fetched


def test_two_prepares_at_once_download_once(hub, folder):
    folder.build((REPO, hub.add(REPO, tiny_model())))
    hub.faults[FIRST] = ["stall"]
    first = folder.start()
    assert hub.stalled.wait(30)
    second = folder.start()
    assert "Waiting" in second.stderr.readline()
    hub.release.set()
    assert first.communicate()[0] == second.communicate()[0] == f"{folder.root}/model-dir\n"
    assert len(hub.downloads) == len(tiny_model())


def test_each_way_to_fail_has_its_own_message(hub, folder):
    gated = hub.add("org/gated", tiny_model(), gated=True)
    assert "org/gated is gated" in folder.build(("org/gated", gated)).prepare(code=1)
    assert "has no revision" in folder.build(("org/gated", "f" * 40)).prepare(code=1)
    assert "no repo org/none" in folder.build(("org/none", gated)).prepare(code=1)
    assert "offline mode is on" in folder.prepare(code=8, HF_HUB_OFFLINE="1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        said = folder.prepare(code=8, HF_ENDPOINT=address.replace("//", "//me:secret@"))
        assert f"at {address}: " in said
        assert "secret" not in said
        assert "cannot reach" in folder.prepare(code=8, HTTP_PROXY=address, NO_PROXY="", no_proxy="")


def test_too_little_space_is_named_before_a_shard_is_fetched(hub, folder):
    class Huge(bytes):
        def __len__(self):
            return 1 << 60

    said = folder.build((REPO, hub.add(REPO, tiny_model() | {FIRST: Huge()}))).prepare(code=1)
    assert "the weights would take" in said
    assert hub.downloads == [(INDEX, 0)]


def test_a_write_that_fails_is_reported_and_the_next_run_finishes(hub, folder):
    model = tiny_model(length=100_000)
    folder.build((REPO, hub.add(REPO, model)))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    assert "File too large" in folder.prepare(code=1, FIRST=limit)
    folder.prepare()
    assert folder.served() == model


def test_the_users_login_is_used_and_stays_out_of_the_folder(hub, folder, tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text(TOKEN)
    folder.build((REPO, hub.add(REPO, tiny_model(), private=True))).prepare()
    assert folder.served() == tiny_model()
    assert not any(TOKEN.encode() in path.read_bytes() for path in folder.root.rglob("*") if path.is_file())
    assert [path.name for path in (tmp_path / "hf").iterdir()] == ["token"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({SECOND: None}, f"lacks 1 of its 2 shards, the first being {SECOND}"),
        ({SECOND: tiny_model()[SECOND][:-1]}, "not a whole safetensors file"),
        ({SECOND: safetensors(["other"])}, "lacks head.weight"),
        ({INDEX: json.dumps({"weight_map": {"a": "../x.safetensors"}}).encode()}, "inside the folder"),
        ({"../x.json": b"{}"}, "outside itself"),
        ({"config.json": None}, "has no config.json"),
    ],
)
def test_a_broken_repo_is_refused(hub, folder, changes, message):
    files = {name: data for name, data in (tiny_model() | changes).items() if data}
    assert message in folder.build((REPO, hub.add(REPO, files))).prepare(code=1)
    assert not (folder.root / "model-dir").exists()


def test_the_drafter_is_fetched_only_for_profiles_that_use_it(hub, folder):
    drafter = {"config.json": b"{}", "model.safetensors": safetensors(["fc"])}
    folder.build((REPO, hub.add(REPO, tiny_model(mtp=True))), drafter=("org/d", hub.add("org/d", drafter)))
    folder.prepare("--profile", "sampling")
    assert folder.locate("sampling").drafter_dir is None
    assert not folder.locate().ready

    folder.prepare()

    located = folder.locate()
    assert located.ready
    assert folder.contents(located.drafter_dir) == drafter
    assert located.weights_id == folder.locate("sampling").weights_id != located.drafter_id


def test_a_drafter_is_refused_before_any_shard_is_fetched_if_the_weights_lack_mtp(hub, folder):
    folder.build((REPO, hub.add(REPO, tiny_model())), drafter=("org/d", "d" * 40))
    assert "no mtp.* tensors" in folder.prepare(code=1)
    assert hub.downloads == [(INDEX, 0)]
    folder.prepare(TTBUNDLE_PROFILE="sampling")
    assert "no mtp.* tensors" in folder.prepare(code=1)
