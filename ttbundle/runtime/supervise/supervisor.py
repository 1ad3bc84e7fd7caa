"""vLLM's life: starting it, seeing it answer, and ending it as gently as there is time for."""

from __future__ import annotations

import os
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event, Thread

from ttbundle.runtime.base.console import Progress, say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.processes import Family, send
from ttbundle.runtime.engine import HANG_UP, LISTENER, SHUTDOWN_SECONDS
from ttbundle.runtime.engine.exposure import Exposure
from ttbundle.runtime.launch.plan import LaunchPlan
from ttbundle.runtime.supervise import status, watchdog
from ttbundle.runtime.supervise.logs import Log, plain
from ttbundle.runtime.targets.interface import Claim

DRAIN_SECONDS = 10
"""How long a stop waits for the requests under way."""
STOP_SECONDS = SHUTDOWN_SECONDS + 10
"""How long it waits in all before it kills."""
_LONGEST_LINE = 64 << 10


class Supervisor:
    """Threads wait on the server, and they and the signal handlers leave the main thread to act."""

    def __init__(
        self,
        exposure: Exposure,
        claim: Claim,
        known_failures: Sequence[tuple[str, Failure]],
        record: status.Record,
        log: Log,
        family: Family,
        *,
        detached: bool,
    ) -> None:
        self._exposure, self._claim, self._known = exposure, claim, known_failures
        self._record, self._log = record, log
        # A terminal gets one line of progress. Under systemd or in a container, all the output is wanted.
        self._live = sys.stderr.isatty()
        self._echo = not (self._live or detached)
        self._notify_socket = None if detached else os.environ.get("NOTIFY_SOCKET")
        self._events: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        """What the main thread is to do; None once no descendant is left."""
        self._output_ended = Event()
        self._family = family
        self._recent: deque[bytes] = deque(maxlen=400)
        self._pid = 0
        self._code: int | None = None
        self._failure: Failure | None = None
        self._signal: int | None = None
        self._drop_at = self._kill_at = float("inf")

    def run(self, plan: LaunchPlan, listener: socket.socket) -> int:
        """Returns the exit code if it was asked to stop, and raises the cause if it ended otherwise."""
        watchdog.on_stop(lambda number: self._events.put(partial(self._on_signal, number)))
        output, writer = os.pipe()
        self._pid = _spawn(plan, listener, writer)
        os.close(writer)
        for work in (partial(self._pump, output), self._reap, self._probe):
            Thread(target=work, daemon=True).start()
        try:
            self._watch()
        finally:
            self._family.end(watchdog.BRIEF_GRACE)
            self._output_ended.wait(1)
        if self._failure:
            raise self._failure
        if self._signal == signal.SIGTERM and self._record.status.seconds_to_ready is not None:
            return _shell_code(self._code or 0)
        return 128 + (self._signal or 0)

    @property
    def _ending(self) -> bool:
        return self._failure is not None or self._signal is not None

    def _watch(self) -> None:
        progress = Progress()
        while True:
            with suppress(Empty):
                if (event := self._events.get(timeout=0.5)) is None:
                    return
                event()
            now = time.monotonic()
            if now >= self._kill_at:
                send(self._family.look(), signal.SIGKILL)
            elif now >= self._drop_at and self._code is None:
                send([self._pid], HANG_UP)
            elif self._record.status.state == status.LOADING:
                self._family.look()
                if self._live:
                    from ttbundle.runtime.supervise.display import progress_line

                    progress.show(progress_line(self._record.status, self._last_lines()[-1:]))

    def _last_lines(self) -> list[str]:
        return plain(b"".join(self._recent.copy())).splitlines()

    def _pump(self, output: int) -> None:
        key, rest = self._exposure.key.encode(), b""
        while True:
            chunk = os.read(output, _LONGEST_LINE) or (b"\n" if rest else b"")
            data = (rest + chunk).replace(key, b"********") if key else rest + chunk
            # Whole lines only, so that the key cannot slip through in two halves.
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            if len(data) - end > _LONGEST_LINE:
                end = len(data) - len(key)
            whole, rest = data[:end], data[end:]
            self._recent.extend(whole.splitlines(keepends=True))
            self._log.write(whole)
            with suppress(OSError):
                while whole and self._echo:
                    whole = whole[os.write(sys.stderr.fileno(), whole) :]
            if not chunk:
                self._output_ended.set()
                return

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, ending = os.wait()
                if pid == self._pid:
                    self._events.put(partial(self._on_exit, os.waitstatus_to_exitcode(ending)))
        self._events.put(None)

    def _probe(self) -> None:
        from ttbundle.runtime.engine.readiness import engine_is_dead, first_answer

        try:
            first_answer(self._exposure)
        except Failure as failure:
            # If the server is dying, how it died says more than a failed request does.
            time.sleep(1)
            self._events.put(partial(self._on_trouble, None if engine_is_dead(self._exposure) else failure))
            return
        self._events.put(self._on_answer)
        while not self._ending and not engine_is_dead(self._exposure):
            time.sleep(1)
        time.sleep(0.2)
        self._events.put(partial(self._on_trouble, None))

    def _on_exit(self, code: int) -> None:
        self._code = code
        send(self._family.look(), signal.SIGTERM)
        self._kill_at = min(self._kill_at, time.monotonic() + STOP_SECONDS)
        if not self._ending:
            # Not for long: the status must be true at once, however long the rest take to end.
            self._output_ended.wait(0.5)
            self._fail(self._diagnose(code))

    def _on_answer(self) -> None:
        from ttbundle.runtime.supervise.display import welcome

        if self._ending:
            return
        try:
            self._claim.confirm(self._family.look())
        except Failure as failure:
            self._on_trouble(failure)
            return
        self._record.update(
            status.READY, seconds_to_ready=round(time.time() - self._record.status.started_at, 2)
        )
        # What came before cannot be the cause of a later death.
        self._recent.clear()
        _tell(welcome(self._record.status))
        if self._notify_socket:
            _notify_systemd(self._notify_socket)

    def _on_trouble(self, failure: Failure | None) -> None:
        if not self._ending:
            self._fail(failure or self._diagnose(None))
            self._wind_down(0, STOP_SECONDS)

    def _on_signal(self, number: int) -> None:
        if number == watchdog.AT_ONCE or number == self._signal == signal.SIGINT:
            drain, grace = 0, 0
        elif number == watchdog.ORPHANED:
            drain, grace = 0, watchdog.BRIEF_GRACE
        else:
            drain, grace = DRAIN_SECONDS, STOP_SECONDS
        self._wind_down(drain, grace)
        if not self._ending:
            self._signal = number
            self._record.ending(status.STOPPING)
            _tell("Stopping. Ctrl-C again kills it at once." if number == signal.SIGINT else "Stopping.")

    def _wind_down(self, drain: float, grace: float) -> None:
        now = time.monotonic()
        if self._kill_at == float("inf"):
            self._family.look()
            send([self._pid], signal.SIGTERM)
        self._drop_at, self._kill_at = min(self._drop_at, now + drain), min(self._kill_at, now + grace)

    def _diagnose(self, code: int | None) -> Failure:
        from ttbundle.runtime.engine.diagnosis import diagnose

        failure = diagnose(self._last_lines(), code, self._known)
        failure.exit_code = _shell_code(code or 1)
        return failure

    def _fail(self, failure: Failure) -> None:
        failure.hint = f"{failure.hint}\nThe full log is {self._log.path}".strip()
        self._failure = failure
        self._record.fail(failure)


def _spawn(plan: LaunchPlan, listener: socket.socket, output: int) -> int:
    os.chdir(plan.cwd)
    listener.set_inheritable(True)
    return os.posix_spawn(
        plan.argv[0],
        list(plan.argv),
        {**plan.env, LISTENER: str(listener.fileno())},
        file_actions=[
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_DUP2, output, 1),
            (os.POSIX_SPAWN_DUP2, output, 2),
        ],
    )


def _notify_systemd(path: str) -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.sendto(b"READY=1", f"\0{path[1:]}" if path.startswith("@") else path)


def _shell_code(code: int) -> int:
    return 128 - code if code < 0 else code


def _tell(message: str) -> None:
    # The terminal may be gone, and the server must still be stopped properly.
    with suppress(OSError):
        say(message)
