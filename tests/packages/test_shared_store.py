"""TTBUNDLE_CACHE_DIR may name a folder that contains other things too."""

import os
import tempfile
from pathlib import Path

import pytest
from support.small import put, saved_in

from ttbundle.runtime.base.errors import Failure, as_failure
from ttbundle.runtime.packages.store import Entry, Store


def test_using_and_pruning_the_store_leave_the_users_files(scene):
    mine = [put(scene / "store" / name) for name in ("tmp/run42/a", "tools/deploy.sh", "packages/mylib/a.py")]
    for path in (*mine, mine[-1].parent):
        os.utime(path, (0, 0))
    scene.cpu_bundle("a", 'repo = "org/model"')
    scene.must("push", "a", "me/a")
    scene.must("pull", "me/a", "-o", "b")
    scene.must("cache", "prune")
    assert [path for path in mine if not path.exists()] == []


def test_what_the_first_release_left_is_pruned_and_files_put_among_it_are_saved(tmp_path):
    put(tmp_path / "new/files/ours.py", "ours")
    put(tmp_path / "new/files/edited.py", "ours")
    entry = Entry(tmp_path / "store/packages" / f"{'a' * 64}-py3.12-v1")
    entry.commit(tmp_path / "new")
    put(entry.files / "edited.py")
    put(entry.folder / "notes.txt")
    ours = [put(tmp_path / "store" / name, "") for name in ("tmp/tmpab_12cde/owner", f"proofs/{'b' * 64}")]
    mine = [put(tmp_path / "store" / name) for name in ("tmp/tmpzz_12cde/owner", "proofs/lemma.tex")]
    assert Store(tmp_path / "store").prune(0).packages == 1
    assert [path for path in (entry.folder, *ours, *mine) if path.exists()] == mine
    assert {Path(name).name for name in saved_in(tmp_path / "store")} == {"edited.py", "notes.txt"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_what_a_run_as_root_left_is_named_with_the_way_to_take_it_back():
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chown(home, 4242, 0)
        store = Store(Path(home, "a store"))
        store.prune(0)
        os.seteuid(4242)
        try:
            with pytest.raises(Failure) as pruning:
                store.prune(0)
            with pytest.raises(PermissionError) as writing:
                put(store.root / "packages/new")
            with pytest.raises(PermissionError) as elsewhere:
                put(Path("/no-folder-of-this-user"))
            hints = [as_failure(each.value).hint for each in (pruning, writing, elsewhere)]
        finally:
            os.seteuid(0)
    way_out = f"sudo chown -R 4242:{os.getegid()} '{store.root}'"
    assert [way_out in hint for hint in hints] == [True, True, False]
    assert "chown" not in hints[-1]
