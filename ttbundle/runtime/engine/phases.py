"""Which phase a boot is in, judged from vLLM's log and from the growth of files such as caches."""

import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from threading import Thread
from typing import NamedTuple

from ttbundle.runtime.base.progress import Meter, Phase

LOADING_MODEL = "Loading the model"
_FIRST = "Starting vLLM"
_BAR = r"[^\r\n]*\| (?P<done>\d+)/(?P<total>\d+) \["
"""Matches the rest of a tqdm progress bar's line."""
_SIGNS = {
    r"Initializing a V1 LLM engine": "Starting the engine",
    r"Starting to load model|Loading weights took": LOADING_MODEL,
    rf"Loading (?:weights|\w+ checkpoint shards):{_BAR}": LOADING_MODEL,
    r"Warming up model|KV cache size: ": "Warming up",
    rf"Capturing CUDA graphs{_BAR}": "Warming up",
    r"init engine \(.*\) took": "Starting the API server",
    r"Application startup complete": "Warming up on a first request",
}
_WHEN = itemgetter(0)
_QUIET_SECONDS = 20
"""A gauge that has not grown for this long no longer says what the boot is doing."""


class Gauge(NamedTuple):
    """Something that grows during one phase, such as a cache."""

    doing: str
    items: Callable[[], Iterable[tuple[float, int]]]
    """Returns, for each item, the Unix time when it was written and its amount in `unit`."""
    unit: str = ""


class Evidence(NamedTuple):
    """What a target can tell of a boot, beyond what vLLM logs on any hardware."""

    signs: Mapping[str, str] = {}
    """Patterns in the log, each with the phase that it begins."""
    gauges: Sequence[Gauge] = ()


class Boot:
    """Tracks one engine's boot. The latest matching log line or growing gauge decides the phase."""

    def __init__(self, evidence: Evidence) -> None:
        self._signs = {sign.encode(): doing for sign, doing in {**_SIGNS, **evidence.signs}.items()}
        self._meters = [(gauge, Meter()) for gauge in evidence.gauges]
        self._started = time.time()
        # `_logged` and `_grown` are (Unix time, phase) pairs, from the log and from the gauges.
        self._logged = self._started, Phase(_FIRST)
        self._grown = self._logged
        self._next_look = time.monotonic() + 1

    def read(self, text: bytes) -> None:
        """Update the phase from some whole lines of the log."""
        found = [(match, doing) for sign, doing in self._signs.items() for match in re.finditer(sign, text)]
        if not found:
            return
        match, doing = max(found, key=lambda each: each[0].end())
        done, total = (int(match.groupdict().get(name, 0)) for name in ("done", "total"))
        # A full bar would look stuck while the rest of that phase goes on.
        counted = done < total and total > 1
        phase = Phase(doing, f"part {done + 1} of {total}", done / total) if counted else Phase(doing)
        self._logged = time.time(), phase

    def phase(self) -> Phase:
        """Return the present phase. This never waits for the disk."""
        if self._meters and time.monotonic() >= self._next_look:
            self._next_look = float("inf")
            Thread(target=self.look, daemon=True).start()
        return max(self._logged, self._grown, key=_WHEN)[1]

    def look(self) -> None:
        """Read the gauges, and note the one that has grown last."""
        began, recent = time.monotonic(), time.time() - _QUIET_SECONDS
        grown = [(0.0, Phase(_FIRST))]
        for gauge, meter in self._meters:
            with suppress(OSError):  # The engine may be renaming a file.
                added = [item for item in gauge.items() if item[0] >= self._started]
                if added and (last := max(added)[0]) >= recent:
                    grown.append((last, meter.read(gauge.doing, sum(n for _, n in added), unit=gauge.unit)))
        self._grown = max(grown, key=_WHEN)
        # A large cache or a slow disk is looked at less often.
        self._next_look = time.monotonic() + max(1, 10 * (time.monotonic() - began))
