"""The server that `smoke` checks, and its failures in a user's words."""

from __future__ import annotations

import http.client
import json
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.http import REQUEST_ERRORS, request
from ttbundle.runtime.engine.exposure import KEY

_LONGEST_ANSWER = 16 << 20


def base_url(flag: str, text: str) -> str:
    """A server's address as people paste it, less /v1 and what follows. Errors never repeat it."""
    try:
        parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        usable = parts.scheme in ("http", "https") and parts.port != 0
        usable = usable and bool((parts.hostname or "").encode("idna"))
    except ValueError:
        usable = False
    if not usable or not re.fullmatch("[!-~]+", parts.geturl()):
        raise BadUsage(f"{flag} is not the address of a server", "Give one such as http://127.0.0.1:8000.")
    if "@" in parts.netloc or parts.query:
        raise BadUsage(
            f"{flag} takes no login or query, which `ps` would show", "Put a key in the environment."
        )
    return f"{parts.scheme}://{parts.netloc}{(parts.path + '/').partition('/v1/')[0].rstrip('/')}"


@dataclass(frozen=True)
class Client:
    url: str
    key: str = field(default="", repr=False)
    key_variable: str = KEY
    local: bool = False
    """Found through its record on this host, whatever name its certificate has."""

    def addresses(self) -> set[object]:
        """Two spellings of one server's URL share one of these."""
        parts = urlsplit(self.url)
        try:
            found = socket.getaddrinfo(parts.hostname, parts.port or parts.scheme)
        except OSError:
            return {self.url}
        return {(each[4], parts.path) for each in found}

    @contextmanager
    def open(self, path: str, body: Mapping[str, Any] | None = None) -> Iterator[http.client.HTTPResponse]:
        """Once connected it waits without end: the caller sets a `time_limit`."""
        try:
            with request(self.url + path, body, key=self.key, verify=not self.local) as response:
                if response.status != http.HTTPStatus.OK:
                    raise self._refused(path, response)
                yield response
        except REQUEST_ERRORS as error:
            raise Failure(f"{self.url} did not answer: {error}", "Check that it is running there.") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise Failure(
                f"{self.url}{path} did not answer as vLLM does ({type(error).__name__}: {error})",
                "Check the address.",
            ) from None

    def _refused(self, path: str, response: http.client.HTTPResponse) -> Failure:
        if response.status == http.HTTPStatus.UNAUTHORIZED:
            return Failure(
                f"{self.url} {'refused the key' if self.key else 'needs a key'}",
                f"Set {self.key_variable} to that server's key.",
            )
        said = response.read(_LONGEST_ANSWER).decode(errors="replace")
        return Failure(f"{self.url}{path} answered {response.status}: {said}")


def read_json(response: http.client.HTTPResponse) -> Any:
    return json.loads(response.read(_LONGEST_ANSWER))


@dataclass(frozen=True)
class Model:
    """One model on one server."""

    client: Client
    name: str
    context: int | None = None

    def greedy(self, **settings: Any) -> dict[str, Any]:
        # Left out, the penalty would come from the model's generation_config.json.
        return {"model": self.name, "temperature": 0, "repetition_penalty": 1, **settings}
