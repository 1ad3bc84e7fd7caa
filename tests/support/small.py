"""A really installed bundle of two small packages, and ways to hurt one and to compare two."""

import hashlib
import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

from support.bundles import clean_env, write_spec

from ttbundle.recipe import locking, writer
from ttbundle.recipe.render import render
from ttbundle.runtime import install
from ttbundle.runtime.base.files import swap_in
from ttbundle.runtime.base.ownership import save_aside
from ttbundle.runtime.bundle.lockfile import Lock, Package, Request
from ttbundle.runtime.packages.store import Store
from ttbundle.runtime.weights.local import local_files, stage_local
from ttbundle.spec.load import load_spec
from ttbundle.spec.resolve import to_plan

PYTHON = "{}.{}".format(*sys.version_info)
SITE = f"lib/python{PYTHON}/site-packages"
TAG = sys.implementation.cache_tag
LONG = f"{SITE}/demo/{'a long näme/' * 12}data.txt"


def _package(store, name, origin, files, links=()):
    sha256 = hashlib.sha256(repr(files).encode()).hexdigest()
    package = Package(name, "1", origin, f"{name}-1-py3-none-any.whl", sha256)
    with store.in_use() as scratch:
        root = scratch / "entry/files"
        for path, text in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)
            (root / path).chmod(0o755 if text.startswith("#!") else 0o644)
        for path, target in links:
            (root / path).symlink_to(target)
        store.unpacked(package, Request(PYTHON, "", (), "", False)).commit(scratch / "entry")
    return package


def copy_local(source, target):
    """Make `target` a copy of a model as a build would, and return each file's sha256."""
    with stage_local(source, local_files(source), target) as staged:
        save_aside(target.parent, staged.swaps.theirs(), target.parent)
        for folder in staged.swaps.folders.values():
            swap_in(folder, target)
    return staged.digests


def write_recipe(files, folder):
    with writer.opened(folder):
        return writer.update(files, folder)


def small_bundle(folder, spec_text, store, *, demo="ANSWER = 42\n"):
    """Build and install `folder`, whose spec lies beside it. It has no vLLM to check."""
    store = Store(store)
    interpreter = f'#!/bin/sh\nexec "{sys.executable}" "$@"\n'
    files = {
        f"{SITE}/demo/__init__.py": demo,
        f"{SITE}/demo/empty": "",
        f"{SITE}/demo/twin": "",
        f"{SITE}/other.py": "import json\n",
        f"{SITE}/ttnn/__init__.py": "",
        f"{SITE}/ttnn/build/lib/_ttnncpp.so": "",
        LONG: "far down",
    }
    packages = (
        _package(store, "python", "conda", {"bin/python3": interpreter}, [("bin/python", "python3")]),
        _package(store, "demo", "index", files, [("lib/far", LONG.removeprefix("lib/"))]),
    )
    spec = load_spec(str(write_spec(folder.parent, spec_text))).spec
    lock = Lock(replace(locking.request_of(spec), python=PYTHON), packages)
    digests = {}
    if spec.weights.path:
        (folder / ".ttbundle.new").mkdir(parents=True, exist_ok=True)
        digests = copy_local(Path(spec.weights.path), folder / "weights")
    write_recipe(render(spec, to_plan(spec, digests), lock, {}), folder)
    with mock.patch.object(install, "check_imports"):
        install.install(folder, clean_env(TTBUNDLE_CACHE_DIR=store.root))
    return folder


def flip(path, position=-1):
    """Change one bit, and neither the size nor the time. Whatever was linked to the file keeps its own."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[position] ^= 1
    path.unlink()
    path.write_bytes(data)
    path.chmod(status.st_mode)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def snapshot(folder):
    """Every file's content and exec bit, and every link's target."""
    return {
        str(path.relative_to(folder)): (
            str(path.readlink())
            if path.is_symlink()
            else (path.read_bytes(), bool(path.stat().st_mode & 0o100))
        )
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def saved_in(folder):
    """What was saved aside, by its old path."""
    return {name.partition("/")[2]: value[0] for name, value in snapshot(folder / ".saved").items()}
