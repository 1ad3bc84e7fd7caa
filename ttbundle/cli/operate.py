"""status, logs and stop."""

from __future__ import annotations

import os
from pathlib import Path

import click

from ttbundle.cli.common import bundle_argument, cli, json_option

port_option = click.option("--port", type=click.IntRange(1, 65535), help="Which of the folder's servers.")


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
