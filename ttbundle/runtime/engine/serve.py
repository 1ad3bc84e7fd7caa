"""`vllm serve` on the socket that the launcher claimed. This runs inside the installed environment."""

import atexit
import os
import signal
import socket
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.processes import open_files
from ttbundle.runtime.base.safe_fork import gc_paused
from ttbundle.runtime.engine import BOOTED_VERSIONS, ENGINE_MODULES, LISTENER, PLAIN, hooks
from ttbundle.runtime.engine.gate import Gate
from ttbundle.runtime.engine.owned import REFUSED_ARGUMENTS
from ttbundle.runtime.engine.prefork import prefork_engine


def main() -> None:
    """Serve with the arguments in `sys.argv`, using the start-up hooks if vLLM is one of BOOTED_VERSIONS."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The launcher keeps some signals blocked.
    listener = None
    if descriptor := os.environ.pop(LISTENER, None):
        listener = socket.socket(fileno=int(descriptor))
        listener.set_inheritable(False)
    gate, inherited, last_step = Gate(), open_files(), ExitStack()
    atexit.register(last_step.close)  # Registered before the handlers of vLLM and torch, it runs after them.
    if os.environ.get(PLAIN):
        _serve_plain(listener, gate)
    elif hooks.import_vllm():
        with _quick_exit(last_step):
            _serve_with_hooks(listener, gate, inherited)
    else:
        say(f"The start-up hooks are off: they are known to fit only vLLM {' and '.join(BOOTED_VERSIONS)}.")
        _serve_plain(listener, gate)


@contextmanager
def _quick_exit(last_step: ExitStack) -> Iterator[None]:
    """If the block ends in an orderly way, add to `last_step` an exit that skips unloading the modules."""
    api_server = os.getpid()
    try:
        yield
    except SystemExit as ending:
        if os.getpid() != api_server and isinstance(ending.code, int):  # This is the early fork.
            last_step.callback(hooks.exit_engine, ending.code)
        raise
    last_step.callback(hooks.exit_api_server)


def _serve_with_hooks(listener: socket.socket | None, gate: Gate, inherited: Collection[int]) -> None:
    with gc_paused():
        from vllm.entrypoints.cli import serve
        from vllm.entrypoints.serve.utils.api_utils import cli_env_setup

        hooks.inspect_models_in_a_fork()
        hooks.copy_tokenizer_meanwhile()
        hooks.skip_last_collection()
    cli_env_setup()
    modules = os.environ.get(ENGINE_MODULES, "").split(",")
    gate.stand_by(modules)
    prefork_engine(modules, inherited, listener)
    gate.wait_before_engine()
    args = parse(sys.argv[1:])
    if configure_logging := getattr(import_module("vllm.logger"), "configure_logging_from_args", None):
        configure_logging(args)
    serve.ServeSubcommand().validate(args)
    if listener:
        use_socket(listener)
    serve.ServeSubcommand().cmd(args)


def _serve_plain(listener: socket.socket | None, gate: Gate) -> None:
    from vllm.entrypoints.cli.main import main as vllm

    gate.stand_by()
    gate.wait()
    parse(sys.argv[1:])
    if listener:
        use_socket(listener)
    sys.argv[:1] = ["vllm", "serve"]
    vllm()


def parse(argv: Sequence[str]) -> Namespace:
    """Parse with vLLM's own parser, and exit as it does if a refused flag got in by an unknown spelling."""
    from vllm.entrypoints.cli import serve

    parser: ArgumentParser = serve.FlexibleArgumentParser(prog="vllm")
    serve.ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    args, defaults = (parser.parse_args(["serve", *words]) for words in (argv, argv[:1]))
    for flag, advice in REFUSED_ARGUMENTS.items():
        name = flag[2:].replace("-", "_")
        if getattr(args, name, None) != getattr(defaults, name, None):
            parser.error(f"run.sh does not take {flag}. Instead: {advice}.")
    return args


def use_socket(listener: socket.socket | None) -> None:
    """Make vLLM serve on `listener`, as it has no option for a socket that is already open."""
    from vllm.entrypoints.cli import serve

    # Which module opens the socket differs between vLLM's versions.
    opener = sys.modules.get(getattr(getattr(serve, "setup_server", None), "__module__", ""))
    if not hasattr(opener, "create_server_socket"):
        raise Failure(
            "this vLLM cannot be handed the launcher's socket",
            f"Set packages.vllm to {' or '.join(BOOTED_VERSIONS)}, or run what ./run.sh --print shows.",
        )
    vars(opener)["create_server_socket"] = lambda *_, **__: listener
