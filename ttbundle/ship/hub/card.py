"""Merging the generated model card into what the author has written around it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from ttbundle.runtime.base.errors import Failure

_BEGIN = "<!-- ttbundle: each push rewrites the text from here to the end mark. It last set "
_END = "<!-- ttbundle: end -->"
_BLOCK = re.compile(rf"{re.escape(_BEGIN)}(\{{[^\n]*\}}) -->\n(.*?){re.escape(_END)}", re.DOTALL)
_FRONT = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class _Writing:
    """The author's own part of a card."""

    front: dict[str, Any]
    before: str
    after: str


def _split(card: str, where: str) -> tuple[dict[str, Any], str]:
    match = _FRONT.match(card)
    try:
        front = dict(yaml.safe_load(match[1]) or {}) if match else {}
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise Failure(f"the metadata at the top of {where} is not valid YAML: {error}", "Mend it.") from None
    return front, card[match.end() if match else 0 :].strip()


def _tags(front: dict[str, Any]) -> list[Any]:
    tags = front.get("tags") or []
    return tags if isinstance(tags, list) else [tags]


def _writing(card: str, generated: str, where: str) -> _Writing:
    front, text = _split(card, where)
    ours, our_text = _split(generated, where)
    if block := _BLOCK.search(text):
        ours = _split(f"---\n{block[1]}\n---", where)[0]
        before, after = text[: block.start()], text[block.end() :]
    else:
        # A generated card that was edited in place: what its author did not touch is not theirs.
        before, _, after = text.partition(our_text)
        untouched = set(our_text.split("\n\n")[1:])
        before = "\n\n".join(each for each in before.split("\n\n") if each not in untouched)
    own = {key: value for key, value in front.items() if key not in ours or value != ours[key]}
    own["tags"] = [tag for tag in _tags(front) if tag not in _tags(ours)]
    return _Writing(own, before.strip(), after.strip())


def _joined(old: str, new: str) -> str:
    """`old`, then the paragraphs of `new` that it lacks."""
    if old in new:
        return new
    return "\n\n".join([old, *(each for each in new.split("\n\n") if each not in old)])


def merged_card(generated: str, on_hub: str, local: str = "") -> str:
    """`generated`, with the text, tags and other metadata that the author added on the Hub or locally."""
    front, text = _split(generated, "the generated card")
    theirs = _writing(on_hub, generated, "the repo's README.md")
    mine = _writing(local, generated, "README.md")
    merged = front | theirs.front | mine.front
    tags = [*_tags(front), *_tags(theirs.front), *_tags(mine.front)]
    merged["tags"] = list(dict.fromkeys(map(str, tags)))
    record = json.dumps(front).replace(">", "\\u003e")
    parts = (
        f"---\n{yaml.safe_dump(merged, sort_keys=False, allow_unicode=True)}---",
        _joined(theirs.before, mine.before),
        f"{_BEGIN}{record} -->\n\n{text}\n\n{_END}",
        _joined(theirs.after, mine.after),
    )
    return "\n\n".join(filter(None, parts)) + "\n"
