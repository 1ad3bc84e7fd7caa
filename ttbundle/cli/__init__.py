"""The command line. Each module here adds commands that parse, call one function and render.

They import that function inside the command, so that `--help` loads nothing but click.
"""

from __future__ import annotations

import gc
import os
import sys
from importlib import import_module
from pathlib import Path

import click

from ttbundle.cli.common import add_verbose_option, cli
from ttbundle.cli.help import add_examples
from ttbundle.runtime.base.errors import exit_code_of


def load_commands() -> click.Group:
    """Return the whole command line, with every module's commands."""
    for module in Path(__file__).parent.glob("[!_]*.py"):
        import_module(f"{__name__}.{module.stem}")
    add_verbose_option(cli)
    add_examples(cli)
    return cli


def _run() -> int | None:
    try:
        code: int | None = load_commands().main(prog_name="ttbundle", standalone_mode=False)
    except click.Abort:
        raise KeyboardInterrupt from None
    except click.ClickException as error:
        error.show()
        return error.exit_code
    return code


def main() -> None:
    """Run the command line, and exit with the command's code."""
    # Importing makes many objects and next to no garbage.
    gc.set_threshold(100_000)
    # pydantic would search every installed package for plugins, and let them see each spec.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    code = exit_code_of(_run)
    gc.freeze()  # Collecting it all at exit takes a tenth of a build's time.
    sys.exit(code)
