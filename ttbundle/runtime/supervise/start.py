"""A start, step by step: the port, the checks, the install, the weights, the chips, and then vLLM."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure, as_failure, exit_code_of
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.base.locks import keep_in_use
from ttbundle.runtime.base.processes import Family, identity
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine.exposure import Exposure, claim_port
from ttbundle.runtime.launch.layout import lay_out, make_private, seed_caches
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import exposure_for, launch_of, plan_launch, scratch_dir, served_name
from ttbundle.runtime.supervise import status, watchdog
from ttbundle.runtime.supervise.logs import Log
from ttbundle.runtime.supervise.status import Record, Status
from ttbundle.runtime.supervise.supervisor import Supervisor
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Claim, Launch
from ttbundle.runtime.weights.prepare import ensure


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def start(bundle: Bundle, environ: Mapping[str, str], options: Options) -> int:
    started = time.time()
    launch = launch_of(bundle, environ, options)
    exposure = exposure_for(launch, options)
    if missing := options.cpus - os.sched_getaffinity(0):
        raise BadUsage(f"--cpus names core {min(missing)}, which this process may not use", "See `nproc`.")
    _check(launch)
    # Whatever is wrong with the arguments is said now, and not after a download.
    plan_launch(launch, options, exposure, target_for(bundle.plan.kind).plan(launch))
    if options.nice is not None:
        _renice(options.nice)
    make_private(launch.private_dir)
    listener = claim_port(exposure.host, exposure.port)
    exposure = exposure._replace(port=listener.getsockname()[1])
    first = Status(
        state=status.STARTING,
        model=served_name(launch),
        profile=launch.profile.name,
        host=exposure.host,
        port=exposure.port,
        url=exposure.url,
        needs_key=bool(exposure.key),
        started_at=started,
        changed_at=started,
    )
    record = _open_record(bundle, first)
    server = _Server(launch, options, exposure, listener, record, Log(Path(record.status.log)), Family())
    watchdog.hold_signals()
    return server.detach() if options.action == "detach" else server.run()


def _check(launch: Launch) -> None:
    findings = target_for(launch.bundle.plan.kind).check(launch)
    if failures := [finding.failure for finding in findings if finding.failure]:
        first, *rest = failures
        raise type(first)(
            first.message, "\n".join([first.hint, *(f"error: {each}" for each in rest)]).strip()
        )


def _renice(niceness: int) -> None:
    try:
        os.setpriority(os.PRIO_PROCESS, 0, niceness)
    except PermissionError:
        raise BadUsage(f"only root may lower the niceness to {niceness}", "Give a higher --nice.") from None


def _open_record(bundle: Bundle, first: Status) -> Record:
    try:
        record = Record(bundle.state, first)
        record.update(status.STARTING)
        status.forget_old(bundle.state)
    except OSError as error:
        raise Failure(
            f"cannot write to {bundle.state}: {error.strerror}",
            "Set TTBUNDLE_STATE_DIR to a folder for what serving writes.",
        ) from None
    return record


class _Server(NamedTuple):
    launch: Launch
    options: Options
    exposure: Exposure
    listener: socket.socket
    record: Record
    log: Log
    family: Family

    @property
    def _detached(self) -> bool:
        return self.options.action == "detach"

    def detach(self) -> int:
        from ttbundle.runtime.supervise.commands import follow_start

        recorded, notify = os.pipe()
        if os.fork() == 0:
            try:
                os.setsid()
                # ssh and CI runners wait for all that holds their pipes.
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(self.log.descriptor, 1)
                os.dup2(self.log.descriptor, 2)
                exit_code_of(lambda: self.run(notify))
            finally:
                os._exit(0)
        os.close(notify)
        self.listener.close()
        self.record.let_go()
        watchdog.release_signals()
        os.read(recorded, 1)
        return follow_start(
            self.launch.bundle, self.exposure.port, wait=not self.options.no_wait, as_json=self.options.json
        )

    def run(self, notify: int | None = None) -> int:
        self.record.update(status.STARTING, pid=os.getpid(), process=identity(os.getpid()))
        if notify is not None:
            os.close(notify)
        code = watchdog.keep(self._work, self.family)
        self._remove_scratch()
        if code >= 0:
            return code
        failure = Failure(f"the supervisor was ended by signal {-code}", "Start it again.")
        failure.exit_code = 128 - code
        self.record.reload()
        self.record.fail(failure)
        raise failure

    def _remove_scratch(self) -> None:
        remove_tree(scratch_dir(self.launch, self.exposure.port))

    def _work(self) -> int:
        def interrupt(number: int) -> None:
            watchdog.hold_signals()
            raise _Stopped(number)

        try:
            watchdog.on_stop(interrupt)
            watchdog.release_signals()
            code = self._serve()
        except _Stopped as stopped:
            code = 128 + stopped.number
        except (Failure, OSError) as error:
            watchdog.hold_signals()
            failure = as_failure(error)
            self.record.fail(failure)
            if not self._detached:
                self.log.write(f"error: {failure}\n".encode(errors="replace"))
            raise
        finally:
            self.family.end(watchdog.BRIEF_GRACE)
            self._remove_scratch()
        self.record.ending(status.STOPPED, exit_code=code)
        return code

    def _serve(self) -> int:
        launch = self._prepare()
        target = target_for(launch.bundle.plan.kind)
        with target.claim(launch, self._waiting) as claim:
            plan = plan_launch(launch, self.options, self.exposure, claim.plan)
            self._remove_scratch()
            lay_out(plan)
            self._pin(claim)
            for note in plan.notes:
                self._say(note)
            self.record.update(status.LOADING, chips=tuple(claim.chips), notes=plan.notes)
            supervisor = Supervisor(
                self.exposure,
                claim,
                target.known_failures,
                self.record,
                self.log,
                self.family,
                detached=self._detached,
            )
            return supervisor.run(plan, self.listener)

    def _prepare(self) -> Launch:
        launch, bundle, environ = self.launch, self.launch.bundle, self.launch.environ
        if not bundle.installed:
            from ttbundle.runtime.bundle import ensure_installed

            self.record.update(status.INSTALLING)
            bundle = ensure_installed(bundle, environ)
            _check(launch._replace(bundle=bundle))
        keep_in_use(bundle.venv)
        keep_in_use(launch.private_dir)
        self.record.update(status.FETCHING)
        located = ensure(bundle, launch.profile, environ)
        seed_caches(bundle)
        return launch_of(bundle, environ, self.options, located)

    def _waiting(self, reason: str) -> None:
        if reason != self.record.status.detail:
            self.record.update(status.WAITING, detail=reason)
            self._say(reason)

    def _pin(self, claim: Claim) -> None:
        if cores := self.options.cpus or os.sched_getaffinity(0).intersection(claim.cpus):
            os.sched_setaffinity(0, cores)

    def _say(self, line: str) -> None:
        say(line)
        if not self._detached:
            self.log.write(f"{line}\n".encode(errors="replace"))
