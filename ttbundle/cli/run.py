"""The commands that start servers, talk to them and look after them."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ttbundle.cli.common import (
    cli,
    complete_spec,
    echo_json,
    json_option,
    mesh_option,
    note_spec,
    opened_bundle_argument,
    port_option,
    target_option,
    wheel_option,
)
from ttbundle.cli.help import Command

if TYPE_CHECKING:
    from ttbundle.runtime.bundle import Bundle

_source = click.argument(
    "word", metavar="MODEL|SPEC|BUNDLE", shell_complete=complete_spec, callback=note_spec
)
_COUNT = click.IntRange(1, 10**7)


class _WithRunOptions(Command):
    """A command whose help also lists run.sh's options. They are imported only to print the help."""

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
@_source
# There is no -o, since click would match the "o" in vLLM's short flags, such as -cc.mode.
@click.option("--output", type=click.Path(path_type=Path), help="The bundle's folder. [default: ./<name>]")
@wheel_option
@target_option
@mesh_option
@click.option("--reload", is_flag=True, help="Rebuild and restart whenever the spec or its code changes.")
@click.argument("args", nargs=-1, type=click.UNPROCESSED, metavar="[VLLM ARGUMENTS]")
def serve(reload: bool, args: Sequence[str], **source: Any) -> int:
    """Serve a model, a spec or a bundle, building and installing as needed.

    A MODEL is a Hub repo or a folder. Its spec is drafted here as by `init`, and used again the next time.
    The options under "Serving" and below are those of the bundle's run.sh. Any others go to vLLM.
    """
    from ttbundle.operate.serve import ToServe, serve

    return serve(ToServe(**source), args, os.environ, reload=reload)


# Everything after BUNDLE, including `--`, is left for run.sh's parser.
@cli.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("word", metavar="BUNDLE")
@click.argument("args", nargs=-1, type=click.UNPROCESSED, metavar="[RUN.SH OPTIONS] [-- COMMAND]")
@click.pass_context
def execute(context: click.Context, word: str, args: Sequence[str]) -> None:
    """Run a command, or a shell, with the server's environment, adapter and locked devices.

    It runs in this directory and terminal, and its exit code is passed on. The options are those of a start,
    such as --mock-mesh, --profile NAME, --env KEY=VALUE, --wait SECONDS and --keep-tensors.
    """
    from ttbundle.operate.serve import exec_command

    exec_command(word, args)
    click.echo(context.get_help())


@cli.command()
@_source
@click.argument("prompt", required=False)
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--max-tokens", type=_COUNT, metavar="N", help="The longest answer.")
@click.option("--model", metavar="ID", help="Another id that the server has, such as a LoRA adapter's.")
@port_option
def chat(word: str, prompt: str | None, port: int | None, **options: Any) -> None:
    """Talk to a model, starting its server if need be.

    With PROMPT, or text on standard input, it prints one answer. With neither, it is a conversation.
    """
    from ttbundle.operate.chat import Conversation
    from ttbundle.operate.serve import connect

    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.buffer.read().decode(errors="replace").rstrip("\n")
    if prompt is not None and not prompt.strip():
        raise click.UsageError("The prompt is empty. Give one, or use a terminal for a conversation.")
    _, _, client = connect(word, port, os.environ)
    conversation = Conversation(client, **options)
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
def bench(word: str, as_json: bool, **request: Any) -> None:
    """Measure a server under load, with one user and with a full batch. It starts one if need be."""
    from ttbundle.operate.bench import bench, print_results

    results = bench(word, os.environ, **request)
    if as_json:
        echo_json(results)
    else:
        print_results(results)


@cli.command()
@click.option("-a", "--all", "everything", is_flag=True, help="Add the bundles that are stopped, and sizes.")
@json_option
def ps(everything: bool, as_json: bool) -> None:
    """List your servers on this host. Each name works as a BUNDLE, from any directory."""
    from ttbundle.operate.ps import show_servers

    show_servers(os.environ, everything=everything, as_json=as_json)


@cli.command()
@opened_bundle_argument
@port_option
@json_option
def status(bundle: Bundle, port: int | None, as_json: bool) -> int:
    """Show a bundle's servers. Exits 0 only if ready."""
    from ttbundle.runtime.supervise.display import show_status

    return show_status(bundle, port, as_json=as_json)


@cli.command()
@opened_bundle_argument
@port_option
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the server ends.")
def logs(bundle: Bundle, port: int | None, follow: bool) -> int:
    """Print a server's log."""
    from ttbundle.runtime.supervise.display import show_log

    return show_log(bundle, port, follow=follow)


@cli.command()
@opened_bundle_argument
@port_option
@click.option("--force", is_flag=True, help="Kill it at once. This can leave chips needing a reset.")
@json_option
def stop(bundle: Bundle, port: int | None, force: bool, as_json: bool) -> int:
    """Stop a server gently, and wait until it is gone."""
    from ttbundle.runtime.supervise.display import stop_server

    return stop_server(bundle, port, force=force, as_json=as_json)


@cli.command()
@opened_bundle_argument
@port_option
@json_option
def restart(bundle: Bundle, port: int | None, as_json: bool) -> int:
    """Switch a server to what was rebuilt, pulled or unpacked, and lose no request.

    It keeps its arguments, key, port and pid. If the new version does not come up, the old one serves.
    """
    from ttbundle.runtime.supervise.display import restart_server

    return restart_server(bundle, port, back=False, as_json=as_json)


@cli.command()
@opened_bundle_argument
@port_option
@json_option
def rollback(bundle: Bundle, port: int | None, as_json: bool) -> int:
    """Have a server go back to the version that it served before its last restart."""
    from ttbundle.runtime.supervise.display import restart_server

    return restart_server(bundle, port, back=True, as_json=as_json)
