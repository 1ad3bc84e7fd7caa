"""The commands that write a spec, make a bundle of it and test that."""

import os
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from shlex import quote
from typing import Any

import click

from ttbundle.cli.common import (
    bundle_argument,
    cli,
    echo_json,
    json_option,
    mesh_option,
    port_option,
    show,
    spec_argument,
    target_option,
    wheel_option,
)
from ttbundle.cli.help import Command
from ttbundle.runtime.base.console import print_table, report
from ttbundle.runtime.base.errors import BadUsage, Failure

_FOLDER = click.Path(file_okay=False, path_type=Path)


@cli.command("list")
@click.option("--supported", is_flag=True, help="List Tenstorrent's supported models instead, by mesh.")
@json_option
def list_catalog(supported: bool, as_json: bool) -> None:
    """List the specs that ship with ttbundle."""
    from ttbundle.recipe.check import catalog_summaries, supported_models

    found = supported_models(os.environ) if supported else catalog_summaries()
    if as_json:
        echo_json(found)
    elif supported:
        cells = itemgetter("model", "status", "checked_on", "note")
        rows = [(each["mesh"] + ("*" if each["fits_host"] else ""), *cells(each)) for each in found]
        print_table([("MESH", "MODEL", "STATUS", "TT-METAL", "NOTE"), *rows])
        if any(each["fits_host"] for each in found):
            report("* fits this host's cards")
    else:
        rows = [
            (each["name"], each["hardware"], each["license"] or "", each["description"]) for each in found
        ]
        print_table([("NAME", "RUNS ON", "LICENCE", "MODEL"), *rows])


@cli.command()
@click.argument("source", metavar="MODEL")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The spec. [default: <name>.toml]")
@click.option("--name", help="The bundle's name. [default: the model's]")
@target_option
@mesh_option
@json_option
def init(source: str, output: Path | None, name: str | None, as_json: bool, **choice: str | None) -> None:
    """Draft a spec from a model on the Hub or in a folder."""
    from ttbundle.spec.draft import Choice, init_spec

    path = init_spec(source, output, name, Choice(**choice), os.environ)
    show(as_json, {"spec": path}, f"Wrote {path}. Next: ttbundle serve {quote(str(path))}")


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
@spec_argument
@click.option("--upgrade", is_flag=True, help="Take the newest packages and commits that the spec allows.")
@json_option
def lock(spec: str, upgrade: bool, as_json: bool) -> None:
    """Pin a spec's packages and weights in a lock beside it."""
    from ttbundle.recipe.locking import lock_spec
    from ttbundle.runtime.packages.store import open_store
    from ttbundle.spec.load import load_spec

    done = lock_spec(load_spec(spec), open_store(os.environ), upgrade=upgrade)
    count = len(done.lock.packages)
    result = {"lock": done.path, "packages": count, "changes": done.changes, "unpinned": done.lock.unpinned}
    show(as_json, result, "\n".join([*done.changes, f"Locked {count} packages in {done.path}"]))


@cli.command()
@spec_argument
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The folder. [default: ./<name>]")
@wheel_option
@click.option("--install", is_flag=True, help="Install its packages too.")
@click.option("--upgrade", is_flag=True, help="Drop the bundle's own pins, and those of earlier --wheel.")
@json_option
def build(
    spec: str, output: Path | None, wheels: Sequence[str], install: bool, upgrade: bool, as_json: bool
) -> None:
    """Write a bundle from a spec, or bring one up to date."""
    from ttbundle.operate.names import remember
    from ttbundle.recipe.build import build
    from ttbundle.runtime.packages.store import open_store
    from ttbundle.spec.load import load_spec

    built = build(load_spec(spec), output, open_store(os.environ), wheels, upgrade=upgrade, online=install)
    remember(built.folder, os.environ)
    if install:
        from ttbundle.runtime.install import install as install_packages

        install_packages(built.folder, os.environ)
    result = {"bundle": built.folder.resolve(), "unpinned": built.lock.unpinned, **vars(built.updated)}
    state = "is built" if built.updated.written or built.updated.removed else "is up to date"
    show(as_json, result, f"{built.folder} {state}. Serve it with: ./run.sh")


class _Smoke(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse as click does, but on a usage error also remove the last run's results, now stale."""
        try:
            return super().parse_args(ctx, list(args))
        except (click.UsageError, Failure):
            from ttbundle.smoke.journal import forget_results

            lenient = click.Context(self, resilient_parsing=True, ignore_unknown_options=True)
            super().parse_args(lenient, [*args, "-"])  # "-" stands in for a last option's missing value.
            bundle, output = lenient.params["bundle"], lenient.params["output"]
            if bundle or output:
                forget_results(bundle, output, os.environ)
            raise


@cli.command(cls=_Smoke)
@bundle_argument
@click.argument("serve_args", nargs=-1, metavar="[-- RUN.SH OPTIONS]")
@click.option(
    "--tier", type=click.Choice(["pr", "full"]), default="pr", help="full includes pr, the default."
)
@port_option
@click.option("--url", metavar="URL", help="Test the server there. Its key is VLLM_API_KEY.")
@click.option("--model", metavar="ID", help="With --url: the id that the bundle's model has there.")
@click.option(
    "--against",
    metavar="BUNDLE|URL",
    help="Compare greedy tokens with it. A URL's key is TTBUNDLE_AGAINST_KEY.",
)
@click.option(
    "--min-agreement",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.9,
    metavar="N",
    help="The fraction of those tokens that must agree. [default: 0.9]",
)
@click.option("-o", "--output", type=_FOLDER, help="The folder for the results. [default: .run/smoke]")
@click.option("--watch-port", type=click.IntRange(0, 65535), metavar="N", help="Show the run on a web page.")
@click.option("--watch-host", default="127.0.0.1", metavar="HOST", help="Beyond loopback, set VLLM_API_KEY.")
@click.option("--no-auth", is_flag=True, help="Show that page to anyone who can reach it.")
@json_option
def smoke(as_json: bool, **request: Any) -> int:
    """Run a bundle's smoke tests on its server, or on one that is started for them."""
    from ttbundle.smoke import results, run

    journal, code = run.smoke(run.SmokeOptions(**request), os.environ)
    journal.say(f"error: {journal.run.error}" if journal.run.error else "")
    verdict = f"{journal.run.state.upper()}: {results.tally(journal.run)}"
    lines = (verdict, results.figures_line(journal.run), f"The results are in {journal.folder}")
    show(as_json, results.as_json(journal.run), "\n".join(filter(None, lines)))
    return code


@cli.command()
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from ttbundle.spec.schema import json_schema

    echo_json(json_schema())
