"""The launcher's processes watch each other, so that killing the outer or the serving one ends all the rest.

The outer one is the process that was started, and passes signals on. An inner one serves one version, in a
session of its own, where a terminal's Ctrl-C cannot reach the engine before it has closed the chips.
"""

from __future__ import annotations

import signal
from collections.abc import Callable
from types import FrameType

ORPHANED = signal.SIGUSR2
"""What the inner process gets when the outer one dies."""
AT_ONCE = signal.SIGQUIT
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, AT_ONCE, ORPHANED)
BRIEF_GRACE = 5

RESTART, ROLLBACK, FORGET = range(40, 43)
"""Real-time signals by which a command asks the outer process. FORGET lets go of the previous version."""
NEEDS_ROOM, TOOK_OVER = range(43, 45)
"""What an inner process tells the outer one."""
RETIRE = 45
"""Tells an inner process to leave new connections and the record to the next one, and then to end."""
PROCEED = 46
"""Tells an inner process that waits, as a standby or for room, to go on. It stays blocked until then."""
_ALL = (*STOP_SIGNALS, signal.SIGCHLD, *range(RESTART, RETIRE))


def on_stop(handler: Callable[[int], None]) -> None:
    """Call `handler` with each signal that asks for a stop, but for a SIGHUP that nohup has turned off."""

    def handle(number: int, _: FrameType | None) -> None:
        handler(number)

    for number in (*STOP_SIGNALS, RETIRE):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handle)


def block_signals() -> None:
    """Make a request to stop wait until there is someone to act on it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (*_ALL, RETIRE, PROCEED))


def unblock_signals() -> None:
    """Let requests to stop arrive again."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*_ALL, RETIRE))


def awaited_signals() -> set[int]:
    """List the signals that the outer process acts on."""
    ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
    return {*_ALL} - ignored
