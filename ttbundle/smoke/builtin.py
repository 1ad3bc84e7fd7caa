"""The tests that a spec with none of its own gets, by task, and the measure of speed."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Mapping

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.tables import Table, walk
from ttbundle.runtime.bundle.plan import Plan
from ttbundle.runtime.engine.tasks import (
    CHAT,
    COMPLETION,
    DOCUMENTS,
    EMBEDDING,
    QUESTION,
    RERANKING,
    TRANSCRIPTION,
)
from ttbundle.smoke.client import Server, greedy, read_json, time_limit
from ttbundle.smoke.results import Outcome
from ttbundle.spec.schema import Smoke

_SECONDS = 300
"""This leaves room for a model that reasons before it answers."""
_SPEED_TOKENS = 64
_SPEED_SECONDS = 600
_CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 40}}, "required": ["city"]}
_WEATHER = {"name": "get_weather", "description": "The weather in a city now.", "parameters": _CITY}
_FOR_CHAT: Mapping[str, Table] = {
    "capital": {"prompt": QUESTION, "expect": "Paris"},
    "opposite": {"prompt": "What is the opposite of hot? Be brief.", "expect": "(?i)cold|cool"},
    "json": {
        "tier": "full",
        "prompt": "Name a city, in JSON.",
        "json_schema": _CITY | {"additionalProperties": False},
    },
    "tool": {"tier": "full", "prompt": "What is the weather in Paris now? Use the tool.", "tool": _WEATHER},
}
# The smallest base models know no capitals, but they do continue a series.
_FOR_COMPLETION: Mapping[str, Table] = {
    "count": {"prompt": "1, 2, 3, 4, 5, 6,", "max_tokens": 8, "expect": r"^\W*7"},
    "months": {"prompt": "January, February, March, April, May,", "max_tokens": 8, "expect": r"^\W*June"},
}


def default_entries(plan: Plan, server: Server) -> list[Smoke]:
    """Return the prompts for a model that generates text."""
    parses_tools = all(profile.serve.get("tool_call_parser") for profile in plan.profiles.values())
    return [
        Smoke(name=name, timeout=_SECONDS, **entry)
        for name, entry in (_FOR_CHAT if server.task is CHAT else _FOR_COMPLETION).items()
        if parses_tools or "tool" not in entry
    ]


def check_task(server: Server) -> Outcome:
    """Send one request to a model that generates nothing, and judge whether its answer makes sense."""
    task = server.task
    fields = {"input": [QUESTION, *DOCUMENTS]} if task is EMBEDDING else task.example
    with time_limit(_SECONDS), server.open(task.route, fields) as response:
        answer = task.read(read_json(response))
        if task is TRANSCRIPTION:
            return Outcome.of("" if re.search("(?i)paris", answer) else "it did not hear Paris", answer)
        numbers = [value for _, value in walk(answer) if not isinstance(value, list)]
        if not any(numbers) or not all(value is not None and math.isfinite(value) for value in numbers):
            return Outcome.of("its numbers are all zero, or not all finite")
        if task is EMBEDDING:
            return _judge_scores([_cosine(answer[0], vector) for vector in answer[1:]])
        return _judge_scores(answer) if task is RERANKING else Outcome.of("", json.dumps(answer))


def _cosine(first: list[float], second: list[float]) -> float:
    product = sum(a * b for a, b in zip(first, second, strict=True))
    return product / (math.hypot(*first) * math.hypot(*second) or 1)


def _judge_scores(scores: list[float]) -> Outcome:
    shown = "\n".join(
        [QUESTION, *(f"{score:.4f}  {text}" for score, text in zip(scores, DOCUMENTS, strict=True))]
    )
    return Outcome.of("" if scores[1] > scores[0] else "the text that answers did not score highest", shown)


def measure_speed(server: Server) -> Outcome:
    """Stream one answer, and time its first token and the rest."""
    fields = greedy(
        prompt="Once upon a time",
        max_tokens=server.room_for(_SPEED_TOKENS),
        ignore_eos=True,
        stream=True,
        # A chunk is not a token: a drafter sends several at once.
        stream_options={"include_usage": True, "continuous_usage_stats": True},
    )
    arrivals: dict[int, float] = {}
    started, ended = time.monotonic(), False
    with time_limit(_SPEED_SECONDS), server.open(COMPLETION.route, fields) as response:
        for line in response:
            data = line.removeprefix(b"data:").strip()
            if data == b"[DONE]":
                ended = True
            elif line.startswith(b"data:"):
                chunk = json.loads(data)
                if "error" in chunk:
                    raise Failure(f"the stream ended in an error: {data.decode(errors='replace')}")
                if count := int((chunk.get("usage") or {}).get("completion_tokens", 0)):
                    arrivals.setdefault(count, time.monotonic())
    if not (ended and arrivals):
        return Outcome.of("the server did not stream a whole answer")
    first, last = min(arrivals), max(arrivals)
    wait = round(arrivals[first] - started, 3)
    rate = round((last - first) / (arrivals[last] - arrivals[first]), 1) if last > first else None
    figures = {"seconds_to_first_token": wait, "tokens_per_second": rate}
    return Outcome(True, f"streamed {last} tokens", figures=figures)
