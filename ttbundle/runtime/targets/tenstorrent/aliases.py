"""The paths under which ttnn and the model see a bundle: free of spaces, and the same after a move.

Each cache has a folder of symlinks in the user's private directory, named after the cache. These are needed
because ttnn pastes its root and kernel cache into shell commands, and the drafter names its tensors after
the path of its weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.locks import try_lock
from ttbundle.runtime.targets.interface import Launch, TargetPlan
from ttbundle.runtime.targets.tenstorrent.caches import Cache

_START_UP = '''\
"""Show ttnn this folder under a path that is the same for every user, as its kernel cache records paths."""
import os, sys

FD, here = 731, os.path.dirname(__file__)
alias, common = os.path.dirname(here), f"/proc/self/fd/{FD}"
opened = os.open(alias, os.O_RDONLY)
os.dup2(opened, FD)  # The compiler inherits it.
os.close(opened)
for name in ("TT_METAL_CACHE", "TT_METAL_RUNTIME_ROOT"):
    if os.environ.get(name, "").startswith(f"{alias}/"):
        os.environ[name] = common + os.environ[name].removeprefix(alias)
# This module hides any other of its name, which must still run.
sys.path.remove(here)
del sys.modules[__name__]
import sitecustomize
'''


def common_path(alias: Path) -> TargetPlan:
    """Add a sitecustomize.py that makes each Python process reach `alias` as /proc/self/fd/731.

    That path is the same for every user, so the paths recorded in the kernel cache stay valid. No other user
    can plant files there, and each process opens the descriptor itself instead of relying on its parent's.
    """
    folder = alias / "python"
    return TargetPlan(files={folder / "sitecustomize.py": _START_UP}, python_path=[str(folder)])


def peek(launch: Launch, cache: Cache) -> Path:
    """Return the folder that `reserve` would give now, without reserving it."""
    usual, own = _folders(launch, cache)
    with suppress(FileNotFoundError), usual.with_suffix(".lock").open() as lock:
        if lock.read() != own.name and not try_lock(lock.fileno()):
            return own
    return usual


@contextmanager
def reserve(launch: Launch, cache: Cache) -> Iterator[Path]:
    """Reserve a cache's folder of symlinks. If a copy of the bundle uses the usual one, use a fallback."""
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
