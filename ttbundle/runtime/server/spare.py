"""A copy of this process, made right after the imports, that becomes the engine.

vLLM starts its engine with multiprocessing's "spawn": a new interpreter, which imports everything again.
By then forking is unsafe, as ZeroMQ has threads. So the fork is made earlier, while the process is provably
clean, and the copy waits. It is then handed just what "spawn" would hand a new interpreter. Whenever the copy
might differ from one, "spawn" goes ahead as usual.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import signal
import socket
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing import util
from pathlib import Path
from typing import NoReturn

from ttbundle.runtime.processes import signal_on_parent_death
from ttbundle.runtime.report import say

_SPAWNED = "--multiprocessing-fork"
_READ_AT_START = ("LD_", "OMP_", "KMP_", "GOMP_", "MKL_", "OPENBLAS_", "PYTHON", "TT_", "TTNN_")
_MOST_DESCRIPTORS = 253


def open_descriptors() -> dict[int, str]:
    found = {}
    for entry in list(Path("/proc/self/fd").iterdir()):
        with suppress(FileNotFoundError):
            found[int(entry.name)] = str(entry.readlink())
    return found


def keep_spare(modules: Iterable[str], inherited: Collection[int], listener: socket.socket | None) -> None:
    """Fork the spare if that is safe. It imports `modules` while it waits, and never returns."""
    if reason := _held(inherited):
        say(f"The engine will import vLLM again: {reason}.")
        return
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    pid = os.fork()
    if pid == 0:
        ours.close()
        if listener:
            listener.close()
        _wait_for_work(theirs, modules)
    # Counted after the fork, since libraries such as OpenBLAS stop their threads for it.
    threads = len(list(Path("/proc/self/task").iterdir()))
    theirs.close()
    if threads > 1:
        say(f"The engine will import vLLM again: its imports left {threads} threads running.")
        _discard(pid)
        return
    _divert_spawn(pid, ours)


def _held(inherited: Collection[int]) -> str | None:
    """What the imports took hold of that two processes cannot share."""
    for descriptor, name in open_descriptors().items():
        if descriptor not in inherited and name not in (os.devnull, "/dev/urandom"):
            read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if not (read_only and Path(name).is_file()):
                return f"its imports opened {name}"
    started = ctypes.c_int(0)
    if ask := getattr(ctypes.CDLL(None), "MPI_Initialized", None):
        ask(ctypes.byref(started))
    return "its imports started MPI" if started.value else None


def _discard(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _read_at_start(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name.startswith(_READ_AT_START)}


def _divert_spawn(pid: int, channel: socket.socket) -> None:
    spawn, at_fork, taken = util.spawnv_passfds, _read_at_start(os.environ), open_descriptors()

    def spawn_or_hand_over(path: bytes, args: Sequence[str], passfds: Sequence[int]) -> int:
        if args[-1] != _SPAWNED:
            return spawn(path, args, passfds)
        util.spawnv_passfds = spawn
        with channel, suppress(OSError):
            same = _read_at_start(os.environ) == at_fork and os.fsdecode(path) == sys.executable
            if same and not taken.keys() & passfds:
                work = {"code": args[-2], "descriptors": list(passfds), "environ": dict(os.environ)}
                socket.send_fds(channel, [json.dumps(work).encode()], passfds)
                if channel.recv(1):
                    return pid
        say("The engine will import vLLM again: it needs other start-up settings than the API server.")
        _discard(pid)
        return spawn(path, args, passfds)

    util.spawnv_passfds = spawn_or_hand_over  # type: ignore[assignment]


def _wait_for_work(channel: socket.socket, modules: Iterable[str]) -> NoReturn:
    signal_on_parent_death(signal.SIGTERM)
    for module in filter(None, modules):
        # If the engine needs it, the engine will meet this error again, and report it.
        with suppress(Exception):
            import_module(module)
    message, received, _, _ = socket.recv_fds(channel, 1 << 20, _MOST_DESCRIPTORS)
    if not message:
        os._exit(0)
    work = json.loads(message)
    # The pickled work names descriptors by number, so each must get the number that it has in the parent.
    wanted = work["descriptors"]
    *moved, reply = (
        fcntl.fcntl(each, fcntl.F_DUPFD, max(wanted) + 1) for each in (*received, channel.fileno())
    )
    for each in (*received, channel.detach()):
        os.close(each)
    if open_descriptors().keys() & wanted:
        os._exit(0)
    for source, target in zip(moved, wanted, strict=True):
        os.dup2(source, target)
        os.close(source)
    os.write(reply, b"y")
    os.close(reply)
    os.environ.clear()
    os.environ.update(work["environ"])
    sys.argv = ["-c", _SPAWNED]
    exec(work["code"], {})
    sys.exit()
