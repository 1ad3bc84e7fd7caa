"""ps, status, logs, stop, restart and rollback."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ttbundle.cli.common import bundle_argument, cli, echo_json, json_option
from ttbundle.runtime.base.console import duration, size

if TYPE_CHECKING:
    from ttbundle.operate.ps import Row

port_option = click.option(
    "--port", type=click.IntRange(1, 65535), metavar="N", help="Which of the folder's servers."
)


@cli.command()
@click.option("-a", "--all", "everything", is_flag=True, help="Add the bundles that are stopped, and sizes.")
@json_option
def ps(everything: bool, as_json: bool) -> None:
    """List your servers on this host. Each name works as a BUNDLE, from any directory."""
    from ttbundle.operate.ps import list_rows
    from ttbundle.runtime.supervise.display import print_servers

    rows = list_rows(os.environ, everything=everything)
    if as_json:
        echo_json([row._asdict() for row in rows])
    elif rows:
        columns = ["NAME", "STATE", "URL", "DEVICES", "UP", *["SIZE"] * everything, "FOLDER"]
        cells = [[_cells(row)[column] or "-" for column in columns] for row in rows]
        print_servers([columns, *cells], [row.notes for row in rows])
    else:
        others = "no bundle is known" if everything else "`ttbundle ps --all` lists the stopped bundles"
        click.echo(f"No server of yours is running, and {others}.")


def _cells(row: Row) -> dict[str, str]:
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 - Path.home() raises for a user with none
    at_home = home.name and row.folder.is_relative_to(home)
    return {
        "NAME": row.name,
        "STATE": row.state,
        "URL": row.url,
        "DEVICES": str(len(row.devices)) if row.devices else "",
        "UP": duration(time.time() - row.started_at) if row.started_at else "",
        "SIZE": size(row.bytes) if row.bytes else "",
        "FOLDER": f"~/{row.folder.relative_to(home)}" if at_home else str(row.folder),
    }


@cli.command()
@bundle_argument
@port_option
@json_option
def status(bundle: Path, port: int | None, as_json: bool) -> int:
    """Show a bundle's servers. Exits 0 only if ready."""
    from ttbundle.runtime.bundle import open_bundle
    from ttbundle.runtime.supervise.display import show_status

    return show_status(open_bundle(bundle, os.environ), port, as_json=as_json)


@cli.command()
@bundle_argument
@port_option
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the server ends.")
def logs(bundle: Path, port: int | None, follow: bool) -> int:
    """Print a server's log."""
    from ttbundle.runtime.bundle import open_bundle
    from ttbundle.runtime.supervise.display import show_log

    return show_log(open_bundle(bundle, os.environ), port, follow=follow)


@cli.command()
@bundle_argument
@port_option
@click.option("--force", is_flag=True, help="Kill it at once. This can leave chips needing a reset.")
@json_option
def stop(bundle: Path, port: int | None, force: bool, as_json: bool) -> int:
    """Stop a server gently, and wait until it is gone."""
    from ttbundle.runtime.bundle import open_bundle
    from ttbundle.runtime.supervise.display import stop_server

    return stop_server(open_bundle(bundle, os.environ), port, force=force, as_json=as_json)


@cli.command()
@bundle_argument
@port_option
@json_option
def restart(bundle: Path, port: int | None, as_json: bool) -> int:
    """Have a server take up what was rebuilt, pulled or unpacked, and lose no request.

    It keeps its arguments, key, port and pid. If the new version does not come up, the old one serves.
    """
    from ttbundle.runtime.bundle import open_bundle
    from ttbundle.runtime.supervise.display import restart_server

    return restart_server(open_bundle(bundle, os.environ), port, back=False, as_json=as_json)


@cli.command()
@bundle_argument
@port_option
@json_option
def rollback(bundle: Path, port: int | None, as_json: bool) -> int:
    """Have a server go back to the version that it served before its last restart."""
    from ttbundle.runtime.bundle import open_bundle
    from ttbundle.runtime.supervise.display import restart_server

    return restart_server(open_bundle(bundle, os.environ), port, back=True, as_json=as_json)
