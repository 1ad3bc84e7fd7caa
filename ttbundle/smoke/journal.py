"""Showing and storing a run. Its PASSED or FAILED file is deleted first and written last."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryFile
from threading import Event, Thread
from typing import IO, Any

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.progress import Phase, Progress
from ttbundle.runtime.base.records import json_bytes, read_memo
from ttbundle.runtime.bundle import open_bundle, state_of
from ttbundle.runtime.supervise import logs
from ttbundle.runtime.supervise.status import RUN
from ttbundle.smoke import results
from ttbundle.smoke.results import FAILED, PASSED, Result, Run

_VERDICT_FILES = {PASSED: "PASSED", FAILED: "FAILED"}
_REPORT, _JUNIT, _SUMMARY, _ENTRIES = "run.json", "junit.xml", "SUMMARY.md", "entries"
_FILES = (*_VERDICT_FILES.values(), _REPORT, _JUNIT, _SUMMARY)
_LOCK = ".ttbundle-smoke"
"""The results folder's lock file. Its presence also shows that the files beside it are ours to replace."""
_LOG_LINES = 60
_LONGEST_DETAIL = 2000
_SHOWN = 600


def folder_for(bundle: Path, output: Path | None, environ: Mapping[str, str]) -> Path:
    """Return where a run's results go."""
    folder = output.absolute() if output else state_of(bundle, environ) / RUN / "smoke"
    if not (output or folder.is_dir()):
        open_bundle(bundle, environ)  # Nothing is written into a folder that is not a bundle.
    return folder


@contextmanager
def emptied(folder: Path) -> Iterator[None]:
    """Lock the folder for one run, and remove the last run's results from it."""
    theirs = [folder / name for name in (*_FILES, _ENTRIES) if os.path.lexists(folder / name)]
    if theirs and not (folder / _LOCK).exists():
        raise BadUsage(f"{theirs[0]} is not from a smoke run", "Choose another folder with --output.")
    busy = Failure(f"another smoke run is writing to {folder}", "Wait for it, or choose another --output.")
    with locked(folder / _LOCK, busy):
        for name in _FILES:
            (folder / name).unlink(missing_ok=True)
        for path in (folder / _ENTRIES).glob("*.json"):
            if read_memo(path, results.FORMAT, itemgetter("name")) == path.stem:  # Any other file stays.
                path.unlink()
        with suppress(OSError):
            (folder / _ENTRIES).rmdir()
        yield


def forget_results(bundle: Path, output: Path | None, environ: Mapping[str, str]) -> None:
    """Remove the last run's results, so that a run which failed to start leaves no stale verdict."""
    with suppress(Failure, OSError):
        if ((folder := folder_for(bundle, output, environ)) / _LOCK).exists():
            with emptied(folder):
                pass


class Journal:
    """Records a run, with secrets masked. Other threads read `run`, so it is replaced and never mutated."""

    def __init__(self, folder: Path, name: str, tier: str, keys: Sequence[str]) -> None:
        self.folder, self._keys = folder, keys
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self.run = Run(f"{stamp}-{os.urandom(3).hex()}", self.clean(name), tier, time.time())
        self.phase = "checking the tests"
        self.log: Path | None = None

    def clean(self, text: str) -> str:
        """Return the text with secrets masked and control characters removed."""
        return results.clean(text, self._keys)

    def say(self, text: str) -> None:
        """Print a line, and ignore a closed terminal, since the run must still clean up."""
        with suppress(OSError):
            say(self.clean(text))

    def enter(self, phase: str) -> None:
        """Say what the run does next."""
        self.phase = phase
        self.say(f"{phase[0].upper()}{phase[1:]}.")

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        """Keep showing the phase and the time while the block runs, as one request can take minutes."""
        progress, done = Progress(self.run.started_at), Event()

        def show() -> None:
            with suppress(OSError), progress:
                while not done.wait(0.2):
                    doing, _, figures = self.clean(self.phase).partition(": ")
                    progress.draw(Phase(doing, figures))

        thread = Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def new_log(self) -> IO[bytes]:
        """Open a temporary file for a server's output. It lasts until the next call, or until exit."""
        self._output = TemporaryFile()  # noqa: SIM115
        self.log = Path(f"/proc/self/fd/{self._output.fileno()}")
        return self._output

    def note(self, text: str) -> None:
        """Print a note, and add it to the run's results."""
        self.update(notes=(*self.run.notes, self.clean(text)))
        self.say(text)

    def update(self, **changes: Any) -> None:
        """Change some fields of the run."""
        self.run = replace(self.run, **changes)

    def test(self, name: str, work: Callable[..., Result], *args: object) -> None:
        """Run one test on `args`, and add its result. A Failure fails that test alone."""
        self.phase, started = f"running the test {name}", time.monotonic()
        try:
            result = work(*args)
        except Failure as failure:
            result = results.verdict(str(failure))
        self.add(replace(result, name=name, seconds=round(time.monotonic() - started, 3)))

    def add(self, result: Result) -> None:
        """Store and show a test's result."""
        detail = results.clean(result.detail, self._keys, _LONGEST_DETAIL)
        result = replace(result, detail=detail, output=self.clean(result.output))
        self.update(results=(*self.run.results, result), figures={**self.run.figures, **result.figures})
        write_atomic(self.folder / _ENTRIES / f"{result.name}.json", json_bytes(results.as_json(result)))
        self.say(f"{result.state:<8}{result.name}{': ' if detail else ''}{detail}")
        if result.state == FAILED and result.name != results.AGAINST:
            for line in results.clean(result.output, (), _SHOWN).splitlines():
                self.say(f"        | {line}")

    def now(self) -> Run:
        """Return the run so far, with the end of the server's log."""
        if self.run.state != results.RUNNING:
            return self.run
        lines = [self.clean(line) for line in logs.tail(self.log, _LOG_LINES)] if self.log else []
        return replace(self.run, seconds=round(time.time() - self.run.started_at, 3), log=lines)

    def finish(self, error: str) -> None:
        """Write the reports, and then the PASSED or FAILED file."""
        passed = not error and all(result.state != FAILED for result in self.run.results)
        run = replace(self.now(), state=PASSED if passed else FAILED, error=self.clean(error))
        write_atomic(self.folder / _REPORT, json_bytes(results.as_json(run)))
        write_atomic(self.folder / _JUNIT, results.junit(run))
        write_atomic(self.folder / _SUMMARY, results.summary(run).encode())
        write_atomic(self.folder / _VERDICT_FILES[run.state], f"{run.id}\n".encode())
        self.run, self.phase = run, "finished"
