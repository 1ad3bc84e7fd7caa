"""Finding, forking and ending processes, and what they leave in /dev/shm."""

import ctypes
import json
import mmap
import os
import re
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ttbundle.runtime.base.errors import exit_code_of

# ruff: noqa: PTH115, PTH123, PTH208 - a host has thousands of processes, and Path is slow

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SHM = Path("/dev/shm")
# Prefixes of per-process entries. The driver's locks are in /dev/shm too, but all its users share them.
_PRIVATE_SHM = ("psm_", "sem.mp-", "sem.loky-", "open_mpi.", "sm_segment.", "torch_")


def signal_on_parent_death(number: int, parent: int | None = None) -> None:
    """Have the kernel send this process a signal when the thread that started it ends.

    `parent` is the expected parent's pid. If it has already died, this process exits at once.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)
    if parent not in (None, os.getppid()):
        os._exit(1)


def fork_session(work: Callable[[], int], orphaned: int | None = None) -> int:
    """Do `work` in a forked child with a session of its own, and return its pid.

    The child exits with the work's code. If this process dies first, it gets the signal `orphaned`, if any.
    """
    parent, code = os.getpid(), 1
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        if orphaned:
            signal_on_parent_death(orphaned, parent)
        code = exit_code_of(work)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


def wait_until(condition: Callable[[], object], seconds: float, pause: float = 0.02) -> bool:
    """Poll for a condition, and return False if it does not come about within so many seconds."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def adopt_orphans() -> None:
    """Become a subreaper, so that orphaned descendants are reparented to this process and not to init."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _stat(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat from the third on, or none if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def boot_id() -> str:
    """Return a name that changes whenever the host boots."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def identity(pid: int) -> str | None:
    """Return an id for a process that stays unique when its pid is reused, or None if it is gone."""
    if not (fields := _stat(pid)):
        return None
    return f"{boot_id()}/{int(fields[19])}"


def all_pids() -> list[int]:
    """List the host's processes, in the order of their ids."""
    return sorted(map(int, filter(str.isdecimal, os.listdir("/proc"))))


def descendants(*roots: int) -> list[int]:
    """Return the processes below `roots`, or else below this process, but for the roots themselves."""
    children = defaultdict(list)
    for pid in all_pids():
        if fields := _stat(pid):
            children[int(fields[1])].append(pid)
    roots = roots or (os.getpid(),)
    found = list(roots)
    for pid in found:
        found += children.pop(pid, ())
    return [pid for pid in found if pid not in roots]


def children(parent: int) -> list[int]:
    """Return the processes right below `parent`."""
    return [pid for pid in descendants(parent) if _stat(pid)[1:2] == [b"%d" % parent]]


def ignores(pid: int, number: int) -> bool:
    """Whether a process has turned this signal off."""
    return any(int(mask) >> number - 1 & 1 for mask in _stat(pid)[30:31])


def is_running(pid: int) -> bool:
    """Whether a process exists and is no zombie."""
    return _stat(pid)[:1] not in ([], [b"Z"])


def children_cpu_time(pids: Iterable[int]) -> int:
    """Return the CPU time, in ticks, used by the exited and reaped children of these processes."""
    return sum(int(ticks) for pid in pids for ticks in _stat(pid)[13:15])


def command_line(pid: int) -> list[str]:
    """Return the arguments of a process, or raise OSError if it is gone."""
    with open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:
        return os.fsdecode(file.read()).split("\0")


def open_files(pid: int | str = "self") -> dict[int, str]:
    """Return what each descriptor of a process refers to, or raise OSError if it cannot be looked into."""
    found = {}
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            found[int(descriptor)] = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return found


def lock_owners(path: Path) -> list[int]:
    """Return the processes that hold an exclusive lock on `path`, among those this user may inspect."""
    owners, real = [], str(path.resolve())
    for pid in all_pids():
        with suppress(OSError):
            on_it = (descriptor for descriptor, name in open_files(pid).items() if name == real)
            if any(" WRITE " in Path(f"/proc/{pid}/fdinfo/{each}").read_text() for each in on_it):
                owners.append(pid)
    return owners


def send(pids: Iterable[int], number: int) -> None:
    """Send a signal to those of these processes that still exist."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def openmp_entry(pid: int) -> Path:
    """Return the /dev/shm file that OpenMP makes for each process or fork, and leaks if that is killed."""
    return _SHM / f"__KMP_REGISTERED_LIB_{pid}_{os.getuid()}"


class ProcessTree:
    """The descendants of this process or of `roots`, and their entries in /dev/shm."""

    def __init__(self, *roots: int) -> None:
        self._roots = roots
        # The list of entries is shared across a fork, so either side can remove what the other found.
        self._notes = mmap.mmap(-1, 1 << 20)
        self._shared: dict[str, int] = {}

    def look(self) -> list[int]:
        """List the live descendants, and record their /dev/shm entries, which are untraceable after exit."""
        pids, inodes = descendants(*self._roots), set[int]()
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
        """Ask this process's descendants to end, kill those left after `grace` seconds, and clear up."""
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
        self.clear_up()

    def clear_up(self) -> None:
        """Remove what the descendants left in /dev/shm."""
        self.look()
        for name in self._shared:
            (_SHM / name).unlink(missing_ok=True)
