"""`ttbundle ps`: this user's servers, and the bundles that are not running."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ttbundle.operate.names import Place, Server, known_bundles, running_servers
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.supervise.display import news_of
from ttbundle.runtime.supervise.status import STOPPED, all_statuses

DELETED = "deleted"
"""The state of a server that runs on with no record."""


class Row(NamedTuple):
    """One server, or one bundle that has none."""

    name: str
    state: str
    folder: Path
    state_dir: Path
    url: str = ""
    devices: Sequence[str] = ()
    started_at: float | None = None
    pid: int | None = None
    bytes: int | None = None
    notes: Sequence[str] = ()
    """Its phase, or what it waits for."""


def list_rows(environ: Mapping[str, str], *, everything: bool) -> list[Row]:
    """List the running servers. `everything` adds the other known bundles, and gives each row its size."""
    rows = [_running(server) for server in running_servers()]
    if not everything:
        return rows
    served = {row.folder for row in rows}
    rows += [_stopped(place) for place in known_bundles(environ) if place.root not in served]
    return [row._replace(bytes=_size(row)) for row in rows]


def _running(server: Server) -> Row:
    place, status = server.place, server.status
    row = Row(place.name, DELETED, place.root, place.state, pid=server.pid)
    if not status:
        return row
    return row._replace(
        state=status.state,
        url=status.url,
        devices=status.chips,
        started_at=status.started_at,
        notes=news_of(status),
    )


def _stopped(place: Place) -> Row:
    state = STOPPED
    with suppress(OSError, Failure):
        own = [each for each in all_statuses(place.state) if each.bundle in ("", str(place.root))]
        if own:
            state = max(own, key=lambda status: status.started_at).state
    return Row(place.name, state, place.root, place.state)


def _size(row: Row) -> int | None:
    folders = [row.folder, *([] if row.state_dir.is_relative_to(row.folder) else [row.state_dir])]
    try:
        return sum(entry.stat(follow_symlinks=False).st_size for each in folders for _, entry in walk(each))
    except OSError:
        return None  # Part of it is another user's, or is being replaced.
