"""Copies of this process, which have its imports for free. One is kept only if the process was clean."""

from __future__ import annotations

import ctypes
import fcntl
import os
import pickle
import signal
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.processes import openmp_entry, signal_on_parent_death


class NoCopy(Exception):
    """Why the work must be done the usual way."""


def open_descriptors() -> dict[int, str]:
    found = {}
    for entry in list(Path("/proc/self/fd").iterdir()):
        with suppress(FileNotFoundError):
            found[int(entry.name)] = str(entry.readlink())
    return found


def fork(shared: Collection[int]) -> int:
    """As `os.fork`, if there is no other thread, no MPI state, and no handle but the `shared` descriptors."""
    for descriptor, name in open_descriptors().items():
        if descriptor not in shared and name not in (os.devnull, "/dev/urandom"):
            read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if not (read_only and Path(name).is_file()):
                raise NoCopy(f"its imports opened {name}")
    started = ctypes.c_int(0)
    if ask := getattr(ctypes.CDLL(None), "MPI_Initialized", None):
        ask(ctypes.byref(started))
    if started.value:
        raise NoCopy("its imports started MPI")
    pid = os.fork()
    # Counted after the fork, since libraries such as OpenBLAS stop their threads for it.
    if pid and (threads := len(list(Path("/proc/self/task").iterdir()))) > 1:
        discard(pid)
        raise NoCopy(f"its imports left {threads} threads running")
    return pid


def discard(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    _reap(pid)


def _reap(pid: int) -> int:
    # Until it is reaped, its pid cannot be another's.
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    openmp_entry(pid).unlink(missing_ok=True)
    return os.waitpid(pid, 0)[1]


class Errand:
    """Work that a short-lived copy does meanwhile. It must change nothing outside its own memory."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._answer, self._pid = b"", 0
        self._reader, writer = os.pipe()
        # The copy uses none of them, but a driver may count each holder of a device.
        shared = [each for each, name in open_descriptors().items() if each < 3 or name[:5] != "/dev/"]
        with os.fdopen(writer, "wb") as pipe, suppress(NoCopy, OSError):
            self._pid = fork(shared)
            if self._pid == 0:
                try:
                    signal_on_parent_death(signal.SIGKILL)
                    pipe.write(pickle.dumps(work()))
                    pipe.flush()
                    os._exit(0)
                finally:
                    os._exit(1)

    def wait(self) -> None:
        if self._reader >= 0:
            with os.fdopen(self._reader, "rb") as pipe:
                self._reader, answer = -1, pipe.read()
            if self._pid and _reap(self._pid) == 0:
                self._answer = answer

    def result(self) -> Any:
        """None if it could not be done. The caller then does the work itself, and meets any error in it."""
        self.wait()
        return pickle.loads(self._answer) if self._answer else None
