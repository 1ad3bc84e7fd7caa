"""Requests to a model's server. They follow no redirect and use no proxy, so a key goes nowhere else."""

from __future__ import annotations

import http.client
import json
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

REQUEST_ERRORS = (OSError, http.client.HTTPException)


@contextmanager
def request(
    url: str, body: object = None, *, key: str = "", verify: bool = True, timeout: float = 10
) -> Iterator[http.client.HTTPResponse]:
    """GET `url`, or POST `body` to it as JSON, and yield the response, whatever its status.

    `timeout` limits only connecting. Without `verify`, any certificate is accepted.
    """
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=timeout)
    if parts.scheme == "https":
        context = ssl.create_default_context()
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(parts.netloc, timeout=timeout, context=context)
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    data = None if body is None else json.dumps(body)
    with closing(connection):
        connection.connect()
        connection.sock.settimeout(None)
        connection.request("POST" if data else "GET", parts.path, data, headers)
        with connection.getresponse() as response:
            yield response
