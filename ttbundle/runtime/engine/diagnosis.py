"""Why a server died, read from the end of its log. A cause is named only where the log shows it."""

import os
import re
import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.bundle import ADAPTERS
from ttbundle.runtime.engine import ADAPTER_SOURCE

Frame = tuple[str, int]
"""A file and a line."""

_KNOWN = (
    (
        r"\bMemoryError|(Cannot|can't) allocate memory|std::bad_alloc|less than desired CPU memory",
        Failure(
            "the host ran out of memory", "Free some memory, or lower --max-model-len or --max-num-seqs."
        ),
    ),
    (
        r"No space left on device",
        Failure("a disk is full", "Free some space, or move the state with TTBUNDLE_STATE_DIR."),
    ),
)
_KILLED = "Somebody killed it, or the kernel did for lack of memory, which `dmesg` would show."
_ENGINE_DIED = r"EngineDeadError|Engine core initialization failed|WorkerProc initialization failed"
"""These errors only say that something else failed first."""
_CLEANING_UP = ", in cleanup_dist_env_and_memory"
"""Marks a traceback to ignore: with no GPU, this shutdown step can fail, whatever ended the engine."""
_PREFIX = r"(?:\((\w+) pid=\d+\) ?)?(?:([A-Z]+) (?:[\d-]+ [\d:]+ )?\[[^]]*\] ?)?(.*)"
_FRAME = r'\s+File "(.+)", line (\d+)'
_AUTHORS_CODE = (f"/{ADAPTERS}/", "-packages/models/")
"""The adapter's folder, and then tt-metal's package of models."""
_LONGEST = 500


class _Error(NamedTuple):
    """An exception in the log, with its traceback's frames and lines."""

    process: str
    frames: list[Frame]
    traceback: list[str]
    said: list[str]


def diagnose(lines: Sequence[str], code: int | None, known: Sequence[tuple[str, Failure]]) -> Failure:
    """Return what ended the server. `code` is the API server's exit code, or None if it outlived its engine.

    `known` has the target's patterns, each with what it means.
    """
    log, known = "\n".join(lines), (*known, *_KNOWN)
    if code == 2 and (usage := re.search(r"^vllm[ \w]*: error: (.*)", log, re.MULTILINE)):
        return BadUsage(f"vLLM refused its arguments: {usage[1]}", "./run.sh --help=all lists them.")
    engine_died = code is None or bool(re.search(_ENGINE_DIED, log))
    ending, error = _signal_in(log, code), _root_error(lines, engine_died)
    # An engine that has raised an exception is often killed afterwards, or crashes on its way out.
    if error and (engine_died or not ending):
        said = " ".join(" ".join(error.said).split())[:_LONGEST] + place_among(error.frames)
        if meaning := meaning_of("\n".join(error.traceback + error.said), known):
            return Failure(f"{meaning.message}: {said}", meaning.hint)
        ending = Failure(f"vLLM failed: {said}")
    elif not ending and engine_died:
        ending = Failure(
            "vLLM's engine died, and its log does not say why", "`dmesg` would show if the kernel killed it."
        )
    ending = ending or Failure(f"vLLM exited with code {code}")
    if meaning := meaning_of(log, known):
        ending.hint = f"The log also shows that {meaning.message}. {meaning.hint}"
    return ending


def place_among(frames: Sequence[Frame]) -> str:
    """Return " (file, line N)" for the innermost frame in the author's code, and the innermost overall."""
    frames = [frame for frame in frames if not re.search(r"^<|/ttbundle/runtime/|/importlib/", frame[0])]
    places = dict.fromkeys([*_authors(frames)[-1:], *frames[-1:]])
    text = "; raised in ".join(f"{file}, line {line}" for file, line in places)
    return text and f" ({text})"


def _authors(frames: Sequence[Frame]) -> list[Frame]:
    folders = filter(None, (os.environ.get(ADAPTER_SOURCE), *_AUTHORS_CODE))
    found = ([frame for frame in frames if folder in frame[0]] for folder in folders)
    return next(filter(None, found), [])


def meaning_of(text: str, known: Sequence[tuple[str, Failure]]) -> Failure | None:
    """Return the Failure paired with the first of the `known` patterns that matches `text`, if any."""
    return next((meaning for pattern, meaning in known if re.search(pattern, text)), None)


def _signal_in(log: str, code: int | None) -> Failure | None:
    if fatal := re.search(r"Fatal Python error: (.*)(?s:.*?)Current thread.*\n((?:.*File.*\n?)*)", log):
        frames = [(file, int(line)) for file, line in reversed(re.findall(_FRAME, fatal[2]))]
        return Failure(f"vLLM crashed: {fatal[1]}{place_among(frames)}")
    if "Segfault encountered" in log:
        return Failure("vLLM crashed: Segmentation fault")
    engine = re.search(r"(?:Failed core proc\(s\): \{[^}]*: -|The engine was ended by signal )(\d+)", log)
    if not (number := int(engine[1]) if engine else -min(code or 0, 0)):
        return None
    who, hint = "vLLM's engine died: it" if engine else "vLLM", _KILLED if number == signal.SIGKILL else ""
    return Failure(f"{who} was ended by signal {number} ({signal.strsignal(number)})", hint)


def _root_error(lines: Sequence[str], engine_died: bool) -> _Error | None:
    """Choose the last exception that passed through the author's code, or else the last one of all."""
    errors = [each for each in _errors(lines) if not re.search(f"{_ENGINE_DIED}|Cancelled", each.said[0])]
    errors = [each for each in errors if _CLEANING_UP not in "".join(each.traceback)]
    in_authors_code = [each for each in errors if _authors(each.frames)]
    if engine_died:
        # The API server also logs each request that it refused, and none of those ended the engine.
        errors = [each for each in errors if each.process.startswith(("Engine", "Worker"))]
    return next(reversed(in_authors_code or errors), None)


def _errors(lines: Sequence[str]) -> Iterator[_Error]:
    by_process: dict[str, list[str]] = {}
    for process, level, text in re.findall(rf"^{_PREFIX}$", "\n".join(lines), re.MULTILINE):
        if level in ("", "ERROR", "CRITICAL"):
            by_process.setdefault(process, []).append(text)
    for process, texts in by_process.items():
        start = 0
        for at, text in enumerate(texts):
            if text.startswith((" ", "Traceback")):
                continue
            frames = [(file, int(line)) for file, line in re.findall(_FRAME, "\n".join(texts[start:at]))]
            if re.match(r"[\w.]+(: |$)" if frames else r"[\w.]*(Error|Exception)(: |$)", text):
                yield _Error(process, frames, texts[start:at], [text, *_rest_of_message(texts[at + 1 :])])
            start = at + 1


def _rest_of_message(following: Sequence[str]) -> Sequence[str]:
    """Return the line after an exception's own in which pydantic or ttnn gives the cause, if there is one."""
    for at, text in enumerate(following[:4]):
        if text.startswith("  Value error, "):
            return [text.partition(" [type=")[0]]
        if text == "info:":
            return following[at + 1 : at + 2]
    return []
