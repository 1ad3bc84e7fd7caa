"""`--watch-port`: serves one web page, and the run as JSON. No request can choose a file to read."""

import base64
import hashlib
import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socket import socket
from threading import Event, Thread

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.engine.exposure import KEY, Exposure, claim_port, host_address, with_key
from ttbundle.runtime.engine.guard import Rules, refusal
from ttbundle.smoke.journal import Journal
from ttbundle.smoke.results import RUNNING, as_json, figures_line, tally

_LINGER_SECONDS = 2
"""How long to keep serving after the run, so that an open page, which polls each second, gets the verdict."""


class _Server(ThreadingHTTPServer):
    def __init__(self, listener: socket, rules: Rules, journal: Journal) -> None:
        super().__init__(("", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.rules, self.journal = listener, rules, journal
        self.page = Path(__file__).with_name("watch.html").read_bytes()
        self.watched = Event()


def _policy(page: bytes) -> str:
    """Return a Content-Security-Policy that allows only the page's own script and style."""
    own = [
        f"{tag.decode()}-src 'sha256-{base64.b64encode(hashlib.sha256(text).digest()).decode()}'"
        for tag, text in re.findall(rb"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    ]
    return "; ".join(
        ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'", *own]
    )


def _as_bearer(authorization: str) -> str:
    """Turn a Basic auth password into a bearer token, since a browser can send a key only as a password."""
    scheme, _, login = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return f"Bearer {base64.b64decode(login).decode().partition(':')[2]}"
    return authorization


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        headers["authorization"] = _as_bearer(headers.get("authorization", ""))
        path, journal = self.path.partition("?")[0], self.server.journal
        if refused := refusal(self.server.rules, "GET", path, headers):
            self._send(refused.status, "text/plain", refused.message.encode())
        elif path == "/":
            self._send(200, "text/html", self.server.page)
        elif path == "/run.json":
            run = journal.now()
            shown = {"phase": journal.clean(journal.phase), "tally": tally(run), "speed": figures_line(run)}
            self._send(200, "application/json", json.dumps(as_json(run) | shown).encode())
            if run.state == RUNNING:
                self.server.watched.set()
        else:
            self._send(404, "text/plain", b"There is only / and /run.json.")

    def _send(self, status: int, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", _policy(self.server.page))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        if status == 401:
            self.send_header("WWW-Authenticate", 'Basic realm="The API key is the password"')
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def watch_page(
    host: str, port: int, no_auth: bool, environ: Mapping[str, str], journal: Journal
) -> Iterator[None]:
    """Serve the page while the block runs, under the same rules for hosts and keys as a model's server."""
    try:
        exposure = with_key(Exposure(host_address("--watch-host", host), port, ""), environ, no_auth=no_auth)
        listener = claim_port(exposure.host, exposure.port, "--watch-")
    except Failure as failure:
        raise type(failure)(f"the watch page: {failure.message}", failure.hint) from None
    with _Server(listener, Rules(key=exposure.key, no_auth=no_auth), journal) as server:
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        login = f" (any user name; the password is {KEY})" if exposure.key else ""
        journal.say(f"Watch at {exposure._replace(port=listener.getsockname()[1]).url}/{login}")
        try:
            yield
            if server.watched.is_set():
                time.sleep(_LINGER_SECONDS)
        finally:
            server.shutdown()
