"""A server's log: bounded, private to its user, and free of the API key."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

LIMIT = 8 << 20
"""Past this size the log starts afresh, and its text so far replaces the older log."""
_TAIL = 256 << 10
_CONTROL = r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]"


def older(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


def _open_new(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        with suppress(FileNotFoundError):
            path.replace(path.with_name(f"previous-{path.name}"))
        older(path).unlink(missing_ok=True)
        self.descriptor = _open_new(path)

    def write(self, data: bytes) -> None:
        # A full disk must not take the server down.
        with suppress(OSError):
            if os.fstat(self.descriptor).st_size + len(data) > LIMIT:
                self._start_afresh()
            os.write(self.descriptor, data)

    def _start_afresh(self) -> None:
        """By copying, as a detached server's standard error is this very file."""
        try:
            with os.fdopen(_open_new(older(self.path)), "wb") as file:
                file.write(self.path.read_bytes())
        finally:
            os.ftruncate(self.descriptor, 0)


def plain(data: bytes) -> str:
    """Text that is safe to show on a terminal or a page."""
    return re.sub(_CONTROL, "", data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n"))


def tail(path: Path, lines: int) -> list[str]:
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL))
            return plain(file.read()).splitlines()[-lines:]
    except FileNotFoundError:
        return []


def stream(path: Path, more_to_come: Callable[[], bool]) -> Iterator[bytes]:
    """The whole log, then what is added for as long as `more_to_come`."""
    with suppress(FileNotFoundError):
        yield older(path).read_bytes()
    with path.open("rb") as file:
        while True:
            more = more_to_come()
            if os.fstat(file.fileno()).st_size < file.tell():
                yield older(path).read_bytes()[file.tell() :]
                file.seek(0)
            yield file.read()
            if not more:
                return
            time.sleep(0.2)
