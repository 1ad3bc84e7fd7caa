"""exec."""

from __future__ import annotations

import os
from collections.abc import Sequence

import click

from ttbundle.cli.common import cli


# All after BUNDLE is run.sh's to read, with its `--`.
@cli.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("source", metavar="BUNDLE")
@click.argument("args", nargs=-1, type=click.UNPROCESSED, metavar="[RUN.SH OPTIONS] [-- COMMAND]")
@click.pass_context
def execute(context: click.Context, source: str, args: Sequence[str]) -> None:
    """Run a command, or a shell, with the server's environment, adapter and locked devices.

    It runs in this directory and terminal, and its exit code is passed on. The options are those of a start,
    such as --mock-mesh, --profile NAME, --env KEY=VALUE, --wait SECONDS and --keep-tensors.
    """
    from ttbundle.operate.serve import run_command
    from ttbundle.runtime.launch.options import parse_options

    options = parse_options(["--exec", *args], os.environ)
    if options.action == "help":
        click.echo(context.get_help())
    else:
        run_command(source, options, os.environ)
