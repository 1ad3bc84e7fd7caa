"""Commands about specs."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

import click

from ttbundle.cli.common import (
    cli,
    echo_json,
    json_option,
    mesh_option,
    spec_argument,
    target_option,
)
from ttbundle.runtime.base.console import print_table, report
from ttbundle.runtime.base.errors import BadUsage


@cli.command("list")
@click.option("--supported", is_flag=True, help="List Tenstorrent's supported models instead, by mesh.")
@json_option
def list_catalog(supported: bool, as_json: bool) -> None:
    """List the specs that ship with ttbundle."""
    from ttbundle.recipe.check import catalog_summaries, supported_models

    found = supported_models(os.environ) if supported else catalog_summaries()
    if as_json:
        echo_json(found)
        return
    rows: list[tuple[str, ...]]
    if supported:
        rows = [("MESH", "MODEL", "STATUS", "TT-METAL", "NOTE")]
        rows += [
            (s["mesh"] + "*" * s["fits_host"], s["model"], s["status"], s["checked_on"], s["note"])
            for s in found
        ]
    else:
        rows = [("NAME", "RUNS ON", "LICENCE", "MODEL")]
        rows += [(s["name"], s["hardware"], s["license"] or "", s["description"]) for s in found]
    print_table(rows)
    if any(each.get("fits_host") for each in found):
        report("* fits this host's cards")


@cli.command()
@spec_argument
@json_option
def check(spec: str, as_json: bool) -> int:
    """Report all that is wrong with SPEC. Needs no network."""
    from ttbundle.recipe.check import summary, verdict

    if as_json:
        echo_json(result := verdict(spec))
        return 0 if result["ok"] else BadUsage.exit_code
    result = summary(spec)
    report(f"{result['name']} is valid: {result['weights']} on {result['hardware']}")
    report(f"profiles: {', '.join(result['profiles'])}")
    return 0


@cli.command()
@click.argument("source", metavar="REPO|DIR")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Default: <name>.toml.")
@click.option("--name", help="The bundle's name. Default: the model's.")
@target_option
@mesh_option
@json_option
def init(
    source: str, output: Path | None, name: str | None, target: str | None, mesh: str | None, as_json: bool
) -> None:
    """Draft a spec from a model on the Hub or in a folder."""
    from ttbundle.spec.draft import Choice, init_spec

    path = init_spec(source, output, name, Choice(target, mesh), os.environ)
    if as_json:
        echo_json({"spec": path})
    else:
        report(f"Wrote {path}. Next: ttbundle serve {shlex.quote(str(path))}")


@cli.command()
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from ttbundle.spec.schema import json_schema

    echo_json(json_schema())
