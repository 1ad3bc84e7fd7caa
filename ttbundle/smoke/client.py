"""The server that `smoke` checks, and its failures in a user's words."""

from __future__ import annotations

import json
import re
import signal
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.http import REQUEST_ERRORS, request
from ttbundle.runtime.engine.exposure import KEY
from ttbundle.runtime.engine.tasks import CHAT, Task
from ttbundle.runtime.supervise.status import Status

LONGEST_ANSWER = 16 << 20


def base_url(flag: str, text: str) -> str:
    """Return a server's address as people paste it, less /v1 and what follows. Errors never repeat it."""
    try:
        parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        usable = parts.scheme in ("http", "https") and parts.port != 0
        usable = usable and bool((parts.hostname or "").encode("idna"))
    except ValueError:
        usable = False
    if not usable or not re.fullmatch("[!-~]+", parts.geturl()):
        raise BadUsage(f"{flag} is not the address of a server", "Give one such as http://127.0.0.1:8000.")
    if "@" in parts.netloc or parts.query:
        raise BadUsage(f"{flag} takes no login or query, which `ps` shows", "Put a key in the environment.")
    return f"{parts.scheme}://{parts.netloc}{(parts.path + '/').partition('/v1/')[0].rstrip('/')}"


@contextmanager
def time_limit(seconds: float, what: str = "it") -> Iterator[None]:
    """Fail the block by an alarm, since a socket's timeout ends no trickle and no backtracking pattern."""

    def expire(*_: object) -> None:
        raise Failure(f"{what} timed out after {seconds:g} s")

    before = signal.signal(signal.SIGALRM, expire)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@dataclass(frozen=True)
class Server:
    """One model on one server. The fields from `model` on are filled in once the server has been asked."""

    url: str
    key: str = field(default="", repr=False)
    key_variable: str = KEY
    status: Status | None = None
    """Its record, if it was found on this host. Its certificate may then have any name."""
    started_here: bool = False
    model: str = ""
    context: int | None = None
    task: Task = CHAT
    chips: int = 0

    def addresses(self) -> set[object]:
        """Return where it listens. Two spellings of one server's URL have one of these in common."""
        parts = urlsplit(self.url)
        try:
            found = socket.getaddrinfo(parts.hostname, parts.port or parts.scheme)
        except OSError:
            return {self.url}
        return {(each[4], parts.path) for each in found}

    @contextmanager
    def open(self, path: str, fields: Mapping[str, Any] | None, check: bool = True) -> Iterator[HTTPResponse]:
        """POST `fields` for the model, or else GET, and wait until the caller's `time_limit`."""
        body = fields and {"model": self.model, **fields}
        try:
            with request(self.url + path, body, key=self.key, verify=not self.status) as response:
                if check and response.status != HTTPStatus.OK:
                    raise self._refused(path, response)
                yield response
        except REQUEST_ERRORS as error:
            raise Failure(f"{self.url} did not answer: {error}", "Check that it is running there.") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise Failure(
                f"{self.url}{path} did not answer as vLLM does ({cause})", "Check the address."
            ) from None

    def _refused(self, path: str, response: HTTPResponse) -> Failure:
        if response.status == HTTPStatus.UNAUTHORIZED:
            problem = "refused the key" if self.key else "needs a key"
            return Failure(f"{self.url} {problem}", f"Set {self.key_variable} to that server's key.")
        said = response.read(LONGEST_ANSWER).decode(errors="replace")
        return Failure(f"{self.url}{path} answered {response.status}: {said}")

    def room_for(self, tokens: int) -> int:
        """Return how many of these tokens an answer may have: at most half of the context."""
        return min(tokens, self.context // 2) if self.context else tokens


def read_json(response: HTTPResponse) -> Any:
    """Read a response's JSON, up to a limit."""
    return json.loads(response.read(LONGEST_ANSWER))


def greedy(**fields: Any) -> dict[str, Any]:
    """Return a request's fields for greedy decoding. The model's own config could otherwise add a penalty."""
    return {"temperature": 0, "repetition_penalty": 1, **fields}
