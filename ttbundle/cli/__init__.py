"""The command line. Each module here adds commands that parse, call one function and render.

They import that function inside the command, so that `--help` loads nothing but click.
"""

import gc
import os
import sys

from ttbundle.runtime.base.errors import BadUsage, exit_code_of


def _run() -> int | None:
    # A fast path: click is slow to import, and these forms of the everyday commands have no option to parse.
    # Each case must do what its command in run.py does when it is given no option.
    match sys.argv[1:]:
        case ["ps"]:
            from ttbundle.operate.ps import show_servers

            show_servers(os.environ)
            return 0
        case ["status", word] if not word.startswith("-"):
            from ttbundle.operate.names import use_bundle
            from ttbundle.runtime.bundle import open_bundle
            from ttbundle.runtime.supervise.display import show_status

            return show_status(open_bundle(use_bundle(word), os.environ), None, as_json=False)
        case ["exec", word, *args] if not word.startswith("-"):
            from ttbundle.operate.serve import exec_command

            exec_command(word, args)
    return _parse_and_run()


def _parse_and_run() -> int | None:
    import click

    from ttbundle.cli.common import cli

    try:
        code: int | None = cli.main(prog_name="ttbundle", standalone_mode=False)
    except click.Abort:
        raise KeyboardInterrupt from None
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "ttbundle"
        raise BadUsage(error.format_message(), f"See `{command} --help`.") from None
    return code


def main() -> None:
    """Run the command line, and exit with the command's code."""
    # Collect garbage less often: imports create many objects and almost no garbage.
    gc.set_threshold(100_000)
    # pydantic would search every installed package for plugins, and let them see each spec.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    code = exit_code_of(_run)
    gc.freeze()  # Skip the garbage collection at exit, which takes a tenth of a build's time.
    sys.exit(code)
