"""The outer launcher: it keeps the socket and the pid, and has one inner launcher take over from another.

It has no threads or signal handlers. Every event is a signal, and one loop waits for them and handles each.
"""

import os
import shutil  # noqa: F401 - imported now, since an update may replace this Python before it is needed
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from ttbundle.runtime.base.errors import Failure, as_failure, shell_code
from ttbundle.runtime.base.locks import keep_in_use, mark
from ttbundle.runtime.base.processes import (
    ProcessTree,
    adopt_orphans,
    descendants,
    fork_session,
    is_running,
    send,
    wait_until,
)
from ttbundle.runtime.bundle import LAUNCHER, MAIN
from ttbundle.runtime.engine import ADAPTER_SOURCE
from ttbundle.runtime.supervise import protocol, status
from ttbundle.runtime.supervise.protocol import Handover
from ttbundle.runtime.supervise.snapshot import keep_snapshot, version_in
from ttbundle.runtime.supervise.status import Record, Restart, Status

_TAKES_OVER = f"{LAUNCHER}/runtime/supervise/protocol.py"
"""A running server knows by this file that a newer launcher can take over, so the file must keep its name."""
_SPARE_BYTES = 1 << 20


class _Version(NamedTuple):
    """A version that has served. While `locks` is open, nothing replaces its code, packages or weights."""

    status: Status
    locks: ExitStack


class OuterLauncher:
    """Runs inner launchers until none is left. One serves, one may be coming up, and others may be ending.

    Under `serve --reload` one more stands by, with vLLM imported, to be the next that comes up.
    """

    def __init__(self, handover: Handover, record: Record, remove_scratch: Callable[[int], None]) -> None:
        self._handover, self._record, self._remove_scratch = handover, record, remove_scratch
        self._inner: dict[int, tuple[int, ProcessTree]] = {}
        """Each inner launcher's generation and processes, by pid."""
        self._serving = self._incoming = self._standby = self._code = 0
        self._stopping = self._needs_room = False
        self._requests: list[int] = []
        self._restart = Restart(0, done=True)
        self._current: _Version | None = None
        self._previous: _Version | None = None
        self._devices = ExitStack()
        self._spare = record.folder / status.SPARE

    def run(self, first: Callable[[], int] | Status) -> int:
        """Run inner launchers until none is left, and return the last one's exit code, or minus its signal.

        `first` is the first one's work, or an earlier version to serve. Call this with the signals blocked.
        """
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An inherited SIG_IGN would break waitpid.
        adopt_orphans()
        awaited = protocol.awaited_signals()
        self._serving = self._launch(first) if isinstance(first, Status) else self._fork(first)
        while self._inner:
            self._take(signal.sigwaitinfo(awaited))
            if self._needs_room and self._inner.keys() <= {self._incoming, self._standby}:
                self._needs_room = False
                send(self._inner.keys() & {self._incoming}, protocol.PROCEED)
            while self._requests and self._current and self._serving and self._restart.done:
                self._begin(self._requests.pop(0))
        return self._code

    def _fork(self, work: Callable[[], int]) -> int:
        def inner() -> int:
            adopt_orphans()
            return work()

        pid = fork_session(inner, protocol.ORPHANED)
        self._inner[pid] = self._handover.generation, ProcessTree(pid)
        self._handover = self._handover._replace(generation=self._handover.generation + 1)
        return pid

    def _launch(self, earlier: Status | None = None, *, standby: bool = False) -> int:
        """Start an inner launcher with the code of an `earlier` version, or else of the bundle."""
        handover = self._handover._replace(standby=standby)
        python, code = sys.executable, handover.root
        if earlier:
            handover = handover._replace(earlier=[earlier.snapshot, earlier.venv, earlier.rolled_back_from])
            python, code = f"{earlier.venv}/bin/python", earlier.snapshot

        def take_over() -> NoReturn:
            for descriptor in (handover.listener, handover.log):
                os.set_inheritable(descriptor, True)
            os.execv(python, [python, "-I", "-S", "-B", f"{code}/{MAIN}", "take-over", handover.to_word()])

        return self._fork(take_over)

    def _take(self, sent: signal.struct_siginfo) -> None:
        number = sent.si_signo
        if number == signal.SIGCHLD:
            self._reap()
        elif number in protocol.STOP_SIGNALS:
            self._stopping = True
            self._requests.clear()
            send(self._inner, number)
        elif self._stopping:
            return
        elif number == protocol.TOOK_OVER and sent.si_pid in (self._incoming, self._serving):
            self._on_takeover(sent.si_pid)
        elif number == protocol.NEEDS_ROOM and sent.si_pid == self._incoming:
            send(self._inner.keys() & {self._serving}, protocol.RETIRE)
            self._serving, self._needs_room = 0, True
            self._record_gap()
        elif number in (protocol.RESTART, protocol.ROLLBACK, protocol.FORGET):
            self._requests.append(number)

    def _begin(self, request: int) -> None:
        self._restart = Restart(time.time())
        try:
            if request == protocol.FORGET:
                self._keep(None)
                return self._end_restart()
            self._restart.write(self._record.folder)
            self._spare.write_bytes(os.urandom(_SPARE_BYTES))
            if request == protocol.ROLLBACK and self._previous:
                earlier, built = self._previous.status, version_in(Path(self._handover.root))
                left = "" if built == earlier.version else built
                return self._bring_up(earlier._replace(rolled_back_from=left))
            if request == protocol.ROLLBACK:
                raise Failure(
                    "this server has no earlier version to go back to",
                    "It keeps the one that its last restart replaced, until a prune or a stop.",
                )
            if not Path(self._handover.root, _TAKES_OVER).exists():
                raise Failure(
                    f"{self._handover.root} now has a launcher that cannot take over from a running one",
                    "Build it again with this ttbundle, or stop the server and start it.",
                )
            self._bring_up(None)
        except (Failure, OSError) as error:
            self._note(as_failure(error))
            self._end_restart()

    def _bring_up(self, earlier: Status | None) -> None:
        (self._record.folder / status.INCOMING).unlink(missing_ok=True)
        if self._standby and not earlier:
            self._incoming = self._standby
            send([self._standby], protocol.PROCEED)
        else:
            self._incoming = self._launch(earlier)

    def _on_takeover(self, pid: int) -> None:
        send(self._inner.keys() & {self._serving} - {pid}, protocol.RETIRE)
        self._serving, self._incoming = pid, 0
        self._standby = 0 if pid == self._standby else self._standby
        self._inner[pid][1].look()
        with suppress(OSError, Failure):
            self._record.reload()
        now, outgoing = self._record.status, self._current
        self._current = _Version(now, ExitStack())
        self._devices.close()
        with suppress(OSError):
            _close_with(self._devices, [mark(Path(folder), os.getpid()) for folder in now.device_locks])
            _close_with(self._current.locks, [keep_snapshot(Path(now.snapshot))])
            for folder in (now.venv, *now.weights):
                _close_with(self._current.locks, keep_in_use(Path(folder)))
        if outgoing and outgoing.status.version != now.version:
            self._keep(outgoing)
        elif outgoing:
            outgoing.locks.close()  # The version is unchanged, so the rollback's target stays as it is.
        if outgoing:
            self._end_restart()
        self._stand_by()

    def _keep(self, version: _Version | None) -> None:
        if self._previous:
            self._previous.locks.close()
        self._previous = version

    def _stand_by(self) -> None:
        if ADAPTER_SOURCE in os.environ and self._serving and not self._standby:
            self._standby = self._launch(standby=True)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._inner:
                    self._on_exit(ended[0], os.waitstatus_to_exitcode(ended[1]))

    def _on_exit(self, pid: int, code: int) -> None:
        generation, tree = self._inner.pop(pid)
        if code < 0 and (self._inner or pid == self._incoming):
            self._end_strays()
        tree.clear_up()
        self._remove_scratch(generation)
        if stood_by := pid == self._standby:
            self._standby = 0
        if pid == self._serving:
            self._serving, self._code = 0, code
            if self._incoming:
                self._record_gap()
        elif pid == self._incoming and not self._stopping:
            self._incoming, self._needs_room = 0, False
            if stood_by and not status.read_incoming(self._record.folder):
                self._bring_up(None)  # The standby was out of date, so start a new launcher.
            else:
                self._on_failed_takeover(code)
        if not (self._serving or self._incoming or self._stopping):
            send(self._inner, signal.SIGTERM)

    def _on_failed_takeover(self, code: int) -> None:
        failure = Failure(
            f"the incoming version's launcher ended with status {shell_code(code)}",
            f"See {self._record.status.log}. Free some space if its disk has none.",
        )
        if (incoming := status.read_incoming(self._record.folder)) and incoming.state == status.FAILED:
            failure = incoming.failure
        if returning := bool(self._restart.error):
            self._record.fail(failure)
            self._code = failure.exit_code
            self._restart = self._restart._replace(hint=f"The old version did not return: {failure}")
        else:
            self._note(failure)
        if self._current and not self._serving and not returning:
            self._spare.unlink(missing_ok=True)
            self._bring_up(self._current.status)
        else:
            self._end_restart()
            self._stand_by()

    def _end_strays(self) -> None:
        """End the orphans of a killed inner launcher, and leave the other launchers' processes alone."""
        strays = set(descendants()).difference(self._inner, *map(descendants, self._inner))
        send(strays, signal.SIGTERM)
        wait_until(lambda: not any(map(is_running, strays)), protocol.BRIEF_GRACE)
        send(strays, signal.SIGKILL)

    def _record_gap(self) -> None:
        if not self._stopping:
            self._record.try_update(status.RESTARTING, detail="requests wait for the next version")

    def _note(self, failure: Failure) -> None:
        self._restart = self._restart._replace(error=failure.message, hint=failure.hint)

    def _end_restart(self) -> None:
        self._restart = self._restart._replace(done=True)
        self._spare.unlink(missing_ok=True)
        try:
            self._restart.write(self._record.folder)
        except OSError:  # The disk is full. Remove the unfinished record, so that the caller times out.
            (self._record.folder / status.RESTART).unlink(missing_ok=True)


def _close_with(stack: ExitStack, descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        stack.callback(os.close, descriptor)
