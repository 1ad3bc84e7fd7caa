"""The outer launcher: it keeps the socket and the pid, and has one inner launcher take over from another.

It has no thread and no signal handler. All that happens reaches it as a signal, which it takes in turn.
"""

from __future__ import annotations

import os
import shutil  # noqa: F401 - an update may replace the Python that this runs on, so it imports nothing later
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from ttbundle.runtime.base.errors import Failure, as_failure
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.processes import ProcessTree, adopt_orphans, descendants, is_running, send
from ttbundle.runtime.supervise import status, watchdog
from ttbundle.runtime.supervise.handover import Handover
from ttbundle.runtime.supervise.snapshot import listed_files
from ttbundle.runtime.supervise.status import Record, Restart

_MAIN = ".ttbundle/main.py"
_TAKES_OVER = ".ttbundle/ttbundle/runtime/supervise/handover.py"


class _Version(NamedTuple):
    """A version that has served. While `locks` is open, nothing replaces its code, packages or weights."""

    snapshot: str
    venv: str
    locks: ExitStack


class Versions:
    """Runs inner launchers until none is left. One serves, one may be coming up, and others may be ending."""

    def __init__(self, handover: Handover, record: Record, remove_scratch: Callable[[int], None]) -> None:
        self._handover, self._record, self._remove_scratch = handover, record, remove_scratch
        self._inner: dict[int, tuple[int, ProcessTree]] = {}
        """Each one's generation and processes, by pid."""
        self._serving = self._incoming = self._code = 0
        self._stopping = False
        self._requests: list[int] = []
        self._restart = Restart(0, done=True)
        self._outgoing: _Version | None = None
        self._previous: _Version | None = None

    def run(self, first: Callable[[], int], tree: ProcessTree) -> int:
        """Run `first` in an inner launcher, and return the last one's exit code, or minus its fatal signal.

        Call it with the signals blocked. `first` unblocks them once it has set its handlers.
        """
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the caller ignored it, no child could be awaited.
        adopt_orphans()
        awaited = watchdog.awaited_signals()
        self._serving = self._fork(first)
        while self._inner:
            self._take(signal.sigwaitinfo(awaited))
            while self._requests and self._serving and self._restart.done and not self._stopping:
                self._begin(self._requests.pop(0))
        tree.end(watchdog.BRIEF_GRACE)
        return self._code

    def _fork(self, work: Callable[[], int]) -> int:
        pid = watchdog.fork_inner(work)
        self._inner[pid] = self._handover.generation, ProcessTree(pid)
        self._handover = self._handover._replace(generation=self._handover.generation + 1)
        return pid

    def _take(self, sent: signal.struct_siginfo) -> None:
        number = sent.si_signo
        if number == signal.SIGCHLD:
            self._reap()
        elif number in watchdog.STOP_SIGNALS:
            self._stopping = True
            send(self._inner, number)
        elif number not in (watchdog.NEEDS_ROOM, watchdog.TOOK_OVER):
            self._requests.append(number)
        elif sent.si_pid == self._incoming and not self._stopping:
            send(self._inner.keys() & {self._serving}, watchdog.RETIRE)
            if number == watchdog.TOOK_OVER:
                self._on_takeover()
            else:
                self._serving = 0
                self._record_gap()

    def _begin(self, request: int) -> None:
        self._restart = Restart(time.time())
        root = self._handover.root
        try:
            if request == watchdog.FORGET:
                self._keep(None)
                return self._end_restart()
            self._restart.write(self._record.folder)
            if request == watchdog.ROLLBACK and not self._previous:
                raise Failure(
                    "this server has no earlier version to go back to",
                    "It keeps the one that its last restart replaced, until a prune or a stop.",
                )
            if request == watchdog.RESTART and not Path(root, _TAKES_OVER).exists():
                raise Failure(
                    f"{root} now has a launcher that cannot take over from a running one",
                    "Build it again with this ttbundle, or stop the server and start it.",
                )
            self._outgoing = self._keep_serving_version()
            self._bring_up(self._previous if request == watchdog.ROLLBACK else None)
        except (Failure, OSError) as error:
            self._note(as_failure(error))
            self._end_restart()

    def _keep_serving_version(self) -> _Version:
        self._record.reload()
        now = self._record.status
        with ExitStack() as locks:
            for folder in (now.snapshot, now.venv, *now.weights):
                locks.enter_context(locked(Path(folder), shared=True, folder=True))
            return _Version(now.snapshot, now.venv, locks.pop_all())

    def _bring_up(self, earlier: _Version | None) -> None:
        handover = self._handover._replace(others=[*self._inner])
        python, code = sys.executable, handover.root
        if earlier:
            handover = handover._replace(snapshot=earlier.snapshot, venv=earlier.venv)
            python, code = f"{earlier.venv}/bin/python", earlier.snapshot

        def take_over() -> NoReturn:
            for descriptor in (handover.listener, handover.log):
                os.set_inheritable(descriptor, True)
            os.execv(python, [python, "-I", "-S", "-B", f"{code}/{_MAIN}", "take-over", handover.to_word()])

        (self._record.folder / status.INCOMING).unlink(missing_ok=True)
        self._incoming = self._fork(take_over)

    def _on_takeover(self) -> None:
        self._serving, self._incoming = self._incoming, 0
        self._inner[self._serving][1].look()
        with suppress(OSError, Failure):
            self._record.reload()
        # A restart that changed nothing must not cost the version before it.
        if self._outgoing and not self._restart.error and self._differs(self._outgoing):
            self._keep(self._outgoing)
            self._outgoing = None
        self._end_restart()

    def _differs(self, version: _Version) -> bool:
        with suppress(OSError, Failure):
            return listed_files(Path(version.snapshot)) != listed_files(Path(self._record.status.snapshot))
        return True

    def _keep(self, version: _Version | None) -> None:
        if self._previous:
            self._previous.locks.close()
        self._previous = version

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
        if pid == self._serving:
            self._serving, self._code = 0, code
            if self._incoming:
                self._record_gap()
        elif pid == self._incoming:
            self._incoming = 0
            if not self._stopping:
                self._on_failed_takeover(code)
        if not (self._serving or self._incoming or self._stopping):
            send(self._inner, signal.SIGTERM)

    def _on_failed_takeover(self, code: int) -> None:
        failure = status.incoming_failure(self._record.folder, code)
        if returning := bool(self._restart.error):
            self._record.fail(failure)
            self._code = failure.exit_code
            self._restart = self._restart._replace(hint=f"The old version did not return: {failure}")
        else:
            self._note(failure)
        if self._serving or returning:
            self._end_restart()
        else:
            self._bring_up(self._outgoing)

    def _end_strays(self) -> None:
        """End what a killed inner launcher has left behind, and nothing of the others."""
        deadline = time.monotonic() + watchdog.BRIEF_GRACE
        strays = set(descendants()).difference(self._inner, *map(descendants, self._inner))
        send(strays, signal.SIGTERM)
        while any(map(is_running, strays)) and time.monotonic() < deadline:
            time.sleep(0.02)
        send(strays, signal.SIGKILL)

    def _record_gap(self) -> None:
        if not self._stopping:
            self._record.try_update(status.RESTARTING, detail="requests wait for the next version")

    def _note(self, failure: Failure) -> None:
        self._restart = self._restart._replace(error=failure.message, hint=failure.hint)

    def _end_restart(self) -> None:
        if self._outgoing:
            self._outgoing.locks.close()
        self._outgoing, self._restart = None, self._restart._replace(done=True)
        try:
            self._restart.write(self._record.folder)
        except OSError:  # The disk is full, and whoever waits must not wait for ever.
            (self._record.folder / status.RESTART).unlink(missing_ok=True)
