"""lock, build and serve."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import click

from ttbundle.cli.common import (
    cli,
    complete_spec,
    echo_json,
    json_option,
    mesh_option,
    note_spec,
    spec_argument,
    target_option,
)
from ttbundle.runtime.base.console import report

_output = click.option(
    "-o", "--output", type=click.Path(path_type=Path), help="The bundle's folder. [default: ./<name>]"
)
_wheels = click.option(
    "--wheel",
    "wheels",
    multiple=True,
    type=click.Path(),
    metavar="[NAME=]SOURCE",
    help="Add or replace a package: a wheel, an sdist, a folder or git+URL@REF. Rebuilds keep it.",
)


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
    if as_json:
        echo_json(
            {"lock": done.path, "packages": count, "changes": done.changes, "unpinned": done.lock.unpinned}
        )
    else:
        click.echo("\n".join([*done.changes, f"Locked {count} packages in {done.path}"]))


@cli.command()
@spec_argument
@_output
@_wheels
@click.option("--install", "then_install", is_flag=True, help="Install its packages too.")
@click.option(
    "--upgrade", is_flag=True, help="Drop the bundle's own pins, and wheels given by earlier --wheel."
)
@json_option
def build(
    spec: str, output: Path | None, wheels: Sequence[str], then_install: bool, upgrade: bool, as_json: bool
) -> None:
    """Write a bundle from a spec, or bring one up to date."""
    from ttbundle.operate.names import remember
    from ttbundle.recipe.build import build
    from ttbundle.runtime.packages.store import open_store
    from ttbundle.spec.load import load_spec

    built = build(
        load_spec(spec), output, open_store(os.environ), wheels, upgrade=upgrade, online=then_install
    )
    remember(built.folder, os.environ)
    if then_install:
        from ttbundle.runtime.install import install

        install(built.folder, os.environ)
    if as_json:
        echo_json({"bundle": built.folder.resolve(), "unpinned": built.lock.unpinned, **vars(built.updated)})
    else:
        state = "is built" if built.updated.written or built.updated.removed else "is up to date"
        report(f"{built.folder} {state}. Serve it with: ./run.sh")


class _WithRunOptions(click.Command):
    """A command whose help goes on with run.sh's options. They are imported only for that."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from ttbundle.runtime.launch.options import help_text

        super().format_options(ctx, formatter)
        text = help_text()
        formatter.write(text[text.index("\nServing:") :])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click would take vLLM's --help=all for its own --help, with a value.
        for_vllm = [word for word in args if word.startswith("--help=") and "--" not in args]
        rest = [word for word in args if word not in for_vllm]
        return super().parse_args(ctx, [*rest, "--", *for_vllm] if for_vllm else args)


@cli.command(cls=_WithRunOptions, context_settings={"ignore_unknown_options": True})
@click.argument("source", metavar="MODEL|SPEC|BUNDLE", shell_complete=complete_spec, callback=note_spec)
# No -o: click would find it inside vLLM's -cc.mode.
@click.option("--output", type=click.Path(path_type=Path), help="The bundle's folder. [default: ./<name>]")
@_wheels
@target_option
@mesh_option
@click.option("--reload", is_flag=True, help="Rebuild and restart whenever the spec or its code changes.")
@click.argument("args", nargs=-1, type=click.UNPROCESSED, metavar="[VLLM ARGUMENTS]")
def serve(
    source: str,
    output: Path | None,
    wheels: Sequence[str],
    target: str | None,
    mesh: str | None,
    reload: bool,
    args: Sequence[str],
) -> int:
    """Serve a model, a spec or a bundle, building and installing as needed.

    A MODEL is a Hub repo or a folder. Its spec is drafted here as by `init`, and used again the next time.
    The options under "Serving" and below are those of the bundle's run.sh. Any others go to vLLM.
    """
    from ttbundle.operate.serve import serve

    return serve(source, output, wheels, target, mesh, args, os.environ, reload=reload)
