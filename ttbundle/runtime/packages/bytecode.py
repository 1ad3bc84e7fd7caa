"""Bytecode for the modules: compiled once for each package, and kept in the store.

An install takes what the store has. The rest is compiled afterwards, which a first start does not wait for.
"""

import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import flush_disk
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.ownership import is_bytecode
from ttbundle.runtime.base.programs import run
from ttbundle.runtime.base.progress import track
from ttbundle.runtime.base.tree import File, Tree, differing, link_files
from ttbundle.runtime.base.workers import batches, workers
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.packages.contents import read_contents, write_contents
from ttbundle.runtime.packages.store import Store

_MODULE = re.compile(r"lib(?!.*/tests/)/.*\.py", re.DOTALL)
"""A server seldom imports a package's tests, and they are an eighth of all source."""
_RECORD_SECONDS = 5
# Bytecode is checked by its source's hash, so an edit takes effect, and a copy or an archive keeps it valid.
# py_compile is avoided: on a full disk it silently truncates the file. The header is PEP 552's.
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
    with open(temporary := f"{target}.tmp", "wb") as file:
        file.write(MAGIC_NUMBER + bytes([3, 0, 0, 0]) + source_hash(source) + marshal.dumps(code))
    os.replace(temporary, target)
"""


def bytecode_name(source: str, python: str) -> str:
    """Return where this version of Python looks for a source file's bytecode."""
    folder, _, file = source.rpartition("/")
    return f"{folder}/__pycache__/{file.removesuffix('.py')}.cpython-{python.replace('.', '')}.pyc"


def uncompiled(tree: Tree) -> dict[str, File]:
    """Return a package's modules, if it has no bytecode yet."""
    if any(map(is_bytecode, tree.files)):
        return {}
    return {name: file for name, file in tree.files.items() if _MODULE.fullmatch(name)}


def compile_bytecode(python: Path, folder: Path, names: Sequence[str]) -> None:
    """Compile these files of a folder. The caller has a lock that keeps other compilers off them."""
    command = [str(python), "-I", "-S", "-B", "-c", _COMPILE]
    result = run(command, input="\0".join(names), cwd=folder, umask=0o022, check=False)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise Failure(
            f"the bundle's Python could not compile bytecode: {cause}", "Check the disk, and retry."
        )


def compile_sources(bundle: Bundle, sources: Mapping[str, File]) -> dict[str, File]:
    """Compile recorded files of the environment, and return the bytecode of those that nobody has edited."""
    venv, compiled = bundle.venv, {}
    if present := [name for name in sources if (venv / name).is_file()]:
        compile_bytecode(bundle.python, venv, present)
    for source in sorted(sources.keys() - differing(venv, sources)):
        if (path := venv / (name := bytecode_name(source, bundle.lock.request.python))).exists():
            compiled[name] = File(sha256_file(path), path.stat().st_size, False)
    return compiled


def compile_packages(bundle: Bundle, store: Store, whole: Sequence[str]) -> None:
    """Compile and record missing bytecode, and unshare files from the store.

    The bytecode of the packages in `whole` (store entry names) is also added to the store.
    """
    trees, recorded = read_contents(bundle.venv), time.monotonic()
    with store.in_use() as scratch, workers() as pool:
        copies = [
            pool.submit(
                store.unpacked(package, bundle.lock.request).unshare,
                bundle.venv,
                [name for name in trees[package.sha256].files if not is_bytecode(name)],
                scratch,
            )
            for package in bundle.lock.packages
        ]
        tasks = {
            package: [pool.submit(compile_sources, bundle, batch) for batch in batches(sources, 8_000_000)]
            for package in bundle.lock.packages
            if (sources := uncompiled(trees[package.sha256]))
        }
        for count, (package, parts) in enumerate(
            track("Compiling bytecode", tasks.items(), len(tasks), "packages")
        ):
            compiled = {name: file for task in parts for name, file in task.result().items()}
            tree, entry = trees[package.sha256], store.bytecode(package, bundle.lock.request)
            trees[package.sha256] = Tree({**tree.files, **compiled}, tree.links)
            if entry.folder.name in whole and not differing(bundle.venv, uncompiled(tree)):
                files = scratch / os.urandom(8).hex() / "files"
                files.mkdir(parents=True)
                link_files(bundle.venv, files, list(compiled))
                entry.commit(files.parent)
            # Checkpoint: stopping the server kills this process, and the next start resumes from the record.
            if count + 1 == len(tasks) or time.monotonic() - recorded > _RECORD_SECONDS:
                # Python does not survive bytecode that a power cut has left half written.
                flush_disk(bundle.venv)
                write_contents(bundle.venv, trees)
                recorded = time.monotonic()
        for task in copies:
            task.result()
