"""`ttbundle ps`: this user's servers, and the bundles that are not running."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ttbundle.operate.names import NamedBundle, RunningServer, known_bundles, running_servers
from ttbundle.runtime.base.console import duration, report, size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.tree import bytes_in
from ttbundle.runtime.supervise.display import details_of, print_servers
from ttbundle.runtime.supervise.status import STOPPED, all_statuses

DELETED = "deleted"
"""The state of a server that is still running after its status record was deleted."""


class ServerRow(NamedTuple):
    """One server, or one bundle that has none."""

    name: str
    folder: Path
    state_dir: Path
    state: str
    pid: int | None = None
    url: str = ""
    devices: Sequence[str] = ()
    started_at: float | None = None
    notes: Sequence[str] = ()
    """Its phase, or what it waits for."""
    bytes: int | None = None


def show_servers(environ: Mapping[str, str], *, everything: bool = False, as_json: bool = False) -> None:
    """Print the running servers. `everything` adds the other known bundles, and gives each row its size."""
    rows = [_running(server) for server in running_servers()]
    if everything:
        served = {row.folder for row in rows}
        rows += [
            ServerRow(*each, _last_state(each)) for each in known_bundles(environ) if each.root not in served
        ]
        rows = [row._replace(bytes=_size(row)) for row in rows]
    if as_json:
        print(json.dumps([row._asdict() for row in rows], indent=2, default=str))
    elif rows:
        heading = ["NAME", "STATE", "URL", "DEVICES", "UP", *(["SIZE"] if everything else []), "FOLDER"]
        print_servers([heading, *(_cells(row, everything) for row in rows)], [row.notes for row in rows])
    else:
        others = "no bundle is known" if everything else "`ttbundle ps --all` lists the stopped bundles"
        report(f"No server of yours is running, and {others}.")


def _cells(row: ServerRow, with_size: bool) -> list[str]:
    folder, home = str(row.folder), os.path.expanduser("~/")  # noqa: PTH111 - Path.home() can raise
    if home != "/" and folder.startswith(home):
        folder = f"~/{folder.removeprefix(home)}"
    up = row.started_at and duration(time.time() - row.started_at)
    sizes = [row.bytes and size(row.bytes)] if with_size else []
    return [str(cell or "-") for cell in (row.name, row.state, row.url, len(row.devices), up, *sizes, folder)]


def _running(server: RunningServer) -> ServerRow:
    if not (status := server.status):
        return ServerRow(*server.place, DELETED, server.pid)
    return ServerRow(
        *server.place,
        status.state,
        server.pid,
        status.url,
        status.chips,
        status.started_at,
        details_of(status),
    )


def _last_state(place: NamedBundle) -> str:
    with suppress(OSError, Failure):
        if own := [each for each in all_statuses(place.state) if each.bundle in ("", str(place.root))]:
            return max(own, key=lambda status: status.started_at).state
    return STOPPED


def _size(row: ServerRow) -> int | None:
    folders = [row.folder, *([] if row.state_dir.is_relative_to(row.folder) else [row.state_dir])]
    try:
        return bytes_in(*folders)
    except OSError:
        return None  # Part of it is another user's, or is being replaced.
