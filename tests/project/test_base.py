"""The plumbing that everything else stands on."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest
from support.scene import MADE_UP_TOKEN
from support.small import put

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.locks import is_locked, locked
from ttbundle.runtime.base.ownership import not_ours
from ttbundle.runtime.base.programs import ProgramFailed, ProgramTimedOut, in_child, run
from ttbundle.runtime.bundle import open_bundle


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
