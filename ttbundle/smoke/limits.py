"""Cutting work short, for its time or at a signal. Both need the main thread."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.supervise import watchdog


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def interruptible() -> Iterator[None]:
    def interrupt(number: int) -> None:
        raise Interrupted(number)

    before = {number: signal.getsignal(number) for number in watchdog.STOP_SIGNALS}
    watchdog.on_stop(interrupt)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def time_limit(seconds: float, what: str = "it") -> Iterator[None]:
    """By alarm: a socket's timeout would not end an answer that trickles, or a pattern that backtracks."""

    def expire(*_: object) -> None:
        raise Failure(f"{what} timed out after {seconds:g} s")

    before = signal.signal(signal.SIGALRM, expire)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
