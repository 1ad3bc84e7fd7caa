"""Supervising a server once it has its devices: running vLLM, restarting it, and updating the status."""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from queue import Empty, SimpleQueue

from ttbundle.runtime.base.errors import Failure, shell_code
from ttbundle.runtime.base.processes import send
from ttbundle.runtime.engine import SHUTDOWN_SECONDS, pulse
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.supervise import protocol, status
from ttbundle.runtime.supervise.display import welcome
from ttbundle.runtime.supervise.engine import VllmRun
from ttbundle.runtime.supervise.logs import Output
from ttbundle.runtime.targets.interface import Claim

_RETIRE_SECONDS = 600
"""How long the requests under way get to finish in a restart, unless a stop would give them longer."""
_SHORTEST_STALL = 1.5
"""A healthy engine can seem stalled for a pulse or two."""
_FAILED_BOOTS = 3
"""After so many restarts in a row that never got ready, another is not worth the wait."""
_LONGEST_PAUSE = 60
_STABLE_SECONDS = 600
"""Once an engine has served for this long, the back-off between restarts is reset."""


class Supervisor:
    """Runs engines until it is stopped or gives up. The socket and the devices are held between engines."""

    def __init__(
        self, options: Options, record: status.Record, output: Output, claim: Claim, signals: SimpleQueue[int]
    ) -> None:
        self._options, self._record, self._output = options, record, output
        self._claim, self._signals = claim, signals
        self._stopped_by: int | None = None
        self._ready_at: float | None = None
        """When the present engine got ready."""
        self._failed_boots = 0
        self._pause = 1

    def run(self, start_engine: Callable[[], VllmRun], listener: socket.socket | None) -> int:
        """Serve until stopped, and return the exit code. Raise the cause if the server fails for good.

        If engines start on a private port, `listener` is the public socket, which each gets once it is ready.
        """
        self._listener = listener
        while True:
            self._ready_at = None
            with closing(start_engine()) as engine:
                failure = self._watch(engine)
            if failure:
                raise failure
            self._back_off(engine)
            if self._stopped_by == signal.SIGTERM and self._ready_at and not engine.failure:
                return shell_code(engine.code or 0)
            if self._stopped_by:
                return 128 + self._stopped_by

    def _watch(self, engine: VllmRun) -> Failure | None:
        """Follow an engine until it is gone, and return its failure if that ends the server."""
        while not engine.ending:
            self._take_signal(engine, 0.2 if self._ready_at else 0.02)
            engine.step()
            if not engine.ending:
                self._follow(engine)
        failure = engine.failure and self._on_failure(engine.failure)
        while not engine.gone:
            self._take_signal(engine, 0.02)
            engine.step()
        return failure

    def _follow(self, engine: VllmRun) -> None:
        if self._ready_at:
            self._check_progress(engine)
        elif not engine.answered:
            self._output.progress()
        else:
            try:
                self._claim.confirm(engine.processes())
            except Failure as failure:
                engine.fail(failure)
            else:
                self._on_ready(engine.task)
                if self._listener:
                    engine.guards.hand_over(self._listener)

    def _on_ready(self, task: str | None) -> None:
        self._ready_at, self._failed_boots = time.monotonic(), 0
        if self._record.status.restarts:
            self._change(status.READY, "It is ready again.")
            return
        seconds = round(time.time() - self._record.status.started_at, 2)
        self._record.update(status.READY, seconds_to_ready=seconds, task=task)
        if took_over := self._record.is_incoming:
            self._record.take_over()
        send([os.getppid()], protocol.TOOK_OVER)
        if took_over:
            self._output.say(f"Restarted in {seconds:.1f} s.")
            return
        self._output.say(welcome(self._record.status))
        if self._options.action == "serve" and (path := os.environ.get("NOTIFY_SOCKET")):
            _notify_systemd(path)

    def _check_progress(self, engine: VllmRun) -> None:
        timeout = self._options.hang_seconds(self._claim.step_seconds) or float("inf")
        limit = max(_SHORTEST_STALL, min(self._claim.step_seconds, timeout / 2))
        stalled, state = engine.stalled >= limit, self._record.status.state
        engine.guards.order(pulse.UNHEALTHY if stalled else pulse.SERVE)
        cause = f"the engine has had work and made no progress for {engine.stalled:.0f} s"
        if stalled and engine.stalled >= timeout:
            hint = "If one step of this model really takes that long, raise --hang-timeout."
            engine.fail(Failure(cause, hint), protocol.BRIEF_GRACE)
        elif stalled and state == status.READY:
            self._change(status.UNRESPONSIVE, f"It is unresponsive: {cause}.", detail=cause)
        elif not stalled and state == status.UNRESPONSIVE:
            self._change(status.READY, "It is ready again.")

    def _on_failure(self, cause: Failure) -> Failure | None:
        """Record a restart and return None, or else record the server's failure and return that."""
        before = self._record.status
        self._failed_boots += not self._ready_at
        if self._ready_at and time.monotonic() - self._ready_at >= _STABLE_SECONDS:
            self._pause = 1
        # A first boot that fails would only fail again, and each try can take half an hour.
        restartable = self._options.restart_on_failure and before.seconds_to_ready is not None
        if restartable and self._failed_boots < _FAILED_BOOTS:
            line = f"Restarting in {self._pause} s: {cause}"
            self._change(status.RESTARTING, line, detail=cause.message, restarts=before.restarts + 1)
            return None
        gave_up = f"{_FAILED_BOOTS} restarts in a row failed, so it gave up." if restartable else ""
        hint = "\n".join(filter(None, [cause.hint, gave_up, f"The full log is {before.log}"]))
        failure = Failure(cause.message, hint, cause.exit_code)
        self._record.fail(failure)
        return failure

    def _back_off(self, engine: VllmRun) -> None:
        if not self._stopped_by:
            self._take_signal(engine, self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _take_signal(self, engine: VllmRun, seconds: float) -> None:
        """Wait this long for a request to stop, and act on it."""
        try:
            number = self._signals.get(timeout=seconds)
        except Empty:
            return
        drain, grace = self._record.status.stop_seconds - SHUTDOWN_SECONDS, SHUTDOWN_SECONDS
        if number == protocol.AT_ONCE or number == self._stopped_by == signal.SIGINT:
            drain, grace = 0, 0
        elif number == protocol.ORPHANED:
            drain = 0
        if number == protocol.RETIRE:
            self._record.paused = True
            moving = self._record.status.state == status.READY
            engine.end(max(drain, _RETIRE_SECONDS) if moving else 0, grace, pulse.RETIRE)
        else:
            engine.end(drain, grace)
        if not self._stopped_by and self._record.status.running and not self._record.paused:
            again = " Ctrl-C again kills it at once." if number == signal.SIGINT else ""
            self._change(status.STOPPING, f"Stopping.{again}")
        self._stopped_by = self._stopped_by or number

    def _change(self, state: str, line: str, **changes: object) -> None:
        self._record.try_update(state, **changes)
        self._output.say(line)


def _notify_systemd(path: str) -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.sendto(b"READY=1", f"\0{path[1:]}" if path.startswith("@") else path)
