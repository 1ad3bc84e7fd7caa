"""Operating a bundle's servers from another process: start one, find it, read its log, stop it."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.processes import identity, send
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.supervise import logs, watchdog
from ttbundle.runtime.supervise.status import READY, Status, all_statuses, folder_of, is_held, read_status

_POLL_SECONDS = 0.05


def with_own_python(environ: Mapping[str, str]) -> dict[str, str]:
    """For run.sh. The host may have no python3 with pip or uv to install with, but this environment does."""
    folders = [str(Path(sys.executable).parent), environ.get("PATH", os.defpath)]
    return {**environ, "PATH": os.pathsep.join(filter(None, folders))}


def start(bundle: Bundle, args: Sequence[str], environ: Mapping[str, str]) -> Status:
    """`./run.sh --detach ARGS`, without waiting for it to load. `--port 0` takes a free port."""
    import subprocess

    command = ["bash", str(bundle.root / "run.sh"), "--detach", "--no-wait", "--json", *args]
    env = with_own_python(environ) | {"TT_MODEL_PRINT": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise _failure(done.stderr.strip().removeprefix("error: "), "", done.returncode)
    return Status(**json.loads(done.stdout))


def _failure(message: str, hint: str, code: int | None) -> Failure:
    failure = Failure(message, hint)
    failure.exit_code = code or 1
    return failure


def find(bundle: Bundle, port: int | None = None) -> Status:
    """The server on `port`. With no port: the one that is running, or else the one that ran last."""
    found = [status for status in all_statuses(bundle.state) if port in (None, status.port)]
    if not found:
        raise Failure(
            f"no server has run from {bundle.state}{'' if port is None else f' on port {port}'}",
            "Start one with ./run.sh. If it was started with TTBUNDLE_STATE_DIR, set that here too.",
        )
    running = [status for status in found if status.running]
    if len(running) > 1:
        ports = ", ".join(str(status.port) for status in running)
        raise BadUsage(f"servers are running on ports {ports}", "Say which with --port.")
    return max(running or found, key=lambda status: status.started_at)


def wait_until_ready(bundle: Bundle, port: int, watch: Callable[[Status], None] = lambda _: None) -> Status:
    """Raises the server's own failure if it ends first. `watch` is called at every look."""
    while True:
        status = find(bundle, port)
        watch(status)
        if status.state == READY:
            return status
        # Until its last process is gone, a new start would find the port taken.
        if not status.running and not is_held(folder_of(bundle.state, port)):
            raise _failure(
                status.detail or "it was stopped before it was ready", status.hint, status.exit_code
            )
        time.sleep(_POLL_SECONDS)


def log_tail(status: Status, lines: int = 50) -> list[str]:
    return logs.tail(Path(status.log), lines)


def stop(bundle: Bundle, port: int | None = None, *, force: bool = False) -> Status:
    """Return once no process of it is left. The supervisor itself turns to killing if it must."""
    from ttbundle.runtime.supervise.supervisor import STOP_SECONDS

    status = find(bundle, port)
    folder = folder_of(bundle.state, status.port)
    deadline, asked = time.monotonic() + STOP_SECONDS + 2 * watchdog.BRIEF_GRACE, False
    while is_held(folder):
        now = read_status(bundle.state, status.port) or status
        if now.started_at != status.started_at:
            break  # It has ended, and something has started another.
        if not asked and now.process and identity(now.pid) == now.process:
            _ask_to_stop(now, force)
            asked = True
        patience = deadline if asked else deadline - STOP_SECONDS
        if time.monotonic() > patience:
            raise _still_running(status, asked)
        time.sleep(_POLL_SECONDS)
    return find(bundle, status.port)


def _ask_to_stop(status: Status, force: bool) -> None:
    try:
        send([status.pid], watchdog.AT_ONCE if force else signal.SIGTERM)
        # Ctrl-Z may have suspended it.
        send([status.pid], signal.SIGCONT)
    except PermissionError:
        raise Failure(
            f"the server on port {status.port} is another user's",
            "Stop it as that user, or with systemctl if it is a service.",
        ) from None


def _still_running(status: Status, asked: bool) -> Failure:
    if asked:
        return Failure(
            f"the server on port {status.port} outlasts SIGKILL",
            "It is stuck in a driver or on a disk: see `dmesg`.",
        )
    return Failure(
        f"the server on port {status.port} runs where it cannot be signalled from here",
        "Stop it from the container or host that started it.",
    )
