"""What the outer launcher, its inner ones and other commands tell each other: signals, and a Handover.

The outer launcher is the process that the user started, and forwards signals. It keeps its old code across
restarts, so this protocol must stay compatible. An inner launcher serves one version, in a session of its
own, so that a terminal's Ctrl-C cannot kill the engine before it has closed the chips.
"""

from __future__ import annotations

import json
import signal
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NamedTuple

from ttbundle.runtime.base.errors import Failure

ORPHANED = signal.SIGUSR2
"""What the inner process gets when the outer one dies."""
AT_ONCE = signal.SIGQUIT
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, AT_ONCE, ORPHANED)
BRIEF_GRACE = 5

RESTART, ROLLBACK, FORGET = range(40, 43)
"""Real-time signals from a command to the outer process. FORGET releases the version kept for a rollback."""
NEEDS_ROOM, TOOK_OVER = range(43, 45)
"""From an inner process to the outer one: "end the old version first", and "this version is ready"."""
RETIRE = 45
"""Tells an inner process to stop accepting connections and writing the record, finish its work, and exit."""
PROCEED = 46
"""Wakes an inner process that is a standby, or has sent NEEDS_ROOM. It stays blocked, for `sigwaitinfo`."""
_ALL = (*STOP_SIGNALS, signal.SIGCHLD, *range(RESTART, RETIRE))
FORMAT = 1


def on_stop(handler: Callable[[int], None]) -> None:
    """Call `handler` on each stop signal and on RETIRE. SIGHUP stays ignored under nohup."""

    def handle(number: int, _: FrameType | None) -> None:
        handler(number)

    for number in (*STOP_SIGNALS, RETIRE):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handle)


def block_signals() -> None:
    """Block the protocol's signals, so that they stay pending until a launcher is ready to handle them."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (*_ALL, RETIRE, PROCEED))


def unblock_signals() -> None:
    """Unblock the protocol's signals, except PROCEED."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*_ALL, RETIRE))


def awaited_signals() -> set[int]:
    """List the signals that the outer process acts on."""
    ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
    return {*_ALL} - ignored


class Handover(NamedTuple):
    """What the outer launcher gives an inner one that is to take over. The key stays in the environment."""

    root: str
    words: Sequence[str]
    """The server's own command line."""
    listener: int
    log: int
    """`listener` and `log` are inherited file descriptors."""
    generation: int = 0
    """How many inner launchers came before this one."""
    earlier: Sequence[str] = ()
    """The snapshot, venv and `rolled_back_from` of a version to go back to, in place of the bundle's."""
    standby: bool = False
    """Whether to import vLLM, and then wait for a restart."""

    def to_word(self) -> str:
        """Serialize the handover as one command-line argument."""
        return json.dumps({"format": FORMAT, **self._asdict()})

    @classmethod
    def from_word(cls, word: str) -> Handover:
        """Read what `to_word` wrote."""
        fields = json.loads(word)
        if fields.pop("format") != FORMAT:
            raise Failure("another version of ttbundle started this server", "Stop it, and start it again.")
        return cls(**fields)
