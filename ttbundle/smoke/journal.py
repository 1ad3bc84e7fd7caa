"""The run so far. All text is cleaned here, on its way to a file, the page or the screen."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import json_bytes, write_atomic
from ttbundle.runtime.supervise import logs
from ttbundle.smoke import folder, results
from ttbundle.smoke.results import FAILED, PASSED, Outcome, Result, Run

_LOG_LINES = 60
_LONGEST_DETAIL = 2000
_SHOWN = 600


class Journal:
    """Only the main thread writes. It replaces `run` whole, so the page's threads need no lock."""

    def __init__(self, home: Path, name: str, tier: str, keys: Sequence[str]) -> None:
        self.home, self._keys = home, keys
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self.run = Run(f"{stamp}-{os.urandom(3).hex()}", self.clean(name), tier, time.time())
        self.phase = "checking the tests"
        self.log: Path | None = None

    def clean(self, text: str) -> str:
        return results.clean(text, self._keys)

    def say(self, text: str) -> None:
        # The terminal may be gone, and the run must still be cleared up.
        with suppress(OSError):
            say(self.clean(text))

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.say(f"{phase[0].upper()}{phase[1:]}.")

    def note(self, text: str) -> None:
        self.update(notes=(*self.run.notes, self.clean(text)))
        self.say(text)

    def update(self, **changes: Any) -> None:
        self.run = replace(self.run, **changes)

    def test(self, name: str, work: Callable[[], Outcome]) -> None:
        self.phase, started = f"running the test {name}", time.monotonic()
        try:
            outcome = work()
        except Failure as failure:
            outcome = Outcome(False, str(failure))
        seconds = round(time.monotonic() - started, 3)
        state = PASSED if outcome.passed else FAILED
        self.add(Result(name, state, seconds, outcome.detail, outcome.output, outcome.figures))

    def add(self, result: Result) -> None:
        detail = results.clean(result.detail, self._keys, _LONGEST_DETAIL)
        result = replace(result, detail=detail, output=self.clean(result.output))
        self.update(results=(*self.run.results, result), figures={**self.run.figures, **result.figures})
        write_atomic(self.home / folder.ENTRIES / f"{result.name}.json", json_bytes(results.as_json(result)))
        self.say(f"{result.state:<8}{result.name}{': ' if detail else ''}{detail}")
        if result.state == FAILED and result.output and result.name != results.AGAINST:
            for line in results.clean(result.output, (), _SHOWN).splitlines():
                self.say(f"        | {line}")

    def now(self) -> Run:
        if self.run.state != results.RUNNING:
            return self.run
        lines = logs.tail(self.log, _LOG_LINES) if self.log else []
        seconds = round(time.time() - self.run.started_at, 3)
        return replace(self.run, seconds=seconds, log=[self.clean(line) for line in lines])

    def finish(self, error: str) -> Run:
        passed = not error and all(result.state != FAILED for result in self.run.results)
        run = replace(self.now(), state=PASSED if passed else FAILED, error=self.clean(error))
        write_atomic(self.home / folder.REPORT, json_bytes(results.as_json(run)))
        write_atomic(self.home / folder.JUNIT, results.junit(run))
        write_atomic(self.home / folder.SUMMARY, results.summary(run).encode())
        write_atomic(self.home / folder.MARKERS[run.state], f"{run.id}\n".encode())
        self.run, self.phase = run, "finished"
        return run
