"""The quick part of a start or a takeover: the checks, the port, the record and the snapshot."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.errors import (
    Failure,
    as_failure,
    chown_hint,
    exit_code_of,
    shell_code,
)
from ttbundle.runtime.base.files import make_private
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.base.processes import ProcessTree, identity
from ttbundle.runtime.bundle import (
    Bundle,
    leave_outdated_python,
    open_bundle,
    state_of,
)
from ttbundle.runtime.engine.exposure import Exposure, claim_port
from ttbundle.runtime.launch.host import require_host, take_priority
from ttbundle.runtime.launch.options import Options, parse_options
from ttbundle.runtime.launch.plan import (
    exposure_for,
    launch_of,
    plan_launch,
    served_name,
)
from ttbundle.runtime.supervise import status, watchdog
from ttbundle.runtime.supervise.display import follow_start
from ttbundle.runtime.supervise.handover import Handover
from ttbundle.runtime.supervise.inner import Server
from ttbundle.runtime.supervise.logs import Log
from ttbundle.runtime.supervise.origin import refuse_edited_spec
from ttbundle.runtime.supervise.snapshot import reopen, take_snapshot, unchanging
from ttbundle.runtime.supervise.status import Record, Status
from ttbundle.runtime.supervise.supervisor import stop_seconds
from ttbundle.runtime.supervise.versions import Versions
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Launch

_RELEASE_SECONDS = 15
"""How long a driver may take to free the devices of a version that has ended."""


def start(bundle: Bundle, environ: Mapping[str, str], options: Options) -> int:
    """Serve a bundle until it is stopped, or detach such a server, and return the exit code."""
    with unchanging(bundle):
        server = _open_server(bundle, environ, options)
    return _detach(server) if options.action == "detach" else _run(server)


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
    return Server(launch, options, exposure, listener, record, log, ProcessTree(), handover).work()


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


def _open_server(bundle: Bundle, environ: Mapping[str, str], options: Options) -> Server:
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
    return Server(launch, options, exposure, listener, record, Log(Path(record.status.log)), ProcessTree())


def _detach(server: Server) -> int:
    recorded, notify = os.pipe()
    if os.fork() == 0:
        try:
            os.setsid()
            # ssh and CI runners wait for all that has their pipes open.
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(server.log.descriptor, 1)
            os.dup2(server.log.descriptor, 2)
            exit_code_of(lambda: _run(server, notify))
        finally:
            os._exit(0)
    os.close(notify)
    server.listener.close()
    server.record.release()
    watchdog.unblock_signals()
    os.read(recorded, 1)
    return follow_start(
        server.launch.bundle,
        server.exposure.port,
        wait=not server.options.no_wait,
        as_json=server.options.json,
    )


def _run(server: Server, notify: int | None = None) -> int:
    server.record.update(status.STARTING, pid=os.getpid(), process=identity(os.getpid()))
    if notify is not None:
        os.close(notify)
    root, descriptors = str(server.launch.bundle.root), (server.listener.fileno(), server.log.descriptor)
    handover = Handover(root, server.options.words, 0, *descriptors, others=())
    code = Versions(handover, server.record, server.remove_scratch).run(server.work, server.tree)
    with suppress(OSError, Failure):
        server.record.reload()
    if code >= 0:
        if server.record.status.running:  # It was stopped between two versions.
            server.record.try_update(status.STOPPED, exit_code=code)
        return code
    failure = Failure(f"the supervisor was ended by signal {-code}", "Start it again.", shell_code(code))
    server.record.fail(failure)
    raise failure
