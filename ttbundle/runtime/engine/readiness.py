"""The launcher's own requests to its server: whether it is ready, and for which task."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.http import REQUEST_ERRORS, request
from ttbundle.runtime.engine.exposure import Exposure
from ttbundle.runtime.engine.tasks import CHAT, COMPLETION, TASKS, Task

_TWO_TOKENS = {"prompt": "Hello", "max_tokens": 2, "temperature": 0}
"""Asking for two tokens runs both the prefill and a decode step."""
_GUARDED_PATH = "/version"
"""vLLM's own key check leaves this route open, so a 401 from it is the guard's."""
_CONNECT_SECONDS = 2
UNGUARDED = Failure(
    "vLLM runs without the guard that checks keys and origins",
    "It ignored --middleware. Use another version of vLLM, and its Python front end.",
)


def _ask(exposure: Exposure, path: str, body: object = None) -> tuple[int, bytes]:
    # Skip TLS verification: the peer is the launcher's own socket, and its certificate is for a public name.
    url, key = exposure.url + path, exposure.key
    with request(url, body, key=key, verify=False, timeout=_CONNECT_SECONDS) as response:
        return response.status, response.read()


def wait_for_first_answer(exposure: Exposure, expected: str | None, wanted: Callable[[], bool]) -> str:
    """Return the server's task once it has answered a real request and refused one with no key.

    Return "" if the server is no longer `wanted`.
    """
    while wanted():
        try:
            task = find_task(partial(_ask, exposure), expected)
            if exposure.key and _ask(exposure._replace(key=""), _GUARDED_PATH)[0] != HTTPStatus.UNAUTHORIZED:
                raise UNGUARDED
            return task.name
        except TimeoutError:
            continue  # Until vLLM accepts connections, other clients can fill the socket's queue.
        except REQUEST_ERRORS as error:
            raise Failure(f"the server did not answer its first request: {error}") from None
    return ""


def find_task(post: Callable[[str, Mapping[str, Any]], tuple[int, bytes]], expected: str | None) -> Task:
    """Send each task's example request, the `expected` task's first, and return the first that succeeds.

    `post` takes a route and a request's fields, and returns the status and the body.
    """
    failures = []
    for task in sorted(TASKS.values(), key=lambda task: task.name != expected):
        route, fields = (COMPLETION.route, _TWO_TOKENS) if task.generates else (task.route, task.example)
        status, answer = post(route, fields)
        if status == HTTPStatus.OK:
            # /tokenize applies the chat template without using the engine, so a 400 means there is none.
            no_template = task is CHAT and post("/tokenize", CHAT.example)[0] == HTTPStatus.BAD_REQUEST
            return COMPLETION if no_template else task
        if status != HTTPStatus.NOT_FOUND:
            failures.append(_refused(task, status, answer, expected))
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            break
    raise failures[0] if failures else Failure(f"the server has no route for any of: {', '.join(TASKS)}")


def _refused(task: Task, status: int, answer: bytes, expected: str | None) -> Failure:
    hint = ""
    if task.requirements and task.name != expected:
        packages = " and ".join(task.requirements)
        hint = f'It needs {packages}: put task = "{task.name}" at the top of the spec, and build it again.'
    said = answer.decode(errors="replace")[:300]
    return Failure(f"the server answered its first request with {status}: {said}", hint)


def engine_is_dead(exposure: Exposure) -> bool:
    """Return whether /health reports a dead engine. vLLM itself takes up to five seconds to act on that."""
    with suppress(*REQUEST_ERRORS):
        # vLLM's own 503 has no body, and the guard's says why.
        return _ask(exposure, "/health") == (HTTPStatus.SERVICE_UNAVAILABLE, b"")
    return False
