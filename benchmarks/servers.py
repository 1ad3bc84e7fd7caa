"""Start a server on loopback, ask it things, and stop it."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from benchmarks.processes import Sample, environment, family, family_cpu, free_port, tail
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.processes import is_running

_PATIENCE = 600
_STOP_SECONDS = 70
_PAUSE_SECONDS = 0.2


@dataclass(frozen=True)
class Command:
    """How to start a server."""

    argv: Sequence[object]
    env: Mapping[str, object]
    folder: Path
    """It runs here, and logs to server.log."""


@dataclass(frozen=True)
class Server:
    """A server that was started, and its client."""

    process: subprocess.Popen[bytes]
    port: int
    started: float
    log: Path

    def patience(self) -> Iterator[None]:
        """Yield every few milliseconds, and fail once the server has ended or has taken too long."""
        deadline = time.perf_counter() + _PATIENCE
        while self.process.poll() is None and time.perf_counter() < deadline:
            yield
            time.sleep(0.02)
        raise Failure(f"the server gave no answer (exit code: {self.process.returncode})")

    def ask(self) -> str:
        """Return the whole answer to a chat request for the capital of France."""
        question = {"role": "user", "content": "What is the capital of France?"}
        return self._post("chat/completions", messages=[question], max_tokens=8)

    def first_answer(self) -> Sample:
        """Return the seconds from the start to a whole, right answer."""
        for _ in self.patience():
            with suppress(ConnectionError):
                answer = self.ask()
                break
        if "Paris" not in answer:
            raise Failure(f"the answer is wrong: {answer}")
        return Sample(time.perf_counter() - self.started, family_cpu(self.process.pid))

    def longest_wait(self, action: Callable[[], object]) -> Sample:
        """Return the seconds of a steady client's slowest request during `action`. None may be lost."""
        waits: list[float] = []
        with ThreadPoolExecutor(1) as pool:
            acting = pool.submit(action)
            while not wait([acting], _PAUSE_SECONDS).done:
                started = time.perf_counter()
                try:
                    if self._complete(len(waits), 1, stream=True) != 1:
                        raise Failure("an answer was cut short")
                except (OSError, HTTPException) as error:
                    raise Failure(f"a request was lost: {error!r}") from None
                waits.append(time.perf_counter() - started)
            acting.result()
        return Sample(max(waits))

    def stop(self) -> Sample:
        """Send SIGTERM, and return the seconds until all of the server's processes have ended."""
        pids = [int(folder.name) for folder in family(self.process.pid)]
        started = time.perf_counter()
        self.process.terminate()
        while any(map(is_running, pids)):
            if time.perf_counter() - started > _STOP_SECONDS:
                raise Failure("the server did not stop")
            time.sleep(0.01)
        return Sample(time.perf_counter() - started)

    def throughput(self, *, requests: int, at_once: int, tokens: int, stream: bool = False) -> Sample:
        """Return the tokens a second, and fail unless every request gets all its tokens."""
        spent, started = family_cpu(self.process.pid), time.perf_counter()
        with ThreadPoolExecutor(at_once) as pool:
            counts = list(pool.map(lambda number: self._complete(number, tokens, stream), range(requests)))
        seconds = time.perf_counter() - started
        if short := sum(count != tokens for count in counts):
            raise Failure(f"{short} of {requests} answers were cut short")
        return Sample(sum(counts) / seconds, family_cpu(self.process.pid) - spent)

    def _complete(self, number: int, tokens: int, stream: bool) -> int:
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        text = self._post("completions", prompt=f"{number}.", max_tokens=tokens, ignore_eos=True, **streaming)
        if stream:
            *_, text, end = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
            if end != "[DONE]":
                return 0
        return int(json.loads(text).get("usage", {}).get("completion_tokens", 0))

    def _post(self, route: str, **request: object) -> str:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=_PATIENCE)) as connection:
            body = json.dumps({"temperature": 0, **request})
            connection.request("POST", f"/v1/{route}", body, {"content-type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise Failure(f"/v1/{route} answered {response.status}: {text}")
        return text


@contextmanager
def serving(command: Command) -> Iterator[Server]:
    """Run a server on a free port for the length of the block."""
    port, log, env = free_port(), command.folder / "server.log", environment(command.env)
    argv = [*map(str, command.argv), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("wb") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            argv,
            env=env,
            cwd=command.folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield Server(process, port, started, log)
    except Failure as failure:
        raise Failure(failure.message, failure.hint or f"{log} ends:\n{tail(log.read_bytes())}") from None
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
