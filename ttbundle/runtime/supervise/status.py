"""Each server's record in the state: `.run/<port>/status.json`, beside its log.

A server holds a lock on that folder for as long as any process of it lives. The kernel frees the lock
whatever happens, so a record is believed only while the lock is held.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import json_bytes, read_versioned, remove_tree, write_atomic
from ttbundle.runtime.base.locks import is_locked, try_lock
from ttbundle.runtime.engine.exposure import port_taken

FORMAT = 1
RUN = ".run"
LOG = "server.log"
_STATUS = "status.json"
_REMEMBERED = 10

STARTING = "starting"
INSTALLING = "installing"
FETCHING = "fetching"
WAITING = "waiting for chips"
LOADING = "loading"
READY = "ready"
STOPPING = "stopping"
FAILED = "failed"
STOPPED = "stopped"


class Status(NamedTuple):
    state: str
    model: str
    """The id that requests name."""
    profile: str
    host: str
    port: int
    url: str
    needs_key: bool
    started_at: float
    changed_at: float
    log: str = ""
    pid: int = 0
    process: str | None = None
    """The `identity` of that pid."""
    chips: Sequence[str] = ()
    notes: Sequence[str] = ()
    """What was said at start-up."""
    seconds_to_ready: float | None = None
    detail: str = ""
    """What it waits for, or why it failed."""
    hint: str = ""
    exit_code: int | None = None

    @property
    def running(self) -> bool:
        return self.state not in (FAILED, STOPPED)


def folder_of(state: Path, port: int) -> Path:
    return state / RUN / str(port)


def is_held(folder: Path) -> bool:
    return is_locked(folder, shared=True)


def _read(folder: Path) -> Status:
    remedy = f"Delete {folder / _STATUS}."
    data = read_versioned(folder / _STATUS, FORMAT, remedy)
    del data["format"]
    try:
        return Status(**data)._replace(log=str(folder / LOG))
    except TypeError:
        raise Failure(f"{folder / _STATUS} is damaged", remedy) from None


def read_status(state: Path, port: int) -> Status | None:
    folder = folder_of(state, port)
    try:
        status = _read(folder)
        held = is_held(folder)
        # Between those two looks it may have ended properly, or a new server may have taken the lock.
        if _read(folder) != status:
            return read_status(state, port)
    except FileNotFoundError:
        return None
    except Failure:
        if is_held(folder):
            raise
        return None  # A power cut can leave it empty, which must not hide the other servers.
    if held or not status.running:
        return status
    return status._replace(
        state=FAILED,
        detail=f"it vanished while {status.state}: it was killed, or the host restarted",
        hint="Start it again.",
    )


def all_statuses(state: Path) -> list[Status]:
    ports = sorted(int(folder.name) for folder in (state / RUN).glob("*") if folder.name.isdecimal())
    return [status for port in ports if (status := read_status(state, port))]


def forget_old(state: Path) -> None:
    """With `--port 0`, every start leaves a log of its own."""
    folders = (path.parent for path in (state / RUN).glob(f"*/{_STATUS}"))
    with suppress(OSError):  # Another start may be at it too.
        ended = sorted((each for each in folders if not is_held(each)), key=lambda each: each.stat().st_mtime)
        for folder in ended[:-_REMEMBERED]:
            remove_tree(folder)


class Record:
    """The writing side. Its lock passes to the processes forked from this one."""

    def __init__(self, state: Path, status: Status) -> None:
        self.folder = folder_of(state, status.port)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.status = status._replace(log=str(self.folder / LOG))
        self._lock = os.open(self.folder, os.O_RDONLY)
        if not try_lock(self._lock, shared=True):
            raise port_taken(status.port)
        # What a crash left must be gone before the lock could vouch for it.
        (self.folder / _STATUS).unlink(missing_ok=True)
        deadline = time.monotonic() + 1
        while not try_lock(self._lock):
            # A reader holds it for an instant.
            if time.monotonic() > deadline:
                raise port_taken(status.port)
            time.sleep(0.005)

    def update(self, state: str, **changes: Any) -> None:
        self.status = self.status._replace(
            **{"state": state, "changed_at": time.time(), "detail": "", **changes}
        )
        write_atomic(self.folder / _STATUS, json_bytes({"format": FORMAT, **self.status._asdict()}))

    def ending(self, state: str, **changes: Any) -> None:
        """An update that must not get in the way of clearing up, even on a full disk."""
        with suppress(OSError):
            self.update(state, **changes)

    def fail(self, failure: Failure) -> None:
        self.ending(FAILED, detail=failure.message, hint=failure.hint, exit_code=failure.exit_code)

    def reload(self) -> None:
        self.status = _read(self.folder)

    def let_go(self) -> None:
        os.close(self._lock)
