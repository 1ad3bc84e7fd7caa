"""The paths under which ttnn and the model see a bundle: free of spaces, and the same after a move.

Each cache has a folder of links in the user's private directory, named after the cache. ttnn pastes its root
and its kernel cache into shell commands, and the drafter names its tensors after the path of its weights.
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
    """Make each of the server's Python processes reach `alias` through a descriptor that it opens itself.

    No other user can put anything on that path, and no process depends on what its parent leaves open.
    """
    folder = alias / "python"
    return TargetPlan(files={folder / "sitecustomize.py": _START_UP}, python_path=[str(folder)])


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
