"""A stand-in `vllm` package: the entry points that the launcher calls, with vLLM's shape of processes.

STAND_IN (pass it with --env) chooses a misbehaviour. GET /about tells what the processes see.
STAND_IN_MODEL names a module of the adapter, whose `load` stands for loading the model.
"""

import argparse
import asyncio
import importlib
import io
import json
import mmap
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

__version__ = os.environ.get("STAND_IN_VERSION", "0.25.1")
MODE = os.environ.get("STAND_IN", "")
_COMPILER = "import time; sum(range(10**6)); time.sleep(0.3)"
IMPORTED_BY = os.getpid()
FlexibleArgumentParser = argparse.ArgumentParser
WorkerBase = type("WorkerBase", (), {})
_run_in_subprocess = maybe_make_thread_pool = None

__path__ = []
for name in (
    "entrypoints",
    "entrypoints.cli",
    "entrypoints.cli.main",
    "entrypoints.serve.utils.api_utils",
    "utils.argparse_utils",
    "logger",
    "renderers.hf",
    "distributed.parallel_state",
    "v1.engine.core",
    "v1.worker.worker_base",
    "model_executor.model_loader",
    "model_executor.models.registry",
):
    sys.modules[f"vllm.{name}"] = sys.modules[__name__]
serve = sys.modules[__name__]

if MODE == "unimportable":
    raise ImportError("this vLLM is broken")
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
    if MODE == "slow-engine":
        try:
            print("the engine has its chips open")
            time.sleep(600)
        finally:
            time.sleep(1)
            print("the engine has closed its chips")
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
        with suppress(EOFError):
            while True:
                for _ in range(pipe.recv()):
                    subprocess.run([sys.executable, "-c", _COMPILER], check=True)
                pipe.send(None)
        time.sleep(600)


class ServeSubcommand:
    def subparser_init(self, subparsers):
        parser = subparsers.add_parser("serve", add_help=False)
        parser.add_argument("--help", type=lambda _: sys.exit(parser.print_help()))
        parser.add_argument("model")
        parser.add_argument("--port", type=int)
        parser.add_argument("--enforce-eager", action="store_true")
        parser.add_argument("--no-enable-prefix-caching", action="store_true")
        for flag in (
            *("host", "served-model-name", "shutdown-timeout", "disable-access-log-for-endpoints"),
            *("allowed-origins", "max-model-len", "max-num-seqs", "middleware", "additional-config"),
            *("block-size", "dtype", "max-num-batched-tokens", "chat-template", "tensor-parallel-size"),
            "data-parallel-size",
        ):
            parser.add_argument(f"--{flag}")

    def validate(self, args):
        pass

    def cmd(self, args):
        listener = setup_server(args, reuse_port=False)
        if not args.data_parallel_size:
            self.api_server(args, listener)
            return
        context, count = multiprocessing.get_context("spawn"), int(args.data_parallel_size)
        servers = [context.Process(target=self.api_server, args=(args, listener)) for _ in range(count)]
        signal.signal(signal.SIGTERM, lambda *_: [each.terminate() for each in servers])
        for step in (context.Process.start, context.Process.join):
            for each in servers:
                step(each)

    def api_server(self, args, listener):
        print("loading with key", os.environ.get("VLLM_API_KEY"))
        if Path(os.environ.get("STAND_IN_BROKEN_IF", "/nowhere")).exists():
            sys.exit("RuntimeError: broken")
        if "STAND_IN_ERROR" in os.environ:
            print(os.environ["STAND_IN_ERROR"])
            sys.exit(7)
        os.environ["OMP_NUM_THREADS" if MODE == "rebind" else "LOCAL_WORLD_SIZE"] = "1"
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=engine, args=(theirs,), daemon=True)
        if MODE == "slow-engine":  # vLLM hangs in its clean-up if it is stopped after a loading engine ended.
            signal.signal(signal.SIGTERM, lambda *_: time.sleep(600))
        process.start()
        about = ours.recv() | {"server": os.getpid(), "supervisor": os.getppid(), "argv": sys.argv[1:]}
        about |= {"env": dict(os.environ), "cwd": str(Path.cwd()), "nice": os.nice(0)}
        about |= {"cpus": sorted(os.sched_getaffinity(0))}
        if module := os.environ.get("STAND_IN_MODEL"):
            sys.path += map(str, Path(os.environ["EXTRA_MODELS_DIR"]).iterdir())
            about["model"] = importlib.import_module(module).load(args)

        client = EngineClient(process, ours)

        def leave(*_):
            print("closing gently" if not client.requests else "closing with requests under way")
            process.terminate()
            os._exit(0)

        signal.signal(signal.SIGTERM, signal.SIG_IGN if MODE == "stubborn" else leave)
        print("engine is up")
        while MODE == "slow":
            time.sleep(1)
        time.sleep(float(os.environ.get("STAND_IN_LOAD_SECONDS", 0)))
        handler = _handler(about, client)
        server = ThreadingHTTPServer(None, handler, bind_and_activate=False)
        if MODE != "unguarded":
            server.RequestHandlerClass = _behind_middleware(server, args.middleware, client)
        listener.setblocking(False)  # Another version may accept the connection first.
        server.socket = listener
        server.serve_forever(0.05)
        time.sleep(600)


def main():
    command, parser = ServeSubcommand(), FlexibleArgumentParser(prog="vllm")
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    command.cmd(parser.parse_args(sys.argv[1:]))


class EngineClient:
    """As in vLLM, the engine's process answers between two steps, and not while it is frozen."""

    def __init__(self, process, pipe):
        self.process, self.pipe, self.turn = process, pipe, threading.Lock()
        self.steps = self.requests = 0

    def step(self, compilers=0):
        with self.turn:
            self.steps += 1
            self.pipe.send(compilers)
            self.pipe.recv()

    async def is_sleeping(self):
        await asyncio.to_thread(self.step)


def _handler(about, client):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if client.process.is_alive():
                self.answer(200, about | {"steps": client.steps, "requests": client.requests})
            else:
                self.answer(503)

        def do_POST(self):
            """The body may ask for "seconds" of short steps, or one step that runs so many "compilers"."""
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if request.get("stream") and "messages" in request:
                self.stream(request["messages"])
                return
            if request.get("stream"):
                self.stream_completion(request.get("seconds", 0))
                return
            done_at = time.monotonic() + request.get("seconds", 0)
            client.requests += 1
            step = threading.Thread(target=client.step, args=(request.get("compilers", 0),), daemon=True)
            step.start()
            while step.is_alive() or time.monotonic() < done_at:
                if select.select([self.connection], [], [], 0.005)[0]:
                    client.requests -= 1  # Its client has gone.
                    return
            client.requests -= 1
            choice = {"text": "Paris", "message": {"role": "assistant", "content": "Paris"}}
            self.answer(500 if MODE == "mute" else 200, {"choices": [choice]})

        def stream_completion(self, seconds):
            """Send "Paris" a letter at a time, each from a step of the engine."""
            self.send_response(200)
            self.end_headers()
            client.requests += 1
            for letter in "Paris":
                time.sleep(seconds / 5)
                client.step()
                self.wfile.write(f"data: {json.dumps({'choices': [{'text': letter}]})}\n\n".encode())
            client.requests -= 1
            self.wfile.write(b"data: [DONE]\n\n")

        def stream(self, messages):
            """Repeat the whole conversation, a turn at a time. The turn "die" cuts the answer off."""
            self.send_response(200)
            self.end_headers()
            for text in (message["content"] for message in messages):
                if text == "die":
                    return
                event = {"choices": [{"delta": {"content": f"<{text}>"}}]}
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

        def answer(self, status, value=None):
            body = json.dumps(value).encode() if value else b""
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    return Handler


def _behind_middleware(http, middleware, client):
    """Make a handler the ASGI app behind the middleware. /about is for tests, and passes it by."""
    loop, connections = asyncio.new_event_loop(), set()
    # vLLM's uvloop keeps a connection that it accepted just before its server closed. asyncio would drop it.
    asyncio.Server._attach = asyncio.Server._detach = lambda *_: None
    loop.set_default_executor(ThreadPoolExecutor(64))
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def app(scope, receive, send):
        if request := scope.get("request"):
            request.rfile = io.BytesIO((await receive())["body"])
            del request.headers["content-length"]
            request.headers["content-length"] = str(len(request.rfile.getvalue()))
            await asyncio.to_thread(getattr(request, f"do_{request.command}"))

    module, _, name = middleware.rpartition(".")
    outermost = getattr(importlib.import_module(module), name)(app)

    class Protocol(asyncio.Protocol):
        def __init__(self, config, server_state, app_state):
            pass

        def connection_made(self, transport):
            connection = transport.get_extra_info("socket").dup()
            transport.abort()
            connection.setblocking(True)
            http.process_request(connection, None)

    server = SimpleNamespace(
        server_state=SimpleNamespace(connections=connections),
        servers=[SimpleNamespace(close=http.shutdown)],
        config=SimpleNamespace(http_protocol_class=Protocol, ssl=None, backlog=2048),
        lifespan=SimpleNamespace(state={}),
    )
    vllm = SimpleNamespace(state=SimpleNamespace(server=server, engine_client=client))
    asyncio.run_coroutine_threadsafe(outermost({"type": "lifespan", "app": vllm}, None, None), loop).result()

    class Guarded(http.RequestHandlerClass):
        transport = property(lambda self: self)

        def abort(self):
            if hasattr(self, "body"):
                self.connection.shutdown(socket.SHUT_RDWR)

        def handle(self):
            connections.add(self)
            try:
                super().handle()
            finally:
                connections.remove(self)

        def parse_request(self):
            if not (parsed := super().parse_request()) or self.path == "/about":
                return parsed
            self.body = self.rfile.read(int(self.headers["content-length"] or 0))
            headers = [(name.lower().encode(), value.encode()) for name, value in self.headers.items()]
            scope = {"type": "http", "method": self.command, "path": self.path, "headers": headers}
            call = outermost(scope | {"request": self}, self.receive, self.send)
            with suppress(ConnectionError):
                asyncio.run_coroutine_threadsafe(call, loop).result()
            return False

        async def receive(self):
            return {"type": "http.request", "body": self.body}

        async def send(self, message):
            if "status" in message:
                self.send_response(message["status"])
                self.end_headers()
            self.wfile.write(message.get("body", b""))

    return Guarded
