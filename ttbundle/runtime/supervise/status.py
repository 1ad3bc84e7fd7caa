"""Each server's record in the state: `.run/<port>/status.json`, beside its log.

A server holds locks on that folder and on a file in it for as long as its launcher lives. The kernel frees
them however it dies, so a record that says "running" is trusted only while one is held. There are two since
NFS shows other hosts only the file's lock, and the launcher of 0.1.0 takes only the folder's.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.locks import is_locked, try_lock
from ttbundle.runtime.base.processes import wait_until
from ttbundle.runtime.base.progress import PHASE
from ttbundle.runtime.base.records import read_optional, read_record, write_record
from ttbundle.runtime.base.tables import Table
from ttbundle.runtime.engine.exposure import port_taken

FORMAT = 2
RUN = ".run"
LOG = "server.log"
_STATUS = "status.json"
_LOCK = "lock"
INCOMING = "incoming.json"
"""The status of the version that is coming up, until it takes over."""
RESTART = "restart.json"
SPARE = "spare"
"""A file that reserves disk space in a restart, so that the old version can return if the disk fills up."""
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
BOOTING = (STARTING, INSTALLING, FETCHING, WAITING, LOADING, RESTARTING)


class Status(NamedTuple):
    """What is known of one server."""

    state: str
    model: str
    """The model id that clients put in their requests."""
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
    """The folders of weights that it serves from. This and `venv` are set once it is loading."""
    device_locks: Sequence[str] = ()
    """The folders that it has locked, to claim its devices."""
    version: str = ""
    """A digest of its code, its settings and its packages."""
    rolled_back_from: str = ""
    """After a rollback to this version, the `version` that the bundle's folder had at that time."""

    @property
    def folder(self) -> Path:
        """The folder with its record and its log."""
        return Path(self.log).parent

    @property
    def failure(self) -> Failure:
        """Why it has ended, for someone who expected it to get ready."""
        return Failure(self.detail or "it was stopped before it was ready", self.hint, self.exit_code)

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
        write_record(folder / RESTART, _RESTART_FORMAT, **self._asdict())


def read_restart(folder: Path) -> Restart | None:
    """Return a server's last restart, or None if it has had none."""
    return read_optional(
        folder / RESTART, _RESTART_FORMAT, lambda data: Restart(**_known(data, Restart._fields))
    )


def _known(data: Table, fields: Sequence[str]) -> Table:
    """Leave out unknown fields. After a restart, a newer launcher than this one may be writing the record."""
    return {name: value for name, value in data.items() if name in fields}


def read_incoming(folder: Path) -> Status | None:
    """Return the status of the version that is coming up, or that last did."""
    with suppress(OSError, Failure):
        return _read(folder, INCOMING)
    return None


def folder_of(state: Path, port: int) -> Path:
    """Return the folder with the record and the log of the server on this port."""
    return state / RUN / str(port)


def is_alive(folder: Path) -> bool:
    """Whether the launcher that writes to this record's folder still lives, on any host."""
    return any(path.exists() and is_locked(path, shared=True) for path in (folder, folder / _LOCK))


def _read(folder: Path, file: str = _STATUS) -> Status:
    path = folder / file
    status = read_record(path, FORMAT, lambda data: Status(**_known(data, Status._fields)), f"Delete {path}.")
    # A bundle that is its own state is stored as ".", so that its records move with it.
    bundle = status.bundle and str(folder.parents[1] / status.bundle)
    return status._replace(log=str(folder / LOG), bundle=bundle)


def read_status(state: Path, port: int) -> Status | None:
    """Return the status on this port, or None if it has no record. A dead launcher's is shown as ended."""
    folder = folder_of(state, port)
    try:
        status = _read(folder)
        alive = is_alive(folder)
        # Retry on a race: meanwhile the server may have exited cleanly, or a new one taken the lock.
        if _read(folder) != status:
            return read_status(state, port)
    except FileNotFoundError:
        return None
    except Failure:
        if is_alive(folder):
            raise
        return None  # A power cut can leave the file empty, which must not hide the other servers.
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


def rollbacks(state: Path) -> list[Status]:
    """Return the records of rolled-back servers. The next start on such a port serves the same version."""
    found = []
    for path in (state / RUN).glob(f"*/{_STATUS}"):
        with suppress(OSError, Failure):
            found.append(_read(path.parent))
    return [status for status in found if status.rolled_back_from]


def forget_old(state: Path) -> None:
    """Remove the oldest records of ended servers, since with `--port 0` every start leaves one."""
    folders = (path.parent for path in (state / RUN).glob(f"*/{_STATUS}") if path.parent.name.isdecimal())
    with suppress(OSError):  # Another start may be removing the same records.
        ended = sorted(
            (each for each in folders if not is_alive(each)), key=lambda each: each.stat().st_mtime
        )
        for folder in {*ended[:-_REMEMBERED]}.difference(status.folder for status in rollbacks(state)):
            for name in (_STATUS, _LOCK, INCOMING, RESTART, SPARE, PHASE, LOG, f"{LOG}.1", f"previous-{LOG}"):
                (folder / name).unlink(missing_ok=True)
            with suppress(OSError):  # Any other file in the folder is the user's, and stays.
                folder.rmdir()


class Record:
    """The writing side of a status."""

    def __init__(self, folder: Path, status: Status, locks: Sequence[int] = ()) -> None:
        self.folder, self.status, self._locks = folder, status, locks
        self.is_incoming = False
        """Whether this is an incoming version's record, which is written to INCOMING until it takes over."""
        self.paused = False
        """Whether updates stay in memory, because this version is a standby or has been replaced."""

    @classmethod
    def claim(cls, state: Path, status: Status) -> Record:
        """Lock the record of a new server. The locks pass to the processes forked from this one."""
        folder = folder_of(state, status.port)
        folder.mkdir(parents=True, exist_ok=True)
        locks = [os.open(folder, os.O_RDONLY), os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)]
        if not all(try_lock(each, shared=True) for each in locks):
            raise port_taken(status.port)
        # Delete stale files before the locks become exclusive, which would make readers trust them.
        for name in (_STATUS, RESTART):
            (folder / name).unlink(missing_ok=True)
        if not wait_until(lambda: all(map(try_lock, locks)), 1, 0.005):  # Readers lock them briefly.
            raise port_taken(status.port)
        return cls(folder, status._replace(log=str(folder / LOG)), locks)

    @classmethod
    def inherit(cls, folder: Path, *, incoming: bool) -> Record:
        """Open the record that the outer launcher has locked, or start an `incoming` one as a copy of it."""
        record = cls(folder, _read(folder))
        if incoming:
            record.is_incoming = True
            record.status = record.status._replace(
                started_at=time.time(), seconds_to_ready=None, restarts=0, notes=(), rolled_back_from=""
            )
        return record

    def update(self, state: str, **changes: Any) -> None:
        """Record a new state, and with it any other changes."""
        self.status = self.status._replace(
            **{"state": state, "changed_at": time.time(), "detail": "", **changes}
        )
        stored = self.status._asdict()
        if self.status.bundle == str(self.folder.parents[1]):
            stored["bundle"] = "."
        if not self.paused:
            write_record(self.folder / (INCOMING if self.is_incoming else _STATUS), FORMAT, **stored)

    def try_update(self, state: str, **changes: Any) -> None:
        """Update the record if the disk has room, since a full disk must not end a server or a clean-up."""
        with suppress(OSError):
            self.update(state, **changes)

    def fail(self, failure: Failure) -> None:
        """Record why the server has failed."""
        self.try_update(FAILED, detail=failure.message, hint=failure.hint, exit_code=failure.exit_code)

    def reload(self) -> None:
        """Read the status from disk again, since another launcher may have written it."""
        self.status = _read(self.folder)

    def take_over(self) -> None:
        """Make an incoming version's record the server's own."""
        Record(self.folder, self.status).update(READY, started_at=_read(self.folder).started_at)
        self.is_incoming = False
        self.reload()

    def release(self) -> None:
        """Close this process's descriptors of the locks."""
        for each in self._locks:
            os.close(each)
