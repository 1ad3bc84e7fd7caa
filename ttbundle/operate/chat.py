"""`ttbundle chat`: one answer, or a conversation in the terminal."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, TextIO
from unicodedata import combining, east_asian_width

from ttbundle.runtime.base.console import columns, say
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.engine.client import Client, Refused
from ttbundle.runtime.engine.tasks import CHAT, COMPLETION, RERANKING, TRANSCRIPTION

_COMPLETION_TOKENS = 128
"""The default max_tokens for a model with no chat template, which seldom stops by itself."""
_INVITATIONS = {
    CHAT.name: "/clear starts afresh, and Ctrl-C ends an answer.",
    COMPLETION.name: "This model does not converse. Type the start of a text for it to continue.",
    RERANKING.name: "Type a query, then a line for each document, then an empty line.",
    TRANSCRIPTION.name: "Type the path of an audio file.",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""Control characters, which are stripped from a model's output because a terminal would obey them."""
_WORD = re.compile(r"\n|[^\S\n]*(?:[^\s\u2e80-\ua4cf]+|\S)|[^\S\n]+")
"""A word with the space before it. Chinese and Japanese have no spaces, and may break at any character."""


class Conversation:
    """Prompts for one model, each sent as its task needs. A chat model also gets the earlier turns."""

    def __init__(self, client: Client, model: str | None, system: str | None, max_tokens: int | None) -> None:
        self._client, self._task = client, client.task
        if system and self._task is not CHAT:
            raise BadUsage(f"--system is for chat, and this model is for {self._task.name}", "Leave it out.")
        self._fields: dict[str, Any] = {"model": model or client.model}
        if self._task.generates:
            self._fields["max_tokens"] = max_tokens or (None if self._task is CHAT else _COMPLETION_TOKENS)
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening

    def converse(self) -> None:
        """Answer each line that is typed, until the end of input."""
        import readline  # noqa: F401 - importing it gives `input` its editing keys

        say(f"{_INVITATIONS.get(self._task.name, 'Type a text to get its numbers.')} Ctrl-D leaves.")
        with suppress(EOFError):
            while True:
                try:
                    if (line := input(">>> ").strip()) == "/clear":
                        self._messages = self._opening
                    elif line:
                        documents = iter(lambda: input("... "), "") if self._task is RERANKING else ()
                        self.answer("\n".join([line, *documents]))
                except KeyboardInterrupt:
                    print()  # The closed connection ends the request, and the turn is forgotten.
                except (BadUsage, Refused) as refusal:
                    say(f"error: {refusal}")
        print()

    def answer(self, prompt: str) -> None:
        """Print the model's answer. Generated text is streamed, with any reasoning on stderr."""
        task, fields = self._task, self._fields | self._input(prompt)
        if not task.generates:
            answer = self._client.ask(task.route, fields, task.read)
            _print([answer if isinstance(answer, str) else json.dumps(answer)], sys.stdout)
            return
        text, endings = "", set()

        def read(event: Any) -> tuple[TextIO, str]:
            (choice,) = event["choices"] or [{}]
            delta = choice.get("delta", {})
            endings.add(choice.get("finish_reason"))
            if piece := delta.get("content") or choice.get("text"):
                return sys.stdout, piece
            return sys.stderr, delta.get("reasoning") or delta.get("reasoning_content") or ""

        pieces = (each for each in self._client.stream(task.route, fields, read) if each[1])
        for stream, group in groupby(pieces, lambda each: each[0]):
            printed = _print((piece for _, piece in group), stream)
            text += printed if stream is sys.stdout else ""
        if "length" in endings:
            say("(cut off at --max-tokens, or at the end of the model's context)")
        self._messages = [*fields.get("messages", ()), {"role": "assistant", "content": text}]

    def _input(self, prompt: str) -> dict[str, Any]:
        if self._task is CHAT:
            return {"messages": [*self._messages, {"role": "user", "content": prompt}]}
        if self._task is TRANSCRIPTION:
            if not os.path.isfile(prompt):  # noqa: PTH113 - Path raises for a name that is too long
                raise BadUsage(f"this model transcribes, and {prompt!r} is not a file", "Name an audio file.")
            return {"file": Path(prompt)}
        if self._task is RERANKING:
            query, *documents = prompt.split("\n")
            if not documents:
                raise BadUsage(
                    "this model ranks documents, and got only a query",
                    "Give a line with the query, and then a line for each document.",
                )
            return {"query": query, "documents": documents}
        return {"prompt": prompt} if self._task is COMPLETION else {"input": [prompt]}


def _print(pieces: Iterable[str], stream: TextIO) -> str:
    """Print streamed text, and return all of it. On a terminal, lines are wrapped between words."""
    text, width, column = "", columns(stream), 0
    try:
        for word in _words(pieces) if width else pieces:
            text += word
            shown = _CONTROLS.sub("", word) if stream.isatty() else word
            if 0 < column <= width < column + _cells(shown):
                shown = "\n" + shown.lstrip()
            column = _cells(shown) + (0 if shown.startswith("\n") else column)
            print(shown, end="", file=stream, flush=True)
            if width and column > width:  # The terminal has broken a word that is longer than a line.
                column = column % width or width
    finally:
        print(file=stream, flush=True)
    return text


def _words(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *whole, rest = _WORD.findall(rest + piece) or [""]
        yield from whole
    yield rest


def _cells(text: str) -> int:
    visible = (each for each in text.expandtabs() if each != "\n" and not combining(each))
    return sum(2 if east_asian_width(each) in "WF" else 1 for each in visible)
