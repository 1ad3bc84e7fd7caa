"""Getting a bundle's server for `chat` and `bench`, and sending it requests."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPResponse
from typing import Any, NamedTuple

from ttbundle.operate.names import locate, remember
from ttbundle.operate.serve import bundle_from
from ttbundle.runtime import control
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.base.http import REQUEST_ERRORS, request
from ttbundle.runtime.bundle import Bundle, is_bundle, open_bundle
from ttbundle.runtime.engine.exposure import KEY, key_in
from ttbundle.runtime.engine.readiness import find_task
from ttbundle.runtime.engine.tasks import TASKS, Task
from ttbundle.runtime.supervise.display import watch_start
from ttbundle.runtime.supervise.status import Status


class Refused(BadUsage):
    """The server is well, and will not take this request."""


class Client(NamedTuple):
    """A server that is ready."""

    bundle: Bundle
    status: Status
    key: str

    def task(self) -> Task:
        """Return what it serves. The server is asked if its launcher is too old to record that."""

        def post(route: str, fields: Mapping[str, Any]) -> tuple[int, bytes]:
            with self._request(route, fields) as response:
                return response.status, response.read()

        return TASKS.get(self.status.task or "") or find_task(post, None)

    @contextmanager
    def open(self, route: str, fields: Mapping[str, Any] | None = None) -> Iterator[HTTPResponse]:
        """Send a request, and yield its response or raise what the server had against it."""
        with self._request(route, fields) as response:
            if response.status != HTTPStatus.OK:
                kind = Refused if response.status < HTTPStatus.INTERNAL_SERVER_ERROR else Failure
                raise kind(f"the server answered {response.status}: {_message_in(response.read())}")
            yield response

    @contextmanager
    def _request(self, route: str, fields: Mapping[str, Any] | None) -> Iterator[HTTPResponse]:
        try:
            # Its record vouches for it, and its certificate is for a public name.
            with request(self.status.url + route, fields, key=self.key, verify=False) as response:
                if response.status == HTTPStatus.UNAUTHORIZED:
                    raise BadUsage(f"{self.status.url} needs its key", f"Set {KEY} as it was for the server.")
                yield response
        except REQUEST_ERRORS as error:
            raise self.broke_off(error) from None

    def broke_off(self, cause: object) -> Failure:
        """Return the failure for an answer that did not come, or not whole."""
        return Failure(f"{self.status.url} broke off: {cause}", f"Its log is {self.status.log}")


def _message_in(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace")[:500]


def connect(source: str, port: int | None, environ: Mapping[str, str]) -> Client:
    """Wait for the server of a bundle, a spec or a model. If it has none, start one, and leave it running."""
    folder, variables = locate(source, environ)
    environ = {**environ, **variables}
    key = key_in(environ)
    bundle = open_bundle(folder, environ) if is_bundle(folder) else None
    if not (bundle and _is_served(bundle, port)):
        bundle = open_bundle(bundle_from(source, folder, environ), environ)
    point_hints_at(bundle=bundle.root)
    if not _is_served(bundle, port):
        port = control.start(bundle, ["--port", str(port or 0)], environ).port
        remember(bundle.root, environ, bundle.state)
        name = bundle.plan.name
        say(f"Starting {name} on port {port}. It runs until `ttbundle stop {name}`.")
    status = watch_start(bundle, control.find(bundle, port).port)
    return Client(bundle, status, key if status.needs_key else "")


def _is_served(bundle: Bundle, port: int | None) -> bool:
    return any(status.running for status in control.servers(bundle, port))
