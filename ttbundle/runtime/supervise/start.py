"""The quick part of a start or a takeover: the checks, the port, the record and the snapshot."""

import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ttbundle import runtime
from ttbundle.runtime.base.errors import Failure, as_failure, chown_hint, shell_code
from ttbundle.runtime.base.files import make_private
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.base.processes import fork_session, identity
from ttbundle.runtime.bundle import Bundle, leave_outdated_python, open_bundle, state_of
from ttbundle.runtime.engine.command import stop_seconds
from ttbundle.runtime.engine.exposure import Exposure, claim_port
from ttbundle.runtime.launch.host import require_host, take_priority
from ttbundle.runtime.launch.options import Options, parse_options
from ttbundle.runtime.launch.plan import exposure_for, launch_of, preview, served_name
from ttbundle.runtime.supervise import protocol, snapshot, status
from ttbundle.runtime.supervise.display import follow_start
from ttbundle.runtime.supervise.inner import InnerLauncher
from ttbundle.runtime.supervise.logs import Log
from ttbundle.runtime.supervise.origin import refuse_edited_spec
from ttbundle.runtime.supervise.outer import OuterLauncher
from ttbundle.runtime.supervise.protocol import Handover
from ttbundle.runtime.supervise.status import Record, Status
from ttbundle.runtime.targets.interface import Launch

_RELEASE_SECONDS = 15
"""How long a driver may take to free the devices of a version that has ended."""
_STANDBY_DELAY = 2
"""A standby delays its imports this long, so as not to slow the first requests to a new version."""


def start(bundle: Bundle, environ: Mapping[str, str], options: Options) -> int:
    """Serve a bundle until it is stopped, or detach such a server, and return the exit code."""
    started = time.time()
    with _as_built(bundle):
        launch, exposure = _resolve(bundle, environ, options)
        take_priority(options)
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
            bundle=str(bundle.root),
        )
        protocol.block_signals()  # Defer stop signals, so that a stop cannot leave the record stale.
        try:
            first = _after_rollback(bundle, first)
            record = Record.claim(bundle.state, first)
            if not first.snapshot:
                launch = launch._replace(bundle=snapshot.take_snapshot(bundle))
            record.update(status.STARTING)
            status.forget_old(bundle.state)
        except OSError as error:
            raise Failure(
                f"cannot write to {bundle.state}: {error.strerror}",
                chown_hint(error.filename or bundle.state)
                or "Set TTBUNDLE_STATE_DIR to a folder for what serving writes.",
            ) from None
    server = InnerLauncher(launch, options, exposure, listener, record, Log(Path(record.status.log)))
    return _detach(server) if options.action == "detach" else _run(server)


def main(root: Path, argv: Sequence[str]) -> int:
    """Run an inner launcher that the outer one has exec'd, as for a restart. `argv[0]` is the Handover."""
    handover, environ = Handover.from_word(argv[0]), dict(os.environ)
    root, listener = Path(handover.root), socket.socket(fileno=handover.listener)
    point_hints_at(bundle=root)
    state, port = state_of(root, environ), listener.getsockname()[1]
    record = Record.inherit(status.folder_of(state, port), incoming=handover.generation > 0)
    if handover.standby:
        record.paused = True
        if signal.sigtimedwait([protocol.PROCEED, *protocol.STOP_SIGNALS], _STANDBY_DELAY):
            return 0  # vLLM is not imported yet, so a restart loses nothing by starting a new launcher.
    try:
        options = parse_options(handover.words, environ)
        options = options._replace(wait=max(options.wait, _RELEASE_SECONDS))
        if handover.earlier:
            code, venv, rolled_back_from = handover.earlier
            snapshot.keep_snapshot(Path(code))
            launch, exposure = _resolve(
                snapshot.reopen(root, state, Path(code), Path(venv)), environ, options
            )
            record.update(status.STARTING, rolled_back_from=rolled_back_from)
        else:
            bundle = open_bundle(root, environ)
            if handover.standby and not bundle.installed:
                return 0
            leave_outdated_python(bundle, environ)
            with _as_built(bundle):
                launch, exposure = _resolve(bundle, environ, options)
                launch = launch._replace(bundle=snapshot.take_snapshot(bundle))
        if exposure.host != record.status.host or exposure.port not in (0, port):
            raise Failure(
                f"this version would listen on {exposure.host}, port {exposure.port}",
                "A restart keeps the address. Stop the server, and start it again.",
            )
    except (Failure, OSError) as error:
        record.fail(as_failure(error))
        raise
    for descriptor in (handover.listener, handover.log):
        os.set_inheritable(descriptor, False)
    launch = launch._replace(bundle=replace(launch.bundle, generation=handover.generation))
    log = Log(Path(record.status.log), handover.log)
    return InnerLauncher(
        launch, options, exposure._replace(port=port), listener, record, log, handover
    ).work()


@contextmanager
def _as_built(bundle: Bundle) -> Iterator[None]:
    """Lock the bundle against rebuilds. If it was rebuilt since this process started, re-exec the process."""
    with snapshot.locked_against_rebuilds(bundle.root):
        if Path(runtime.__file__).parent.stat().st_ino != runtime.IMPORTED_FROM:
            os.execv(sys.executable, sys.orig_argv)
        refuse_edited_spec(bundle.root)
        yield


def _resolve(bundle: Bundle, environ: Mapping[str, str], options: Options) -> tuple[Launch, Exposure]:
    """Resolve the launch, and check the arguments and the host now, so that errors precede any download."""
    launch = launch_of(bundle, environ, options)
    exposure = exposure_for(launch, options)
    require_host(launch)
    preview(launch, options)
    stop_seconds(launch.vllm_args)
    return launch, exposure


def _after_rollback(bundle: Bundle, first: Status) -> Status:
    """Point `first` at the version that this port was rolled back to, unless the bundle has changed since."""
    last = status.read_status(bundle.state, first.port)
    if not (last and last.rolled_back_from and last.rolled_back_from == snapshot.version_in(bundle.root)):
        return first
    code = Path(last.snapshot)
    with suppress(OSError, Failure):
        is_here = last.bundle == str(bundle.root) and code.parent == last.folder.parent
        if is_here and all(Path(each).exists() for each in last.weights):
            kept = snapshot.keep_snapshot(code)
            old = snapshot.reopen(bundle.root, bundle.state, code, Path(last.venv))
            if old.installed and snapshot.version_in(code) == last.version:
                names = ("snapshot", "venv", "weights", "version", "rolled_back_from")
                return first._replace(**{name: getattr(last, name) for name in names})
            os.close(kept)
    note = "Serving the version that was rolled back, as the files of the one before it are gone or changed."
    return first._replace(notes=[note])


def _detach(server: InnerLauncher) -> int:
    recorded, notify = os.pipe()

    def serve() -> int:
        # Close the caller's streams, since ssh and CI runners wait for every process that has them open.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(server.log.descriptor, 1)
        os.dup2(server.log.descriptor, 2)
        return _run(server, notify)

    fork_session(serve)
    os.close(notify)
    server.listener.close()
    server.record.release()
    protocol.unblock_signals()
    os.read(recorded, 1)
    options = server.options
    return follow_start(
        server.launch.bundle, server.exposure.port, wait=not options.no_wait, as_json=options.json
    )


def _run(server: InnerLauncher, notify: int | None = None) -> int:
    record = server.record
    record.update(status.STARTING, pid=os.getpid(), process=identity(os.getpid()))
    if notify is not None:
        os.close(notify)
    descriptors = server.listener.fileno(), server.log.descriptor
    handover = Handover(str(server.launch.bundle.root), server.options.words, *descriptors)
    first = record.status if record.status.snapshot else server.work
    code = OuterLauncher(handover, record, server.remove_scratch).run(first)
    server.tree.end(protocol.BRIEF_GRACE)
    with suppress(OSError, Failure):
        record.reload()
    if code < 0:
        failure = Failure(
            f"the inner launcher was ended by signal {-code}", "Start it again.", shell_code(code)
        )
        record.fail(failure)
        raise failure
    if record.status.running:  # It was stopped between two versions.
        record.try_update(status.STOPPED, exit_code=code)
    return code
