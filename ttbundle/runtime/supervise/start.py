"""A start, step by step: the port, the checks, the install, the weights, the chips, and then vLLM."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import (
    Failure,
    NoDevices,
    as_failure,
    chown_hint,
    exit_code_of,
    shell_code,
)
from ttbundle.runtime.base.files import make_private, remove_tree
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.base.locks import keep_in_use
from ttbundle.runtime.base.processes import ProcessTree, identity
from ttbundle.runtime.base.progress import publish_in, publishing
from ttbundle.runtime.base.secrets import MASK
from ttbundle.runtime.bundle import (
    CHECK_FAILED,
    Bundle,
    compiling_meanwhile,
    ensure_installed,
    leave_outdated_python,
    open_bundle,
    state_of,
)
from ttbundle.runtime.engine import ADAPTER_SOURCE
from ttbundle.runtime.engine.exposure import Exposure, claim_port
from ttbundle.runtime.launch.host import pin, require_host, take_priority
from ttbundle.runtime.launch.layout import lay_out, seed_caches
from ttbundle.runtime.launch.options import Options, parse_options
from ttbundle.runtime.launch.plan import (
    LaunchPlan,
    exposure_for,
    launch_of,
    plan_launch,
    scratch_dir,
    served_name,
)
from ttbundle.runtime.packages.store import open_store
from ttbundle.runtime.supervise import status, watchdog
from ttbundle.runtime.supervise.display import follow_start
from ttbundle.runtime.supervise.engine import Engine
from ttbundle.runtime.supervise.handover import Handover
from ttbundle.runtime.supervise.logs import Log, Output
from ttbundle.runtime.supervise.origin import origin_of, refuse_edited_spec
from ttbundle.runtime.supervise.snapshot import reopen, take_lock_again, take_snapshot, unchanging
from ttbundle.runtime.supervise.status import Record, Status
from ttbundle.runtime.supervise.supervisor import Supervisor, stop_seconds
from ttbundle.runtime.supervise.versions import Versions
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Claim, Launch
from ttbundle.runtime.weights.prepare import ensure

_RELEASE_SECONDS = 15
"""How long a driver may take to free the devices of a version that has ended."""


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def start(bundle: Bundle, environ: Mapping[str, str], options: Options) -> int:
    """Serve a bundle until it is stopped, or detach such a server, and return the exit code."""
    with unchanging(bundle):
        server = _open_server(bundle, environ, options)
    return server.detach() if options.action == "detach" else server.run()


def main(root: Path, argv: Sequence[str]) -> int:
    """Be the inner launcher that takes over in a running server. `argv` has the Handover."""
    handover, environ = Handover.from_word(argv[0]), dict(os.environ)
    root, listener = Path(handover.root), socket.socket(fileno=handover.listener)
    point_hints_at(bundle=root)
    state = state_of(root, environ)
    record = status.Incoming(status.folder_of(state, listener.getsockname()[1]))
    try:
        options = parse_options(handover.words, environ)
        options = options._replace(wait=max(options.wait, _RELEASE_SECONDS))
        if handover.snapshot:
            bundle = reopen(root, state, Path(handover.snapshot), Path(handover.venv))
            launch, exposure = _resolve(bundle, environ, options)
        else:
            leave_outdated_python(bundle := open_bundle(root, environ), environ)
            with unchanging(bundle):
                refuse_edited_spec(root)
                launch, exposure = _resolve(bundle, environ, options)
                launch = launch._replace(bundle=take_snapshot(bundle))
        if exposure.host != record.status.host or exposure.port not in (0, record.status.port):
            raise Failure(
                f"this version would listen on {exposure.host}, port {exposure.port}",
                "A restart keeps the address. Stop the server, and start it again.",
            )
        record.update(status.STARTING, snapshot=str(launch.bundle.code), **_described(launch))
    except (Failure, OSError) as error:
        record.fail(as_failure(error))
        raise
    for descriptor in (handover.listener, handover.log):
        os.set_inheritable(descriptor, False)
    launch = launch._replace(bundle=replace(launch.bundle, generation=handover.generation))
    exposure, log = exposure._replace(port=record.status.port), Log(Path(record.status.log), handover.log)
    return _Server(launch, options, exposure, listener, record, log, ProcessTree(), handover).work()


def _resolve(bundle: Bundle, environ: Mapping[str, str], options: Options) -> tuple[Launch, Exposure]:
    """Check the arguments and the host. Whatever is wrong with them is said now, and not after a download."""
    launch = launch_of(bundle, environ, options)
    exposure = exposure_for(launch, options)
    require_host(launch)
    plan_launch(launch, options, exposure, target_for(bundle.plan.kind).plan(launch))
    return launch, exposure


def _described(launch: Launch) -> dict[str, Any]:
    seconds = stop_seconds(launch.vllm_args)
    return {"model": served_name(launch), "profile": launch.profile.name, "stop_seconds": seconds}


def _open_server(bundle: Bundle, environ: Mapping[str, str], options: Options) -> _Server:
    """Do all that is quick: check the arguments and the host, and take the port, a record and a snapshot."""
    started = time.time()
    refuse_edited_spec(bundle.root)
    launch, exposure = _resolve(bundle, environ, options)
    take_priority(options)
    make_private(launch.private_dir)
    listener = claim_port(exposure.host, exposure.port)
    exposure = exposure._replace(port=listener.getsockname()[1])
    first = Status(
        state=status.STARTING,
        host=exposure.host,
        port=exposure.port,
        url=exposure.url,
        needs_key=bool(exposure.key),
        started_at=started,
        changed_at=started,
        bundle=str(bundle.root),
        **_described(launch),
    )
    watchdog.block_signals()  # From the record on, a stop must leave a true one.
    try:
        record = Record(bundle.state, first)
        launch = launch._replace(bundle=take_snapshot(bundle))
        record.update(status.STARTING, snapshot=str(launch.bundle.code))
        status.forget_old(bundle.state)
    except OSError as error:
        raise Failure(
            f"cannot write to {bundle.state}: {error.strerror}",
            chown_hint(error.filename or bundle.state)
            or "Set TTBUNDLE_STATE_DIR to a folder for what serving writes.",
        ) from None
    return _Server(launch, options, exposure, listener, record, Log(Path(record.status.log)), ProcessTree())


def _passed_over(launch: Launch) -> Iterator[str]:
    """Yield a note on each thing that the user may expect this start to use, and that it does not."""
    if (venv := launch.environ.get("VENV")) and Path(venv).resolve() != launch.bundle.venv:
        yield f"Ignoring VENV={venv}, which was not installed from this bundle's lock."
    if (origin := origin_of(open_store(launch.environ), launch.bundle.root)) and origin.changed:
        yield f"Serving the last build, though {origin.warning.message}. {origin.warning.hint}"


class _Server(NamedTuple):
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

    def detach(self) -> int:
        recorded, notify = os.pipe()
        if os.fork() == 0:
            try:
                os.setsid()
                # ssh and CI runners wait for all that has their pipes open.
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(self.log.descriptor, 1)
                os.dup2(self.log.descriptor, 2)
                exit_code_of(lambda: self.run(notify))
            finally:
                os._exit(0)
        os.close(notify)
        self.listener.close()
        self.record.release()
        watchdog.unblock_signals()
        os.read(recorded, 1)
        return follow_start(
            self.launch.bundle, self.exposure.port, wait=not self.options.no_wait, as_json=self.options.json
        )

    def run(self, notify: int | None = None) -> int:
        self.record.update(status.STARTING, pid=os.getpid(), process=identity(os.getpid()))
        if notify is not None:
            os.close(notify)
        root, descriptors = str(self.launch.bundle.root), (self.listener.fileno(), self.log.descriptor)
        handover = Handover(root, self.options.words, 0, *descriptors, others=())
        code = Versions(handover, self.record, self._remove_scratch).run(self.work, self.tree)
        with suppress(OSError, Failure):
            self.record.reload()
        if code >= 0:
            if self.record.status.running:  # It was stopped between two versions.
                self.record.try_update(status.STOPPED, exit_code=code)
            return code
        failure = Failure(f"the supervisor was ended by signal {-code}", "Start it again.", shell_code(code))
        self.record.fail(failure)
        raise failure

    def _remove_scratch(self, generation: int | None = None) -> None:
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
            bundle = self._install()
            with compiling_meanwhile(bundle, self.launch.environ):
                code = self._serve(self._fetch(bundle))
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
            self._remove_scratch()
        self.record.try_update(status.STOPPED, exit_code=code)
        return code

    def _serve(self, launch: Launch) -> int:
        with ExitStack() as stack:
            output = stack.enter_context(closing(self._output(launch.bundle)))
            # An incoming version proves itself on a private port, where it can fail no client's request.
            listener, exposure = self.listener, self.exposure
            if self.handover:
                listener = claim_port("127.0.0.1", 0)
                exposure = exposure._replace(host="127.0.0.1", port=listener.getsockname()[1])
            known = target_for(launch.bundle.plan.kind).known_failures

            def new_engine(plan: LaunchPlan, gated: bool = False) -> Engine:
                self._remove_scratch()
                lay_out(plan)
                return Engine(plan, listener, exposure, known, output, self.tree, gated=gated)

            claim, imported = self._claim(launch, stack, partial(new_engine, gated=True))
            plan = plan_launch(launch, self.options, self.exposure, claim.plan)
            self._pin(claim, started=bool(imported))
            notes = (*_passed_over(launch), *plan.notes)
            for note in notes:
                self._say(note)
            weights = [str(each) for each in (launch.weights.model_dir, launch.weights.drafter_dir) if each]
            self.record.update(
                status.LOADING,
                chips=tuple(claim.chips),
                notes=notes,
                venv=str(launch.bundle.venv),
                weights=weights,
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

    def _claim(
        self, launch: Launch, stack: ExitStack, gated_engine: Callable[[LaunchPlan], Engine]
    ) -> tuple[Claim, list[tuple[LaunchPlan, Engine]]]:
        """Lock the devices. If another version must end first, an engine does its imports before that."""
        target = target_for(launch.bundle.plan.kind)
        if not self.handover:
            return stack.enter_context(target.claim(launch, self._waiting)), []
        if self.handover.has_memory():
            with suppress(NoDevices):
                return stack.enter_context(target.claim(launch._replace(wait=0), self._waiting)), []
        expected = plan_launch(launch, self.options, self.exposure, target.plan(launch))
        self.record.update(status.LOADING)
        engine = gated_engine(expected)
        engine.wait_for_imports()
        self._waiting("The old version must end first, as there is no room for both. New requests wait.")
        self.handover.make_room()
        return stack.enter_context(target.claim(launch, self._waiting)), [(expected, engine)]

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
            installed = ensure_installed(bundle, environ, "--bytecode=later")
            if installed.lock.request == bundle.lock.request:  # The install may have pinned the lock.
                bundle = replace(bundle, lock=installed.lock, venv=installed.venv)
                take_lock_again(bundle)
            require_host(launch._replace(bundle=bundle))
        elif (bundle.venv / CHECK_FAILED).exists() and not (self.handover and self.handover.snapshot):
            from ttbundle.runtime.launch.import_check import check_imports

            self.record.update(status.INSTALLING)
            check_imports(replace(bundle, snapshot=None), environ, open_store(environ).import_checks)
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
