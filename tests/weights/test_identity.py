"""The folder that is served always contains the weights that were asked for."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest
from support.hub import safetensors, tiny_model

from ttbundle.runtime.weights.marker import MARKER

REPO = "org/model"
FIRST = "model-00001-of-00002.safetensors"
SERVE = "print(flush=True); sys.stdin.read()"


@pytest.fixture
def prepared(hub, folder):
    folder.build((REPO, hub.add(REPO, tiny_model()))).prepare()
    hub.downloads.clear()
    return folder


def test_a_rebuild_with_other_weights_replaces_them_and_saves_edits(hub, prepared):
    old = prepared.locate()
    (old.model_dir / "config.json").write_text("mine")
    (old.model_dir / "notes.md").write_text("notes")
    prepared.build((REPO, hub.add(REPO, tiny_model(2))))
    assert not prepared.locate().ready

    said = prepared.prepare()

    assert prepared.served() == tiny_model(2)
    assert prepared.locate().model_dir == old.model_dir
    assert prepared.locate().weights_id != old.weights_id
    assert prepared.saved() == {"config.json": b"mine", "notes.md": b"notes"}
    assert "Saved your model-dir/config.json" in said
    assert "tokenizer.json" not in dict(hub.downloads)


def test_nothing_changes_under_a_running_server(hub, prepared):
    server = prepared.start(THEN=SERVE)
    server.stdout.readline()
    prepared.build((REPO, hub.add(REPO, tiny_model(2))))
    prepared.prepare()
    assert prepared.served() == tiny_model(2)
    assert prepared.contents(prepared.root / "model-dir") == tiny_model()
    server.communicate()
    prepared.prepare()
    assert prepared.served() == tiny_model(2)


def test_two_bundles_that_share_a_state_each_serve_their_own(hub, folder, other, tmp_path):
    state = {"TTBUNDLE_STATE_DIR": str(tmp_path / "state")}
    folder.build((REPO, hub.add(REPO, tiny_model(1)))).prepare(**state)
    other.build((REPO, hub.add(REPO, tiny_model(2)))).prepare(**state)
    assert (folder.served(**state), other.served(**state)) == (tiny_model(1), tiny_model(2))
    assert sorted(path.name for path in folder.root.iterdir()) == [".ttbundle", "bundle.lock", "venv"]


def test_weights_inside_the_folder_are_used_where_they_lie(prepared, tmp_path):
    def stats():
        return {path: path.stat().st_ctime_ns for path in (prepared.root, *prepared.root.rglob("*"))}

    before, state = stats(), {"TTBUNDLE_STATE_DIR": str(tmp_path / "state")}
    prepared.prepare(HF_HUB_OFFLINE="1", **state)
    assert prepared.locate(**state) == prepared.locate()
    assert stats() == before


def test_an_accepted_edit_takes_effect_and_changes_the_id_until_it_is_undone(prepared):
    pristine, shard = prepared.locate().weights_id, prepared.root / "model-dir" / FIRST
    times = shard.stat()
    shard.write_bytes(tiny_model(7)[FIRST])
    os.utime(shard, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "--accept-changes" in prepared.prepare(code=1)
    prepared.prepare("--accept-changes")
    assert f"Using your changes to {FIRST}" in prepared.prepare()
    assert prepared.served()[FIRST] == tiny_model(7)[FIRST]
    assert prepared.locate().weights_id != pristine
    shard.write_bytes(tiny_model(8)[FIRST])
    assert FIRST in prepared.prepare(code=1)

    shard.write_bytes(tiny_model()[FIRST])
    (shard.parent / "config.json~").write_text("an editor's backup")
    assert prepared.locate().weights_id == pristine
    (shard.parent / "chat_template.jinja").write_text("added")
    assert "Using your changes to chat_template.jinja" in prepared.prepare()
    assert prepared.locate().weights_id != pristine
    shard.write_bytes(tiny_model(8)[FIRST])
    assert FIRST in prepared.prepare(code=1)


def test_a_copy_keeps_the_id_and_is_checked_once(folder, other, tmp_path):
    (tmp_path / "big").mkdir()
    for name, data in tiny_model(length=34 << 20).items():
        (tmp_path / "big" / name).write_bytes(data)
    folder.build(local=tmp_path / "big").prepare()
    shutil.copytree(folder.root, other.root, ignore=shutil.ignore_patterns("weights"))
    assert (other.locate().fetched, other.locate().ready) == (True, False)
    assert "Checking" in other.prepare()
    assert other.prepare() == ""
    assert other.locate().weights_id == folder.locate().weights_id


def test_a_shard_cut_short_is_refused_and_a_deleted_one_restored(hub, prepared):
    shard = prepared.root / "model-dir" / FIRST
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "not a whole safetensors file" in prepared.prepare(code=1)
    shard.unlink()
    prepared.prepare()
    assert hub.downloads == [(FIRST, 0)]
    assert prepared.served() == tiny_model()


def test_a_folder_without_a_marker_is_never_trusted_or_lost(hub, prepared):
    (prepared.root / "model-dir" / MARKER).write_text("{")
    (prepared.root / "model-dir" / FIRST).write_bytes(tiny_model(5)[FIRST])
    prepared.prepare()
    assert prepared.served() == tiny_model()
    assert prepared.saved() == {FIRST: tiny_model(5)[FIRST]}
    assert hub.downloads == [(FIRST, 0)]


def test_repair_fetches_only_the_named_files_and_keeps_what_was_there(hub, prepared):
    for name in (FIRST, "config.json", "extra.txt"):
        (prepared.root / "model-dir" / name).write_text("mine")
    script = f"""
import os, pathlib
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.weights.assemble import repair
bundle = open_bundle(pathlib.Path(), os.environ)
repair(bundle, bundle.root / "model-dir", [{FIRST!r}, "extra.txt"], os.environ)
"""
    subprocess.run([sys.executable, "-c", script], cwd=prepared.root, env=prepared.env, check=True)
    assert hub.downloads == [(FIRST, 0)]
    assert prepared.served() == tiny_model() | {"config.json": b"mine"}
    assert prepared.saved() == {FIRST: b"mine", "extra.txt": b"mine"}


def test_a_revision_override_gets_a_sibling_named_for_its_commit(hub, prepared):
    own = prepared.locate()
    commit = hub.add(REPO, tiny_model(2), branch="refs/pr/1")
    branch = {"TT_MODEL_WEIGHTS_REVISION": "refs/pr/1"}
    prepared.prepare(**branch)

    sibling = prepared.locate(**branch)
    assert sibling == prepared.locate(TT_MODEL_WEIGHTS_REVISION=commit)
    assert (sibling.revision, sibling.model_dir.parent) == (commit, prepared.root)
    assert sibling.weights_id != own.weights_id
    assert (prepared.served(), prepared.served(**branch)) == (tiny_model(), tiny_model(2))
    assert prepared.locate(TT_MODEL_WEIGHTS_REVISION=own.revision) == own

    hub.add(REPO, tiny_model(3), branch="refs/pr/1")
    assert commit in prepared.prepare(HF_HUB_OFFLINE="1", **branch)
    assert prepared.served(**branch) == tiny_model(2)
    prepared.prepare(**branch)
    assert prepared.served(**branch) == tiny_model(3)


def test_a_branch_in_the_plan_is_pinned_at_first_use(hub, folder):
    hub.add(REPO, tiny_model())
    folder.build((REPO, "main")).prepare()
    hub.add(REPO, tiny_model(2))
    folder.prepare()
    assert folder.served() == tiny_model()


LAYER = {"2_Dense/config.json": b"{}", "2_Dense/model.safetensors": safetensors(["linear.weight"])}
MODULES = {"modules.json": b'[{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]'}


@pytest.fixture
def without_its_layer(hub, folder):
    """A folder as 0.1.0 laid it out: with no Dense layer, and with that release's marker."""
    folder.build((REPO, hub.add(REPO, tiny_model() | MODULES | LAYER))).prepare()
    shutil.rmtree(folder.root / "model-dir/2_Dense")
    marker = json.loads((folder.root / "model-dir" / MARKER).read_text())
    files = {name: row for name, row in marker["files"].items() if name not in LAYER}
    older = {"format": 1, "identity": marker["identity"], "files": files}
    (folder.root / "model-dir" / MARKER).write_text(json.dumps(older))
    hub.downloads.clear()
    return folder


def test_a_released_folder_gains_its_missing_files_and_keeps_its_shards_and_edits(hub, without_its_layer):
    folder, shard = without_its_layer, without_its_layer.root / "model-dir" / FIRST
    (shard.parent / "config.json").write_text('{"mine": 1}')
    inode = shard.stat().st_ino
    assert "its vectors would be wrong" in folder.prepare(code=1, HF_HUB_OFFLINE="1")

    folder.prepare()

    assert folder.served() == tiny_model() | MODULES | LAYER | {"config.json": b'{"mine": 1}'}
    assert {path for path, _ in hub.downloads} <= {*LAYER, "config.json"}
    assert (shard.stat().st_ino, shard.stat().st_nlink) == (inode, 1)
    assert folder.saved() == {}


@pytest.mark.parametrize("wrong", [False, True])
def test_a_released_folder_keeps_its_tensor_cache_unless_a_file_was_not_the_commits(without_its_layer, wrong):
    folder, model = without_its_layer, without_its_layer.root / "model-dir"
    if wrong:  # As if it had been edited in the Hub cache.
        digests = [hashlib.sha256(data).hexdigest() for data in (tiny_model()["config.json"], b"{}")]
        (model / MARKER).write_text((model / MARKER).read_text().replace(*digests))
        (model / "config.json").write_text("{}")
    before = folder.locate().weights_id
    folder.prepare()
    assert folder.served() == tiny_model() | MODULES | LAYER
    assert (folder.locate().weights_id != before) == wrong


def test_verify_names_the_layer_that_a_released_folder_lacks_and_repair_fetches_it(without_its_layer):
    script = """
import os, pathlib
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.weights.part import WeightsPart
bundle = open_bundle(pathlib.Path(), os.environ)
found = WeightsPart().check(bundle, os.environ, quick=True).differences
assert [(each.kind, each.name) for each in found] == [("missing", "2_Dense/")]
assert not WeightsPart().repair(bundle, os.environ, found)
assert WeightsPart().check(bundle, os.environ, quick=True)[1:] == ([], [])
"""
    folder = without_its_layer
    subprocess.run([sys.executable, "-c", script], cwd=folder.root, env=folder.env, check=True)
    assert folder.served() == tiny_model() | MODULES | LAYER


def test_a_released_folder_stops_sharing_its_shards(hub, without_its_layer, tmp_path):
    shard = without_its_layer.root / "model-dir" / FIRST
    os.link(shard, tmp_path / "blob")
    without_its_layer.prepare()
    assert not shard.samefile(tmp_path / "blob")
    assert FIRST not in dict(hub.downloads)


def test_a_released_folder_with_a_separate_state_is_completed_there(hub, without_its_layer, tmp_path):
    folder, state = without_its_layer, {"TTBUNDLE_STATE_DIR": str(tmp_path / "state")}
    folder.prepare(**state)
    assert folder.served(**state) == tiny_model() | MODULES | LAYER
    assert not (folder.root / "model-dir/2_Dense").exists()
    assert FIRST not in dict(hub.downloads)
