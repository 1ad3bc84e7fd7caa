"""Two processes that watch each other, so that killing either, even with SIGKILL, ends all the rest.

The outer one is the process that was started: it only passes signals on. The inner one does the work, in a
session of its own, where a terminal's Ctrl-C cannot reach the engine before it has closed the chips.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from types import FrameType

from ttbundle.runtime.base.errors import exit_code_of
from ttbundle.runtime.base.processes import ProcessTree, adopt_orphans, send, signal_on_parent_death

ORPHANED = signal.SIGUSR2
"""What the inner process gets when the outer one dies."""
AT_ONCE = signal.SIGQUIT
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, AT_ONCE, ORPHANED)
BRIEF_GRACE = 5


def on_stop(handler: Callable[[int], None]) -> None:
    """Call `handler` with each signal that asks for a stop, but for a SIGHUP that nohup has turned off."""

    def handle(number: int, _: FrameType | None) -> None:
        handler(number)

    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handle)


def block_signals() -> None:
    """Make a request to stop wait until there is someone to act on it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def unblock_signals() -> None:
    """Let requests to stop arrive again."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def run_watched(work: Callable[[], int], tree: ProcessTree) -> int:
    """Run `work` in the inner process, and return its exit code, or minus the signal that killed it.

    Call it with the signals blocked; `work` unblocks them once it has set its handlers.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the caller ignored it, no child could be waited for.
    adopt_orphans()
    outer, inner = os.getpid(), os.fork()
    if inner == 0:
        code = 1
        try:
            os.setsid()
            adopt_orphans()
            signal_on_parent_death(ORPHANED)
            if os.getppid() == outer:
                code = exit_code_of(work)
        except BaseException:
            import traceback

            traceback.print_exc()
        finally:
            os._exit(code)
    on_stop(lambda number: send([inner], number))
    unblock_signals()
    # It is not reaped until the signals are blocked again, so that its pid cannot be another's by then.
    ended = os.waitid(os.P_PID, inner, os.WEXITED | os.WNOWAIT)
    block_signals()
    tree.end(BRIEF_GRACE)
    assert ended
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
