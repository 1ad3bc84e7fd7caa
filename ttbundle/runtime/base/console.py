"""Text for people. Notes go to standard error, which leaves standard output for results."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TextIO

from ttbundle.runtime.base.hints import with_real_commands

VERBOSE = "TTBUNDLE_VERBOSE"
"""`--verbose` sets this variable, so that it reaches the programs that a command runs."""

ERASE = "\r\x1b[K"
_COLOURS = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_COMMAND = r"(?<=:) (?:ttbundle|sudo|tt-model|TTBUNDLE_\S+|'?\.?/[^']*\.sh'?)(?: .*|$)"
_UNBROKEN = rf"{_COMMAND}|\s*(?:\S*`[^`]*`\S*|\S*\.sh(?: -\S+)+|\S+)"
"""A word, or a whole command, which must stay on one line to be copied."""


def columns(stream: TextIO) -> int:
    """Return the width of the terminal, or 0 if the stream is no terminal that can redraw a line."""
    if not stream.isatty() or os.environ.get("TERM") == "dumb":
        return 0
    return os.get_terminal_size(stream.fileno()).columns or 80


def paint(text: str, colour: str, stream: TextIO) -> str:
    """Colour text for a terminal, unless NO_COLOR is set."""
    if not (text and colour and columns(stream)) or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"


def wrap(text: str, width: int, indent: int = 0) -> str:
    """Fit text that starts at column `indent` to a `width`, if there is one, by breaking it between words."""
    lines: list[str] = []
    for paragraph in text.split("\n"):
        first, *rest = (width and re.findall(_UNBROKEN, paragraph)) or [paragraph]
        lines.append(first)
        for word in rest:
            if indent + len(lines[-1] + word) > width:
                lines.append(word.lstrip())
            else:
                lines[-1] += word
    return f"\n{' ' * indent}".join(lines)


def for_reading(text: str, stream: TextIO) -> str:
    """Fill in the paths in a message's commands, and wrap it to the terminal, except indented lines."""
    width, lines = columns(stream), with_real_commands(text).split("\n")
    text = "\n".join(line if line.startswith(" ") else wrap(line, width) for line in lines)
    return re.sub(r"(?m)^error:", paint("error:", "red", stream), text)


def say(message: str) -> None:
    """Say something on a line of its own, in place of any line of progress."""
    erase = ERASE if columns(sys.stderr) else ""
    print(erase + for_reading(message, sys.stderr), file=sys.stderr, flush=True)


def say_verbose(message: str) -> None:
    """Say something only under `--verbose`."""
    if message and os.environ.get(VERBOSE):
        say(message)


def report(result: str) -> None:
    """Print a command's result in words."""
    print(for_reading(result, sys.stdout), flush=True)


def print_table(
    rows: Sequence[Sequence[str]], notes: Sequence[Sequence[str]] = (), colours: Mapping[str, str] = {}
) -> None:
    """Print a heading and rows in columns. `notes` go below each row, and `colours` are by a cell's text.

    If the table would overflow the terminal, its last columns go below the rows too.
    """
    # Escape control characters, which a terminal would interpret.
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths, room = [max(map(len, column)) for column in zip(*cells, strict=True)], columns(sys.stdout)
    while len(widths) > 1 and 0 < room < sum(widths) + 2 * (len(widths) - 1):
        widths.pop()
    heading, *body = cells
    print(paint("  ".join(map(str.ljust, heading, widths)).rstrip(), "bold", sys.stdout))
    for row, below in zip(body, notes or [()] * len(body), strict=True):
        painted = (
            paint(cell, colours.get(cell, ""), sys.stdout) + " " * (width - len(cell))
            for cell, width in zip(row, widths, strict=False)
        )
        print("  ".join(painted).rstrip())
        for note in filter(None, ("  ".join(row[len(widths) :]).strip(), *map(with_real_commands, below))):
            print("  " + wrap(note, room, 2))


def size(count: float) -> str:
    """Format a number of bytes."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.1f} GB" if unit == "GB" else f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 chip" or "2 chips"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def duration(seconds: float) -> str:
    """Format a length of time, in its two largest units."""
    minutes, seconds = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours // 24} d {hours % 24} h" if hours >= 24 else f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
