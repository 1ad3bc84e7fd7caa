"""What the state remembers about weights, so that a start needs neither hashing nor the network."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import json_bytes, read_versioned, write_atomic
from ttbundle.runtime.base.locks import locked

FOLDER = ".hf/ttbundle"
FORMAT = 1


def read_note(base: Path, name: str) -> dict[str, Any]:
    try:
        return dict(read_versioned(base / FOLDER / f"{name}.json", FORMAT, "")["rows"])
    except (OSError, Failure, KeyError, TypeError, ValueError):
        return {}  # Everything in a note can be found out again.


def write_note(base: Path, name: str, rows: dict[str, Any]) -> None:
    write_atomic(base / FOLDER / f"{name}.json", json_bytes({"format": FORMAT, "rows": rows}))


def writing(state: Path) -> AbstractContextManager[object]:
    """The lock that whoever changes the state's weights holds."""
    return locked(state / FOLDER / "lock", "Waiting for another process that is preparing these weights")
