"""Progress of long work: redrawn on a terminal, logged now and then, and written to a file for `status`."""

from __future__ import annotations

import json
import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from ttbundle.runtime.base.console import ERASE, columns, duration, paint, say, size

T = TypeVar("T")

PROGRESS_FILE = "TTBUNDLE_PROGRESS_FILE"
"""Names the file to which a launcher and its children write their progress, for `status` to read."""
PHASE = "phase.json"
"""The name of that file, beside the server's log."""
BYTES = "bytes"
_LONGEST_BAR, _SHORTEST_BAR = 20, 6
_RATE_SECONDS = 30
"""Rates are averaged over a window of this many seconds."""
_LOG_SECONDS, _LOG_NEW_PHASE_SECONDS = 30, 2


class Phase(NamedTuple):
    """What is being done, and what is known of how far it is."""

    doing: str
    figures: str = ""
    fraction: float | None = None

    def __str__(self) -> str:
        return f"{self.doing}: {self.figures}" if self.figures else self.doing


class Meter:
    """Turns a growing count into figures: how much is done, how fast it goes, and how long it will take."""

    def __init__(self) -> None:
        self._doing = ""
        self._samples: deque[tuple[float, int]] = deque()

    def read(self, doing: str, done: int, total: int = 0, unit: str = "") -> Phase:
        """Record a count and describe it. The time left is estimated only when `unit` is BYTES."""
        now, samples = time.monotonic(), self._samples
        if doing != self._doing:
            samples.clear()
        self._doing, done = doing, min(done, total or done)
        samples.append((now, done))
        while len(samples) > 2 and now - samples[1][0] > _RATE_SECONDS:
            samples.popleft()
        seconds = now - samples[0][0]
        rate = max(0, done - samples[0][1]) / seconds if seconds >= 1 else 0
        if unit == BYTES:
            figures = f"{size(done)} of {size(total)}" if total else size(done)
            figures += f", {size(rate)}/s" if rate else ""
            figures += f", {duration((total - done) / rate + 1)} left" if rate and total > done else ""
        else:
            figures = f"{done} of {total} {unit}".strip() if total else f"{done} so far"
            figures += f", {60 * rate:.0f} a minute" if rate and not total and seconds >= 5 else ""
        return Phase(doing, figures, done / total if total else None)


class Progress:
    """Shows one phase after another. Use it in a `with`, which clears the last phase at the end."""

    def __init__(self, started_at: float | None = None) -> None:
        """With `started_at`, a Unix time, each line begins with the time since then."""
        self._started_at, self._meter, self._drawn = started_at, Meter(), False
        self._file = os.environ.get(PROGRESS_FILE)
        self._counted = self._shown = time.monotonic()
        self._published, self._logged = float("-inf"), ""

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self.withdraw()
        self.erase()

    def count(self, doing: str, done: int, total: int = 0, unit: str = "") -> None:
        """Show a count, as `Meter.read` describes it. This is cheap to call often."""
        if time.monotonic() - self._counted >= 0.1:
            self._counted = time.monotonic()
            self.show(self._meter.read(doing, done, total, unit))

    def show(self, phase: Phase | str) -> None:
        """Show a phase, here and in `status`."""
        phase = Phase(phase) if isinstance(phase, str) else phase
        self.publish(phase)
        self.draw(phase)

    def publish(self, phase: Phase) -> None:
        """Write a phase to the file that `status` reads, if there is one, at most twice a second."""
        if self._file and time.monotonic() - self._published >= 0.5:
            self._published = time.monotonic()
            with suppress(OSError):  # A failed progress report must not fail the work.
                Path(f"{self._file}.new").write_text(json.dumps(phase))
                Path(f"{self._file}.new").replace(self._file)

    def withdraw(self) -> None:
        """Delete the progress file, so that `status` shows no phase."""
        self._published = float("-inf")
        if self._file:
            with suppress(OSError):
                Path(self._file).unlink()

    def draw(self, phase: Phase) -> None:
        """Write a phase to standard error, unless it is too soon after the last."""
        waited, width = time.monotonic() - self._shown, columns(sys.stderr)
        pause = 0.09 if width else _LOG_SECONDS if phase.doing == self._logged else _LOG_NEW_PHASE_SECONDS
        if waited < pause:
            return
        self._shown, self._logged, self._drawn = time.monotonic(), phase.doing, bool(width)
        if self._started_at:
            minutes, seconds = divmod(max(0, int(time.time() - self._started_at)), 60)
            phase = phase._replace(doing=f"[{minutes}:{seconds:02}] {phase.doing}")
        if width:
            print(ERASE + _fitted(phase, width - 1), end="", file=sys.stderr, flush=True)
        else:
            say(str(phase))

    def erase(self) -> None:
        """Take the line off the terminal."""
        if self._drawn:
            self._drawn = False
            print(ERASE, end="", file=sys.stderr, flush=True)


def track(doing: str, items: Iterable[T], total: int, unit: str) -> Iterator[T]:
    """Yield the items, and show how many of them are done."""
    with Progress() as progress:
        for done, item in enumerate(items):
            progress.count(doing, done, total, unit)
            yield item


def publish_in(folder: Path) -> None:
    """Write this process's progress to a server's folder too, from now on."""
    os.environ[PROGRESS_FILE] = str(folder / PHASE)
    Progress().withdraw()  # A server that was killed leaves its last phase.


def publishing(environ: Mapping[str, str]) -> dict[str, str]:
    """Return `environ` set up so that a child writes its progress to this process's progress file."""
    return {**environ, PROGRESS_FILE: os.environ.get(PROGRESS_FILE, "")}


def published_in(folder: Path) -> Phase | None:
    """Read the phase last written to a server's folder, if any."""
    try:
        return Phase(*json.loads((folder / PHASE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _fitted(phase: Phase, width: int) -> str:
    line = str(phase)
    room = min(_LONGEST_BAR, width - len(line))
    if phase.fraction is None or room < _SHORTEST_BAR:
        return line[:width]
    full, empty = "█░" if sys.stderr.encoding == "utf-8" else "#-"
    bar = paint((full * int(phase.fraction * room)).ljust(room, empty), "cyan", sys.stderr)
    return f"{phase.doing} {bar} {phase.figures}"
