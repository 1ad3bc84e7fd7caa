"""Bytecode is code: Python runs a .pyc whose header matches the source, whatever follows the header."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Collection
from pathlib import Path

from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.packages.bytecode import bytecode_name

# Damaged bytecode can crash the interpreter, so each answer goes out at once.
_COMPARE = """
import json, sys, warnings
from importlib.machinery import SourceFileLoader
warnings.simplefilter("ignore")
for path in json.load(sys.stdin):
    loader, compiled = SourceFileLoader("checked", path), None
    try:
        compiled = loader.source_to_code(loader.get_data(path), path)
        same = loader.get_code("checked") == compiled
    except Exception:
        same = compiled is None
    print(int(same), end="", flush=True)
"""


def is_cached(name: str) -> bool:
    return name.endswith(".pyc") and "/__pycache__/" in f"/{name}"


def source_of(name: str) -> str:
    folder, _, file = name.rpartition("__pycache__/")
    return f"{folder}{file.partition('.cpython-')[0]}.py"


def is_loaded(name: str, python: str) -> bool:
    """Other Pythons, -O and pytest leave files in __pycache__ that a server never reads."""
    return bytecode_name(source_of(name), python) == name


def can_run(bundle: Bundle) -> bool:
    """A bundle may be checked on its way through a host that it could not serve on."""
    try:
        return (
            subprocess.run([bundle.python, "-I", "-S", "-B", "-c", ""], capture_output=True).returncode == 0
        )
    except OSError:
        return False


def unfaithful(bundle: Bundle, folder: Path, names: Collection[str]) -> list[str]:
    """Those of `names` that would run something other than their source."""
    waiting, wrong = sorted(names), []
    while waiting:
        sources = json.dumps([str(folder / source_of(name)) for name in waiting])
        command = [str(bundle.python), "-I", "-S", "-B", "-c", _COMPARE]
        answers = subprocess.run(command, input=sources, capture_output=True, text=True).stdout + "0"
        wrong += [name for name, answer in zip(waiting, answers, strict=False) if answer != "1"]
        waiting = waiting[len(answers) :]
    return wrong
