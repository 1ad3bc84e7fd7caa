"""Spread work on many small files over the cores. Threads would spend their time waiting for each other."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing import get_context

from ttbundle.packages.tree import File
from ttbundle.runtime.errors import Failure
from ttbundle.runtime.processes import signal_on_parent_death

_MOST_WORKERS = 16
_COST_OF_A_FILE = 20_000
"""Opening a file takes about as long as handling this many of its bytes."""


@contextmanager
def workers() -> Iterator[ProcessPoolExecutor]:
    count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    pool = ProcessPoolExecutor(count, get_context("fork"), _start_worker)
    try:
        pool.submit(int).result()  # Fork now, before this process starts threads or holds more locks.
        yield pool
    except BrokenProcessPool:
        raise Failure("a worker process was killed, perhaps for lack of memory", "Run it again.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal_on_parent_death(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def batches(files: Mapping[str, File], cost: int = 40_000_000) -> Iterator[dict[str, File]]:
    batch, total = {}, 0
    for name, file in files.items():
        batch[name] = file
        total += file.size + _COST_OF_A_FILE
        if total >= cost:
            yield batch
            batch, total = {}, 0
    if batch:
        yield batch
