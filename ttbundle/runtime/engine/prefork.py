"""A copy of this process, made right after the imports, that becomes the engine.

vLLM starts its engine with multiprocessing's "spawn": a new interpreter, which imports everything again.
By then forking is unsafe, as ZeroMQ has threads. So the fork is made earlier, while the process is provably
clean, and the copy waits. It is then handed just what "spawn" would hand a new interpreter. Whenever the copy
might differ from one, "spawn" goes ahead as usual.
"""

from __future__ import annotations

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
from typing import NoReturn

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.processes import signal_on_parent_death
from ttbundle.runtime.engine.fork import NoCopy, discard, fork, open_descriptors
from ttbundle.runtime.engine.shortcuts import importing_vllm

_SPAWNED = "--multiprocessing-fork"
_READ_AT_START = ("LD_", "OMP_", "KMP_", "GOMP_", "MKL_", "OPENBLAS_", "PYTHON", "TT_", "TTNN_")
_MOST_DESCRIPTORS = 253


def keep_spare(modules: Iterable[str], inherited: Collection[int], listener: socket.socket | None) -> None:
    """Fork the spare if that is safe. It imports `modules` while it waits, and never returns."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        try:
            pid = fork([*inherited, ours.fileno(), theirs.fileno()])
        except NoCopy as reason:
            ours.close()
            say(f"The engine will import vLLM again: {reason}.")
            return
        if pid == 0:
            ours.close()
            if listener:
                listener.close()
            _wait_for_work(theirs, modules)
    _divert_spawn(pid, ours)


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
        discard(pid)
        return spawn(path, args, passfds)

    util.spawnv_passfds = spawn_or_hand_over  # type: ignore[assignment]


def _wait_for_work(channel: socket.socket, modules: Iterable[str]) -> NoReturn:
    signal_on_parent_death(signal.SIGTERM)
    for module in filter(None, modules):
        # If the engine needs it, the engine will meet this error again, and report it.
        with suppress(Exception), importing_vllm():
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
