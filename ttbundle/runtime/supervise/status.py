"""Each server's record in the state: `.run/<port>/status.json`, beside its log.

A server has the lock on that folder for as long as its launcher lives. The kernel frees the lock whatever
happens, so a record is believed only while the folder is locked.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ttbundle.runtime.base.errors import Failure, shell_code
from ttbundle.runtime.base.files import json_bytes, read_versioned, write_atomic
from ttbundle.runtime.base.locks import is_locked, try_lock
from ttbundle.runtime.base.progress import PHASE
from ttbundle.runtime.engine.exposure import port_taken

FORMAT = 2
RUN = ".run"
LOG = "server.log"
_STATUS = "status.json"
INCOMING = "incoming.json"
"""The status of the version that is coming up, until it takes over."""
RESTART = "restart.json"
_RESTART_FORMAT = 1
_REMEMBERED = 10

STARTING = "starting"
INSTALLING = "installing"
FETCHING = "fetching"
WAITING = "waiting for chips"
LOADING = "loading"
READY = "ready"
UNRESPONSIVE = "unresponsive"
RESTARTING = "restarting"
STOPPING = "stopping"
FAILED = "failed"
STOPPED = "stopped"


class Status(NamedTuple):
    """What is known of one server."""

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
    bundle: str = ""
    """The folder that it serves, since bundles can share a state. Format 1 does not say."""
    snapshot: str = ""
    """The folder with its own copy of the code."""
    restart_due: bool = False
    """Whether the bundle has changed since it started. Only `status` finds that out."""
    restarts: int = 0
    stop_seconds: int = 60
    """How long a stop may take before all is killed."""
    task: str | None = None
    """What it serves, once it has been ready. Format 1 does not say."""
    venv: str = ""
    weights: Sequence[str] = ()
    """The environment and the folders of weights that it serves from, once it loads."""

    @property
    def running(self) -> bool:
        """Whether it has started and not yet ended."""
        return self.state not in (FAILED, STOPPED)


class Restart(NamedTuple):
    """How far the outer launcher is with the last restart or rollback that it was asked for."""

    began: float
    done: bool = False
    error: str = ""
    hint: str = ""

    def write(self, folder: Path) -> None:
        """Store it beside the server's record."""
        write_atomic(folder / RESTART, json_bytes({"format": _RESTART_FORMAT, **self._asdict()}))


def read_restart(folder: Path) -> Restart | None:
    """Return a server's last restart, or None if it has had none."""
    with suppress(FileNotFoundError):
        data = read_versioned(folder / RESTART, _RESTART_FORMAT, f"Delete {folder / RESTART}.")
        return Restart(*(data[name] for name in Restart._fields))
    return None


def read_incoming(folder: Path) -> Status | None:
    """Return the status of the version that is coming up, or that last did."""
    with suppress(OSError, Failure):
        return _read(folder, INCOMING)
    return None


def incoming_failure(folder: Path, code: int) -> Failure:
    """Return why the incoming version's launcher has ended with this code."""
    if (status := read_incoming(folder)) and status.state == FAILED:
        return Failure(status.detail, status.hint, status.exit_code)
    return Failure(
        f"the incoming version's launcher ended with status {shell_code(code)}",
        f"See {folder / LOG}. Free some space if its disk has none.",
    )


def folder_of(state: Path, port: int) -> Path:
    """Return the folder with the record and the log of the server on this port."""
    return state / RUN / str(port)


def is_alive(folder: Path) -> bool:
    """Whether the launcher that writes to this record's folder still lives."""
    return is_locked(folder, shared=True)


def _read(folder: Path, file: str = _STATUS) -> Status:
    remedy = f"Delete {folder / file}."
    data = read_versioned(folder / file, FORMAT, remedy)
    try:
        # After a restart, a newer launcher than this one may be writing it.
        status = Status(**{name: value for name, value in data.items() if name in Status._fields})
    except TypeError:
        raise Failure(f"{folder / file} is damaged", remedy) from None
    # A bundle that is its own state is stored as ".", so that its records move with it.
    bundle = status.bundle and str(folder.parents[1] / status.bundle)
    return status._replace(log=str(folder / LOG), bundle=bundle)


def read_status(state: Path, port: int) -> Status | None:
    """Return the true status of the server on this port, or None if there is no record of one."""
    folder = folder_of(state, port)
    try:
        status = _read(folder)
        alive = is_alive(folder)
        # Between those two looks it may have ended properly, or a new server may have taken the lock.
        if _read(folder) != status:
            return read_status(state, port)
    except FileNotFoundError:
        return None
    except Failure:
        if is_alive(folder):
            raise
        return None  # A power cut can leave it empty, which must not hide the other servers.
    if alive or not status.running:
        return status
    if status.state == STOPPING:
        return status._replace(state=STOPPED)
    return status._replace(
        state=FAILED,
        detail=f"it vanished while {status.state}: it was killed, or the host restarted",
        hint="Start it again.",
    )


def all_statuses(state: Path) -> list[Status]:
    """Return the status of every server with a record in this state, whichever bundle it serves."""
    ports = sorted(int(folder.name) for folder in (state / RUN).glob("*") if folder.name.isdecimal())
    return [status for port in ports if (status := read_status(state, port))]


def forget_old(state: Path) -> None:
    """Remove the oldest records of ended servers, since with `--port 0` every start leaves one."""
    folders = (path.parent for path in (state / RUN).glob(f"*/{_STATUS}") if path.parent.name.isdecimal())
    with suppress(OSError):  # Another start may be at it too.
        ended = sorted(
            (each for each in folders if not is_alive(each)), key=lambda each: each.stat().st_mtime
        )
        for folder in ended[:-_REMEMBERED]:
            for name in (_STATUS, INCOMING, RESTART, PHASE, LOG, f"{LOG}.1", f"previous-{LOG}"):
                (folder / name).unlink(missing_ok=True)
            with suppress(OSError):  # What else lies there is the user's.
                folder.rmdir()


class Record:
    """The writing side of a status. Its lock passes to the processes forked from this one."""

    file: str | None = _STATUS
    """None once another version has the record."""

    def __init__(self, state: Path, status: Status) -> None:
        self.folder = folder_of(state, status.port)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.status = status._replace(log=str(self.folder / LOG))
        self._lock = os.open(self.folder, os.O_RDONLY)
        if not try_lock(self._lock, shared=True):
            raise port_taken(status.port)
        # What a crash left must be gone before the lock could vouch for it.
        for name in (_STATUS, RESTART):
            (self.folder / name).unlink(missing_ok=True)
        deadline = time.monotonic() + 1
        while not try_lock(self._lock):
            # A reader has it for an instant.
            if time.monotonic() > deadline:
                raise port_taken(status.port)
            time.sleep(0.005)

    def update(self, state: str, **changes: Any) -> None:
        """Record a new state, and with it any other changes."""
        self.status = self.status._replace(
            **{"state": state, "changed_at": time.time(), "detail": "", **changes}
        )
        stored = {"format": FORMAT, **self.status._asdict()}
        if self.status.bundle == str(self.folder.parents[1]):
            stored["bundle"] = "."
        if self.file:
            write_atomic(self.folder / self.file, json_bytes(stored))

    def try_update(self, state: str, **changes: Any) -> None:
        """Update the record if the disk has room, since a full disk must not end a server or a clean-up."""
        with suppress(OSError):
            self.update(state, **changes)

    def fail(self, failure: Failure) -> None:
        """Record why the server has failed."""
        self.try_update(FAILED, detail=failure.message, hint=failure.hint, exit_code=failure.exit_code)

    def reload(self) -> None:
        """Take over what a forked process has recorded."""
        self.status = _read(self.folder)

    def release(self) -> None:
        """Give up this process's share in the lock."""
        os.close(self._lock)


class Incoming(Record):
    """The record of a version that is coming up in a running server, whose outer launcher has the lock."""

    file: str | None = INCOMING

    def __init__(self, folder: Path) -> None:
        self.folder, self._server = folder, _read(folder)
        self.status = self._server._replace(
            started_at=time.time(), seconds_to_ready=None, restarts=0, notes=()
        )

    def take_over(self) -> None:
        """Become the server's own record."""
        self.file = _STATUS
        try:
            self.update(READY, started_at=self._server.started_at)
        except OSError:
            self.file = INCOMING
            raise
