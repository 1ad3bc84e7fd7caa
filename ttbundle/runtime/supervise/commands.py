"""What `status`, `logs`, `stop` and `--detach` print, from run.sh and from ttbundle alike."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from ttbundle.runtime import control
from ttbundle.runtime.base.console import Progress, say
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.supervise import logs
from ttbundle.runtime.supervise.display import describe, progress_line, welcome
from ttbundle.runtime.supervise.status import READY, Status, all_statuses, is_held


def show_status(bundle: Bundle, port: int | None, *, as_json: bool) -> int:
    """Succeeds if a server is running, and all that are running are ready."""
    found = [status for status in all_statuses(bundle.state) if port in (None, status.port)]
    if as_json:
        print(json.dumps([status._asdict() for status in found], indent=2))
    else:
        # The ones that matter most end up next to the prompt.
        found.sort(key=lambda status: (status.running, status.started_at))
        print("\n\n".join(map(describe, found or [control.find(bundle, port)])))
    return 0 if {status.state for status in found if status.running} == {READY} else 1


def show_log(bundle: Bundle, port: int | None, *, follow: bool) -> int:
    path = Path(control.find(bundle, port).log)
    for data in logs.stream(path, lambda: follow and is_held(path.parent)):
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
    return 0


def stop_server(bundle: Bundle, port: int | None, *, force: bool, as_json: bool) -> int:
    before = control.find(bundle, port)
    if before.running:
        say(f"Stopping {before.model} on port {before.port}.")
    after = control.stop(bundle, before.port, force=force)
    _print(after, as_json, "Stopped." if before.running else f"Nothing is running on port {before.port}.")
    return 0


def follow_start(bundle: Bundle, port: int, *, wait: bool, as_json: bool) -> int:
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
