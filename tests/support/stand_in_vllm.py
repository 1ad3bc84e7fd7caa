"""A stand-in `vllm` package: the entry points that the launcher calls, with vLLM's shape of processes.

STAND_IN (pass it with --env) chooses a misbehaviour. GET /about tells what the processes see.
STAND_IN_MODEL names a module of the adapter, whose `load` stands for loading the model.
"""

import argparse
import importlib
import json
import mmap
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODE = os.environ.get("STAND_IN", "")
IMPORTED_BY = os.getpid()
FlexibleArgumentParser = argparse.ArgumentParser

__path__ = []
for name in (
    "entrypoints",
    "entrypoints.cli",
    "entrypoints.serve.utils.api_utils",
    "utils.argparse_utils",
    "logger",
):
    sys.modules[f"vllm.{name}"] = sys.modules[__name__]
serve = sys.modules[__name__]

if MODE == "thread":
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
if MODE == "handle":
    HANDLE = socket.socket()


def cli_env_setup():
    pass


def create_server_socket(address, reuse_port):
    return socket.create_server(address)


def setup_server(args, reuse_port):
    return create_server_socket((args.host, args.port), reuse_port=reuse_port)


def engine(pipe):
    if MODE == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
    shared = Path(f"/dev/shm/psm_stand_in_{os.getpid()}")
    shared.write_bytes(b"x")
    with shared.open("r+b") as file, mmap.mmap(file.fileno(), 1):
        pipe.send(
            {
                "engine": os.getpid(),
                "stray": stray.pid,
                "shared": str(shared),
                "imported_again": os.getpid() == IMPORTED_BY,
                "engine_env": dict(os.environ),
            }
        )
        time.sleep(600)


class ServeSubcommand:
    def subparser_init(self, subparsers):
        parser = subparsers.add_parser("serve")
        sys.argv = [word.removesuffix("=all") for word in sys.argv]
        parser.add_argument("model")
        parser.add_argument("--port", type=int)
        parser.add_argument("--enforce-eager", action="store_true")
        for flag in (
            *("host", "served-model-name", "shutdown-timeout", "disable-access-log-for-endpoints"),
            *("allowed-origins", "max-model-len", "max-num-seqs", "middleware", "additional-config"),
            *("block-size", "dtype", "max-num-batched-tokens", "chat-template"),
        ):
            parser.add_argument(f"--{flag}")

    def validate(self, args):
        pass

    def cmd(self, args):
        listener = setup_server(args, reuse_port=False)
        print("loading with key", os.environ.get("VLLM_API_KEY"))
        if "STAND_IN_ERROR" in os.environ:
            print(os.environ["STAND_IN_ERROR"])
            sys.exit(7)
        os.environ["OMP_NUM_THREADS" if MODE == "rebind" else "SET_LATE"] = "1"
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=engine, args=(theirs,))
        process.start()
        about = ours.recv() | {"server": os.getpid(), "supervisor": os.getppid(), "argv": sys.argv[1:]}
        about |= {"env": dict(os.environ), "cwd": str(Path.cwd()), "nice": os.nice(0)}
        about |= {"cpus": sorted(os.sched_getaffinity(0))}
        if module := os.environ.get("STAND_IN_MODEL"):
            sys.path += map(str, Path(os.environ["EXTRA_MODELS_DIR"]).iterdir())
            about["model"] = importlib.import_module(module).load(args)

        def leave(*_):
            print("closing gently")
            process.terminate()
            os._exit(0)

        signal.signal(signal.SIGTERM, signal.SIG_IGN if MODE == "stubborn" else leave)
        print("engine is up")
        while MODE == "slow":
            time.sleep(1)
        time.sleep(float(os.environ.get("STAND_IN_LOAD_SECONDS", 0)))
        server = ThreadingHTTPServer(None, _handler(about, process), bind_and_activate=False)
        server.socket = listener
        server.serve_forever()


def _handler(about, process):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200 if process.is_alive() else 503, about)

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            while Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] == "T":
                time.sleep(0.2)  # As in vLLM, no answer comes while the engine is frozen.
            choice = {"text": "Paris", "message": {"role": "assistant", "content": "Paris"}}
            self.answer(500 if MODE == "mute" else 200, {"choices": [choice]})

        def answer(self, status, value):
            body = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    return Handler
