"""The command that runs a bundle's smoke tests."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from ttbundle.cli.common import bundle_argument, cli, echo_json, json_option
from ttbundle.cli.operate import port_option


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse as click does. A mistyped option fails the run too, so the last run's marker must go."""
        try:
            return super().parse_args(ctx, list(args))
        except click.UsageError:
            from ttbundle.smoke.journal import forget_results

            lenient = click.Context(self, resilient_parsing=True, ignore_unknown_options=True)
            super().parse_args(lenient, [*args, "-"])  # The last option may lack its value.
            if bundle := lenient.params["bundle"]:
                forget_results(bundle, lenient.params["output"], os.environ)
            raise


@cli.command(cls=_Command)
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
    metavar="OTHER",
    help="Compare greedy tokens with this bundle or URL. Its key is TTBUNDLE_AGAINST_KEY.",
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
    help="Where the results go. Default: .run/smoke in the bundle's state.",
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
    if as_json:
        echo_json(results.as_json(journal.run))
    else:
        verdict = f"{journal.run.state.upper()}: {results.tally(journal.run)}"
        lines = (verdict, results.figures_line(journal.run), f"The results are in {journal.folder}")
        click.echo("\n".join(filter(None, lines)))
    return code
