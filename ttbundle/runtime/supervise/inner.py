"""An inner launcher's work, step by step: the install, the weights, the devices, and then vLLM."""

import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

from ttbundle.runtime.base.errors import Failure, NoDevices, as_failure
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.base.host import available_memory, host_root, memory_in
from ttbundle.runtime.base.locks import keep_in_use
from ttbundle.runtime.base.processes import ProcessTree, descendants, send
from ttbundle.runtime.base.progress import publish_in, publishing
from ttbundle.runtime.base.secrets import MASK
from ttbundle.runtime.base.tree import bytes_in
from ttbundle.runtime.bundle import ADAPTERS, UNCHECKED, compiling_meanwhile, ensure_installed
from ttbundle.runtime.engine import ADAPTER_SOURCE
from ttbundle.runtime.engine.command import stop_seconds
from ttbundle.runtime.engine.exposure import Exposure, claim_port
from ttbundle.runtime.launch.host import lay_out, pin, require_host, seed_caches
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import launch_of, plan_launch, scratch_dir, served_name
from ttbundle.runtime.packages.store import open_store
from ttbundle.runtime.supervise import protocol, snapshot, status
from ttbundle.runtime.supervise.engine import VllmRun
from ttbundle.runtime.supervise.logs import Log, Output
from ttbundle.runtime.supervise.origin import origin_of, refuse_edited_spec
from ttbundle.runtime.supervise.protocol import Handover
from ttbundle.runtime.supervise.supervisor import Supervisor
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.devices import LOCKED_HERE
from ttbundle.runtime.targets.interface import Claim, Launch, TargetPlan
from ttbundle.runtime.weights.prepare import ensure

_MEMORY_MARGIN = 1.25


class _Stopped(BaseException):
    """Raised by the signal handler when a stop arrives during preparation, before the Supervisor runs."""


class InnerLauncher:
    """Prepares and serves one version of a bundle, on a port that is claimed already."""

    def __init__(
        self,
        launch: Launch,
        options: Options,
        exposure: Exposure,
        listener: socket.socket,
        record: status.Record,
        log: Log,
        handover: Handover | None = None,
    ) -> None:
        self.launch, self.options, self.exposure = launch, options, exposure
        self.listener, self.record, self.log, self.tree = listener, record, log, ProcessTree()
        self._target = target_for(launch.bundle.plan.kind)
        self._is_earlier, self._takes_over = bool(handover and handover.earlier), record.is_incoming
        # An incoming version first serves on a private port, so that a failed start affects no client.
        self._first_listener = claim_port("127.0.0.1", 0) if self._takes_over else listener
        self._signals: SimpleQueue[int] = SimpleQueue()
        self._preparing = True
        self._engine: VllmRun | None = None
        """An engine that was started ahead of the devices, and waits."""

    def remove_scratch(self, generation: int) -> None:
        """Remove the folder for the sockets of the inner launcher with this number."""
        bundle = replace(self.launch.bundle, generation=generation)
        remove_tree(scratch_dir(self.launch._replace(bundle=bundle), self.exposure.port))

    def work(self) -> int:
        """Do the inner launcher's part, from the install to the end of the last engine."""
        self._output = self._open_output()
        try:
            with closing(self._output), ExitStack() as stack:
                try:
                    protocol.on_stop(self._on_signal)
                    protocol.unblock_signals()
                    if self.record.paused and not self._stand_by():
                        return 0
                    claim = self._prepare(stack)
                finally:
                    self._preparing = False
                supervisor = Supervisor(self.options, self.record, self._output, claim, self._signals)
                code = supervisor.run(
                    lambda: self._start_engine(claim), self.listener if self._takes_over else None
                )
        except _Stopped:
            code = 128 + self._signals.get()
        except (Failure, OSError) as error:
            self.record.fail(as_failure(error))
            if self.options.action != "detach":  # Otherwise standard error is the log itself.
                self.log.write(f"error: {as_failure(error)}\n".encode(errors="replace"))
            raise
        finally:
            self.tree.end(protocol.BRIEF_GRACE)
            self.remove_scratch(self.launch.bundle.generation)
        self.record.try_update(status.STOPPED, exit_code=code)
        return code

    def _on_signal(self, number: int) -> None:
        # Python drops an exception that is raised inside a finalizer, so the signal is queued as well.
        self._signals.put(number)
        if self._preparing:
            self._preparing = False
            raise _Stopped

    def _stand_by(self) -> bool:
        """Start vLLM as a standby and wait for a restart. Return False if more than the adapter changed."""
        self._start_ahead(self._target.plan(self.launch), standby=True)
        signal.sigwaitinfo([protocol.PROCEED])
        self.record.update(status.STARTING, started_at=time.time())
        with snapshot.locked_against_rebuilds(self.launch.bundle.root):
            refuse_edited_spec(self.launch.bundle.root)
            self.record.paused = not snapshot.update_adapter(self.launch.bundle)
        return not self.record.paused

    def _prepare(self, stack: ExitStack) -> Claim:
        publish_in(self.record.folder)
        self._record(status.STARTING)
        self._install()
        bundle, environ = self.launch.bundle, self.launch.environ
        if (bundle.venv / UNCHECKED).exists() and not self._is_earlier:
            from ttbundle.runtime.launch.import_check import checking_meanwhile

            # No device is touched until the check has passed.
            with checking_meanwhile(replace(bundle, snapshot=None), publishing(environ)):
                self._fetch()
                self.record.update(status.LOADING)
                if not self._engine:
                    self._start_ahead(self._target.plan(self.launch))
        else:
            self._fetch()
        # Compile only after the import check, which itself writes the bytecode of what it imports.
        stack.enter_context(compiling_meanwhile(bundle, environ))
        claim = self._claim(stack)
        self._pin(claim)
        notes = (*self._start_notes(), *self._start_ahead(claim.plan).plan.notes)
        for note in notes:
            self._output.say(note)
        self._record(
            status.LOADING,
            chips=tuple(claim.chips),
            device_locks=[*map(str, LOCKED_HERE)],
            notes=notes,
            venv=str(bundle.venv),
            weights=[*map(str, self._weights())],
        )
        return claim

    def _record(self, state: str, **changes: object) -> None:
        launch = self.launch
        self.record.update(
            state,
            model=served_name(launch),
            profile=launch.profile.name,
            stop_seconds=stop_seconds(launch.vllm_args),
            snapshot=str(launch.bundle.code),
            version=snapshot.version_of(launch.bundle),
            **changes,
        )

    def _install(self) -> None:
        bundle = self.launch.bundle
        if not bundle.installed:
            self.record.update(status.INSTALLING)
            installed = ensure_installed(
                bundle, publishing(self.launch.environ), "--bytecode=later", "--no-check"
            )
            if installed.lock.request == bundle.lock.request:  # The install may have pinned bundle.lock.
                bundle = replace(bundle, lock=installed.lock, venv=installed.venv)
                snapshot.update_lock_file(bundle)
            self.launch = self.launch._replace(bundle=bundle)
            require_host(self.launch)
        keep_in_use(bundle.venv)
        if not bundle.installed:
            raise Failure(f"{bundle.root} got other packages during this start", "Start it again.")
        keep_in_use(self.launch.private_dir)

    def _fetch(self) -> None:
        bundle, environ = self.launch.bundle, self.launch.environ
        self._record(status.FETCHING)
        located = ensure(bundle, self.launch.profile, publishing(environ))
        seed_caches(bundle)
        self.launch = launch_of(bundle, environ, self.options, located)

    def _weights(self) -> list[Path]:
        weights = self.launch.weights
        return [
            each for each in (weights.model_dir, weights.drafter_dir, *weights.lora_dirs.values()) if each
        ]

    def _has_memory(self) -> bool:
        """Guess if this version fits in memory beside the others, from their RSS and its weights."""
        others = set(descendants(os.getppid())).difference(descendants())
        used = sum(memory_in(Path(f"/proc/{pid}/status"), "VmRSS") or 0 for pid in others)
        needed = max(used, bytes_in(*self._weights())) * _MEMORY_MARGIN
        return needed <= available_memory(host_root(self.launch.environ))

    def _claim(self, stack: ExitStack) -> Claim:
        """Claim the devices. If the old version must end first, start vLLM as far as the gate beforehand."""
        launch = self.launch
        if self._takes_over:
            if self._has_memory():
                with suppress(NoDevices):
                    return stack.enter_context(self._target.claim(launch._replace(wait=0), self._waiting))
            self.record.update(status.LOADING)
            self._start_ahead(self._target.plan(launch)).wait_at_gate()
            self._waiting("The old version must end first, as there is no room for both. New requests wait.")
            send([os.getppid()], protocol.NEEDS_ROOM)
            signal.sigwaitinfo([protocol.PROCEED])
        return stack.enter_context(self._target.claim(launch, self._waiting))

    def _start_ahead(self, target_plan: TargetPlan, *, standby: bool = False) -> VllmRun:
        """Return an engine that waits for its devices. One already started is reused if it fits the plan."""
        plan = plan_launch(self.launch, self.options, self.exposure, target_plan)
        lay_out(plan)
        if self._engine and not self._engine.adopt(plan, self._target.late_variables):
            self._engine.close()
            self._engine = None
        if not self._engine:
            self.remove_scratch(self.launch.bundle.generation)
            Path(plan.env["TMPDIR"]).mkdir()
            host, port = self._first_listener.getsockname()[:2]
            exposure = self.exposure._replace(host=host, port=port) if self._takes_over else self.exposure
            known = self._target.known_failures
            self._engine = VllmRun(
                plan, self._first_listener, exposure, known, self._output, self.tree, standby=standby
            )
        return self._engine

    def _start_engine(self, claim: Claim) -> VllmRun:
        claim.recover()
        now = self.record.status
        self._output.begin_boot(claim.evidence, time.time() if now.restarts else now.started_at)
        engine, self._engine = self._engine or self._start_ahead(claim.plan), None
        engine.proceed()
        return engine

    def _start_notes(self) -> Iterator[str]:
        """Yield a note on each thing that the user may expect this start to use, and that it does not."""
        bundle, environ = self.launch.bundle, self.launch.environ
        yield from self.record.status.notes
        if self.record.status.rolled_back_from and not self._takes_over:
            yield "Serving the version that a rollback returned to. A restart switches to the folder's."
        if (venv := environ.get("VENV")) and Path(venv).resolve() != bundle.venv:
            yield f"Ignoring VENV={venv}, which was not installed from this bundle's lock."
        if (origin := origin_of(open_store(environ), bundle.root)) and origin.changed:
            yield f"Serving the last build, though {origin.warning.message}. {origin.warning.hint}"

    def _open_output(self) -> Output:
        # Rewrite the snapshot's paths in the output, so that tracebacks name the files that can be edited.
        bundle, replacements = self.launch.bundle, {self.exposure.key: MASK}
        if source := self.launch.environ.get(ADAPTER_SOURCE):
            replacements[f"{bundle.code}/{ADAPTERS}/{bundle.plan.name}/"] = f"{source}/"
        replacements[f"{bundle.code}/"] = f"{bundle.root}/"
        return Output(self.log, replacements, detached=self.options.action == "detach")

    def _waiting(self, reason: str) -> None:
        if reason != self.record.status.detail:
            self.record.update(status.WAITING, detail=reason)
            self._output.say(reason)

    def _pin(self, claim: Claim) -> None:
        """Pin this process to the server's cores, and also every thread of an engine already started."""
        if (cores := pin(self.options, claim)) and self._engine:
            for pid in self.tree.look():
                with suppress(OSError):
                    for thread in Path(f"/proc/{pid}/task").iterdir():
                        os.sched_setaffinity(int(thread.name), cores)
