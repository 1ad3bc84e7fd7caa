"""The tests: a spec's [[smoke]] entries, the defaults for a spec with none, and the speed measurement."""

import json
import math
import os
import re
import signal
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen, TimeoutExpired
from threading import Thread
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError

from ttbundle.runtime.base import programs
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.tables import Table, dotted, nested_items
from ttbundle.runtime.bundle.plan import Plan
from ttbundle.runtime.engine import tasks
from ttbundle.runtime.engine.tasks import CHAT, COMPLETION, DOCUMENTS, QUESTION
from ttbundle.smoke.results import PASSED, Result, verdict
from ttbundle.smoke.servers import GREEDY, Server, time_limit
from ttbundle.spec.schema import Smoke

_MAX_TOKENS = 2048
_KEPT_BYTES = 256 << 10
_GRACE_SECONDS = 2
_SECONDS = 300
"""The timeout of a default test. It leaves room for a model that reasons before it answers."""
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


def entries_of(plan: Plan) -> list[Smoke]:
    """Return the spec's [[smoke]] entries of every tier, or raise one error that lists all their problems."""
    names = Counter(str(entry.get("name")) for entry in plan.smoke)
    problems = [f"{count} tests are named {name}" for name, count in names.items() if count > 1]
    try:
        entries = TypeAdapter(list[Smoke]).validate_python(plan.smoke)
    except ValidationError as error:
        for each in error.errors():
            problems.append(f"{dotted(('smoke', *each['loc']))}: {each['msg'].removeprefix('Value error, ')}")
    if problems:
        raise BadUsage(
            "\n  ".join([f"{plan.name} has smoke tests that cannot run:", *problems]),
            "Fix the spec, and make the bundle again with `ttbundle build`.",
        )
    return entries


def default_entries(plan: Plan, server: Server) -> list[Smoke]:
    """Return the prompts for a model that generates text."""
    parses_tools = all(profile.serve.get("tool_call_parser") for profile in plan.profiles.values())
    return [
        Smoke(name=name, timeout=_SECONDS, **entry)
        for name, entry in (_FOR_CHAT if server.task is CHAT else _FOR_COMPLETION).items()
        if parses_tools or "tool" not in entry
    ]


def why_skipped(entry: Smoke, tier: str, chips: int | None = None) -> str:
    """Return why an entry does not run, or "". `chips` is None until there is a server to ask."""
    if entry.tier == "full" and tier != "full":
        return "it is in the full tier"
    if chips is not None and chips < entry.min_chips:
        return f"it has min_chips = {entry.min_chips}, and the server has {chips}"
    return ""


def run_prompt(entry: Smoke, server: Server) -> Result:
    """Ask the model an entry's prompt, and judge its answer."""
    if not server.task.generates:
        raise Failure(f"a model for {server.task.name} answers no prompt", "Make this test a command.")
    fields = GREEDY | {"max_tokens": entry.max_tokens or server.room_for(_MAX_TOKENS)}
    if entry.json_schema is not None:
        schema = {"name": "answer", "schema": entry.json_schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    if entry.tool:
        # Naming the tool would force the call, and so test neither the model nor its parser.
        tool = {"type": "function", "function": entry.tool.model_dump(exclude_none=True)}
        fields |= {"tools": [tool], "tool_choice": "auto"}
    if entry.tool or server.task is CHAT:
        route, fields["messages"] = CHAT.route, [{"role": "user", "content": entry.prompt}]
    else:
        route, fields["prompt"] = COMPLETION.route, entry.prompt
    with time_limit(entry.timeout):
        text, calls, reasoning, cut_short = server.ask(route, fields, _read_answer)
        problems = list(_judge(entry, text, calls))  # Not the reasoning, which may contain wrong guesses.
    if problems and cut_short:
        problems.append("the answer was cut off at max_tokens")
    shown = [reasoning, text, *(f"{name}({arguments})" for name, arguments in calls)]
    return verdict("; ".join(problems), "\n".join(filter(None, shown)))


def _read_answer(answer: Any) -> tuple[str, list[tuple[str, str]], str, bool]:
    """Return an answer's text, its tool calls (name, arguments), its reasoning, and if it was cut off."""
    choice = answer["choices"][0]
    message = choice.get("message") or {"content": choice["text"]}
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = [(each["name"], str(each["arguments"])) for each in functions]
    text, reasoning = (str(message.get(key) or "") for key in ("content", "reasoning"))
    return text, calls, reasoning, choice.get("finish_reason") == "length"


def _judge(entry: Smoke, text: str, called: Sequence[tuple[str, str]]) -> Iterator[str]:
    subject = "the answer"
    if entry.tool:
        calls = [arguments for name, arguments in called if name == entry.tool.name]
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
        raise ValueError(f"it contains {word}")

    try:
        for error in Draft202012Validator(schema).iter_errors(json.loads(text, parse_constant=refuse)):
            yield f"{subject} does not fit the schema: at {error.json_path}, {error.message}"
    except ValueError as error:
        yield f"{subject} is not JSON: {error}"
    except (Unresolvable, RecursionError, AttributeError, TypeError):
        yield "the schema has a $ref that leads nowhere, or the answer is nested too deeply"


def run_command(entry: Smoke, server: Server, root: Path, environ: Mapping[str, str]) -> Result:
    """Run an entry's program against the server, and end its whole process group."""
    assert entry.command
    env = {
        **environ,
        "OPENAI_BASE_URL": f"{server.url}/v1",
        # Clients require a key, and the user's real OpenAI key must not be sent to this server.
        "OPENAI_API_KEY": server.key or "none",
        "TTBUNDLE_SMOKE_MODEL": server.model,
        "TTBUNDLE_SMOKE_BUNDLE": str(root),
    }
    output = bytearray()
    streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT, "bufsize": 0}
    with programs.start(entry.command, env=env, start_new_session=True, **streams) as process:
        reader = Thread(target=_keep_tail, args=(process, output), daemon=True)
        try:
            reader.start()
            code = process.wait(entry.timeout)
            ending = f"it was ended by signal {-code}" if code < 0 else f"it exited with {code}"
            problem = ending if code else ""
        except TimeoutExpired:
            problem = f"it timed out after {entry.timeout:g} s"
        finally:
            _end_group(process)  # Even after a clean exit, leftover children could disturb the next test.
        reader.join(_GRACE_SECONDS)  # A child in its own session may keep the pipe open for ever.
    return verdict(problem, output.decode(errors="replace"))


def _keep_tail(process: Popen[bytes], output: bytearray) -> None:
    with suppress(ValueError):  # The pipe was closed while a leftover child still had its other end.
        while process.stdout and (chunk := process.stdout.read(_KEPT_BYTES)):
            output += chunk
            del output[:-_KEPT_BYTES]


def _end_group(process: Popen[bytes]) -> None:
    with suppress(ProcessLookupError, TimeoutExpired):
        try:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_GRACE_SECONDS)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def check_task(server: Server) -> Result:
    """Send one request to a model that generates nothing, and judge whether its answer makes sense."""
    task = server.task
    fields = {"input": [QUESTION, *DOCUMENTS]} if task is tasks.EMBEDDING else task.example
    with time_limit(_SECONDS):
        return server.ask(task.route, fields, lambda answer: _judge_task(task, task.read(answer)))


def _judge_task(task: tasks.Task, answer: Any) -> Result:
    if task is tasks.TRANSCRIPTION:
        return verdict("" if re.search("(?i)paris", answer) else "it did not hear Paris", answer)
    numbers = [value for _, value in nested_items(answer) if not isinstance(value, list)]
    if not any(numbers) or not all(value is not None and math.isfinite(value) for value in numbers):
        return verdict("its numbers are all zero, or not all finite")
    if task is tasks.POOLING:
        return verdict("", json.dumps(answer))
    scores = [_cosine(answer[0], vector) for vector in answer[1:]] if task is tasks.EMBEDDING else answer
    rows = [f"{score:.4f}  {text}" for score, text in zip(scores, DOCUMENTS, strict=True)]
    problem = "" if scores[1] > scores[0] else "the text that answers did not score highest"
    return verdict(problem, "\n".join([QUESTION, *rows]))


def _cosine(first: list[float], second: list[float]) -> float:
    product = sum(a * b for a, b in zip(first, second, strict=True))
    return product / (math.hypot(*first) * math.hypot(*second) or 1)


def measure_speed(server: Server) -> Result:
    """Stream one answer, and time its first token and the rest."""

    def count_in(event: Any) -> int:
        return int((event.get("usage") or {}).get("completion_tokens", 0))

    fields = GREEDY | {"prompt": "Once upon a time", "max_tokens": server.room_for(_SPEED_TOKENS)}
    # Count tokens by the usage figures, not by chunks: with a drafter, a chunk has several tokens.
    fields |= {"ignore_eos": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    arrivals: dict[int, float] = {}
    started = time.monotonic()
    with time_limit(_SPEED_SECONDS):
        for count in filter(None, server.stream(COMPLETION.route, fields, count_in)):
            arrivals.setdefault(count, time.monotonic())
    if not arrivals:
        return verdict("the server streamed no tokens")
    first, last = min(arrivals), max(arrivals)
    wait = round(arrivals[first] - started, 3)
    rate = round((last - first) / (arrivals[last] - arrivals[first]), 1) if last > first else None
    figures = {"seconds_to_first_token": wait, "tokens_per_second": rate}
    return Result("", PASSED, detail=f"streamed {last} tokens", figures=figures)
