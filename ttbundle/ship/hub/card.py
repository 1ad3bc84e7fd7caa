"""Merging the generated model card into what the author has written around it."""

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


def _authors_part(card: str, generated: str, where: str) -> tuple[dict[str, Any], str, str]:
    """Return the author's own metadata in a card, and their text before and after the generated part."""
    (front, text), (ours, our_text) = _split(card, where), _split(generated, where)
    if block := _BLOCK.search(text):
        # The begin mark records the metadata that the last push generated. Any other is the author's.
        ours = _split(f"---\n{block[1]}\n---", where)[0]
        before, after = text[: block.start()], text[block.end() :]
    else:  # A bundle's own card has no marks, so paragraphs equal to the generated ones count as ours.
        before, _, after = text.partition(our_text)
        before = "\n\n".join(each for each in before.split("\n\n") if each not in our_text.split("\n\n"))
    own = {key: value for key, value in front.items() if key not in ours or value != ours[key]}
    own["tags"] = [tag for tag in _tags(front) if tag not in _tags(ours)]
    return own, before.strip(), after.strip()


def _joined(old: str, new: str) -> str:
    if old in new:
        return new
    return "\n\n".join([old, *(each for each in new.split("\n\n") if each not in old)])


def merged_card(generated: str, on_hub: str, local: str = "") -> str:
    """Put the generated card between the marks, and keep all that its author added on the Hub or locally."""
    front, text = _split(generated, "the generated card")
    hub_front, hub_before, hub_after = _authors_part(on_hub, generated, "the repo's README.md")
    own_front, own_before, own_after = _authors_part(local, generated, "README.md")
    merged = front | hub_front | own_front
    merged["tags"] = list(dict.fromkeys(map(str, [*_tags(front), *_tags(hub_front), *_tags(own_front)])))
    record = json.dumps(front).replace(">", "\\u003e")
    parts = (
        f"---\n{yaml.safe_dump(merged, sort_keys=False, allow_unicode=True)}---",
        _joined(hub_before, own_before),
        f"{_BEGIN}{record} -->\n\n{text}\n\n{_END}",
        _joined(hub_after, own_after),
    )
    return "\n\n".join(filter(None, parts)) + "\n"


def has_marks(card: str) -> bool:
    """Tell whether a card came from a push, so that its author's text can be told from ours."""
    return bool(_BLOCK.search(card))
