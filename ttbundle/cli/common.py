"""The command group, and the parameters that several commands share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from ttbundle import __version__
from ttbundle.cli.help import Group, all_commands
from ttbundle.runtime.base.console import VERBOSE
from ttbundle.runtime.base.hints import point_hints_at


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """Turn a model spec into a folder that serves vLLM's OpenAI API on Tenstorrent cards.

    SPEC is a catalog name (see `ttbundle list`) or a TOML file.
    BUNDLE is a folder made by `build`, or a name that `ps --all` shows.
    """


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
target_option = click.option(
    "--target", metavar="KIND", help="Draft for this target, such as cpu. [default: the best on this host]"
)
mesh_option = click.option(
    "--mesh", help="Draft for this Tenstorrent mesh, such as N300. [default: this host's]"
)


class BundleType(click.Path):
    """A bundle's folder, or a name that `ps` shows. A name also selects the state that it was served with."""

    def __init__(self) -> None:
        super().__init__(file_okay=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Return the folder."""
        if not os.path.lexists(value):
            from ttbundle.operate.names import locate

            value, variables = locate(os.fspath(value), os.environ)
            os.environ.update(variables)
        folder: Any = super().convert(value, param, ctx)
        point_hints_at(bundle=folder)
        return folder


bundle_argument = click.argument("bundle", type=BundleType())


def complete_spec(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """Catalog names, and the specs and folders that could follow."""
    import glob

    from ttbundle.spec.catalog import catalog

    paths = glob.glob(f"{glob.escape(typed)}*")  # noqa: PTH207 - keeps the spelling that was typed
    near = [path for path in paths if path.endswith(".toml") or Path(path).is_dir()]
    return sorted({*near, *(name for name in catalog() if name.startswith(typed))})


def note_spec(context: click.Context, parameter: click.Parameter, typed: str) -> str:
    """Have hints name the spec as it was typed."""
    point_hints_at(spec=typed)
    return typed


spec_argument = click.argument("spec", shell_complete=complete_spec, callback=note_spec)


def echo_json(value: object) -> None:
    """Print a value as JSON on standard output."""
    import json

    click.echo(json.dumps(value, indent=2, default=str))


def add_verbose_option(group: click.Group) -> None:
    """Give `--verbose` to a group and to every command below it."""
    for command in (group, *all_commands(group).values()):
        click.option(
            "--verbose",
            is_flag=True,
            expose_value=False,
            callback=lambda _context, _option, given: given and os.environ.update({VERBOSE: "1"}),
            help="Show each program that is run.",
        )(command)
