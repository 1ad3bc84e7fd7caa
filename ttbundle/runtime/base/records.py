"""Our own JSON files. Each carries its version under "format"."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ttbundle.runtime.base.console import size
from ttbundle.runtime.base.errors import Damaged, Failure
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.tables import Table

T = TypeVar("T")
_LARGEST = 256_000_000
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, MemoryError)


def json_bytes(value: object) -> bytes:
    """Return a value as indented UTF-8 JSON."""
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def write_record(path: Path, version: int, /, **fields: object) -> None:
    """Replace a record in one step."""
    write_atomic(path, json_bytes({"format": version, **fields}))


def read_record(path: Path, version: int, parse: Callable[[Table], T], remedy: str = "") -> T:
    """Return what `parse` makes of a record of this version or an older one.

    If the JSON is malformed, or `parse` trips over it, this raises Damaged with the `remedy`.
    """
    if path.stat().st_size > _LARGEST:
        raise Damaged(f"{path} is damaged: it is larger than {size(_LARGEST)}", remedy)
    try:
        data = json.loads(path.read_bytes())
        if data["format"] <= version:
            return parse(data)
    except _MALFORMED:
        raise Damaged(f"{path} is damaged", remedy) from None
    raise Failure(
        f"{path} has format {data['format']}, and this ttbundle reads up to {version}", "Upgrade ttbundle."
    )


def read_optional(path: Path, version: int, parse: Callable[[Table], T]) -> T | None:
    """Read a record, or return None if it is missing or damaged. One of a newer format is still refused."""
    with suppress(FileNotFoundError, NotADirectoryError, Damaged):
        return read_record(path, version, parse)
    return None


def read_memo(path: Path, version: int, parse: Callable[[Table], T]) -> T | None:
    """Read a memo (a record that can be made again), or return None if it is unreadable for any reason."""
    with suppress(OSError, Failure):
        return read_record(path, version, parse)
    return None
