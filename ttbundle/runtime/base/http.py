"""Requests to a model's server. They follow no redirect and use no proxy, so a key goes nowhere else."""

import http.client
import json
import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

REQUEST_ERRORS = (OSError, http.client.HTTPException)


@contextmanager
def request(
    url: str, body: object = None, *, key: str = "", verify: bool = True, timeout: float = 10
) -> Iterator[http.client.HTTPResponse]:
    """GET `url`, or POST `body` to it as JSON, and yield the response, whatever its status.

    A body with a Path among its values goes as a form, with that file uploaded.
    `timeout` limits only connecting. Without `verify`, any certificate is accepted.
    """
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=timeout)
    if parts.scheme == "https":
        context = ssl.create_default_context()
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(parts.netloc, timeout=timeout, context=context)
    if isinstance(body, Mapping) and any(isinstance(value, Path) for value in body.values()):
        kind, data = _form(body)
    else:
        kind, data = "application/json", b"" if body is None else json.dumps(body).encode()
    headers = {"Content-Type": kind} | ({"Authorization": f"Bearer {key}"} if key else {})
    with closing(connection):
        connection.connect()
        connection.sock.settimeout(None)
        connection.request("POST" if data else "GET", parts.path, data or None, headers)
        with connection.getresponse() as response:
            yield response


def _form(fields: Mapping[str, object]) -> tuple[str, bytes]:
    boundary, data = os.urandom(16).hex(), b""
    for name, value in fields.items():
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"'
        if isinstance(value, Path):
            data += f'{head}; filename="{name}"\r\n\r\n'.encode() + value.read_bytes() + b"\r\n"
        else:
            data += f"{head}\r\n\r\n{value}\r\n".encode()
    return f"multipart/form-data; boundary={boundary}", data + f"--{boundary}--\r\n".encode()
