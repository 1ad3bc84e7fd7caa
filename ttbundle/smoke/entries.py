"""A spec's [[smoke]] entries: reading them, and running each kind."""

from __future__ import annotations

import json
import os
import re
import signal
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen, TimeoutExpired
from threading import Thread
from typing import Any, NamedTuple, NoReturn

from pydantic import ValidationError

from ttbundle.runtime.base import programs
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.bundle.plan import Plan
from ttbundle.runtime.engine.tasks import CHAT, COMPLETION
from ttbundle.smoke.client import Server, greedy, read_json, time_limit
from ttbundle.smoke.results import Outcome
from ttbundle.spec.schema import Smoke

_MAX_TOKENS = 2048
_KEPT_BYTES = 256 << 10
_GRACE_SECONDS = 2


def entries_of(plan: Plan) -> list[Smoke]:
    """Return the spec's entries of every tier, or refuse with all that is wrong with them."""
    entries, problems = [], []
    for index, data in enumerate(plan.smoke):
        try:
            entries.append(Smoke.model_validate(data))
        except ValidationError as error:
            problems += [
                f"{'.'.join([f'smoke[{index}]', *map(str, each['loc'])])}: "
                + each["msg"].removeprefix("Value error, ")
                for each in error.errors()
            ]
    names = Counter(entry.name for entry in entries)
    problems += [f"{count} tests are named {name}" for name, count in names.items() if count > 1]
    if problems:
        raise BadUsage(
            "\n  ".join([f"{plan.name} has smoke tests that cannot run:", *problems]),
            "Fix the spec, and make the bundle again with `ttbundle build`.",
        )
    return entries


def why_skipped(entry: Smoke, tier: str, chips: int | None = None) -> str:
    """Return why an entry does not run, or "". `chips` is None until there is a server to ask."""
    if entry.tier == "full" and tier != "full":
        return "it is in the full tier"
    if chips is not None and chips < entry.min_chips:
        return f"it has min_chips = {entry.min_chips}, and the server has {chips}"
    return ""


class _Answer(NamedTuple):
    text: str
    calls: Sequence[tuple[str, str]]
    """Each function called, with its arguments."""
    reasoning: str
    cut_short: bool


def run_prompt(entry: Smoke, server: Server) -> Outcome:
    """Ask the model an entry's prompt, and judge its answer."""
    if not server.task.generates:
        raise Failure(f"a model for {server.task.name} answers no prompt", "Make this test a command.")
    with time_limit(entry.timeout):
        answer = _ask(entry, server)
        problems = list(_judge(entry, answer))
    if problems and answer.cut_short:
        problems.append("the answer was cut off at max_tokens")
    shown = [answer.reasoning, answer.text, *(f"{name}({arguments})" for name, arguments in answer.calls)]
    return Outcome.of("; ".join(problems), "\n".join(filter(None, shown)))


def _ask(entry: Smoke, server: Server) -> _Answer:
    fields = greedy(max_tokens=entry.max_tokens or server.room_for(_MAX_TOKENS))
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
    with server.open(route, fields) as response:
        choice = read_json(response)["choices"][0]
        message = choice.get("message") or {"content": choice["text"]}
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        return _Answer(
            text=str(message.get("content") or ""),
            calls=[(call["name"], str(call["arguments"])) for call in calls],
            reasoning=str(message.get("reasoning") or ""),
            cut_short=choice.get("finish_reason") == "length",
        )


def _judge(entry: Smoke, answer: _Answer) -> Iterator[str]:
    """Yield all that is wrong with an answer, but not with its reasoning, which may name wrong guesses."""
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
    except (Unresolvable, RecursionError, AttributeError, TypeError):
        yield "the schema has a $ref that leads nowhere, or the answer is nested too deeply"


def run_command(entry: Smoke, server: Server, root: Path, environ: Mapping[str, str]) -> Outcome:
    """Run an entry's program against the server, and end its whole process group."""
    assert entry.command
    env = {
        **environ,
        "OPENAI_BASE_URL": f"{server.url}/v1",
        # Clients insist on one, and the user's own key for OpenAI is not this server's to see.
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
            problem = f"it was ended by signal {-code}" if code < 0 else f"it exited with {code}" * (code > 0)
        except TimeoutExpired:
            problem = f"it timed out after {entry.timeout:g} s"
        finally:
            _end_group(process)  # Even after a clean exit, what it left running would meet the next test.
        reader.join(_GRACE_SECONDS)  # What it started in a session of its own may keep the pipe for ever.
    return Outcome.of(problem, output.decode(errors="replace"))


def _keep_tail(process: Popen[bytes], output: bytearray) -> None:
    with suppress(ValueError):  # The pipe was closed, with a writer left.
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
