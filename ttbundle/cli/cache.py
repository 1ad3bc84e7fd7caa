"""cache info and cache prune."""

from __future__ import annotations

import os

import click

from ttbundle.cli.common import cli, echo_json, json_option


@cli.group()
def cache() -> None:
    """Show or prune the package store that installs copy from (TTBUNDLE_CACHE_DIR)."""


@cache.command()
@json_option
def info(as_json: bool) -> None:
    """Show where the store is, and its size."""
    from ttbundle.runtime.base.console import size
    from ttbundle.runtime.packages.store import open_store

    found = open_store(os.environ).usage()
    if as_json:
        echo_json(vars(found))
    else:
        click.echo(f"{found.path}: {found.packages} packages, {size(found.bytes)}")


@cache.command()
@click.option(
    "--days", type=click.FloatRange(0), default=30, show_default=True, help="Keep what was used since."
)
@click.option("--all", "everything", is_flag=True, help="Keep nothing.")
@json_option
def prune(days: float, everything: bool, as_json: bool) -> None:
    """Remove packages that no recent install used. Installed bundles do not need them."""
    from ttbundle.runtime.base.console import size
    from ttbundle.runtime.packages.store import open_store

    removed = open_store(os.environ).prune(0 if everything else days)
    if as_json:
        echo_json(vars(removed))
    else:
        click.echo(f"Removed {removed.packages} packages, {size(removed.bytes)}")
