"""The commands that write a spec, make a bundle of it and test that."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ttbundle.cli.common import (
    bundle_argument,
    cli,
    json_option,
    port_option,
    show,
    spec_argument,
    wheel_option,
)
from ttbundle.cli.help import Command
from ttbundle.runtime.base.errors import Failure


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
        """Parse as click does. A mistyped option fails the run too, so the last run's marker must go."""
        try:
            return super().parse_args(ctx, list(args))
        except (click.UsageError, Failure):
            from ttbundle.smoke.journal import forget_results

            lenient = click.Context(self, resilient_parsing=True, ignore_unknown_options=True)
            super().parse_args(lenient, [*args, "-"])  # The last option may lack its value.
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
    show_default=True,
    help="The fraction of those tokens that must agree.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="For the results. [default: .run/smoke]",
)
@click.option("--watch-port", type=click.IntRange(0, 65535), help="Serve a page that follows the run.")
@click.option(
    "--watch-host", default="127.0.0.1", metavar="ADDRESS", help="Beyond loopback, set VLLM_API_KEY."
)
@click.option("--no-auth", is_flag=True, help="Show that page to anyone who can reach it.")
@json_option
def smoke(as_json: bool, **request: Any) -> int:
    """Run a bundle's smoke tests on its server, or on one that is started for them."""
    from ttbundle.smoke import results, run

    journal, code = run.smoke(run.Request(**request), os.environ)
    journal.say(f"error: {journal.run.error}" if journal.run.error else "")
    verdict = f"{journal.run.state.upper()}: {results.tally(journal.run)}"
    lines = (verdict, results.figures_line(journal.run), f"The results are in {journal.folder}")
    show(as_json, results.as_json(journal.run), "\n".join(filter(None, lines)))
    return code
