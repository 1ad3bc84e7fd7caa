"""Finding this user's servers and bundles on the host, so that a name can stand for a folder.

Running servers are found through /proc, whoever started them. Other bundles are known by notes in the store.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.base.processes import all_pids, command_line, open_files
from ttbundle.runtime.base.records import read_memo, read_record, write_record
from ttbundle.runtime.bundle import PLAN, STATE_DIR, is_bundle, launched_from, state_of
from ttbundle.runtime.bundle import plan as plan_file
from ttbundle.runtime.packages.store import open_store
from ttbundle.runtime.supervise.status import RUN, Status, read_status

_FORMAT = 1
_RECORD = re.compile(rf"(.*)/{re.escape(RUN)}/(\d+)( \(deleted\))?", re.DOTALL)


class NamedBundle(NamedTuple):
    """A bundle's name, its folder, and the folder that its servers write to."""

    name: str
    root: Path
    state: Path

    def __str__(self) -> str:
        state = f" with {STATE_DIR}={quote(str(self.state))}" if self.state != self.root else ""
        return quote(str(self.root)) + state


class RunningServer(NamedTuple):
    """A launcher that is running."""

    place: NamedBundle
    port: int
    pid: int
    status: Status | None
    """None if its status record was deleted while it ran."""


def running_servers(name: str | None = None) -> list[RunningServer]:
    """Find this user's servers, or those with this `name`, by the record that each launcher keeps open."""
    found: dict[str, RunningServer | None] = {}
    names = cache(_name_of)
    for pid in all_pids():
        with suppress(OSError, Failure):  # It has just ended, is in a container, or is of a newer version.
            is_mine = os.stat(f"/proc/{pid}").st_uid == os.getuid()  # noqa: PTH116 - thousands of times
            # If the folder was moved after the start, its name reads as "", so the process stays a candidate.
            if (
                is_mine
                and (folder := launched_from(command_line(pid)))
                and (not name or names(folder) in (name, ""))
            ):
                for record in filter(None, map(_RECORD.fullmatch, open_files(pid).values())):
                    found[record[0]] = found.get(record[0]) or _server(pid, folder, record)
    return sorted(each for each in found.values() if each and name in (None, each.place.name))


def _server(pid: int, folder: str, record: re.Match[str]) -> RunningServer | None:
    state, port, deleted = Path(record[1]), int(record[2]), record[3]
    status = None if deleted else read_status(state, port)
    if not (deleted or (status and status.running)):
        return None
    # A record of format 1 names no bundle.
    root = (status and status.bundle) or os.path.realpath(folder)
    return RunningServer(_place(Path(root), state), port, pid, status)


def _name_of(root: str | Path) -> str:
    return read_memo(Path(root, PLAN), plan_file.FORMAT, lambda plan: str(plan["name"])) or ""


def _place(root: Path, state: Path) -> NamedBundle:
    return NamedBundle(_name_of(root) or root.name, root, state)


def remember(root: Path, environ: Mapping[str, str], state: Path | None = None) -> None:
    """Record a bundle and its `state` folder in the store, so that its name works while it is stopped."""
    root = root.resolve()
    note = _notes(environ) / f"{_tag(_place(root, root).name)}-{_tag(str(root))}.json"
    with suppress(OSError, UnicodeError):  # A note that cannot be written must not fail the command.
        if state or not note.exists():
            write_record(note, _FORMAT, bundle=str(root), state=str(state or root))


def known_bundles(environ: Mapping[str, str], name: str | None = None) -> list[NamedBundle]:
    """List the remembered bundles, or those with this `name`. Notes of bundles that are gone are deleted."""
    found = {}
    for note in _notes(environ).glob(f"{_tag(name)}-*.json" if name else "*.json"):
        with suppress(OSError, Failure):
            root, state = read_record(note, _FORMAT, lambda data: (Path(data["bundle"]), Path(data["state"])))
            if is_bundle(root):
                found[root] = _place(root, state if state.is_dir() else root)
            else:
                note.unlink()
    return sorted(place for place in found.values() if name in (None, place.name))


def _tag(text: str) -> str:
    return digest_of(text)[:16]


def _notes(environ: Mapping[str, str]) -> Path:
    return open_store(environ).root / "known"


def find_bundle(word: str, environ: Mapping[str, str]) -> tuple[Path, Mapping[str, str]]:
    """Return the folder that a BUNDLE argument means, and the environment with which to open it.

    An existing path is used as it is. A name means the running bundle of that name, or else a remembered one.
    """
    if "/" in word or os.path.lexists(word):
        return Path(word), environ
    running = running_servers(word)
    # TTBUNDLE_STATE_DIR, if set, chooses among the running servers, and overrides a note's state folder.
    running = [each for each in running if state_of(each.place.state, environ) == each.place.state] or running
    noted = known_bundles(environ, word)
    usable = {server.place for server in running if server.status and is_bundle(server.place.root)}
    places = sorted(usable or {place._replace(state=state_of(place.state, environ)) for place in noted})
    if len(places) > 1:
        raise BadUsage(
            f"{len(places)} bundles are called {word}:" + "".join(f"\n  {place}" for place in places),
            "Give the folder of the one that you mean.",
        )
    if running and not usable:
        raise Failure(
            f"{word} is running from {running[0].place.root}, which has been moved or deleted",
            f"`kill {running[0].pid}` stops it gently.",
        )
    if not places:
        return Path(word), environ
    (place,) = places
    if any(other.root != place.root for other in noted):
        say(f"Taking {word} to mean the one that is running, {place}")
    if usable and place not in noted:
        remember(place.root, environ, place.state)  # Its log is then found by name after a stop.
    if state_of(place.root, environ) != place.state:
        environ = {**environ, STATE_DIR: str(place.state)}
    return place.root, environ


def use_bundle(word: str) -> Path:
    """Resolve a BUNDLE argument to its folder, and point os.environ and the error hints at that bundle."""
    folder, environ = find_bundle(word, os.environ)
    if folder.is_file():
        point_hints_at(spec=word)
        raise BadUsage(
            f"{word} is a file, and not a bundle", "Name the folder that `ttbundle build SPEC` makes."
        )
    os.environ.update({} if environ is os.environ else environ)
    point_hints_at(bundle=folder)
    return folder
