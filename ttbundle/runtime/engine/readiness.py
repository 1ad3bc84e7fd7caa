"""The launcher's own requests to its server."""

from __future__ import annotations

import http.client
import json
import ssl
from contextlib import closing

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.engine import BOOT_SECONDS
from ttbundle.runtime.engine.exposure import Exposure

# Two tokens, so that both the prefill and a decode step have run. A pooling model has only the second route.
_FIRST_REQUESTS = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2, "temperature": 0},
    "/pooling": {"input": "Hello"},
}


def _ask(exposure: Exposure, path: str, body: object, timeout: float) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection(exposure.local_address, exposure.port, timeout)
    if exposure.tls:
        # The other end is the socket that we hold, and its certificate is for a public name.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(
            connection.host, exposure.port, timeout=timeout, context=context
        )
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {exposure.key}".strip()}
    with closing(connection):
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        return response.status, response.read()


def first_answer(exposure: Exposure) -> None:
    """Return once a real request is answered. It waits in the socket's queue while the model loads."""
    for path, body in _FIRST_REQUESTS.items():
        try:
            status, answer = _ask(exposure, path, body, BOOT_SECONDS)
        except (OSError, http.client.HTTPException) as error:
            raise Failure(f"the server did not answer its first request: {error}") from None
        if status == http.HTTPStatus.OK:
            return
        if status != http.HTTPStatus.NOT_FOUND:
            break
    raise Failure(
        f"the server answered its first request with {status}: {answer.decode(errors='replace')[:300]}"
    )


def engine_is_dead(exposure: Exposure) -> bool:
    """vLLM knows at once, but takes up to five seconds to act on it. A busy server is not a dead one."""
    try:
        return _ask(exposure, "/health", None, 10)[0] == http.HTTPStatus.SERVICE_UNAVAILABLE
    except (OSError, http.client.HTTPException):
        return False
