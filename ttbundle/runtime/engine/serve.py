"""`vllm serve`, on the socket that the launcher claimed, and with vLLM imported only once."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module

from ttbundle.runtime.base.processes import signal_on_parent_death
from ttbundle.runtime.engine import ENGINE_MODULES, LISTENER, PARSE_ONLY
from ttbundle.runtime.engine.fork import open_descriptors
from ttbundle.runtime.engine.prefork import keep_spare
from ttbundle.runtime.engine.shortcuts import importing_vllm, shortcuts


def main() -> None:
    listener = None
    if descriptor := os.environ.pop(LISTENER, None):
        signal_on_parent_death(signal.SIGTERM)
        listener = socket.socket(fileno=int(descriptor))
        listener.set_inheritable(False)
    inherited = open_descriptors()

    with shortcuts(), importing_vllm():
        from vllm.entrypoints.cli import serve
        from vllm.entrypoints.serve.utils.api_utils import cli_env_setup
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        # The API server, the engine and the inspection of the model would each import this.
        with suppress(ImportError):
            import_module("vllm.model_executor.model_loader")

    # Left frozen, ttnn's objects would each be reported as a leak, and bury the end of the log.
    atexit.register(gc.unfreeze)
    cli_env_setup()
    parse_only = bool(os.environ.get(PARSE_ONLY))
    if not parse_only:
        keep_spare(os.environ.get(ENGINE_MODULES, "").split(","), inherited, listener)

    command, parser = serve.ServeSubcommand(), FlexibleArgumentParser(prog="vllm")
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(["serve", *sys.argv[1:]])
    if configure_logging := getattr(import_module("vllm.logger"), "configure_logging_from_args", None):
        configure_logging(args)
    command.validate(args)
    # Which module opens the socket differs between vLLM's versions.
    setup = sys.modules[serve.setup_server.__module__]
    if parse_only:
        vars(setup)["create_server_socket"] = lambda *_, **__: None
        serve.setup_server(args, reuse_port=False)
        return
    if listener:
        vars(setup)["create_server_socket"] = lambda *_, **__: listener
    command.cmd(args)
