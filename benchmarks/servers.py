"""Start a server on loopback, ask it things, and stop it."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.processes import Sample, environment, family_cpu, free_port, tail
from ttbundle.runtime.base.errors import Failure

_PATIENCE = 600
_STOP_SECONDS = 70


@dataclass(frozen=True)
class Command:
    argv: Sequence[object]
    env: Mapping[str, object]
    folder: Path
    """It runs here, and logs to server.log."""


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    port: int
    started: float

    def first_answer(self) -> Sample:
        """Seconds from the start to a whole, right answer."""
        question = {"role": "user", "content": "What is the capital of France?"}
        while self.process.poll() is None and time.perf_counter() - self.started < _PATIENCE:
            try:
                answer = self._post("chat/completions", messages=[question], max_tokens=8)
            except ConnectionError:
                time.sleep(0.02)
                continue
            sample = Sample(time.perf_counter() - self.started, family_cpu(self.process.pid))
            if "Paris" not in answer:
                raise Failure(f"the answer is wrong: {answer}")
            return sample
        raise Failure(f"the server gave no answer (exit code: {self.process.returncode})")

    def throughput(self, *, requests: int, at_once: int, tokens: int, stream: bool = False) -> Sample:
        """Tokens a second. It fails unless every request gets all its tokens."""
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
        yield Server(process, port, started)
    except Failure as failure:
        raise Failure(failure.message, f"{log} ends:\n{tail(log.read_bytes())}") from None
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
