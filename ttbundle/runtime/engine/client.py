"""The HTTP client of `chat`, `bench` and `smoke`. It turns a server's errors into readable Failures."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPResponse
from typing import Any, NamedTuple, TypeVar

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.http import REQUEST_ERRORS, request
from ttbundle.runtime.engine.exposure import KEY
from ttbundle.runtime.engine.readiness import find_task
from ttbundle.runtime.engine.tasks import CHAT, Task

T = TypeVar("T")
Fields = Mapping[str, Any]
_LONGEST_ANSWER = 16 << 20


class Refused(Failure):
    """The server works, but rejected this request with a status below 500."""


class ServedModels(NamedTuple):
    """What a server says that it serves. Only a bundle's server tells its weights and its mesh."""

    contexts: Mapping[str, int | None]
    """Each model's longest context, by its id."""
    weights: str | None
    mesh: str | None


@dataclass(frozen=True)
class Client:
    """One model on one server. No request has a time limit."""

    url: str
    key: str = field(default="", repr=False)
    key_variable: str = KEY
    model: str = ""
    task: Task = CHAT
    log: str = ""
    """The log's path, if the server has a record on this host. Its TLS certificate is then not verified."""

    def served_models(self) -> ServedModels:
        """Ask what the server serves."""
        with self._open("/v1/models", None) as response:
            models = json.loads(response.read(_LONGEST_ANSWER))["data"]
            contexts = {str(each["id"]): int(each.get("max_model_len") or 0) or None for each in models}
            return ServedModels(contexts, *map(response.getheader, ("x-ttbundle-weights", "x-ttbundle-mesh")))

    def find_task(self, expected: str | None) -> Task:
        """Find the server's task by the routes that it answers, trying the `expected` one first."""

        def post(route: str, fields: Fields) -> tuple[int, bytes]:
            with self._open(route, fields, check=False) as response:
                return response.status, response.read(_LONGEST_ANSWER)

        return find_task(post, expected)

    def ask(self, route: str, fields: Fields, read: Callable[[Any], T]) -> T:
        """Send a request, and return what `read` finds in the answer's JSON."""
        with self._open(route, fields) as response:
            return read(json.loads(response.read(_LONGEST_ANSWER)))

    def stream(self, route: str, fields: Fields, read: Callable[[Any], T]) -> Iterator[T]:
        """Send a request, and yield what `read` finds in each event of the answer as it comes."""
        with self._open(route, {**fields, "stream": True}) as response:
            for data in (line[5:].strip() for line in response if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise self._failed(f"broke off: {_message_in(data)}")
                yield read(event)
        raise self._failed("broke off: the answer is not complete")

    @contextmanager
    def _open(self, route: str, fields: Fields | None, *, check: bool = True) -> Iterator[HTTPResponse]:
        body = fields and {"model": self.model, **fields}
        try:
            with request(self.url + route, body, key=self.key, verify=not self.log) as response:
                if response.status == HTTPStatus.UNAUTHORIZED:
                    problem = "refused the key" if self.key else "needs a key"
                    raise Failure(f"{self.url} {problem}", f"Set {self.key_variable} to that server's key.")
                if check and response.status != HTTPStatus.OK:
                    kind = Refused if response.status < HTTPStatus.INTERNAL_SERVER_ERROR else Failure
                    said = _message_in(response.read(_LONGEST_ANSWER))
                    raise kind(f"{self.url}{route} answered {response.status}: {said}")
                yield response
        except REQUEST_ERRORS as error:
            raise self._failed(f"did not answer: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self._failed(f"did not answer as vLLM does ({type(error).__name__}: {error})") from None

    def _failed(self, how: str) -> Failure:
        hint = f"Its log is {self.log}" if self.log else "Check the address, and that vLLM is running there."
        return Failure(f"{self.url} {how}", hint)


def _message_in(body: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return body.decode(errors="replace")
