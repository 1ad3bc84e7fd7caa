"""The help: commands grouped by the work that they do, each with an example."""

from __future__ import annotations

import click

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
_FIRST_MINUTE = """\b
To begin:
  ttbundle serve HuggingFaceTB/SmolLM2-135M-Instruct --detach
  ttbundle chat smollm2-135m-instruct

`ttbundle COMMAND --help` has each command's options and an example."""


class Group(click.Group):
    """Lists its commands with their whole summaries, and the top-level ones by kind of work."""

    group_class = type

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the sections of commands."""
        width = max(map(len, self.commands))
        for title, names in ({"Commands": self.commands} if ctx.parent else GROUPS).items():
            commands = (self.commands[name] for name in names)
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{each.name:{width}}", each.get_short_help_str(999)) for each in commands]
                )


def add_examples(cli: click.Group) -> None:
    """End each command's help with its example."""
    cli.epilog = _FIRST_MINUTE
    examples = {name: args for group in GROUPS.values() for name, args in group.items()} | SUBCOMMANDS
    for name, command in all_commands(cli).items():
        command.epilog = f"\b\nExample:\n  ttbundle {name} {examples.get(name, '--help')}"


def all_commands(group: click.Command, prefix: str = "") -> dict[str, click.Command]:
    """Return every command below a group, by the words that name it."""
    found: dict[str, click.Command] = {}
    for name, command in getattr(group, "commands", {}).items():
        found |= {prefix + name: command, **all_commands(command, f"{prefix}{name} ")}
    return found
