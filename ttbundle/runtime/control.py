"""Operating a bundle's servers from another process: start one, find it, read its log, restart or stop it."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage, Failure, shell_code
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.processes import (
    ProcessTree,
    children,
    command_line,
    descendants,
    identity,
    is_running,
    lock_owners,
    send,
    wait_until,
)
from ttbundle.runtime.bundle import Bundle, launched_from
from ttbundle.runtime.supervise import logs, protocol
from ttbundle.runtime.supervise import status as record
from ttbundle.runtime.supervise.status import READY, Status, is_alive

RESTARTABLE = (READY, record.UNRESPONSIVE, record.RESTARTING)
_POLL_SECONDS = 0.05
_BRIEF_SECONDS = 5
"""Long enough for a working launcher to record its pid, or to clean up and exit."""


def with_own_python(environ: Mapping[str, str]) -> dict[str, str]:
    """Return `environ` with this Python first on PATH, as the host may have no pip or uv to install with."""
    folders = [str(Path(sys.executable).parent), environ.get("PATH", os.defpath)]
    return {**environ, "PATH": os.pathsep.join(filter(None, folders))}


def start(bundle: Bundle, args: Sequence[str], environ: Mapping[str, str]) -> Status:
    """Run `./run.sh --detach ARGS`, and return before the model has loaded. `--port 0` takes a free port."""
    from ttbundle.runtime.base.programs import run

    command = ["bash", str(bundle.root / "run.sh"), "--detach", "--no-wait", "--json", *args]
    done = run(command, env=with_own_python(environ) | {"TT_MODEL_PRINT": ""}, check=False)
    answer = json.loads(done.stdout or "{}")
    if done.returncode:
        message = answer.get("error") or f"{command[1]} failed:\n{done.stderr.strip()}"
        raise Failure(message, answer.get("hint", ""), shell_code(done.returncode))
    return Status(**answer)


def servers(bundle: Bundle, port: int | None = None) -> list[Status]:
    """Return this bundle's servers, running or ended, on `port` or on any. Bundles can share a state."""
    return [
        each
        for each in record.all_statuses(bundle.state)
        if port in (None, each.port) and _serves(each, bundle)
    ]


def _serves(status: Status, bundle: Bundle) -> bool:
    if status.bundle:
        return Path(status.bundle) == bundle.root
    if status.running and bundle.state != bundle.root:
        # A record of format 1 names no bundle, but its launcher's command line does.
        with suppress(OSError):
            if folder := launched_from(command_line(status.pid)):
                return Path(folder).resolve() == bundle.root
    return True


def find(bundle: Bundle, port: int | None = None) -> Status:
    """Return the server on `port`. With no port: the one that is running, or else the one that ran last."""
    found = servers(bundle, port)
    if not found:
        raise Failure(
            f"no server has run from {bundle.root}{'' if port is None else f' on port {port}'}",
            "Start one with ./run.sh. If it was started with TTBUNDLE_STATE_DIR, set that here too.",
        )
    running = [status for status in found if status.running]
    if len(running) > 1:
        ports = ", ".join(str(status.port) for status in running)
        raise BadUsage(f"servers are running on ports {ports}", "Say which with --port.")
    return max(running or found, key=lambda status: status.started_at)


def wait_until_ready(bundle: Bundle, port: int, watch: Callable[[Status], None] = lambda _: None) -> Status:
    """Poll until a server is ready, passing each status to `watch`. Raise its failure if it ends first."""
    while True:
        status = find(bundle, port)
        watch(status)
        if status.state == READY:
            return status
        # Until its last process is gone, a new start would find the port taken.
        if not status.running and not is_alive(status.folder):
            raise status.failure
        time.sleep(_POLL_SECONDS)


def log_tail(status: Status, lines: int = 50) -> list[str]:
    """Return the last lines of a server's log, as plain text."""
    return logs.tail(Path(status.log), lines)


def restart(
    bundle: Bundle,
    port: int | None = None,
    *,
    back: bool = False,
    watch: Callable[[Status], None] = lambda _: None,
) -> Status:
    """Restart a server into its bundle's current version, or roll it `back` to the previous one.

    Return once that version serves, and pass its status to `watch` meanwhile. If it fails to start, raise
    the cause once the old version serves again. The restart continues even if the caller dies.
    """
    from ttbundle.runtime.supervise.leftovers import remove_leftovers

    status = find(bundle, port)
    if not status.running:
        raise Failure(f"nothing is running on port {status.port}", "Start it with ./run.sh.")
    if status.state not in RESTARTABLE:
        raise Failure(f"the server is {status.state}", "Wait until it is ready, or stop it and start it.")
    if not status.venv:
        raise Failure(
            f"the server on port {status.port} has the launcher of an older ttbundle, which cannot restart",
            "Build the bundle again, then stop the server and start it.",
        )
    _ask(bundle, status, protocol.ROLLBACK if back else protocol.RESTART, watch)
    after = find(bundle, status.port)
    remove_leftovers(bundle, {*status.weights} - {*after.weights})
    return after


def forget_previous(bundle: Bundle) -> None:
    """Remove the versions that a rollback of a bundle's servers would return to."""
    from ttbundle.runtime.supervise.leftovers import remove_leftovers

    for status in servers(bundle):
        if status.state == READY and record.read_restart(status.folder):
            _ask(bundle, status, protocol.FORGET, lambda _: None)
    remove_leftovers(bundle, ())


def _ask(bundle: Bundle, status: Status, request: int, watch: Callable[[Status], None]) -> None:
    """Send the outer launcher the signal `request`, wait for the outcome, and raise the cause if it fails."""
    if not _signal(status, 0):
        raise _out_of_reach(status)
    # The launcher records only its last outcome, so the commands take turns by a lock on its log.
    with locked(Path(status.log), "Waiting for another restart of this server"):
        asked = time.time()
        _signal(status, request)
        outcome = _outcome(status, asked, watch)
    if outcome.error:
        serves = "The old version is serving." if find(bundle, status.port).running else ""
        raise Failure(outcome.error, "\n".join(filter(None, [outcome.hint, serves])))


def _outcome(status: Status, asked: float, watch: Callable[[Status], None]) -> record.Restart:
    folder, busy_at = status.folder, time.monotonic()
    while True:
        alive, last = is_alive(folder), record.read_restart(folder)
        if last and last.done and last.began >= asked:
            return last
        if not alive:
            raise Failure("the server ended meanwhile", f"See {status.log}")
        if last and not last.done:
            busy_at = time.monotonic()
            if (incoming := record.read_incoming(folder)) and incoming.running and incoming.state != READY:
                watch(incoming)
        elif time.monotonic() - busy_at > 2 * _BRIEF_SECONDS:
            raise Failure("the server has recorded no outcome", f"Free some space if {folder} has none.")
        time.sleep(_POLL_SECONDS)


def stop(bundle: Bundle, port: int | None = None, *, force: bool = False) -> Status:
    """Stop a server, and return once no process of it is left.

    The launcher is asked to stop first. If it is stuck, this function kills it and its descendants.
    """
    status = find(bundle, port)

    def latest() -> Status:
        return record.read_status(bundle.state, status.port) or status

    def ended() -> bool:
        # Something may have started another server on its port since.
        return not is_alive(status.folder) or latest().started_at != status.started_at

    wait_until(lambda: ended() or latest().process, _BRIEF_SECONDS)
    if not ended():
        launcher = _ask_to_stop(latest(), force) | set(lock_owners(status.folder))
        if launcher and not force:
            patience = status.stop_seconds + protocol.BRIEF_GRACE
            wait_until(lambda: ended() or not descendants(*launcher), patience, _POLL_SECONDS)
        if not wait_until(ended, _BRIEF_SECONDS):
            _kill(status, lock_owners(status.folder) or [*_ask_to_stop(latest(), True)])
    return latest()


def _ask_to_stop(status: Status, force: bool) -> set[int]:
    return _signal(status, protocol.AT_ONCE if force else signal.SIGTERM)


def _signal(status: Status, number: int) -> set[int]:
    """Signal the outer launcher, unless it is gone or its pid was reused. Return the pids signalled."""
    if not status.process or identity(status.pid) != status.process:
        return set()
    try:
        send([status.pid], number)
        # Resume the launchers, in case of Ctrl-Z. Leave vLLM, which a stopping launcher pauses on purpose.
        send([status.pid, *children(status.pid)], signal.SIGCONT)
    except PermissionError:
        raise Failure(
            f"the server on port {status.port} is another user's",
            "Run this as that user. A service can also be stopped with systemctl.",
        ) from None
    return {status.pid}


def _out_of_reach(status: Status) -> Failure:
    return Failure(
        f"the server on port {status.port} runs where it cannot be signalled from here",
        "Run this in the container or on the host that started it.",
    )


def _kill(status: Status, launcher: Sequence[int]) -> None:
    if not launcher:
        raise _out_of_reach(status)
    tree = ProcessTree(*launcher)
    pids = [*tree.look(), *launcher]
    send(pids, signal.SIGKILL)
    if not wait_until(lambda: not any(map(is_running, pids)), 2 * protocol.BRIEF_GRACE):
        raise Failure(
            f"the server on port {status.port} outlasts SIGKILL",
            "It is stuck in a driver or on a disk: see `dmesg`.",
        )
    tree.clear_up()
