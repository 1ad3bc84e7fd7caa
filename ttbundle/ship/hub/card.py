"""Merging the generated model card into what the author has written around it."""

from __future__ import annotations

import json
import re
from typing import Any

import yaml

from ttbundle.runtime.base.errors import Failure

_BEGIN = "<!-- ttbundle: each push rewrites the text from here to the end mark. It last set "
_END = "<!-- ttbundle: end -->"
_BLOCK = re.compile(rf"{re.escape(_BEGIN)}(\{{[^\n]*\}}) -->\n(.*?){re.escape(_END)}", re.DOTALL)
_FRONT = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


def _split(card: str, where: str) -> tuple[dict[str, Any], str]:
    match = _FRONT.match(card)
    try:
        front = dict(yaml.safe_load(match[1]) or {}) if match else {}
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise Failure(f"the metadata at the top of {where} is not valid YAML: {error}", "Fix it.") from None
    return front, card[match.end() if match else 0 :].strip()


def _tags(front: dict[str, Any]) -> list[Any]:
    tags = front.get("tags") or []
    return tags if isinstance(tags, list) else [tags]


def merged_card(generated: str, current: str) -> str:
    """Put the generated card between the marks in `current`, and keep all that its author added."""
    front, text = _split(generated, "the generated card")
    theirs, around = _split(current, "the repo's README.md")
    block = _BLOCK.search(around)
    before, after = (around[: block.start()], around[block.end() :]) if block else (around, "")
    # The first mark records the metadata of the last push, so that it can be told from the author's.
    last = _split(f"---\n{block[1]}\n---", "the repo's README.md")[0] if block else {}
    merged = front | {key: value for key, value in theirs.items() if key not in last or value != last[key]}
    tags = [*_tags(front), *(tag for tag in _tags(theirs) if tag not in _tags(last))]
    merged["tags"] = list(dict.fromkeys(map(str, tags)))
    record = json.dumps(front).replace(">", "\\u003e")
    parts = (
        f"---\n{yaml.safe_dump(merged, sort_keys=False, allow_unicode=True)}---",
        before.strip(),
        f"{_BEGIN}{record} -->\n\n{text}\n\n{_END}",
        after.strip(),
    )
    return "\n\n".join(filter(None, parts)) + "\n"


def has_marks(card: str) -> bool:
    """Tell whether a card came from a push, so that its author's text can be told from ours."""
    return bool(_BLOCK.search(card))
