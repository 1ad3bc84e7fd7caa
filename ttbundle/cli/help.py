"""The help: commands grouped by the work that they do, each with an example."""

import os
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from ttbundle.runtime.base.console import VERBOSE
from ttbundle.runtime.base.errors import after_closed_pipe

GROUPS = {
    "Run": {
        "serve": "HuggingFaceTB/SmolLM2-135M-Instruct --detach",
        "chat": 'smollm2 "What is the capital of France?"',
        "ps": "--all",
        "status": "smollm2",
        "logs": "smollm2 --follow",
        "stop": "smollm2",
        "restart": "smollm2",
        "rollback": "smollm2",
        "bench": "smollm2",
        "list": "--supported",
    },
    "Author": {
        "init": "./my-fine-tune --name mine",
        "check": "mine.toml",
        "lock": "mine.toml",
        "build": "mine.toml --install",
        "exec": "./mine --mock-mesh -- pytest",
        "smoke": "./mine --tier full",
        "import": "./tt-model-bundle",
        "schema": "> spec.schema.json",
    },
    "Ship": {
        "pack": "./mine --weights --warm",
        "unpack": "mine.tar.zst",
        "push": "./mine my-org/mine",
        "pull": "my-org/mine",
        "export": "systemd ./mine -o mine.service",
        "register": "./mine",
    },
    "Maintain": {
        "doctor": "./mine",
        "verify": "./mine --repair",
        "caches": "./mine --prune",
        "cache": "prune --days 7",
    },
}
"""Each command, with the arguments of its example."""
SUBCOMMANDS = {
    "export systemd": "./mine -o mine.service",
    "export container": "./mine -o Containerfile",
    "export kubernetes": "./mine --image registry.example/mine:1",
    "export llama-swap": "./mine ./other -o llama-swap.yaml",
    "export sbom": "./mine -o sbom.json",
    "cache info": "--json",
    "cache prune": "--days 7",
}
_verbose_option = click.option(
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=lambda _context, _option, given: given and os.environ.update({VERBOSE: "1"}),
    help="Show each program that is run.",
)


class Command(click.Command):
    """A command that takes --verbose, and whose help ends with its example."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        _verbose_option(self)

    def get_help(self, ctx: click.Context) -> str:
        """Return the help without click's numeric ranges, which are clutter. An error still shows them."""
        return re.sub(r"\s+\[[\d<=>]*x[\d<=>]+\]", "", super().get_help(ctx))

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the example."""
        name = ctx.command_path.partition(" ")[2]
        for examples in (*GROUPS.values(), SUBCOMMANDS):
            if name in examples:
                formatter.write(f"\nExample:\n  ttbundle {name} {examples[name]}\n")
        super().format_epilog(ctx, formatter)


class Group(Command, click.Group):
    """Lists its commands with their whole summaries, and the top-level ones by kind of work."""

    command_class, group_class = Command, type

    def invoke(self, ctx: click.Context) -> Any:
        """Run a command, and handle a broken pipe, which click would turn into a failure's exit code."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            return after_closed_pipe()

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Return a command. Look in run.py first, so that its commands need not import the other modules."""
        import_module("ttbundle.cli.run")
        if cmd_name not in self.commands:
            self.list_commands(ctx)
        return self.commands.get(cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Import every module of this folder, and name the commands."""
        for module in Path(__file__).parent.glob("[!_]*.py"):
            import_module(f"ttbundle.cli.{module.stem}")
        return list(self.commands)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the sections of commands."""
        width = max(map(len, self.list_commands(ctx)))
        for title, names in ({"Commands": self.commands} if ctx.parent else GROUPS).items():
            rows = [(f"{name:{width}}", self.commands[name].get_short_help_str(999)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)
