"""`ttbundle build`: spec -> lock -> recipe."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ttbundle.recipe import locking, writer
from ttbundle.recipe.card import licence_notice
from ttbundle.recipe.render import render
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import LOCAL_WEIGHTS
from ttbundle.runtime.bundle.lockfile import Lock
from ttbundle.runtime.packages.store import Store
from ttbundle.runtime.weights.marker import MARKER
from ttbundle.runtime.weights.selection import require_config
from ttbundle.spec.load import LoadedSpec
from ttbundle.spec.resolve import pinned, to_plan
from ttbundle.spec.schema import Spec


@dataclass(frozen=True)
class Built:
    folder: Path
    lock: Lock
    landed: writer.Landed


def build(
    loaded: LoadedSpec,
    output: Path | None,
    store: Store,
    wheels: Sequence[str | Path] = (),
    *,
    upgrade: bool = False,
) -> Built:
    """By default a bundle's own spec is built in place, and any other in ./<name>."""
    folder = output or loaded.bundle or Path(loaded.spec.name)
    _require_writable(folder)
    with writer.opened(folder):
        lock, files = locking.lock_for_build(loaded, folder, store, wheels, upgrade=upgrade)
        spec = pinned(loaded.spec, lock.revisions)
        plan = to_plan(spec, _local_weights(spec, folder / LOCAL_WEIGHTS))
        landed = writer.update(render(spec, plan, lock, files), folder)
    if notice := licence_notice(plan):
        say(notice)
    locking.say_unpinned(lock)
    return Built(folder, lock, landed)


def _local_weights(spec: Spec, target: Path) -> dict[str, str]:
    """Copy in the spec's local weights, if it has any, and return each file's sha256."""
    if not spec.weights.path:
        if (target / MARKER).exists():  # It may be the only copy, so it stays.
            say(f"{target} holds the weights of an earlier build, no longer served; you can delete it")
        return {}
    from ttbundle.runtime.weights.local import copy_local, local_files

    source = Path(spec.weights.path)
    if not spec.weights.config_from:
        require_config(local_files(source), source)
    return copy_local(source, target)


def _require_writable(folder: Path) -> None:
    place = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if place.is_dir() and not os.access(place, os.W_OK):
        raise Failure(f"cannot build {folder}: {place} is read-only", "Name another folder with --output.")
