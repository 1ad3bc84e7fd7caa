"""Commands that work with tt-model."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

import click

from ttbundle.cli.common import bundle_argument, cli, echo_json, json_option
from ttbundle.runtime.base.console import report


@cli.command("register")
@bundle_argument
@click.option("--name", help="Register as local/NAME. Default: the bundle's name.")
@json_option
def register_bundle(bundle: Path, name: str | None, as_json: bool) -> None:
    """Let tt-model serve, list and stop BUNDLE, as local/<name>."""
    from ttbundle.runtime.bundle import open_bundle
    from ttbundle.ship.tt_model.register import register

    result = register(open_bundle(bundle, os.environ), name, os.environ)
    if as_json:
        echo_json(vars(result))
        return
    report(
        f"{result.id} is now {result.bundle}" + (f", and was {result.replaced}" if result.replaced else "")
    )
    report(f"Next: tt-model serve {result.id} --local-only")


@cli.command("import")
@click.argument("source")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A new folder. Default: <name>-spec.")
@json_option
def import_tt_model(source: str, output: Path | None, as_json: bool) -> None:
    """Turn a tt-model bundle (schema 6; a folder or a Hub repo) into a spec."""
    from ttbundle.ship.tt_model.importer import import_bundle

    result = import_bundle(source, output)
    if as_json:
        echo_json(vars(result))
        return
    report(f"Wrote {result.spec}")
    for title, lines in (("Not carried over", result.not_carried_over), ("To fix first", result.problems)):
        if lines:
            report("\n  ".join([f"{title}:", *lines]))
    report(f"Next: ttbundle {'check' if result.problems else 'build'} {shlex.quote(str(result.spec))}")
