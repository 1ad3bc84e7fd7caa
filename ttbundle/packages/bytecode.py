"""Bytecode: compiled once for each package, and kept in the store."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ttbundle.packages.store import Entry
from ttbundle.packages.tree import File, Tree, make_parents
from ttbundle.runtime.errors import Failure
from ttbundle.runtime.processes import signal_on_parent_death

# It is checked by its source's hash, so an edit takes effect, and a copy or an archive keeps it valid.
# Not py_compile: on a full disk it writes half a file and says nothing. The header is PEP 552's.
_COMPILE = """
import gc, marshal, os, sys, warnings
from importlib.util import MAGIC_NUMBER, cache_from_source, source_hash
gc.disable()
warnings.simplefilter("ignore")
for name in map(os.fsdecode, sys.stdin.buffer.read().split(b"\\0")):
    with open(name, "rb") as file:
        source, target = file.read(), cache_from_source(name)
    try:
        code = compile(source, name, "exec", dont_inherit=True)
    except Exception:
        continue  # Templates and Python 2 files, which nothing imports.
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with open(temporary := f"{target}.tmp", "wb") as file:  # After a kill, the next run takes it over.
        file.write(MAGIC_NUMBER + bytes([3, 0, 0, 0]) + source_hash(source) + marshal.dumps(code))
    os.replace(temporary, target)
"""
# More than half of all source, of which a server imports nothing, or one model's few files out of hundreds.
# It still imports, only without ready bytecode.
_SELDOM_IMPORTED = re.compile(
    r"lib/python[\d.]+/site-packages/("
    r"(anthropic|dns|fontTools|llvmlite|matplotlib|mcp|mpl_toolkits|numba|pygments|pyparsing|rich|seaborn)/"
    r"|(sentry_sdk|supervisor|typer|ttnn/tt_metal|torch/_vendor|torch/testing/_internal|numpy/f2py)/"
    r"|(numpy|setuptools)/(.*/)?tests/|huggingface_hub/(cli|inference)/|openai/(resources|types/(admin|beta))/"
    r"|sympy/(combinatorics|parsing|physics|stats)/|transformers/(exporters|pipelines)/"
    r"|transformers/models/(?!auto/|llama/|qwen)[^/]+/(?!__init__)"
    r"|vllm/model_executor/models/(?!__init__|adapters|config|interfaces|llama|qwen|registry|transformers|utils)"
    r"|vllm/(benchmarks|models|distributed/kv_transfer/kv_connector/v1/[^/]+)/"
    r")"
)


def sources_in(tree: Tree, python: str) -> dict[str, File]:
    """Those of a package's files that get bytecode."""
    return {
        name: file
        for name, file in tree.files.items()
        if name.endswith(".py")
        and name.startswith("lib/")
        and not _SELDOM_IMPORTED.match(name)
        and bytecode_name(name, python) not in tree.files
    }


def bytecode_name(source: str, python: str) -> str:
    folder, _, file = source.rpartition("/")
    return f"{folder}/__pycache__/{file.removesuffix('.py')}.cpython-{python.replace('.', '')}.pyc"


def compile_bytecode(python: Path, folder: Path, names: Sequence[str]) -> None:
    """Two calls must not share a name at once."""
    command = [str(python), "-I", "-S", "-B", "-c", _COMPILE]
    result = subprocess.run(
        command,
        cwd=folder,
        input=os.fsencode("\0".join(names)),
        capture_output=True,
        preexec_fn=lambda: signal_on_parent_death(signal.SIGKILL),
    )
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Failure(
            f"the bundle's Python could not compile bytecode: {cause}", "Check the disk, and retry."
        )


def keep_bytecode(venv: Path, scratch: Path, entry: Entry, names: Collection[str]) -> Mapping[str, File]:
    """Put bytecode that was just compiled in `venv` into the store."""
    staging = scratch / os.urandom(8).hex()
    present = [name for name in names if os.path.exists(f"{venv}/{name}")]  # noqa: PTH110
    make_parents(staging / "files", ["", *present])
    for name in present:
        try:
            os.link(f"{venv}/{name}", f"{staging}/files/{name}")
        except OSError:
            shutil.copyfile(f"{venv}/{name}", f"{staging}/files/{name}")
    return entry.land(staging).files
