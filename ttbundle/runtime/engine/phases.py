"""Which phase a boot is in, from what vLLM logs and from what the target sees grow."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from threading import Thread
from typing import NamedTuple

from ttbundle.runtime.base.progress import Meter, Phase

LOADING_MODEL = "Loading the model"
_FIRST = "Starting vLLM"
_BAR = r"[^\r\n]*\| (?P<done>\d+)/(?P<total>\d+) \["
"""The rest of a line of tqdm's."""
_SIGNS = {
    r"Initializing a V1 LLM engine": "Starting the engine",
    r"Starting to load model|Loading weights took": LOADING_MODEL,
    rf"Loading (?:weights|\w+ checkpoint shards):{_BAR}": LOADING_MODEL,
    r"Warming up model|KV cache size: ": "Warming up",
    rf"Capturing CUDA graphs{_BAR}": "Warming up",
    r"init engine \(.*\) took": "Starting the API server",
    r"Application startup complete": "Warming up on a first request",
}
_QUIET_SECONDS = 20
"""A count that has not grown for this long no longer says what the boot is doing."""


class Gauge(NamedTuple):
    """Something that grows during one phase, such as a cache."""

    doing: str
    count: Callable[[float], int]
    """Returns how much has been added since a Unix time."""
    unit: str = ""


class Evidence(NamedTuple):
    """What a target can tell of a boot, beyond what vLLM logs on any hardware."""

    signs: Mapping[str, str] = {}
    """Patterns in the log, each with the phase that it begins."""
    gauges: Sequence[Gauge] = ()


class Boot:
    """One engine's boot. The latest sign or growth says which phase it is in."""

    def __init__(self, evidence: Evidence) -> None:
        self._signs = {
            re.compile(sign.encode()): doing for sign, doing in {**_SIGNS, **evidence.signs}.items()
        }
        self._meters = [(gauge, Meter()) for gauge in evidence.gauges]
        self._counts: dict[str, int] = {}
        self._logged = Phase(_FIRST)
        self._grown: tuple[float, Phase] | None = None
        self._started = time.time()
        self._next_look = time.monotonic() + 1

    def read(self, text: bytes) -> None:
        """Take in some whole lines of the log."""
        found = [(match, doing) for sign, doing in self._signs.items() for match in sign.finditer(text)]
        if not found:
            return
        match, doing = max(found, key=lambda each: each[0].end())
        done, total = (int(match.groupdict().get(name, 0)) for name in ("done", "total"))
        # A full bar would look stuck while the rest of that phase goes on.
        self._logged = (
            Phase(doing, f"part {done + 1} of {total}", done / total) if done < total else Phase(doing)
        )
        self._grown = None

    def phase(self) -> Phase:
        """Return the present phase. This never waits for the disk."""
        if self._meters and time.monotonic() >= self._next_look:
            self._next_look = float("inf")
            Thread(target=self.look, daemon=True).start()
        grown = self._grown
        return grown[1] if grown and time.monotonic() - grown[0] < _QUIET_SECONDS else self._logged

    def look(self) -> None:
        """Read the gauges. Of two that have grown, the first counts."""
        began = time.monotonic()
        for gauge, meter in reversed(self._meters):
            with suppress(OSError):  # The engine may be renaming a file.
                if (count := gauge.count(self._started)) > self._counts.get(gauge.doing, 0):
                    self._counts[gauge.doing] = count
                    self._grown = time.monotonic(), meter.read(gauge.doing, count, unit=gauge.unit)
        # A large cache or a slow disk is looked at less often.
        self._next_look = time.monotonic() + max(1, 20 * (time.monotonic() - began))
