import os
from pathlib import Path

import pytest

from ttbundle.runtime.base.staging import commit, discard, staged, staging_of


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def saved(home):
    return {name.split("/", 1)[1]: text for name, text in contents(home / ".saved").items()}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "venv").mkdir()
    (tmp_path / "venv/ours").write_text("old")
    (tmp_path / "venv/mine").write_text("mine")
    return tmp_path / "venv"


def test_a_commit_saves_the_users_files_and_those_written_during_the_survey(folder, tmp_path):
    def survey():
        (folder / "late").write_text("late")
        return ["mine"]

    (tmp_path / ".venv.new").mkdir()
    (tmp_path / ".venv.new/notes").write_text("notes")
    with staged(folder) as staging:
        (staging / "ours").write_text("new")
        commit(folder, tmp_path, survey)
    assert contents(folder) == {"ours": "new"}
    assert saved(tmp_path).items() >= {"venv/mine": "mine", "venv/late": "late"}.items()
    assert contents(tmp_path / ".venv.new") == {"notes": "notes"}
    assert sorted(path.name for path in tmp_path.iterdir()) == [".saved", ".venv.new", "venv"]


def test_a_first_version_is_on_the_disk_before_it_appears(tmp_path, monkeypatch):
    def note(descriptor):
        flushed[Path(f"/proc/self/fd/{descriptor}").resolve().name] = (tmp_path / "a").exists()

    flushed = {}
    monkeypatch.setattr(os, "fsync", note)
    with staged(tmp_path / "a") as staging:
        (staging / "sub").mkdir()
        (staging / "sub/file").write_text("new")
        commit(tmp_path / "a", tmp_path, list)
    assert (flushed["file"], flushed["sub"], flushed[tmp_path.name]) == (False, False, True)


@pytest.mark.parametrize("resume", [False, True])
def test_a_failure_changes_nothing_and_keeps_its_files_only_to_resume(folder, resume):
    def fail():
        with staged(folder, resume=resume) as staging:
            (staging / "shard").write_text("whole")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert contents(folder) == {"ours": "old", "mine": "mine"}
    with staged(folder, resume=True) as staging:
        assert contents(staging) == ({"shard": "whole"} if resume else {})
    assert not staging.exists()


def test_a_folder_that_a_kill_left_aside_on_a_disk_with_no_exchange_comes_back(folder):
    folder.rename(f"{staging_of(folder)}.old")
    with staged(folder):
        assert contents(folder) == {"ours": "old", "mine": "mine"}


def test_a_discarded_folder_leaves_only_the_users_files(folder, tmp_path):
    discard(folder, tmp_path, lambda: ["mine"])
    assert saved(tmp_path)["venv/mine"] == "mine"
    assert [path.name for path in tmp_path.iterdir()] == [".saved"]
