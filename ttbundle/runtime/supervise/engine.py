"""One run of vLLM on the launcher's socket: starting it, seeing it answer, and ending it gently."""

import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import DEVNULL
from threading import Event, Thread

from ttbundle.runtime.base import programs
from ttbundle.runtime.base.errors import Failure, shell_code
from ttbundle.runtime.base.processes import (
    ProcessTree,
    children,
    children_cpu_time,
    descendants,
    ignores,
    is_running,
    send,
)
from ttbundle.runtime.engine import BOOT_SECONDS, LISTENER, SHUTDOWN_SECONDS, pulse
from ttbundle.runtime.engine.command import arguments_in
from ttbundle.runtime.engine.exposure import Exposure
from ttbundle.runtime.engine.gate import GateControl
from ttbundle.runtime.launch.plan import LaunchPlan
from ttbundle.runtime.supervise import protocol
from ttbundle.runtime.supervise.logs import Output, plain

_ABORT_SECONDS = 2
"""How long vLLM gets to abort the requests whose connections were closed."""
_LOOK_SECONDS = 2
"""How often a loading engine's /dev/shm entries are recorded, so that they can be removed if it dies."""
_NEVER = float("inf")


class VllmRun:
    """One run of vLLM. Background threads only record what happens, and the caller acts on it in `step`."""

    def __init__(
        self,
        plan: LaunchPlan,
        listener: socket.socket,
        exposure: Exposure,
        known_failures: Sequence[tuple[str, Failure]],
        output: Output,
        tree: ProcessTree,
        *,
        standby: bool = False,
    ) -> None:
        """Start vLLM, which opens no device until `proceed` is called. A `standby` only does its imports."""
        self.plan = plan
        self._exposure, self._known, self._output, self._tree = exposure, known_failures, output, tree
        self.answered = False
        """Whether it has answered a real request."""
        self.task = plan.task
        """What it serves. Until it has answered, this is only what the spec expects."""
        self.stalled = 0.0
        """For how many seconds it has had work and shown no progress."""
        self.failure: Failure | None = None
        self.code: int | None = None
        """The API server's exit code."""
        self.guards = pulse.Guards(Path(plan.env["TMPDIR"]))
        self._recent: deque[bytes] = deque(maxlen=400)
        self._output_ended, self._all_exited = Event(), Event()
        self._trouble: Callable[[], Failure] | None = None
        self._started = self._stepped = time.monotonic()
        self._hang_up_at = self._kill_at = _NEVER
        self._terminated: set[int] = set()
        self._interrupted: list[int] | None = None
        self._cpu_time = 0
        reader, writer = os.pipe()
        self._gate = GateControl(standby=standby)
        self._program = ExitStack()
        with self._gate.theirs:
            env = {**plan.env, **self._gate.variables, LISTENER: str(listener.fileno())}
            streams = {"stdin": DEVNULL, "stdout": writer, "stderr": writer}
            sockets = listener.fileno(), self._gate.theirs.fileno()
            vllm = programs.start(
                plan.argv, signal.SIGTERM, env=env, cwd=plan.cwd, pass_fds=sockets, **streams
            )
            self._pid = self._program.enter_context(vllm).pid
        os.close(writer)
        Thread(target=self._pump, args=(reader,), daemon=True).start()

    def adopt(self, plan: LaunchPlan, late_variables: Mapping[str, str]) -> bool:
        """Switch a waiting engine to `plan`. Return False if it cannot follow it, and so must be replaced."""
        before, self.plan = self.plan, plan
        if not self._gate.standby:
            return (plan.argv, plan.env) == (before.argv, before.env)
        changes = {
            name: plan.env[name] for name in late_variables if plan.env.get(name) != before.env.get(name)
        }
        # The first argument is the path of the weights. The plugin reads the others while it is imported.
        arguments = arguments_in(plan.argv)
        fits = plan.env == {**before.env, **changes} and arguments[1:] == arguments_in(before.argv)[1:]
        return fits and self._gate.instruct(arguments, changes, late_variables)

    def wait_at_gate(self) -> None:
        """Block until vLLM is at the gate, waiting for its devices. Raise the cause if it dies first."""
        if not self._gate.is_reached(wait=True):
            self.code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._output_ended.wait(0.5)
            raise self._diagnose()

    def proceed(self) -> None:
        """Open the gate, so that vLLM loads. From now on a thread reaps every child of this process."""
        self._gate.open()
        self._started = time.monotonic()
        for work in (self._reap, self._probe):
            Thread(target=work, daemon=True).start()

    @property
    def ending(self) -> bool:
        """Whether it has failed or been asked to end."""
        return self._kill_at != _NEVER

    @property
    def gone(self) -> bool:
        """Whether no process of it is left, and `step` has seen why."""
        return self.ending and self._all_exited.is_set()

    def processes(self) -> list[int]:
        """List its processes, and note their shared memory for the clean-up."""
        return self._tree.look()

    def step(self) -> None:
        """Act on what has happened since the last call."""
        if self.ending:
            self._continue_ending()
        elif self.code is not None:
            # Wait only briefly for the last output: vLLM's other processes may keep the pipe open.
            self._output_ended.wait(0.5)
            self.fail(self._diagnose())
        elif self._trouble:
            self.fail(self._trouble())
        elif self.answered:
            self._count_stall()
        elif time.monotonic() - self._started > BOOT_SECONDS:
            self.fail(Failure(f"the server did not answer within {BOOT_SECONDS} s of its start"))
        elif time.monotonic() - self._stepped >= _LOOK_SECONDS:
            self._stepped = time.monotonic()
            self._tree.look()

    def fail(self, failure: Failure, grace: float = SHUTDOWN_SECONDS) -> None:
        """End it for this reason, and kill it after `grace` seconds."""
        self.failure = failure
        self.end(0, grace)

    def end(self, drain: float, grace: float, order: str = pulse.DRAIN) -> None:
        """Give the requests under way `drain` seconds, and then vLLM `grace` seconds to close its devices."""
        now = time.monotonic()
        if not self.ending:
            self.guards.order(order)
            send(self._tree.look(), signal.SIGCONT)
            if self.code is None and self._gate.is_reached() and not self.guards.present:
                self._interrupt_loading()
        self._hang_up_at = min(self._hang_up_at, now + drain)
        self._kill_at = min(self._kill_at, now + drain + grace)
        self._continue_ending()

    def close(self) -> None:
        """End whatever is left of it, and clear up."""
        self._tree.end(protocol.BRIEF_GRACE)
        self._program.close()
        self._output_ended.wait(1)
        self.guards.close()
        self._gate.close()

    def _interrupt_loading(self) -> None:
        """Stop a loading engine with SIGINT, so that it unwinds and closes its devices, unlike on SIGTERM.

        The API server is paused meanwhile, or it would kill an engine that takes over 5 s.
        """
        send([self._pid], signal.SIGSTOP)
        self._interrupted = children(self._pid)
        send(self._interrupted, signal.SIGINT)

    def _terminate(self, pids: Iterable[int]) -> None:
        new = set(pids) - self._terminated
        self._terminated |= new
        send(new, signal.SIGTERM)

    def _continue_ending(self) -> None:
        now = time.monotonic()
        if now >= self._kill_at:
            send(self._tree.look(), signal.SIGKILL)
        elif any(is_running(pid) and not ignores(pid, signal.SIGINT) for pid in self._interrupted or ()):
            return  # Wait for the interrupted processes, except multiprocessing's tracker, which exits last.
        elif self.code is not None:
            self._terminate(descendants())
        elif self._interrupted is not None:
            # Kill the paused API server. It has no device or request, and would wait for ever on the engine.
            send([self._pid], signal.SIGKILL)
        elif self.guards.drained or now >= self._hang_up_at + _ABORT_SECONDS:
            # SIGTERM waits until now: an engine still busy at vLLM's timeout is killed with its devices open.
            self._terminate([self._pid])
        elif now >= self._hang_up_at:
            self.guards.order(pulse.HANG_UP)

    def _count_stall(self) -> None:
        now = time.monotonic()
        # Count at most 1 s a call. A longer gap means the launcher was paused too, as by `docker pause`.
        self.stalled, self._stepped = self.guards.stalled(min(now - self._stepped, 1)), now
        # One step can compile kernels for minutes, so each compiler subprocess that exits counts as progress.
        if self.stalled >= 1 and (work := children_cpu_time(descendants())) != self._cpu_time:
            self._cpu_time = work
            self.guards.note_progress()

    def _diagnose(self) -> Failure:
        from ttbundle.runtime.engine.diagnosis import diagnose

        cause = diagnose(plain(b"".join(self._recent.copy())).splitlines(), self.code, self._known)
        return Failure(cause.message, cause.hint, shell_code(self.code or 1))

    def _pump(self, reader: int) -> None:
        for text in self._output.relay(reader):
            self._recent.extend(text.splitlines(keepends=True))
        os.close(reader)
        self._output_ended.set()

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, ending = os.wait()
                if pid == self._pid:
                    self.code = os.waitstatus_to_exitcode(ending)
        self._all_exited.set()

    def _probe(self) -> None:
        from ttbundle.runtime.engine.readiness import UNGUARDED, engine_is_dead, wait_for_first_answer

        try:
            self.task = wait_for_first_answer(self._exposure, self.task, lambda: not self.ending)
            if not self.guards.present:
                time.sleep(1)
            if not self.guards.present:
                raise UNGUARDED
        except Failure as error:
            # If the server is dying, how it died says more than a failed request does.
            time.sleep(1)
            failure = error
            self._trouble = self._diagnose if engine_is_dead(self._exposure) else lambda: failure
            return
        if self.code is None:
            self._recent.clear()  # Output from before the first answer cannot explain a later crash.
            self.answered = True
        while not self.ending and not engine_is_dead(self._exposure):
            time.sleep(1)
        time.sleep(0.2)
        self._trouble = self._diagnose
