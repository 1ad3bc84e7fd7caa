"""What `status`, `logs`, `stop` and a start print, from run.sh and from ttbundle alike."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ttbundle.runtime import control
from ttbundle.runtime.base.console import counted, duration, print_table, report, say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.progress import Phase, Progress, published_in
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine.tasks import CHAT, TASKS
from ttbundle.runtime.supervise import logs
from ttbundle.runtime.supervise import status as record
from ttbundle.runtime.supervise.snapshot import version_in
from ttbundle.runtime.supervise.status import BOOTING, FAILED, FETCHING, READY, Status

_COLOURS = dict.fromkeys((*BOOTING, record.STOPPING), "yellow") | {READY: "green", record.STOPPED: "dim"}
_COLOURS |= dict.fromkeys((FAILED, record.UNRESPONSIVE), "red")
_ENDED = 3
"""How many of the servers that have ended the table shows."""
_RESTART_DUE = "The bundle has changed since it started, so a restart is due."
_ROLLED_BACK = (
    "It was rolled back, and the folder still contains the other version. "
    "Later starts on this port serve this one too, until a restart or a change of the bundle."
)


def show_status(bundle: Bundle, port: int | None, *, as_json: bool) -> int:
    """Print a bundle's servers, and return 0 if one is running and all that are running are ready."""
    found = [_with_restart_due(each, bundle) for each in control.servers(bundle, port)]
    if as_json:
        objects = [{**each._asdict(), "phase": str(_published(each) or "")} for each in found]
        print(json.dumps(objects, indent=2))
    else:
        newest = sorted(found or [control.find(bundle, port)], key=lambda status: -status.started_at)
        ended = [each for each in newest if not each.running]
        shown = [each for each in newest if each.running] + ended[:_ENDED]
        heading = ("PORT", "STATE", "TIME", "PROFILE", "MODEL")
        print_servers([heading, *map(_row, shown)], [_notes(each, newest[0]) for each in shown])
    return 0 if {status.state for status in found if status.running} == {READY} else 1


def show_log(bundle: Bundle, port: int | None, *, follow: bool) -> int:
    """Print a server's log, and with `follow` go on until the server ends."""
    path = Path(control.find(bundle, port).log)
    for data in logs.stream(path, lambda: follow and record.is_alive(path.parent)):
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


def restart_server(bundle: Bundle, port: int | None, *, back: bool, as_json: bool) -> int:
    """Restart a server or roll it `back`, and show the progress."""
    try:
        with Progress(time.time()) as progress:
            status = control.restart(bundle, port, back=back, watch=lambda new: progress.draw(phase_of(new)))
    except KeyboardInterrupt:
        say("The restart goes on. To see how far it is: ./run.sh --status")
        raise
    for note in status.notes:
        say(note)
    status = _with_restart_due(status, bundle)
    if back and (status.rolled_back_from or status.restart_due):
        say(_ROLLED_BACK if status.rolled_back_from else _RESTART_DUE)
    done = "is back on its previous version" if back else "has restarted"
    _print(status, as_json, f"{status.model} {done}, and is ready at {status.url}/v1")
    return 0


def follow_start(bundle: Bundle, port: int, *, wait: bool, as_json: bool) -> int:
    """Show the progress of a detached start until it is ready, or without `wait` only that it has begun."""
    if not wait:
        status = control.find(bundle, port)
        begun = f"{status.model} is starting on port {port}. To see how far it is: ./run.sh --status"
        _print(status, as_json, begun)
        return 0
    try:
        status = watch_start(bundle, port)
    except KeyboardInterrupt:
        say(f"The server goes on starting. To stop it: ./run.sh --stop --port {port}")
        raise
    _print(status, as_json, f"{welcome(status)}\nTo stop it: ./run.sh --stop --port {port}")
    return 0


def watch_start(bundle: Bundle, port: int, watch: Callable[[Status], object] = bool) -> Status:
    """Show the phases of another process's start until it is ready, and pass each status to `watch`."""
    said = set()

    def show(status: Status) -> None:
        watch(status)
        for note in status.notes:
            if note not in said:
                said.add(note)
                say(note)
        if status.running and status.state != READY:
            progress.draw(phase_of(status))

    first = control.find(bundle, port)
    if first.state == READY:
        return first
    with Progress(first.started_at) as progress:
        return control.wait_until_ready(bundle, port, show)


def _print(status: Status, as_json: bool, text: str) -> None:
    if as_json:
        print(json.dumps(status._asdict(), indent=2))
    else:
        report(text)


def _with_restart_due(status: Status, bundle: Bundle) -> Status:
    """Return `status` with `restart_due` and `rolled_back_from` updated from the bundle's version now."""
    with suppress(OSError, Failure):  # A rebuild may be under way.
        if (
            status.running
            and status.version
            and (built := version_in(bundle.root)) != status.rolled_back_from
        ):
            return status._replace(restart_due=status.version != built, rolled_back_from="")
    return status


def phase_of(status: Status) -> Phase:
    """Return what a server that is not ready yet is doing."""
    doing = "Preparing the weights" if status.state == FETCHING else status.state.capitalize()
    return _published(status) or Phase(doing, status.detail)


def _published(status: Status) -> Phase | None:
    return published_in(status.folder) if status.state in BOOTING else None


def welcome(status: Status) -> str:
    """Return where a ready server is, and a request to try on it."""
    example = TASKS[status.task or CHAT.name].curl(status.url, status.model, needs_key=status.needs_key)
    return (
        f"{status.model} is ready at {status.url}/v1 after {status.seconds_to_ready:.1f} s. Try it:\n"
        f"  {example}\n"
        f"Its log: ./run.sh --logs --port {status.port}"
    )


def print_servers(rows: Sequence[Sequence[str]], notes: Sequence[Sequence[str]]) -> None:
    """Print the table of `status` or of `ps`: a heading, and a row for each server with its notes below."""
    print_table(rows, notes, _COLOURS)


def details_of(status: Status) -> list[str]:
    """Return the details to show below a server's state: its phase, what it waits for, or why it failed."""
    details = [str(each) for each in (status.detail, _published(status)) if each]
    with suppress(OSError, Failure):
        restart = status.state == READY and record.read_restart(status.folder)
        if restart and not restart.done and (incoming := record.read_incoming(status.folder)):
            details.append(f"A restart is under way. {phase_of(incoming)}")
    return details


def _row(status: Status) -> list[str]:
    since = status.started_at if status.seconds_to_ready is None and status.running else status.changed_at
    age = duration(time.time() - since) + ("" if status.running else " ago")
    return [str(status.port), status.state, age, status.profile, status.model]


def _notes(status: Status, latest: Status) -> list[str]:
    notes = details_of(status)
    if status.running:
        everywhere = "" if status.host in status.url else f" (on {status.host})"
        facts = [
            f"{status.url}/v1{everywhere} with {'a' if status.needs_key else 'no'} key",
            f"pid {status.pid}",
            f"chips {' '.join(status.chips)}" if status.chips else "",
            counted(status.restarts, "restart") if status.restarts else "",
        ]
        notes.append(", ".join(filter(None, facts)))
        if status.restart_due or status.rolled_back_from:
            notes.append(_RESTART_DUE if status.restart_due else _ROLLED_BACK)
    if status.state == FAILED and status is latest:
        notes += [line for line in status.hint.splitlines() if status.log not in line]
        notes.append(f"Its log: ./run.sh --logs --port {status.port}")
    return notes
