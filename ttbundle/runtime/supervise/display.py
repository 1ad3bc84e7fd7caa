"""What `status`, `logs`, `stop` and a start print, from run.sh and from ttbundle alike."""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ttbundle.runtime import control
from ttbundle.runtime.base.console import Progress, say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine.tasks import CHAT, TASKS
from ttbundle.runtime.supervise import logs
from ttbundle.runtime.supervise.snapshot import is_outdated
from ttbundle.runtime.supervise.status import READY, Status, is_alive

_LOG_PREFIX = r"^(\(\w+ pid=\d+\) )?([A-Z]+ [\d-]+ [\d:]+ \[[^]]*\] )?"


def show_status(bundle: Bundle, port: int | None, *, as_json: bool) -> int:
    """Print a bundle's servers, and return 0 if one is running and all that are running are ready."""
    servers = control.servers(bundle, port)
    found = [each._replace(restart_due=_restart_is_due(each, bundle)) for each in servers]
    if as_json:
        print(json.dumps([status._asdict() for status in found], indent=2))
    else:
        # The ones that matter most end up next to the prompt.
        found.sort(key=lambda status: (status.running, status.started_at))
        print("\n\n".join(map(_described, found or [control.find(bundle, port)])))
    return 0 if {status.state for status in found if status.running} == {READY} else 1


def show_log(bundle: Bundle, port: int | None, *, follow: bool) -> int:
    """Print a server's log, and with `follow` go on until the server ends."""
    path = Path(control.find(bundle, port).log)
    for data in logs.stream(path, lambda: follow and is_alive(path.parent)):
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
    return 0


def stop_server(bundle: Bundle, port: int | None, *, force: bool, as_json: bool) -> int:
    """Stop a server, and say so."""
    before = control.find(bundle, port)
    if before.running:
        say(f"Stopping {before.model} on port {before.port}.")
    after = control.stop(bundle, before.port, force=force)
    _print(after, as_json, "Stopped." if before.running else f"Nothing is running on port {before.port}.")
    return 0


def follow_start(bundle: Bundle, port: int, *, wait: bool, as_json: bool) -> int:
    """Show the progress of a detached start until it is ready, or without `wait` only that it has begun."""
    if not wait:
        status = control.find(bundle, port)
        _print(status, as_json, f"{status.model} is starting on port {port}. --status tells how far it is.")
        return 0
    progress, said = Progress(), set()

    def watch(status: Status) -> None:
        for note in status.notes:
            if note not in said:
                said.add(note)
                say(note)
        progress.show(progress_line(status, control.log_tail(status, 1)))

    try:
        status = control.wait_until_ready(bundle, port, watch)
    except KeyboardInterrupt:
        say(f"The server goes on starting. To stop it: ./run.sh --stop --port {port}")
        raise
    finally:
        if sys.stderr.isatty():
            say("")
    _print(status, as_json, welcome(status))
    return 0


def _print(status: Status, as_json: bool, text: str) -> None:
    print(json.dumps(status._asdict(), indent=2) if as_json else text)


def _restart_is_due(status: Status, bundle: Bundle) -> bool:
    try:
        return bool(status.running and status.snapshot) and is_outdated(Path(status.snapshot), bundle.root)
    except (OSError, Failure):
        return False  # The snapshot is another user's, or a rebuild is under way.


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return (
        f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
    )


def progress_line(status: Status, last_lines: Sequence[str]) -> str:
    """One line on how far a start is."""
    doing = status.detail or re.sub(_LOG_PREFIX, "", "".join(last_lines)).strip()
    return f"{status.state}, {_duration(time.time() - status.started_at)}{': ' if doing else ''}{doing}"


def welcome(status: Status) -> str:
    """Where a ready server is, and a request to try on it."""
    example = TASKS[status.task or CHAT.name].curl(status.url, status.model, needs_key=status.needs_key)
    return (
        f"{status.model} is ready at {status.url}/v1 after {status.seconds_to_ready:.1f} s. Try it:\n"
        f"  {example}\n"
        f"Its log is {status.log}"
    )


def _described(status: Status) -> str:
    since = _duration(time.time() - status.changed_at)
    rows = {
        "cause" if status.exit_code else "detail": status.detail,
        "url": f"{status.url}/v1" if status.state == READY else "",
        "listens": f"{status.host}, {'with a' if status.needs_key else 'no'} key" if status.running else "",
        "profile": status.profile,
        "chips": ", ".join(status.chips),
        "pid": str(status.pid) if status.running else "",
        "started": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(status.started_at)),
        "ready in": "" if status.seconds_to_ready is None else f"{status.seconds_to_ready:.1f} s",
        "restarts": str(status.restarts or ""),
        "version": "the bundle has changed since, so a restart is due" if status.restart_due else "",
        "log": status.log,
    }
    lines = [
        f"{status.model} on port {status.port}: {status.state} ({since}{'' if status.running else ' ago'})"
    ]
    lines += [f"  {name:<9}{value}" for name, value in rows.items() if value]
    return "\n".join([*lines, *(line for line in status.hint.splitlines() if status.log not in line)])
