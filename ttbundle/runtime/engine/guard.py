"""The guard, our outermost ASGI middleware. vLLM itself checks the key on only some routes, and no Origin."""

import asyncio
import hmac
import json
import os
import socket
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ttbundle.runtime.engine import GUARD, pulse
from ttbundle.runtime.engine.exposure import KEY, address
from ttbundle.runtime.engine.greedy import as_greedy, constraints, generates, sampling_settings

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
_CONTROL = "/scale_elastic_ep"
"""The one route that changes the server and is on by default. Even when it fails, it resets the metrics."""
_ACCEPT_SECONDS = 0.2
"""How long a newly accepted connection may take to appear in uvicorn's list of connections."""
_KEEP_ALIVE_SECONDS = 6
"""Just over the 5 s after which vLLM closes an idle connection. Closing sooner could race with a request."""


class Refusal(NamedTuple):
    """The error that a request gets in place of an answer."""

    status: int
    kind: str
    message: str


_STOPPING = Refusal(503, "ServiceUnavailable", "This server is stopping.")
_STALLED = Refusal(503, "ServiceUnavailable", "This server's engine has work to do, and makes no progress.")


class Rules(NamedTuple):
    """Who may call the server, and what it does with their requests."""

    key: str = ""
    origins: Sequence[str] = ()
    no_auth: bool = False
    identity: Mapping[str, str] = {}
    """What is served, for `x-ttbundle-*` headers: a model's name does not tell two revisions apart."""
    greedy: str | None = None
    """With a drafter, what to do with a request for sampling: "refuse" it, or "force" it to be greedy."""
    sampling_profile: str | None = None


def refusal(rules: Rules, method: str, path: str, headers: Mapping[str, str]) -> Refusal | None:
    """Return why this caller is turned away, or None if it may come in."""
    host, origin = headers.get("host", "").lower(), headers.get("origin")
    # A web page can point its own name at this host (DNS rebinding), and so become the "same origin".
    trusted = bool(rules.key) or _cannot_be_rebound(host)
    if not (trusted or rules.no_auth):
        return Refusal(
            403, "Forbidden", f"This server answers only to its address. To call it {host}, set {KEY}."
        )
    if origin is None:
        # An image or script tag sends no Origin.
        foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        foreign = foreign and headers.get("sec-fetch-mode") != "navigate"
    else:
        own = trusted and origin.partition("://")[2] == host
        foreign = not own and origin not in rules.origins
    # CORS alone would hide the answer from such a page, but still run a "simple" request or a websocket.
    if foreign and "*" not in rules.origins:
        return Refusal(403, "Forbidden", "Web pages may not call this server. --allowed-origins lets one in.")
    # A browser's CORS preflight carries no key, so it needs none if its origin is allowed.
    let_in = origin is not None and (origin in rules.origins or "*" in rules.origins)
    preflight = let_in and method == "OPTIONS" and "access-control-request-method" in headers
    if not rules.key and path == _CONTROL:
        return Refusal(403, "Forbidden", f"This route changes the server. To call it, set {KEY}.")
    if not rules.key or preflight or (path == "/health" and method in ("GET", "HEAD")):
        return None
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(token.encode(), rules.key.encode()):
        return None
    return Refusal(401, "Unauthorized", "Send the server's API key as 'Authorization: Bearer <key>'.")


def _cannot_be_rebound(host: str) -> bool:
    name = host.partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return name in ("", "localhost") or name.endswith(".localhost") or bool(address(name))
    except ValueError:
        return False


class Reporter:
    """Tells the launcher whether the engine is making progress, and follows the launcher's orders."""

    def __init__(self) -> None:
        self.order = pulse.SERVE
        self.requests = 0
        self.had_work = False
        """Whether a request has ended since the last call of `_ask_engine`."""
        self.active_at = 0.0
        """When the last request ended, or the last order came."""
        self._accepting: asyncio.Task[None] | None = None

    async def report(self, app: Any) -> None:
        """Report for as long as the server runs, unless it was started by hand and has no launcher."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as launcher:
            launcher.setblocking(False)
            launcher.bind("")
            if launcher.connect_ex(f"{os.environ['TMPDIR']}/{pulse.SOCKET}"):
                return
            asyncio.get_running_loop().add_reader(launcher, self._obey, launcher, app)
            question: asyncio.Task[None] | None = None
            try:
                while True:
                    # The probe stays pending after its requests end, so client timeouts cannot hide a hang.
                    moving = question is None or question.done()
                    self._send(launcher, app, moving)
                    if moving and (self.requests or self.had_work):
                        self.had_work, question = False, asyncio.create_task(_ask_engine(app))
                    await asyncio.sleep(pulse.PULSE_SECONDS)
            finally:
                asyncio.get_running_loop().remove_reader(launcher)

    def _send(self, launcher: socket.socket, app: Any, moving: bool) -> None:
        requests, idle = self.requests, time.monotonic() - self.active_at
        if self.order == pulse.RETIRE and idle < _KEEP_ALIVE_SECONDS:  # Open connections may send more.
            requests += len(app.state.server.server_state.connections) + (idle < _ACCEPT_SECONDS)
        with suppress(OSError):
            launcher.send(json.dumps(pulse.Pulse(self.order, requests, moving)).encode())

    def _obey(self, launcher: socket.socket, app: Any) -> None:
        with suppress(OSError):
            order, descriptors, _, _ = socket.recv_fds(launcher, pulse.LONGEST_MESSAGE, 1)
            for listener in (socket.socket(fileno=each) for each in descriptors):
                listener.set_inheritable(False)
                if not self._accepting:
                    self._accepting = asyncio.create_task(_accept_on(listener, app.state.server))
            if order.decode() != self.order:
                self.order, self.active_at = order.decode(), time.monotonic()
                self._send(launcher, app, False)
        if self.order == pulse.RETIRE:  # The socket stays open in the launcher, so clients queue there.
            for server in getattr(app.state.server, "servers", ()):
                server.close()
        if self.order == pulse.HANG_UP:  # vLLM aborts the requests whose client is gone.
            for connection in list(app.state.server.server_state.connections):
                connection.transport.abort()


async def _accept_on(listener: socket.socket, uvicorn: Any) -> None:
    """Serve on one more socket, just as uvicorn does on those that it started with."""
    config = uvicorn.config
    protocol = partial(
        config.http_protocol_class,
        config=config,
        server_state=uvicorn.server_state,
        app_state=uvicorn.lifespan.state,
    )
    loop = asyncio.get_running_loop()
    server = await loop.create_server(protocol, sock=listener, ssl=config.ssl, backlog=config.backlog)
    uvicorn.servers.append(server)


async def _ask_engine(app: Any) -> None:
    """Return once the engine has finished a step.

    The engine answers this question from its main loop, between two steps, and runs no model for it.
    """
    with suppress(Exception):  # An engine that has died is not a hung one, and /health reports it.
        await app.state.engine_client.is_sleeping()


class Guard:
    """Checks each request before vLLM sees it."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._rules = Rules(key=os.environ.get(KEY, ""), **json.loads(os.environ[GUARD]))
        self._reporter = Reporter()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._reporting = asyncio.create_task(self._reporter.report(scope["app"]))
            return await self._app(scope, receive, send)
        method, path = scope.get("method", ""), scope["path"].removeprefix(scope.get("root_path", ""))
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        if self._reporter.order == pulse.RETIRE:
            send = _with_headers(send, {"connection": "close"})
        refused = refusal(self._rules, method, path, headers) or self._unavailable(path)
        if refused:
            return await _refuse(scope, send, refused)
        if path == "/v1/models":
            identity = self._rules.identity.items()
            send = _with_headers(send, {f"x-ttbundle-{name}": value for name, value in identity})
        if method in ("GET", "HEAD", "OPTIONS"):
            return await self._app(scope, receive, send)
        self._reporter.requests += 1
        try:
            return await self._work(path, scope, receive, send)
        finally:
            self._reporter.requests -= 1
            self._reporter.had_work, self._reporter.active_at = True, time.monotonic()

    def _unavailable(self, path: str) -> Refusal | None:
        if self._reporter.order in (pulse.DRAIN, pulse.HANG_UP):
            return _STOPPING
        return _STALLED if self._reporter.order == pulse.UNHEALTHY and path == "/health" else None

    async def _work(self, path: str, scope: Message, receive: Receive, send: Send) -> None:
        if self._rules.greedy and scope.get("method") == "POST" and generates(path):
            body = self._greedy(await _read(receive))
            if isinstance(body, Refusal):
                return await _refuse(scope, send, body)
            scope, receive = _with_body(scope, receive, body)
        return await self._app(scope, receive, send)

    def _greedy(self, body: bytes) -> bytes | Refusal:
        try:
            request = json.loads(body)
        except (ValueError, RecursionError):
            return body  # vLLM explains what is wrong with it.
        if not isinstance(request, dict):
            return body
        if asked := (sampling_settings if self._rules.greedy == "refuse" else constraints)(request):
            forcing = "" if constraints(request) else " --force-greedy serves such requests greedily."
            profile = self._rules.sampling_profile
            way = f"--profile {profile}" if profile else "a `sampling` profile that has `drafter = false`"
            return Refusal(
                400,
                "BadRequestError",
                f"This server's drafter decodes greedily, and would ignore {', '.join(asked)}. Leave that "
                f"out, or start the server with {way}.{forcing}",
            )
        return json.dumps(as_greedy(request)).encode()


async def _read(receive: Receive) -> bytes:
    chunks = []
    while True:
        message = await receive()
        chunks.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(chunks)


def _with_body(scope: Message, receive: Receive, body: bytes) -> tuple[Message, Receive]:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    headers = [pair for pair in scope["headers"] if pair[0] not in (b"content-length", b"transfer-encoding")]
    return {**scope, "headers": [*headers, (b"content-length", b"%d" % len(body))]}, replay


def _with_headers(send: Send, headers: Mapping[str, str]) -> Send:
    added = [(name.encode(), value.encode()) for name, value in headers.items()]

    async def send_more(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), *added]}
        await send(message)

    return send_more


async def _refuse(scope: Message, send: Send, refused: Refusal) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1008})
        return
    error = {"message": refused.message, "type": refused.kind, "param": None, "code": refused.status}
    body = json.dumps({"error": error}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if refused.status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    await send({"type": "http.response.start", "status": refused.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
