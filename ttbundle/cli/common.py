"""The command group, and the parameters that several commands share."""

import os
from pathlib import Path
from typing import Any

import click

from ttbundle import __version__
from ttbundle.cli.help import Group
from ttbundle.runtime.base.console import report
from ttbundle.runtime.base.hints import point_hints_at

_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
_FIRST_MINUTE = """\b
To begin:
  ttbundle serve HuggingFaceTB/SmolLM2-135M-Instruct --detach
  ttbundle chat smollm2-135m-instruct

`ttbundle COMMAND --help` has each command's options and an example."""


@click.group(cls=Group, context_settings=_SETTINGS, epilog=_FIRST_MINUTE)
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """Turn a model spec into a folder that serves vLLM's OpenAI API on Tenstorrent cards.

    SPEC is a catalog name (see `ttbundle list`) or a TOML file.
    BUNDLE is a folder made by `build`, or a name that `ps --all` shows.
    """


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
port_option = click.option("--port", type=click.IntRange(1, 65535), metavar="N", help="Which of its servers.")
wheel_option = click.option(
    "--wheel",
    "wheels",
    multiple=True,
    type=click.Path(),
    metavar="[NAME=]SOURCE",
    help="Add or replace a package: a wheel, an sdist, a folder or git+URL@REF. Rebuilds keep it.",
)
target_option = click.option(
    "--target", metavar="KIND", help="Draft for this target, such as cpu. [default: the best on this host]"
)
mesh_option = click.option(
    "--mesh", help="Draft for this Tenstorrent mesh, such as N300. [default: this host's]"
)


class BundleType(click.Path):
    """A bundle's folder, or a name that `ps` shows. A name also selects the state that it was served with."""

    def __init__(self) -> None:
        super().__init__(file_okay=False, readable=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Return the folder."""
        from ttbundle.operate.names import use_bundle

        return super().convert(use_bundle(os.fspath(value)), param, ctx)


def _open(context: click.Context, parameter: click.Parameter, folder: Path) -> object:
    from ttbundle.runtime.bundle import open_bundle

    return open_bundle(folder, os.environ)


bundle_argument = click.argument("bundle", type=BundleType())
opened_bundle_argument = click.argument("bundle", type=BundleType(), callback=_open)


def complete_spec(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """List the catalog's names, the specs and the folders that begin with what was typed."""
    import glob

    from ttbundle.spec.catalog import catalog

    paths = glob.glob(f"{glob.escape(typed)}*")  # noqa: PTH207 - keeps the spelling that was typed
    near = [path for path in paths if path.endswith(".toml") or Path(path).is_dir()]
    return sorted({*near, *(name for name in catalog() if name.startswith(typed))})


def note_spec(context: click.Context, parameter: click.Parameter, typed: str) -> str:
    """Record the SPEC argument as it was typed, for use in error hints."""
    point_hints_at(spec=typed)
    return typed


spec_argument = click.argument("spec", shell_complete=complete_spec, callback=note_spec)


def echo_json(value: object) -> None:
    """Print a value as JSON on standard output."""
    import json

    click.echo(json.dumps(value, indent=2, default=str))


def show(as_json: bool, value: object, text: str) -> None:
    """Print a command's result: `value` as JSON, or else `text`."""
    if as_json:
        echo_json(value)
    else:
        report(text)
