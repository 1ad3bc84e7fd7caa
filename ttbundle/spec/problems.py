"""What is wrong with a spec, in the spec's own terms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import ValidationError

from ttbundle.runtime.base.errors import BadUsage, Failure, as_failure
from ttbundle.runtime.base.tables import Key, dotted, split
from ttbundle.spec.schema import Section, SpecFile


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a key."""

    key: Key
    message: str
    """Continues a sentence that the key begins."""
    file: str = ""

    @classmethod
    def of(cls, key: Key, error: Failure | OSError, file: str = "") -> Problem:
        """Turn an error about the file or folder that a key names into a problem with that key."""
        failure = as_failure(error)
        return cls(key, f"is wrong: {failure.message}. {failure.hint}".strip(), file)

    def __str__(self) -> str:
        line = " ".join(filter(None, [self.file and f"{self.file}:", dotted(self.key), self.message]))
        return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)


class InvalidSpec(BadUsage):
    """A spec, or the host's config.toml, has these problems."""

    def __init__(self, problems: Sequence[Problem], what: str = "the spec") -> None:
        self.problems = problems
        heading = [f"{what} has {len(problems)} problems"] if len(problems) > 1 else []
        super().__init__("\n  ".join([*heading, *map(str, problems)]))


_MESSAGES = {
    "missing": "is required",
    "string_type": "must be text, in quotes",
    "string_too_short": "is empty",
    "string_pattern_mismatch": "cannot be empty or start with -",
    "too_short": "is empty",
    "too_long": "has more than {max_length} entries",
    "int_type": "must be a whole number, with no quotes",
    "float_type": "must be a number, with no quotes",
    "bool_type": "must be true or false, with no quotes",
    "list_type": "must be a list",
    "dict_type": "must be a table",
    "model_type": "must be a table",
    "value_error": "{error}",
}
_ELSEWHERE = {
    "serve.host": "the operator chooses it, with `./run.sh --host`",
    "serve.api_key": "the operator gives it, in VLLM_API_KEY",
    "serve.model": "use weights.repo or weights.path",
    "serve.additional_config": "use [target.config]",
    "serve.tensor_parallel_size": "set target.gpus, or target.mesh for Tenstorrent's chips",
    "weights.token": "log in with `hf auth login`, or set HF_TOKEN where the bundle runs",
}


def near_miss(word: str, choices: Iterable[str], cutoff: float = 0.7) -> str:
    """Return a suggestion to append to a message, if one of the choices is close to the word."""
    lowered = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), lowered, n=1, cutoff=cutoff)
    return f"; did you mean {lowered[close[0]]}?" if close else ""


def from_validation(error: ValidationError, root: type[Section] = SpecFile) -> list[Problem]:
    """Reword pydantic's errors as problems. `root` describes the whole file."""
    problems = []
    for each in error.errors():
        key, kind = each["loc"], each["type"]
        if key[-1] == "[key]" and kind == "value_error":
            # pydantic appends "[key]" when a table's key is invalid, rather than its value.
            key = key[:-1]
        if kind == "extra_forbidden":
            message = _unknown(key, root)
        elif key == ("smoke",):
            message = "must be a list of tables; head each one with [[smoke]]"
        elif kind in _MESSAGES:
            message = _MESSAGES[kind].format(**each.get("ctx", {}))
        else:
            message = each["msg"].replace("Input should", "must")
        problems.append(Problem(key, message))
    return problems


def _unknown(key: Key, root: type[Section]) -> str:
    name, known = str(key[-1]), _keys_of(key[:-1], root)
    in_profile = key[0] == "profiles" and len(key) > 2
    plain = key[2:] if in_profile else key
    if advice := _ELSEWHERE.get(dotted(plain)):
        return f"is not a setting; {advice}"
    if in_profile and name in _keys_of(plain[:-1], root):
        return "cannot differ between profiles; write another spec that extends this one"
    if hint := near_miss(name, known, 0.75):
        return f"is not a setting{hint}"
    for table in ("", *root.model_fields):
        if name in _keys_of(split(table) if table else (), root):
            return f"is not a setting; it belongs {f'under [{table}]' if table else 'above the first table'}"
    if plain[:-1] == ("serve",):
        flag = name.replace("_", "-")
        return f'is not a setting; pass any other vLLM flag in args, as ["--{flag}", ...]'
    return f"is not a setting{near_miss(name, known, 0.6) or '; the settings here are ' + ', '.join(known)}"


def _keys_of(table: Key, section: type[Section] | None) -> list[str]:
    for index, part in enumerate(table):
        if index == 1 and table[0] in ("profiles", "smoke"):
            continue
        field = section.model_fields.get(str(part)) if section else None
        section = _section_in(field.annotation) if field else None
    return list(section.model_fields) if section else []


def _section_in(annotation: Any) -> type[Section] | None:
    if arguments := get_args(annotation):
        return next(filter(None, map(_section_in, arguments)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, Section) else None
