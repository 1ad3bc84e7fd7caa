"""A server's log and terminal output. The log has a size limit, is private, and never has the API key."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Full, Queue
from threading import Event, Thread

from ttbundle.runtime.base.console import columns, say
from ttbundle.runtime.base.progress import Progress
from ttbundle.runtime.engine.phases import Boot, Evidence

LIMIT = 8 << 20
"""At this size the log is rotated: its text replaces `server.log.1`, and it starts empty."""
_TAIL = 256 << 10
_LONGEST_LINE = 64 << 10
_CONTROL = r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]"


def _older(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


def _open_new(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)


class Log:
    """Writes a log. Unless given an open `descriptor`, it first renames the last run's to `previous-*`."""

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        if descriptor is None:
            with suppress(FileNotFoundError):
                path.replace(path.with_name(f"previous-{path.name}"))
            _older(path).unlink(missing_ok=True)
            descriptor = _open_new(path)
        self.path, self.descriptor = path, descriptor

    def write(self, data: bytes) -> None:
        """Add to the log if the disk has room, since a full disk must not take the server down."""
        with suppress(OSError):
            if os.fstat(self.descriptor).st_size + len(data) > LIMIT:
                self._start_afresh()
            os.write(self.descriptor, data)

    def _start_afresh(self) -> None:
        """Rotate by copying and truncating. A rename would take a detached server's stderr along."""
        try:
            with os.fdopen(_open_new(_older(self.path)), "wb") as file:
                file.write(self.path.read_bytes())
        finally:
            os.ftruncate(self.descriptor, 0)


class Output:
    """Sends a running server's output to the log, and to standard error for as long as that keeps up.

    A thread of its own writes standard error, so that a pager or a paused terminal blocks nothing else.
    """

    def __init__(self, log: Log, replacements: Mapping[str, str], *, detached: bool) -> None:
        self._log, self._detached = log, detached
        self._replacements = {os.fsencode(old): os.fsencode(new) for old, new in replacements.items() if old}
        self._boot, self._progress = Boot(Evidence()), Progress()
        self._echoes = not columns(sys.stderr)
        self._writes: Queue[Callable[[], None]] = Queue(maxsize=1000)
        Thread(target=self._write, daemon=True).start()

    def say(self, line: str) -> None:
        """Log and show one of the launcher's own messages, and clear the phase that `status` shows."""
        self._progress.withdraw()
        self._log.write(f"{line}\n".encode(errors="replace"))
        self._show(partial(say, line))

    def begin_boot(self, evidence: Evidence, started_at: float) -> None:
        """Start tracking a new engine's boot. The elapsed time counts from the Unix time `started_at`."""
        self._boot, self._progress = Boot(evidence), Progress(started_at)

    def progress(self) -> None:
        """Show the boot's phase. A terminal gets that in place of vLLM's output."""
        phase = self._boot.phase()
        self._progress.publish(phase)
        if self._writes.empty():
            with suppress(Full):
                self._writes.put_nowait(partial(self._progress.draw, phase))

    def relay(self, reader: int) -> Iterator[bytes]:
        """Log, echo and yield the output of a pipe until it closes, with the replacements made."""
        rest, longest = b"", max(map(len, self._replacements), default=0)
        while data := (os.read(reader, _LONGEST_LINE) or (rest and b"\n")):
            data = rest + data
            # Only whole lines are passed on, so that an API key split across two reads is still masked.
            for old, new in self._replacements.items():
                data = data.replace(old, new)
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            if len(data) - end > _LONGEST_LINE:
                end = len(data) - longest
            whole, rest = data[:end], data[end:]
            self._log.write(whole)
            self._boot.read(whole)
            if self._echoes:
                self._show(partial(_echo, whole))
            yield whole

    def close(self) -> None:
        """Give standard error a moment to catch up."""
        done = Event()
        self._progress.withdraw()
        self._show(self._progress.erase)
        self._show(done.set)
        done.wait(0 if self._detached else 1)

    def _show(self, write: Callable[[], None]) -> None:
        if not self._detached:  # Otherwise standard error is the log itself.
            with suppress(Full):
                self._writes.put_nowait(write)

    def _write(self) -> None:
        while True:
            with suppress(OSError):  # The terminal may be gone.
                self._writes.get()()


def _echo(data: bytes) -> None:
    while data:
        data = data[os.write(sys.stderr.fileno(), data) :]


def plain(data: bytes) -> str:
    """Return text that is safe to show on a terminal or a page."""
    return re.sub(_CONTROL, "", data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n"))


def tail(path: Path, lines: int) -> list[str]:
    """Return the last lines of a log, as plain text."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL))
            return plain(file.read()).splitlines()[-lines:]
    except FileNotFoundError:
        return []


def stream(path: Path, more_to_come: Callable[[], bool]) -> Iterator[bytes]:
    """Yield the whole log, then what is added for as long as `more_to_come`."""
    with suppress(FileNotFoundError):
        yield _older(path).read_bytes()
    with path.open("rb") as file:
        while True:
            more = more_to_come()
            if os.fstat(file.fileno()).st_size < file.tell():
                yield _older(path).read_bytes()[file.tell() :]
                file.seek(0)
            yield file.read()
            if not more:
                return
            time.sleep(0.2)
