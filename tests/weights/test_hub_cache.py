import shutil

import pytest
from support.hub import tiny_model

REPO = "org/model"
FIRST = "model-00001-of-00002.safetensors"


def forget_listings(cache):
    """Make a cache look like one that an older client filled."""
    for trees in cache.glob("*/trees"):
        shutil.rmtree(trees)


@pytest.mark.parametrize("link", ["", "1"])
def test_the_users_cache_is_reused_untouched_and_shards_are_linked_on_request(hub, folder, tmp_path, link):
    folder.build((REPO, hub.add(REPO, tiny_model())))
    snapshot = folder.fill_cache(REPO)
    before = folder.contents(tmp_path / "hf")
    hub.downloads.clear()

    folder.prepare(TTBUNDLE_LINK_WEIGHTS=link)

    assert hub.downloads == []
    assert folder.contents(tmp_path / "hf") == before
    linked = {name for name in tiny_model() if (snapshot / name).samefile(folder.root / "model-dir" / name)}
    assert linked == {name for name in tiny_model() if link and name.endswith(".safetensors")}
    shutil.rmtree(tmp_path / "hf")
    assert folder.contents(folder.root / "model-dir") == tiny_model()


def test_weights_that_tt_model_pulled_need_no_network(hub, folder, other):
    ref = (REPO, hub.add(REPO, tiny_model()))
    folder.build(ref).fill_cache(REPO, cache_dir=str(folder.root / ".hf/hub"))
    forget_listings(folder.root / ".hf/hub")
    shutil.copytree(folder.root / ".hf", other.build(ref).root / ".hf", symlinks=False)
    for each in (folder, other):
        each.prepare(HF_HUB_OFFLINE="1")
        assert each.served() == tiny_model()


def test_weights_that_tt_model_pulled_as_plain_files_need_no_network(hub, folder):
    folder.build((REPO, hub.add(REPO, tiny_model()))).fill_cache(REPO, local_dir=str(folder.root / "weights"))
    folder.prepare(HF_HUB_OFFLINE="1")
    assert folder.served() == tiny_model()


def test_half_a_snapshot_is_not_taken_for_the_model(hub, folder, tmp_path):
    folder.build((REPO, hub.add(REPO, tiny_model())))
    folder.fill_cache(REPO, ignore_patterns=["generation_config.json"])
    folder.prepare(code=8, HF_HUB_OFFLINE="1")
    forget_listings(tmp_path / "hf/hub")
    folder.prepare(code=8, HF_HUB_OFFLINE="1")
    hub.downloads.clear()

    folder.prepare()

    assert hub.downloads == [("generation_config.json", 0)]


def test_a_damaged_blob_is_fetched_again_and_left_as_it_is(hub, folder):
    folder.build((REPO, hub.add(REPO, tiny_model())))
    snapshot = folder.fill_cache(REPO)
    (snapshot / FIRST).write_bytes(tiny_model(9)[FIRST])

    folder.prepare()

    assert folder.served() == tiny_model()
    assert (snapshot / FIRST).read_bytes() == tiny_model(9)[FIRST]


@pytest.mark.parametrize("listed", [True, False])
def test_a_cache_without_the_licence_serves_offline_but_not_as_the_commit(hub, folder, tmp_path, listed):
    model = tiny_model() | {"LICENSE": b"terms"}
    commits_id = folder.build((REPO, hub.add(REPO, model))).locate().weights_id
    folder.fill_cache(REPO, ignore_patterns=["LICENSE"])
    if not listed:
        forget_listings(tmp_path / "hf/hub")
    for _ in range(2):
        assert "is not confirmed" in folder.prepare(HF_HUB_OFFLINE="1")
    assert folder.served() == tiny_model()
    assert folder.locate().weights_id != commits_id
    hub.downloads.clear()

    assert "is not confirmed" not in folder.prepare()

    assert (folder.served(), folder.locate().weights_id) == (model, commits_id)
    assert hub.downloads == [("LICENSE", 0)]
