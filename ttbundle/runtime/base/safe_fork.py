"""Forking a child that reuses the modules already imported, after checking that a fork is safe."""

import atexit
import ctypes
import fcntl
import gc
import os
import pickle
import signal
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ttbundle.runtime.base.processes import open_files, openmp_entry, signal_on_parent_death

T = TypeVar("T")


class ForkUnsafe(Exception):
    """A fork would not behave like a new interpreter. The message says why."""


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector around imports, which make millions of objects and next to no garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        # Left frozen, ttnn's objects would each be reported as a leak, and bury the end of the log.
        atexit.register(gc.unfreeze)


def fork(shared: Collection[int]) -> int:
    """Fork, or raise ForkUnsafe if there is another thread, MPI state, or an open handle not in `shared`."""
    for descriptor, name in open_files().items():
        if descriptor not in shared and name not in (os.devnull, "/dev/urandom"):
            read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if not (read_only and Path(name).is_file()):
                raise ForkUnsafe(f"its imports opened {name}")
    started = ctypes.c_int(0)
    if ask := getattr(ctypes.CDLL(None), "MPI_Initialized", None):
        ask(ctypes.byref(started))
    if started.value:
        raise ForkUnsafe("its imports started MPI")
    pid = os.fork()
    # Counted after the fork, since libraries such as OpenBLAS stop their threads for it.
    if pid and (threads := len(list(Path("/proc/self/task").iterdir()))) > 1:
        kill_child(pid)
        raise ForkUnsafe(f"its imports left {threads} threads running")
    return pid


def kill_child(pid: int) -> None:
    """Kill a forked child that is not needed, and clear up after it."""
    os.kill(pid, signal.SIGKILL)
    _reap(pid)


def _reap(pid: int) -> int:
    # Remove the OpenMP entry before reaping, while no other process can reuse the pid.
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    openmp_entry(pid).unlink(missing_ok=True)
    return os.waitpid(pid, 0)[1]


def start_in_fork(work: Callable[[], T]) -> Callable[[], T | None]:
    """Start `work` in a forked child, and return a function that waits for its result.

    The result is None if forking was unsafe or the child failed. The caller should then do the work itself,
    which raises any error in the usual way.
    """
    reader, writer = os.pipe()
    # The child may inherit any descriptor but a device's: a driver may count the processes that have it open.
    shared = [each for each, name in open_files().items() if each < 3 or not name.startswith("/dev/")]
    pid = None
    with os.fdopen(writer, "wb") as pipe, suppress(ForkUnsafe, OSError):
        if (pid := fork(shared)) == 0:
            try:
                signal_on_parent_death(signal.SIGKILL)
                pipe.write(pickle.dumps(work()))
                pipe.flush()
                os._exit(0)
            finally:
                os._exit(1)

    def result() -> T | None:
        with os.fdopen(reader, "rb") as answers:
            answer = answers.read()
        return None if pid is None or _reap(pid) else pickle.loads(answer)

    return result
