"""What a record is worth, with no server behind it."""

import os
import signal

import pytest

from ttbundle.runtime import control
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.processes import identity
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.supervise import status
from ttbundle.runtime.supervise.status import Record, Status, all_statuses, read_status


def recorded(state, port, phase, **more):
    record = Record.claim(state, Status(phase, "tiny", "default", "127.0.0.1", port, "", False, 0, 0))
    record.update(phase, **more)
    return record


def test_a_record_that_a_power_cut_emptied_hides_no_other_server(tmp_path):
    cut, live = recorded(tmp_path, 1, "ready"), recorded(tmp_path, 2, "ready")
    (cut.folder / "status.json").write_bytes(b"")
    with pytest.raises(Failure, match="is damaged"):
        all_statuses(tmp_path)
    cut.release()
    assert [each.port for each in all_statuses(tmp_path)] == [2]
    live.release()


def test_a_new_servers_lock_does_not_vouch_for_what_a_crash_left(tmp_path, monkeypatch):
    recorded(tmp_path, 1, "ready").release()
    new, is_alive = [], status.is_alive

    def start_just_then(folder):
        if not new:
            new.append(recorded(tmp_path, 1, "starting"))
        return is_alive(folder)

    monkeypatch.setattr(status, "is_alive", start_just_then)
    assert read_status(tmp_path, 1).state == "starting"
    new[0].release()


def test_stop_says_when_the_server_is_another_users(tiny, tmp_path, monkeypatch):
    def refuse(pid, number):
        assert (pid, number) == (os.getpid(), signal.SIGTERM)
        raise PermissionError

    record = recorded(tmp_path, 1, "ready", pid=os.getpid(), process=identity(os.getpid()))
    monkeypatch.setattr(os, "kill", refuse)
    with pytest.raises(Failure, match="another user's"):
        control.stop(open_bundle(tiny, {"TTBUNDLE_STATE_DIR": str(tmp_path)}))
    record.release()
