"""chat and bench."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from ttbundle.cli.common import cli, complete_spec, echo_json, json_option
from ttbundle.cli.operate import port_option
from ttbundle.runtime.base.console import print_table

if TYPE_CHECKING:
    from ttbundle.operate.bench import Result

_source = click.argument("source", metavar="BUNDLE|SPEC|MODEL", shell_complete=complete_spec)
_COUNT = click.IntRange(1, 10**7)


@cli.command()
@_source
@click.argument("prompt", required=False)
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--max-tokens", type=_COUNT, metavar="N", help="The longest answer.")
@click.option("--model", metavar="ID", help="Another id that the server has, such as a LoRA adapter's.")
@port_option
def chat(source: str, prompt: str | None, port: int | None, **options: Any) -> None:
    """Talk to a model, starting its server if need be.

    With PROMPT, or text on standard input, it prints one answer. With neither, it is a conversation.
    """
    from ttbundle.operate.chat import Conversation
    from ttbundle.operate.client import connect

    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.buffer.read().decode(errors="replace").rstrip("\n")
    if prompt is not None and not prompt.strip():
        raise click.UsageError("The prompt is empty. Give one, or use a terminal for a conversation.")
    conversation = Conversation(connect(source, port, os.environ), **options)
    if prompt:
        conversation.answer(prompt)
    else:
        conversation.converse()


@cli.command()
@_source
@click.option("--users", type=_COUNT, multiple=True, metavar="N", help="Requests at once; may be repeated.")
@click.option("--input-tokens", type=_COUNT, metavar="N", help="Each prompt's length. [default: 128]")
@click.option("--output-tokens", type=_COUNT, metavar="N", help="Each answer's length. [default: 128]")
@click.option("--requests", type=_COUNT, metavar="N", help="For each run. [default: 4 a user, at least 8]")
@port_option
@json_option
def bench(source: str, port: int | None, as_json: bool, **request: Any) -> None:
    """Measure a server under load, with one user and with a full batch. It starts one if need be."""
    from ttbundle.operate.bench import Request, bench
    from ttbundle.operate.client import connect

    results = bench(connect(source, port, os.environ), Request(**request), os.environ)
    if as_json:
        echo_json([result._asdict() for result in results])
        return
    for result in results:
        _show(result)


def _show(result: Result) -> None:
    tokens = {"in": result.input_tokens, "out": result.output_tokens}
    load = [f"{result.users} user{'s' * (result.users > 1)}", f"{result.requests} requests"]
    load += [f"{count} tokens {way}" for way, count in tokens.items() if count]
    target = result.target or {}
    rows = [
        ["", *result.latency_ms, "TARGET" * bool(target)],
        _row("time to first token, ms", result.first_token_ms, target.get("first_token_ms")),
        _row(
            "tokens/s per user", result.tokens_per_second_per_user, target.get("tokens_per_second_per_user")
        ),
        _row("whole request, ms", result.latency_ms, None),
    ]
    click.echo(", ".join(load))
    print_table([row for row in rows if row])
    in_all = f", {result.tokens_per_second:.1f} tokens/s" if result.tokens_per_second else ""
    click.echo(f"In all: {result.requests_per_second:.2f} requests/s{in_all}\n")


def _row(name: str, spread: Mapping[str, float] | None, target: float | None) -> Sequence[str]:
    if not spread:
        return ()
    return [name, *(f"{value:.1f}" for value in spread.values()), f"{target:.1f}" if target else ""]
