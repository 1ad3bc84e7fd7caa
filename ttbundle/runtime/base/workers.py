"""A process pool for work on many small files, where threads would contend for the GIL."""

import os
import signal
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing import active_children, get_context
from typing import Any, TypeVar

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.processes import send, signal_on_parent_death
from ttbundle.runtime.base.tree import File

T = TypeVar("T")
_STOP = signal.SIGUSR1
_MOST_WORKERS = 16
_COST_OF_A_FILE = 20_000
"""Opening a file takes about as long as handling this many of its bytes."""


class _Pool(ProcessPoolExecutor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **options: Any) -> Future[T]:
        # Ctrl-C during submit could leave one of the pool's locks held. Its workers inherit this mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, _STOP})
        try:
            return super().submit(_stoppable, fn, *args, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def workers(most: int = _MOST_WORKERS) -> Iterator[ProcessPoolExecutor]:
    """Start a worker for each core. Leaving the block by an error or Ctrl-C stops the running tasks too."""
    count, others = min(len(os.sched_getaffinity(0)), most), active_children()
    pool = _Pool(count, get_context("fork"), _start_worker, (os.getpid(),))
    try:
        pool.submit(int)  # Fork now, before this process starts threads or holds more locks.
        yield pool
    except BrokenProcessPool:
        raise Failure("a worker process was killed, perhaps for lack of memory", "Run it again.") from None
    except BaseException:
        # SIGKILL could cut a result short, and the pool would wait forever for the rest.
        send([child.pid for child in active_children() if child.pid and child not in others], _STOP)
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(parent: int) -> None:
    # An orphan would keep its parent's locks, or write where the next run is clearing up.
    signal_on_parent_death(signal.SIGKILL, parent)
    signal.signal(_STOP, _stop)


def _stoppable(task: Callable[..., T], /, *args: Any, **options: Any) -> T:
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {_STOP})
        return task(*args, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, {_STOP})


def _stop(*_: object) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {_STOP})
    signal.raise_signal(_STOP)  # The signal stays pending, and cancels the next task too.
    raise CancelledError


def batches(files: Mapping[str, File], cost: int = 40_000_000) -> Iterator[dict[str, File]]:
    """Split files into tasks that each take about as long as reading `cost` bytes."""
    batch, total = {}, 0
    for name, file in files.items():
        batch[name] = file
        total += file.size + _COST_OF_A_FILE
        if total >= cost:
            yield batch
            batch, total = {}, 0
    if batch:
        yield batch
