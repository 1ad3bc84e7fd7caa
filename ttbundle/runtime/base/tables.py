"""Nested TOML or JSON tables as plain data: merging them, and looking up keys."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

Table = dict[str, Any]
Key = tuple[str | int, ...]


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> Table:
    """Merge two tables key by key. Any other value, a list included, replaces the one below it."""
    result = dict(base)
    for key, value in over.items():
        below = result.get(key)
        result[key] = merged(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return result


def at(table: Any, key: Sequence[str | int]) -> Any:
    """Return the value under a nested key, or None if it is missing. TOML itself has no null."""
    for part in key:
        if isinstance(table, list) and isinstance(part, int):
            table = table[part] if part < len(table) else None
        else:
            table = table.get(part) if isinstance(table, dict) else None
    return table


def without(table: Mapping[str, Any], keys: Iterable[Sequence[str | int]]) -> Table:
    """Return a copy of a table that lacks these keys."""
    result = dict(table)
    for first, *rest in keys:
        name = str(first)
        if rest and isinstance(result.get(name), dict):
            result[name] = without(result[name], [rest])
        else:
            result.pop(name, None)
    return result


def nested_items(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield every value with its key, parents first."""
    yield key, value
    if isinstance(value, dict | list):
        for part, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from nested_items(child, (*key, part))


def split(dotted_key: str) -> Key:
    """Return the parts of a key such as "serve.port"."""
    return tuple(dotted_key.split("."))


def dotted(key: Key) -> str:
    """Return a key as messages write it, such as "smoke[0].name"."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")
