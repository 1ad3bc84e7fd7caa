"""How the launcher and the guard in each of vLLM's API servers talk: by datagrams, in the server's TMPDIR.

A guard sends a Pulse several times a second, and the launcher answers each with its current order. In a
restart, the new version first serves on a private port. The public socket is then sent to it with an order.
"""

import json
import socket
import struct
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import NamedTuple

SOCKET = "guard.sock"
PULSE_SECONDS = 0.25
LONGEST_MESSAGE = 1024

SERVE = "serve"
UNHEALTHY = "unhealthy"
"""Answer /health with 503, and serve all else."""
DRAIN = "drain"
"""Answer each new request with 503."""
HANG_UP = "hang up"
"""As DRAIN, and close every connection."""
RETIRE = "retire"
"""Stop accepting connections, which go to the next version, but keep serving those that are open."""


class Pulse(NamedTuple):
    """What one guard reports."""

    order: str
    """The order that it follows."""
    requests: int
    """How many are under way."""
    moving: bool
    """False if the engine has had work, and has shown no progress since the last pulse."""


class Guards:
    """The launcher's end. With data parallelism there are several guards."""

    def __init__(self, folder: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(folder / SOCKET))
        self._order = SERVE
        self._pulses: dict[bytes, Pulse] = {}
        self._stalled: dict[bytes, float] = {}
        self._listener: socket.socket | None = None
        self._given: set[bytes] = set()
        Thread(target=self._listen, daemon=True).start()

    @property
    def present(self) -> bool:
        """Whether any guard has reported."""
        return bool(self._pulses)

    @property
    def drained(self) -> bool:
        """Whether every guard takes no new requests, and has none under way."""
        ending = (DRAIN, HANG_UP, RETIRE)
        return all(each.order in ending and not each.requests for each in [*self._pulses.values()])

    def hand_over(self, listener: socket.socket) -> None:
        """Have every guard accept connections on this socket too."""
        self._listener = listener
        for address in [*self._pulses]:
            self._answer(address)

    def order(self, order: str) -> None:
        """Give every guard an order, at once if it is a new one."""
        if order != self._order:
            self._order = order
            for address in [*self._pulses]:
                self._answer(address)

    def stalled(self, elapsed: float) -> float:
        """Add `elapsed` seconds to each guard's time without progress, and return the longest such time."""
        for address in [*self._pulses]:
            self._stalled[address] = self._stalled.get(address, -elapsed) + elapsed
        return max([*self._stalled.values()], default=0)

    def note_progress(self) -> None:
        """Reset the stall timers, as the engine has shown progress in another way."""
        self._stalled.clear()

    def close(self) -> None:
        """Stop listening."""
        self._socket.shutdown(socket.SHUT_RD)

    def _listen(self) -> None:
        with self._socket:
            while (received := self._socket.recvfrom(LONGEST_MESSAGE))[0]:
                pulse, address = Pulse(*json.loads(received[0])), received[1]
                self._pulses[address] = pulse
                if pulse.moving:
                    self._stalled.pop(address, None)
                self._answer(address)

    def _answer(self, address: bytes) -> None:
        rights = []
        if self._listener and address not in self._given:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", self._listener.fileno()))]
        with suppress(OSError):  # A guard that is gone or frozen must not block the launcher.
            self._socket.sendmsg([self._order.encode()], rights, socket.MSG_DONTWAIT, address)
            if rights:
                self._given.add(address)
