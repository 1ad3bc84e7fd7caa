"""Notes and progress for people. They go to standard error, which leaves standard output for results."""

from __future__ import annotations

import os
import sys
import time

VERBOSE = "TTBUNDLE_VERBOSE"
"""`--verbose` sets this variable, so that it reaches the programs that a command runs."""


def say(message: str) -> None:
    erase = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(f"{erase}{message}", file=sys.stderr, flush=True)


def say_verbose(message: str) -> None:
    """Say something only under `--verbose`."""
    if message and os.environ.get(VERBOSE):
        say(message)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.1f} GB" if unit == "GB" else f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


class Progress:
    """One line that a terminal redraws, and that a log gets every few seconds."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._shown = time.monotonic()

    def show(self, line: str) -> None:
        if time.monotonic() - self._shown < (0.1 if self._live else 5):
            return
        self._shown = time.monotonic()
        if self._live:
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(f"\r\x1b[K{line[: width - 1]}", end="", file=sys.stderr, flush=True)
        else:
            say(line)
