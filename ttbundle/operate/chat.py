"""`ttbundle chat`: one answer, or a conversation in the terminal."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ttbundle.operate.client import Client, Refused
from ttbundle.runtime.base.console import say
from ttbundle.runtime.engine.tasks import CHAT, COMPLETION, RERANKING, TRANSCRIPTION

_COMPLETION_TOKENS = 128
"""A model with no chat template seldom stops by itself."""
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""A terminal would obey these, and a model can be made to write anything."""


class Conversation:
    """Prompts for one model, each sent as its task needs. A chat model also gets the earlier turns."""

    def __init__(self, client: Client, model: str | None, system: str | None, max_tokens: int | None) -> None:
        self._client, self._task = client, client.task()
        if system and self._task is not CHAT:
            raise Refused(
                f"--system needs a chat model, and this one is for {self._task.name}", "Leave it out."
            )
        self._model = model or client.status.model
        self._max_tokens = max_tokens or (_COMPLETION_TOKENS if self._task is COMPLETION else None)
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening

    def converse(self) -> None:
        """Answer each line that is typed, until the end of input."""
        import readline  # noqa: F401 - importing it gives `input` its editing keys

        say("/clear starts afresh, Ctrl-C ends an answer, and Ctrl-D leaves.")
        with suppress(EOFError):
            while True:
                try:
                    if (line := input(">>> ").strip()) == "/clear":
                        self._messages = self._opening
                    elif line:
                        self.answer(line)
                except KeyboardInterrupt:
                    print()  # The closed connection ends the request, and the turn is forgotten.
                except Refused as refusal:
                    say(f"error: {refusal}")
        print()

    def answer(self, prompt: str) -> None:
        """Print the model's answer, as it comes if it is text that the model generates."""
        if not self._task.generates:
            with self._client.open(
                self._task.route, {"model": self._model, **self._input(prompt)}
            ) as response:
                answer = self._task.read(json.load(response))
            _write((answer if isinstance(answer, str) else json.dumps(answer)) + "\n")
            return
        messages, text, ending = [*self._messages, {"role": "user", "content": prompt}], "", None
        for choice in self._stream({"messages": messages} if self._task is CHAT else {"prompt": prompt}):
            delta = choice.get("delta", {})
            _write(delta.get("reasoning") or delta.get("reasoning_content") or "", aside=True)
            _write(piece := delta.get("content") or choice.get("text") or "")
            text, ending = text + piece, choice.get("finish_reason") or ending
        _write("\n")
        if ending == "length":
            say("(cut off at --max-tokens, or at the end of the model's context)")
        self._messages = [*messages, {"role": "assistant", "content": text}]

    def _input(self, prompt: str) -> dict[str, Any]:
        if self._task is TRANSCRIPTION:
            if not Path(prompt).is_file():
                raise Refused(f"this model transcribes, and {prompt!r} is not a file", "Name an audio file.")
            return {"file": Path(prompt)}
        if self._task is RERANKING:
            query, *documents = prompt.split("\n")
            if not documents:
                raise Refused(
                    "this model ranks documents, and got only a query",
                    "Give PROMPT or standard input a line with the query, and then one for each document.",
                )
            return {"query": query, "documents": documents}
        return {"input": [prompt]}

    def _stream(self, prompt: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        fields = {"model": self._model, "stream": True, "max_tokens": self._max_tokens, **prompt}
        with self._client.open(self._task.route, fields) as response:
            for data in (line[5:].strip() for line in response if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise self._client.broke_off(event["error"]["message"])
                yield from event["choices"]
        raise self._client.broke_off("the answer is not complete")


def _write(text: str, *, aside: bool = False) -> None:
    stream = sys.stderr if aside else sys.stdout
    print(_CONTROLS.sub("", text) if stream.isatty() else text, end="", file=stream, flush=True)
