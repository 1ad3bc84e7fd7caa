"""Making a recipe's files again. Whatever comes out is used only if it has the recorded hash."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ttbundle.recipe.render import render
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import LOCAL_WEIGHTS, LOCK, PLAN
from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.runtime.bundle.plan import read_plan
from ttbundle.runtime.weights.marker import read_marker
from ttbundle.spec.catalog import catalog
from ttbundle.spec.load import load_spec
from ttbundle.spec.resolve import pinned, to_plan


def regenerate(root: Path, wanted: Mapping[str, str]) -> dict[str, bytes]:
    """The content of as many of `wanted` (path -> sha256) as can be made."""
    made: dict[str, bytes] = {}
    for files in _renderings(root):
        for name in (wanted.keys() - made.keys()) & files.keys():
            content = files[name]
            data = content.read_bytes() if isinstance(content, Path) else content
            if hashlib.sha256(data).hexdigest() == wanted[name]:
                made[name] = data
        if len(made) == len(wanted):
            break
    return made


def _renderings(root: Path) -> Iterator[Mapping[str, bytes | Path]]:
    """From the bundle's own spec and lock, then with the catalog's in place of either."""
    specs = [root / "bundle.toml", *catalog().values()]
    locks = [root / LOCK, *(path.with_suffix(".lock") for path in catalog().values())]
    for lock_path in locks:
        for spec_path in specs:
            with suppress(Failure, OSError):
                lock = read_lock(lock_path)
                spec = pinned(load_spec(str(spec_path)).spec, lock.revisions)
                for digests in _local_digests(root) if spec.weights.path else [{}]:
                    yield render(spec, to_plan(spec, digests), lock, {})


def _local_digests(root: Path) -> Iterator[Mapping[str, str]]:
    if marker := read_marker(root / LOCAL_WEIGHTS):
        yield marker.digests
    yield read_plan(root / PLAN).weights.files
