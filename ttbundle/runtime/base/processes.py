"""Finding and ending this process's descendants, and what they leave in /dev/shm."""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import re
import signal
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SHM = Path("/dev/shm")
# Only names that belong to one process. The driver's locks lie there too, and all its users share them.
_PRIVATE_SHM = ("psm_", "sem.mp-", "sem.loky-", "open_mpi.", "sm_segment.", "torch_")


def signal_on_parent_death(number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def adopt_orphans() -> None:
    """From now on a descendant stays one, even if its parent dies or it starts a session of its own."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _stat(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat from the third on, or none if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def identity(pid: int) -> str | None:
    """Tells this process from any other that has had, or will have, its pid."""
    if not (fields := _stat(pid)):
        return None
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{int(fields[19])}"


def descendants() -> list[int]:
    children = defaultdict(list)
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit() and (fields := _stat(entry.name)):
            children[int(fields[1])].append(int(entry.name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, ())
    return found[1:]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def openmp_entry(pid: int) -> Path:
    """OpenMP makes this in each process, also in a fork, and removes it only at an ordinary exit."""
    return _SHM / f"__KMP_REGISTERED_LIB_{pid}_{os.getuid()}"


class Family:
    """This process's descendants, and their entries in /dev/shm."""

    def __init__(self) -> None:
        # Shared across a fork, so that either side can clear up what the other saw.
        self._notes = mmap.mmap(-1, 1 << 20)
        self._shared: dict[str, int] = {}

    def look(self) -> list[int]:
        """Those alive now. Notes their shared memory, which cannot be traced to them once they are dead."""
        pids, inodes = descendants(), set[int]()
        for pid in pids:
            with suppress(OSError):
                # By inode, as a semaphore is mapped under a temporary name.
                mapped = re.findall(rb" (\d+) +/dev/shm/", Path(f"/proc/{pid}/maps").read_bytes())
                inodes.update(map(int, mapped))
        openmp = {openmp_entry(pid).name for pid in pids}
        noted = json.loads(self._notes[: self._notes.find(b"\0", 0)] or "{}")
        theirs = {}
        for entry in _SHM.glob("*"):
            with suppress(OSError):
                inode = entry.lstat().st_ino
                private = entry.name.startswith(_PRIVATE_SHM) and inode in inodes
                if private or entry.name in openmp or noted.get(entry.name) == inode:
                    theirs[entry.name] = inode
        text = json.dumps(theirs).encode() + b"\0"
        self._notes[: len(text)], self._shared = text, theirs
        return pids

    def end(self, grace: float) -> None:
        """Ask them all to end, kill those left after `grace` seconds, and clear up after them."""
        deadline = time.monotonic() + grace
        send(self.look(), signal.SIGTERM)
        while True:
            try:
                if os.waitpid(-1, os.WNOHANG)[0]:
                    continue
            except ChildProcessError:
                break
            if time.monotonic() >= deadline:
                send(self.look(), signal.SIGKILL)
            time.sleep(0.02)
        self.look()
        for name in self._shared:
            (_SHM / name).unlink(missing_ok=True)
