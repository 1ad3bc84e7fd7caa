"""An inner launcher's work, step by step: the install, the weights, the devices, and then vLLM."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import (
    Failure,
    NoDevices,
    as_failure,
)
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.base.locks import keep_in_use
from ttbundle.runtime.base.processes import ProcessTree
from ttbundle.runtime.base.progress import publish_in, publishing
from ttbundle.runtime.base.secrets import MASK
from ttbundle.runtime.bundle import (
    UNCHECKED,
    Bundle,
    compiling_meanwhile,
    ensure_installed,
)
from ttbundle.runtime.engine import ADAPTER_SOURCE
from ttbundle.runtime.engine.exposure import Exposure, claim_port
from ttbundle.runtime.launch.host import pin, require_host
from ttbundle.runtime.launch.layout import lay_out, seed_caches
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import (
    LaunchPlan,
    launch_of,
    plan_launch,
    scratch_dir,
)
from ttbundle.runtime.packages.store import open_store
from ttbundle.runtime.supervise import status, watchdog
from ttbundle.runtime.supervise.engine import Engine
from ttbundle.runtime.supervise.handover import Handover
from ttbundle.runtime.supervise.logs import Log, Output
from ttbundle.runtime.supervise.origin import origin_of
from ttbundle.runtime.supervise.snapshot import take_lock_again
from ttbundle.runtime.supervise.status import Record
from ttbundle.runtime.supervise.supervisor import Supervisor
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.devices import host_root
from ttbundle.runtime.targets.interface import Claim, Launch
from ttbundle.runtime.weights import Located
from ttbundle.runtime.weights.prepare import ensure


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def _passed_over(launch: Launch) -> Iterator[str]:
    """Yield a note on each thing that the user may expect this start to use, and that it does not."""
    if (venv := launch.environ.get("VENV")) and Path(venv).resolve() != launch.bundle.venv:
        yield f"Ignoring VENV={venv}, which was not installed from this bundle's lock."
    if (origin := origin_of(open_store(launch.environ), launch.bundle.root)) and origin.changed:
        yield f"Serving the last build, though {origin.warning.message}. {origin.warning.hint}"


def _folders(weights: Located) -> list[Path]:
    return [each for each in (weights.model_dir, weights.drafter_dir, *weights.lora_dirs.values()) if each]


class Server(NamedTuple):
    """A server that has its port. It keeps the listening socket, from one engine to the next."""

    launch: Launch
    options: Options
    exposure: Exposure
    listener: socket.socket
    record: Record
    log: Log
    tree: ProcessTree
    handover: Handover | None = None
    """Set in an inner launcher that takes over from another."""

    @property
    def _detached(self) -> bool:
        return self.options.action == "detach"

    def remove_scratch(self, generation: int | None = None) -> None:
        """Remove the folder for the sockets of this version, or of another `generation`."""
        bundle = (
            self.launch.bundle if generation is None else replace(self.launch.bundle, generation=generation)
        )
        remove_tree(scratch_dir(self.launch._replace(bundle=bundle), self.exposure.port))

    def work(self) -> int:
        """Do the inner launcher's part, from the install to the end of the last engine."""

        def interrupt(number: int) -> None:
            watchdog.block_signals()
            raise _Stopped(number)

        try:
            watchdog.on_stop(interrupt)
            watchdog.unblock_signals()
            publish_in(self.record.folder)
            code = self._serve(self._install())
        except _Stopped as stopped:
            code = 128 + stopped.number
        except (Failure, OSError) as error:
            watchdog.block_signals()
            failure = as_failure(error)
            self.record.fail(failure)
            if not self._detached:
                self.log.write(f"error: {failure}\n".encode(errors="replace"))
            raise
        finally:
            self.tree.end(watchdog.BRIEF_GRACE)
            self.remove_scratch()
        self.record.try_update(status.STOPPED, exit_code=code)
        return code

    def _serve(self, bundle: Bundle) -> int:
        with ExitStack() as stack:
            output = stack.enter_context(closing(self._output(bundle)))
            # An incoming version first answers on a private port, where it can fail no client's request.
            listener, exposure = self.listener, self.exposure
            if self.handover:
                listener = claim_port("127.0.0.1", 0)
                exposure = exposure._replace(host="127.0.0.1", port=listener.getsockname()[1])
            known = target_for(bundle.plan.kind).known_failures

            def new_engine(plan: LaunchPlan, gated: bool = False) -> Engine:
                self.remove_scratch()
                lay_out(plan)
                return Engine(plan, listener, exposure, known, output, self.tree, gated=gated)

            imported: list[tuple[LaunchPlan, Engine]] = []

            def import_ahead() -> Engine:
                if not imported:
                    plan = target_for(bundle.plan.kind).plan(launch)
                    expected = plan_launch(launch, self.options, self.exposure, plan)
                    self.record.update(status.LOADING)
                    imported.append((expected, new_engine(expected, gated=True)))
                return imported[0][1]

            if (bundle.venv / UNCHECKED).exists() and not (self.handover and self.handover.snapshot):
                from ttbundle.runtime.launch.import_check import checking_meanwhile

                # No device is touched until the check has passed.
                with checking_meanwhile(replace(bundle, snapshot=None), publishing(self.launch.environ)):
                    launch = self._fetch(bundle)
                    import_ahead()
            else:
                launch = self._fetch(bundle)
            # This comes after the check, which writes the bytecode of what it imports.
            stack.enter_context(compiling_meanwhile(bundle, launch.environ))
            claim = self._claim(launch, stack, import_ahead)
            plan = plan_launch(launch, self.options, self.exposure, claim.plan)
            self._pin(claim, started=bool(imported))
            notes = (*_passed_over(launch), *plan.notes)
            for note in notes:
                self._say(note)
            self.record.update(
                status.LOADING,
                chips=tuple(claim.chips),
                notes=notes,
                venv=str(launch.bundle.venv),
                weights=[str(folder) for folder in _folders(launch.weights)],
            )

            def start_engine() -> Engine:
                claim.recover()
                now = self.record.status
                output.begin_boot(claim.evidence, time.time() if now.restarts else now.started_at)
                if imported:
                    expected, engine = imported.pop()
                    if expected == plan:
                        lay_out(plan)
                        engine.proceed()
                        return engine
                    engine.close()  # It got other devices than it expected.
                return new_engine(plan)

            supervisor = Supervisor(self.options, self.record, output, claim.step_seconds)
            supervisor.listener = self.listener if self.handover else None
            return supervisor.run(start_engine, claim.confirm)

    def _claim(self, launch: Launch, stack: ExitStack, import_ahead: Callable[[], Engine]) -> Claim:
        """Lock the devices. If another version must end first, an engine does its imports before that."""
        target = target_for(launch.bundle.plan.kind)
        if not self.handover:
            return stack.enter_context(target.claim(launch, self._waiting))
        if self.handover.has_memory(_folders(launch.weights), host_root(launch.environ)):
            with suppress(NoDevices):
                return stack.enter_context(target.claim(launch._replace(wait=0), self._waiting))
        import_ahead().wait_for_imports()
        self._waiting("The old version must end first, as there is no room for both. New requests wait.")
        self.handover.make_room()
        return stack.enter_context(target.claim(launch, self._waiting))

    def _output(self, bundle: Bundle) -> Output:
        # A traceback then leads to files that can be edited, and not to their copies.
        replacements = {self.exposure.key: MASK}
        if source := self.launch.environ.get(ADAPTER_SOURCE):
            replacements[f"{bundle.code}/vllm_models/{bundle.plan.name}/"] = f"{source}/"
        return Output(
            self.log, replacements | {f"{bundle.code}/": f"{bundle.root}/"}, detached=self._detached
        )

    def _install(self) -> Bundle:
        launch, bundle, environ = self.launch, self.launch.bundle, publishing(self.launch.environ)
        if not bundle.installed:
            self.record.update(status.INSTALLING)
            installed = ensure_installed(bundle, environ, "--bytecode=later", "--no-check")
            if installed.lock.request == bundle.lock.request:  # The install may have pinned the lock.
                bundle = replace(bundle, lock=installed.lock, venv=installed.venv)
                take_lock_again(bundle)
            require_host(launch._replace(bundle=bundle))
        keep_in_use(bundle.venv)
        if not bundle.installed:
            raise Failure(f"{bundle.root} got other packages during this start", "Start it again.")
        keep_in_use(launch.private_dir)
        return bundle

    def _fetch(self, bundle: Bundle) -> Launch:
        launch, environ = self.launch, self.launch.environ
        self.record.update(status.FETCHING)
        located = ensure(bundle, launch.profile, publishing(environ))
        seed_caches(bundle)
        return launch_of(bundle, environ, self.options, located)

    def _waiting(self, reason: str) -> None:
        if reason != self.record.status.detail:
            self.record.update(status.WAITING, detail=reason)
            self._say(reason)

    def _pin(self, claim: Claim, *, started: bool) -> None:
        """Keep this process to the server's cores, and with it any engine that has `started` already."""
        if cores := pin(self.options, claim):
            for pid in self.tree.look() if started else ():
                with suppress(OSError):
                    for thread in Path(f"/proc/{pid}/task").iterdir():
                        os.sched_setaffinity(int(thread.name), cores)

    def _say(self, line: str) -> None:
        say(line)
        if not self._detached:
            self.log.write(f"{line}\n".encode(errors="replace"))
