"""What a model is for: each task's route, an example request, and how to read its answer."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

from ttbundle.runtime.base.tables import at
from ttbundle.runtime.engine.exposure import KEY

SPEECH = Path(__file__).with_name("speech.wav")
"""A synthetic voice that says "The capital of France is Paris." At 8 kHz, it also needs resampling."""
QUESTION = "What is the capital of France?"
DOCUMENTS = ["Bananas are rich in potassium.", "Paris is the capital of France."]
_SPEECH_CLASS = r"(?i:whisper|transcribe|\basr\b)|ASR|Asr"
"""Matches the class name of a speech recognition model."""


class Task(NamedTuple):
    """One use of a model, and the part of vLLM's API that serves it."""

    name: str
    route: str
    example: Mapping[str, Any]
    """A request's fields, except "model". A Path among them is a file to upload."""
    read: Callable[[Any], Any]
    """Takes a response's JSON, and returns the answer in it."""
    generates: bool = False
    """Whether the model continues a text, and so also serves /v1/completions."""
    requirements: Sequence[str] = ()
    """The packages that vLLM needs for it and does not install."""

    def curl(self, url: str, model: str, *, needs_key: bool) -> str:
        """Return the example as a shell command. It names the key's variable, and never the key."""
        fields = {"model": model, **self.example}
        first = f"curl {quote(url + self.route)}" + (
            f' -H "Authorization: Bearer ${KEY}"' if needs_key else ""
        )
        if any(isinstance(value, Path) for value in fields.values()):
            rest = [_form_option(name, value) for name, value in fields.items()]
        else:
            # A line for each field keeps the command within 80 columns.
            body = ",\n   ".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
            rest = ["-H 'Content-Type: application/json'", "-d " + quote("{" + body + "}")]
        return " \\\n    ".join([first, *rest])


def _form_option(name: str, value: object) -> str:
    if not isinstance(value, Path):
        return f"--form-string {quote(f'{name}={value}')}"
    # Outside these quotes, curl would split a path at a comma or a semicolon.
    escaped = str(value).replace("\\", "\\\\").replace('"', '\\"')
    return "-F " + quote(f'{name}=@"{escaped}"')


def _in_order(rows: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
    return [row[key] for row in sorted(rows, key=lambda row: row["index"])]


CHAT = Task(
    "chat",
    "/v1/chat/completions",
    {"messages": [{"role": "user", "content": QUESTION}]},
    lambda answer: answer["choices"][0]["message"]["content"],
    generates=True,
)
COMPLETION = Task(
    "completion",
    "/v1/completions",
    {"prompt": "Once upon a time", "max_tokens": 32},
    lambda answer: answer["choices"][0]["text"],
    generates=True,
)
EMBEDDING = Task(
    "embedding",
    "/v1/embeddings",
    {"input": [QUESTION]},
    lambda answer: _in_order(answer["data"], "embedding"),
)
RERANKING = Task(
    "reranking",
    "/rerank",
    {"query": QUESTION, "documents": DOCUMENTS},
    lambda answer: _in_order(answer["results"], "relevance_score"),
)
TRANSCRIPTION = Task(
    "transcription",
    "/v1/audio/transcriptions",
    {"file": SPEECH},
    lambda answer: answer["text"],
    requirements=("av", "soundfile"),
)
POOLING = Task("pooling", "/pooling", {"input": [QUESTION]}, lambda answer: _in_order(answer["data"], "data"))
"""The raw output of any other model that generates nothing, such as a classifier."""

TASKS = {task.name: task for task in (CHAT, COMPLETION, EMBEDDING, RERANKING, TRANSCRIPTION, POOLING)}
"""The order matters: a server that answers several tasks gets the first. An embedding model also reranks."""


def task_of(config: Mapping[str, Any], files: Collection[str], has_template: Callable[[], bool]) -> Task:
    """Return the task that vLLM would give a model, which it mostly tells by the name of its class."""
    name, labels = str(at(config, ("architectures", 0))), config.get("id2label")
    if re.search(_SPEECH_CLASS, name):
        return TRANSCRIPTION
    if name.endswith("ForSequenceClassification"):
        count = len(labels) if isinstance(labels, dict) else config.get("num_labels")
        return RERANKING if count == 1 else POOLING
    if re.search("Classification|Reward", name):
        return POOLING
    if "modules.json" in files:  # It is from sentence-transformers, whatever its class.
        return EMBEDDING
    if has_template():
        return CHAT
    return EMBEDDING if re.search("(?<!LMHead)Model$|ForMaskedLM$", name) else COMPLETION
