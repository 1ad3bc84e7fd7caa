"""Bytecode: compiled once for each package, and kept in the store."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.processes import signal_on_parent_death
from ttbundle.runtime.base.tree import File, Tree, make_parents
from ttbundle.runtime.packages.store import Entry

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
# Of the hundreds of models in these two, a server imports a few files. The catalog's families get bytecode.
_OTHER_MODELS = re.compile(
    r"transformers/models/(?!auto/|llama/|qwen[23](_5|_vl)?/)[^/]+/(?!__init__)"
    r"|vllm/model_executor/models/(?!__init__|adapters|config|interfaces|llama|qwen|registry|transformers|utils)"
    r"|vllm/distributed/kv_transfer/kv_connector/v1/[^/]+/"
)


@cache
def _seldom_imported() -> tuple[str, ...]:
    lines = Path(__file__).with_name("seldom_imported.txt").read_text().splitlines()
    return tuple(line for line in lines if not line.startswith("#"))


def _worth_compiling(name: str) -> bool:
    """Compiling everything would be most of a first install, and a server imports a third of it."""
    inside = name.partition("/site-packages/")[2]
    return not (inside.startswith(_seldom_imported()) or _OTHER_MODELS.match(inside))


def sources_in(tree: Tree, python: str) -> dict[str, File]:
    """Those of a package's files that get bytecode."""
    return {
        name: file
        for name, file in tree.files.items()
        if name.endswith(".py")
        and name.startswith("lib/")
        and _worth_compiling(name)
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
    return entry.commit(staging).files
