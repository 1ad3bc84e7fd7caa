"""Asking the model an entry's prompt, judging its answer, and timing a streamed one."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from ttbundle.runtime.base.errors import Failure
from ttbundle.smoke.client import Model, read_json
from ttbundle.smoke.limits import time_limit
from ttbundle.smoke.results import Outcome
from ttbundle.spec.schema import Smoke

_MAX_TOKENS = 2048
_SPEED_TOKENS = 64
_SPEED_SECONDS = 600


class Answer(NamedTuple):
    text: str
    calls: Sequence[tuple[str, str]] = ()
    """Each function called, with its arguments."""
    reasoning: str = ""
    cut_short: bool = False


def run_prompt(entry: Smoke, model: Model) -> Outcome:
    with time_limit(entry.timeout):
        answer = _ask(entry, model)
        problems = list(judge(entry, answer))
    if problems and answer.cut_short:
        problems.append("the answer was cut off at max_tokens")
    shown = [answer.reasoning, answer.text, *(f"{name}({arguments})" for name, arguments in answer.calls)]
    return Outcome(not problems, "; ".join(problems), "\n".join(filter(None, shown)))


def _ask(entry: Smoke, model: Model) -> Answer:
    room = min(_MAX_TOKENS, model.context // 2) if model.context else _MAX_TOKENS
    request = model.greedy(max_tokens=entry.max_tokens or room)
    if entry.json_schema is not None:
        schema = {"name": "answer", "schema": entry.json_schema}
        request["response_format"] = {"type": "json_schema", "json_schema": schema}
    if entry.tool:
        # Naming the tool would force the call, and so test neither the model nor its parser.
        tool = {"type": "function", "function": entry.tool.model_dump(exclude_none=True)}
        request |= {"tools": [tool], "tool_choice": "auto"}
    try:
        messages = [{"role": "user", "content": entry.prompt}]
        with model.client.open("/v1/chat/completions", request | {"messages": messages}) as response:
            return _answer(read_json(response)["choices"][0])
    except Failure as failure:
        if entry.tool or "must provide a chat template" not in failure.message:
            raise
    # A base model only continues a text.
    with model.client.open("/v1/completions", request | {"prompt": entry.prompt}) as response:
        return _answer(read_json(response)["choices"][0])


def _answer(choice: Mapping[str, Any]) -> Answer:
    message = choice.get("message") or {"content": choice["text"]}
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return Answer(
        text=str(message.get("content") or ""),
        calls=[(call["name"], str(call["arguments"])) for call in calls],
        reasoning=str(message.get("reasoning") or ""),
        cut_short=choice.get("finish_reason") == "length",
    )


def judge(entry: Smoke, answer: Answer) -> Iterator[str]:
    """All that is wrong with an answer. Its reasoning does not count: that may name every wrong guess."""
    subject, text = "the answer", answer.text
    if entry.tool:
        calls = [arguments for name, arguments in answer.calls if name == entry.tool.name]
        if not calls:
            yield f"the model did not call {entry.tool.name}"
            return
        subject, text = f"the call of {entry.tool.name}", "\n".join(calls)
        for arguments in calls:
            yield from _misfits(subject, arguments, entry.tool.parameters or {})
    if entry.json_schema is not None:
        yield from _misfits(subject, text, entry.json_schema)
    if entry.expect and not re.search(entry.expect, text):
        yield f"{subject} does not match /{entry.expect}/"


def _misfits(subject: str, text: str, schema: Mapping[str, Any]) -> Iterator[str]:
    from jsonschema import Draft202012Validator
    from referencing.exceptions import Unresolvable

    def refuse(word: str) -> NoReturn:
        raise ValueError(f"it holds {word}")

    try:
        for error in Draft202012Validator(schema).iter_errors(json.loads(text, parse_constant=refuse)):
            yield f"{subject} does not fit the schema: at {error.json_path}, {error.message}"
    except ValueError as error:
        yield f"{subject} is not JSON: {error}"
    except (Unresolvable, RecursionError, AttributeError, TypeError):  # Those two: to what is no schema.
        yield "the schema has a $ref that leads nowhere, or the answer is nested too deeply"


def measure_speed(model: Model) -> Outcome:
    request = model.greedy(
        prompt="Once upon a time",
        max_tokens=min(_SPEED_TOKENS, model.context // 2) if model.context else _SPEED_TOKENS,
        ignore_eos=True,
        stream=True,
        # A chunk is not a token: a drafter sends several at once.
        stream_options={"include_usage": True, "continuous_usage_stats": True},
    )
    arrivals: dict[int, float] = {}
    started, ended = time.monotonic(), False
    with time_limit(_SPEED_SECONDS), model.client.open("/v1/completions", request) as response:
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
        return Outcome(False, "the server did not stream a whole answer")
    first, last = min(arrivals), max(arrivals)
    wait = round(arrivals[first] - started, 3)
    rate = round((last - first) / (arrivals[last] - arrivals[first]), 1) if last > first else None
    figures = {"seconds_to_first_token": wait, "tokens_per_second": rate}
    return Outcome(True, f"streamed {last} tokens", figures=figures)
