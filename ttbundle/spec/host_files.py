"""Files that a spec names in its arguments and variables. Left as they are, a move would lose them."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from pathlib import Path

from ttbundle.runtime.base.tables import Key, Table, walk
from ttbundle.runtime.engine.arguments import Option, split_options
from ttbundle.runtime.launch.owned import owned_variable
from ttbundle.spec.problems import Problem

MAX_TEMPLATE = 100_000
"""It becomes one argument, and Linux allows 128 KiB."""
_TEMPLATE = "--chat-template"
_TAKE_ROUTES = ("--root-path", "--disable-access-log-for-endpoints")
_RELATIVE = ("./", "../", "~/")
_LOST = "which a bundle cannot carry; ship it in a wheel or with the weights, or give it to run.sh"


def with_files(data: Table, folder_of: Callable[[Key], Path]) -> tuple[Table, list[Problem]]:
    """The spec with each chat template's text in place of its path, and a problem for any other path."""
    data, problems = copy.deepcopy(data), []
    for key, value in list(walk(data)):
        place = key[2:] if key[:1] == ("profiles",) else key
        is_switch = place[:-1] == ("env",) and not owned_variable(str(key[-1]))
        if place == ("serve", "args") and isinstance(value, list):
            try:
                _inline_template(value, folder_of(key))
            except ValueError as error:
                problems.append(Problem(key, str(error)))
        elif is_switch and isinstance(value, str) and _is_authors(value, folder_of(key)):
            problems.append(Problem(key, f"names {value}, {_LOST} with --env"))
    return data, problems


def _inline_template(args: list[object], folder: Path) -> None:
    # What is not text stays in its place, for the schema to judge.
    end, lost = 0, []
    for option in split_options(map(str, args)):
        end += len(option.words)
        if option.flag == _TEMPLATE and len(option.values) == 1:
            text = _template(option.values[0], folder)
            args[end - 1] = text if len(option.words) == 2 else f"{_TEMPLATE}={text}"
        else:
            lost += _paths_in(option, folder)
    if lost:
        raise ValueError(f"names {', '.join(lost)}, {_LOST}")


def _template(value: str, folder: Path) -> str:
    """vLLM takes a template's text in place of its path, and tells them apart by a brace or a line's end."""
    if set(value) & set("{}\n"):
        return value
    path = folder / os.path.expanduser(value)  # noqa: PTH111 - Path raises for an unknown user
    if not os.path.isfile(path):  # noqa: PTH113 - Path raises for a name that is too long
        raise ValueError(f"names the chat template {path}, which is not a file")
    if path.stat().st_size > MAX_TEMPLATE:
        raise ValueError(f"names {path}, which is over {MAX_TEMPLATE} bytes; put it with the weights")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"names {path}, which is not UTF-8 text; save it as UTF-8") from None
    if "{" not in text:
        raise ValueError(f"names {path}, which is not a Jinja template")
    # An empty comment, so that no parser takes the text for a flag.
    return f"{{##}}{text}" if text.startswith("-") else text


def _paths_in(option: Option, folder: Path) -> list[str]:
    if option.flag in _TAKE_ROUTES:
        return []
    values = (value.rpartition("=")[2] for value in option.values)  # --lora-modules name=path
    return [
        value
        for value in values
        if value.startswith(("/", *_RELATIVE)) or (set(value) & set("./") and os.path.exists(folder / value))  # noqa: PTH110
    ]


def _is_authors(value: str, folder: Path) -> bool:
    """A variable may name a path that every host has, but not one of the author's."""
    roots = (os.path.expanduser("~").rstrip("/"), str(folder).rstrip("/"))  # noqa: PTH111
    return value.startswith(_RELATIVE) or any(root and f"{value}/".startswith(f"{root}/") for root in roots)
