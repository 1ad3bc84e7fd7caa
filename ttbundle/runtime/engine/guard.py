"""The outermost ASGI middleware. vLLM's own key check covers only some routes, and no origin."""

from __future__ import annotations

import asyncio
import hmac
import json
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ttbundle.runtime.engine import GUARD, HANG_UP
from ttbundle.runtime.engine.exposure import KEY, address
from ttbundle.runtime.engine.greedy import as_greedy, constraints, generates, sampling_settings

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class Refusal(NamedTuple):
    status: int
    kind: str
    message: str


class Rules(NamedTuple):
    key: str = ""
    origins: Sequence[str] = ()
    no_auth: bool = False
    identity: Mapping[str, str] = {}
    """What is served, for `x-ttbundle-*` headers: a model's name does not tell two revisions apart."""
    greedy: str | None = None
    """With a drafter, what to do with a request for sampling: "refuse" it, or "force" it to be greedy."""
    sampling_profile: str | None = None


def refusal(rules: Rules, method: str, path: str, headers: Mapping[str, str]) -> Refusal | None:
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
    # A browser sends no key with the question that it asks for a page that was let in.
    let_in = origin is not None and (origin in rules.origins or "*" in rules.origins)
    preflight = let_in and method == "OPTIONS" and "access-control-request-method" in headers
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


class Guard:
    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._rules = Rules(key=os.environ.get(KEY, ""), **json.loads(os.environ[GUARD]))

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            asyncio.get_running_loop().add_signal_handler(HANG_UP, _hang_up, scope["app"])
            return await self._app(scope, receive, send)
        method, path = scope.get("method", ""), scope["path"].removeprefix(scope.get("root_path", ""))
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        refused = refusal(self._rules, method, path, headers)
        if not refused and self._rules.greedy and method == "POST" and generates(path):
            body = self._greedy(await _read(receive))
            if isinstance(body, Refusal):
                refused = body
            else:
                scope, receive = _with_body(scope, receive, body)
        if refused:
            return await _refuse(scope, send, refused)
        if path == "/v1/models":
            send = _with_identity(send, self._rules.identity)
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


def _hang_up(app: Any) -> None:
    """A request that outlasted a stop would get the engine killed. vLLM aborts those whose client is gone."""
    for connection in list(app.state.server.server_state.connections):
        connection.transport.abort()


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


def _with_identity(send: Send, identity: Mapping[str, str]) -> Send:
    added = [(f"x-ttbundle-{name}".encode(), value.encode()) for name, value in identity.items()]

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
