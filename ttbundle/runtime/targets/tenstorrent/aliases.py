"""The paths under which ttnn sees a bundle: free of spaces, and the same after a move.

ttnn pastes its root and its kernel cache into shell commands, and records them in the cache. So both are
reached through a folder of links in the user's private directory, named after the cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.locks import try_lock
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent.caches import Cache


def peek(launch: Launch, cache: Cache) -> Path:
    """Return the folder that `reserve` would give now."""
    usual, own = _folders(launch, cache)
    with suppress(FileNotFoundError), usual.with_suffix(".lock").open() as lock:
        if lock.read() != own.name and not try_lock(lock.fileno()):
            return own
    return usual


@contextmanager
def reserve(launch: Launch, cache: Cache) -> Iterator[Path]:
    """Reserve a folder for the links. While a copy of the bundle has the usual one, this gets its own."""
    usual, own = _folders(launch, cache)
    with usual.with_suffix(".lock").open("a+") as lock:
        if try_lock(lock.fileno()):
            lock.truncate(0)
            print(own.name, end="", file=lock, flush=True)
        try_lock(lock.fileno(), shared=True, wait=True)
        lock.seek(0)
        if lock.read() == own.name:
            yield usual
            return
    yield own


def _folders(launch: Launch, cache: Cache) -> tuple[Path, Path]:
    usual = launch.private_dir / f"tt-{cache.folder.name}"
    places = digest_of([str(launch.bundle.root), str(launch.bundle.venv), str(cache.folder)])
    return usual, usual.with_name(f"{usual.name}-{places[:8]}")
