"""The launcher's own requests to its server."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.http import REQUEST_ERRORS, request
from ttbundle.runtime.engine.exposure import Exposure

# Two tokens, so that both the prefill and a decode step have run. A pooling model has only the second route.
_FIRST_REQUESTS = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2, "temperature": 0},
    "/pooling": {"input": "Hello"},
}
_GUARDED_PATH = "/version"
"""vLLM's own key check leaves this route open, so a 401 from it is the guard's."""
_CONNECT_SECONDS = 2
UNGUARDED = Failure(
    "vLLM runs without the guard that checks keys and origins",
    "It ignored --middleware. Use another version of vLLM, and its Python front end.",
)


def _ask(exposure: Exposure, path: str, body: object = None) -> tuple[int, bytes]:
    # The other end is the launcher's own socket, and its certificate is for a public name.
    url, key = exposure.url + path, exposure.key
    with request(url, body, key=key, verify=False, timeout=_CONNECT_SECONDS) as response:
        return response.status, response.read()


def wait_for_first_answer(exposure: Exposure, wanted: Callable[[], bool]) -> None:
    """Return once the server has answered a real request and refused one with no key, or is not `wanted`."""
    while wanted():
        try:
            _require_answer(exposure)
            if exposure.key and _ask(exposure._replace(key=""), _GUARDED_PATH)[0] != HTTPStatus.UNAUTHORIZED:
                raise UNGUARDED
            return
        except TimeoutError:
            continue  # Until vLLM accepts connections, other clients can fill the socket's queue.
        except REQUEST_ERRORS as error:
            raise Failure(f"the server did not answer its first request: {error}") from None


def _require_answer(exposure: Exposure) -> None:
    for path, body in _FIRST_REQUESTS.items():
        status, answer = _ask(exposure, path, body)
        if status == HTTPStatus.OK:
            return
        if status != HTTPStatus.NOT_FOUND:
            break
    raise Failure(
        f"the server answered its first request with {status}: {answer.decode(errors='replace')[:300]}"
    )


def engine_is_dead(exposure: Exposure) -> bool:
    """Whether vLLM knows its engine to be dead, which it takes up to five seconds to act on."""
    with suppress(*REQUEST_ERRORS):
        # vLLM's own 503 has no body, and the guard's says why.
        return _ask(exposure, "/health") == (HTTPStatus.SERVICE_UNAVAILABLE, b"")
    return False
