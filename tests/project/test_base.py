"""The plumbing that everything else stands on."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest
from support.scene import MADE_UP_TOKEN
from support.small import put

from ttbundle.runtime.base.errors import BadUsage, Damaged, Failure
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.locks import is_locked, locked
from ttbundle.runtime.base.ownership import not_ours
from ttbundle.runtime.base.programs import ProgramFailed, ProgramTimedOut, in_child, run
from ttbundle.runtime.base.records import read_memo, read_optional, read_record, write_record
from ttbundle.runtime.base.tree import walk_through_links
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.bundle.code import code_in


def test_a_program_that_fails_is_shown_with_its_output_and_no_secret():
    with pytest.raises(ProgramFailed) as raised:
        run(["sh", "-c", 'echo "no $0" >&2; exit 3', f"https://me:hunter2@example.invalid {MADE_UP_TOKEN}"])
    assert raised.value.message.startswith("`sh -c ")
    assert "exited with 3:\n  no https://********@example.invalid ********" in raised.value.message
    assert "hunter2" not in raised.value.message


def test_a_program_is_killed_at_its_time_limit():
    with pytest.raises(ProgramTimedOut, match="`sleep 600` took over"):
        run(["sleep", "600"], timeout=0.05)


def test_verbose_shows_the_programs_that_a_command_runs(scene):
    scene.cpu_bundle("a")
    assert "$ " not in scene.must("verify", "a").stderr
    assert f"$ {scene / 'a/venv/bin/python'}" in scene.run_sh("a", "--verbose", "--help=all").stderr


def test_a_child_brings_back_its_result_or_its_failure(tmp_path):
    with in_child(partial(Path.resolve, tmp_path)) as result:
        assert result() == tmp_path
    work = partial(open_bundle, tmp_path, {})
    with in_child(work, Path(sys.executable)) as result, pytest.raises(BadUsage, match="is not a bundle"):
        result()
    with in_child(partial(os._exit, 9)) as result, pytest.raises(Failure, match="status 9"):
        result()


@pytest.mark.parametrize("folder", [False, True])
def test_a_lock_keeps_others_out_until_it_is_left(tmp_path, folder):
    path = tmp_path / "lock"
    with locked(path, shared=True, folder=folder):
        assert is_locked(path) and not is_locked(path, shared=True)
        with pytest.raises(Failure, match="taken"), locked(path, Failure("taken"), folder=folder):
            pass
    assert not is_locked(path)


def test_a_file_is_ours_only_if_a_record_lists_it_as_it_is(tmp_path):
    record = {name: sha256_file(put(tmp_path / name)) for name in ("same", "edited", "gone")}
    put(tmp_path / "edited", "changed")
    put(tmp_path / "added")
    (tmp_path / "gone").unlink()
    assert not_ours(tmp_path, [*record, "added"], record) == ["edited", "added"]


def test_a_walk_follows_links_to_folders_but_never_in_a_circle(tmp_path):
    put(tmp_path / "a/one")
    put(tmp_path / "b/two")
    (tmp_path / "a/to-b").symlink_to("../b")
    (tmp_path / "b/to-a").symlink_to("../a")
    found = {name: entry.is_dir() for name, entry in walk_through_links(tmp_path / "a")}
    assert found == {"one": False, "to-b/to-a": True, "to-b/two": False}


def test_a_walk_reaches_the_files_behind_a_link_to_a_folder_above_it(tmp_path):
    """Python can import them by that link, so the tensors' key must cover them."""
    put(tmp_path / "util.py")
    put(tmp_path / "models/a.py")
    (tmp_path / "models/top").symlink_to("..")
    assert "top/util.py" in dict(walk_through_links(tmp_path / "models"))


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": "1", "rows": []}', "[" * 5000])
def test_a_record_that_is_malformed_in_any_way_counts_as_damaged(tmp_path, text):
    path = put(tmp_path / "record.json", text)
    with pytest.raises(Damaged, match=r"record\.json is damaged\nDelete it\."):
        read_record(path, 1, lambda data: data["rows"], "Delete it.")
    assert read_optional(path, 1, lambda data: data["rows"]) is None


def test_a_record_of_a_newer_format_is_refused_unless_it_is_only_a_memo(tmp_path):
    write_record(path := tmp_path / "record.json", 2, rows=[1])
    assert read_optional(path, 2, dict) == {"format": 2, "rows": [1]}
    with pytest.raises(Failure, match="Upgrade ttbundle"):
        read_optional(path, 1, dict)
    assert read_memo(path, 1, dict) is None


def test_an_adapters_link_to_its_parent_is_named_before_anything_behind_it(tmp_path):
    put(tmp_path / "adapter/model.py")
    (tmp_path / "adapter/up").symlink_to("..")
    (tmp_path / "a-broken-link").symlink_to("nowhere")
    with pytest.raises(BadUsage, match="adapter/up is a link to a folder that contains it"):
        code_in(tmp_path / "adapter")
