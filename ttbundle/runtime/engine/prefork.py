"""The early fork: a child made right after the imports, which later becomes the engine.

vLLM starts its engine with multiprocessing's "spawn": a new interpreter, which imports everything again.
By then forking is unsafe, as ZeroMQ has threads. So we fork earlier, while that is provably safe, and the
child waits. It is then handed just what "spawn" would hand a new interpreter. Whenever the child might
differ from one, "spawn" goes ahead as usual.
"""

import faulthandler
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
from threading import Thread
from typing import NoReturn

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.processes import open_files, signal_on_parent_death
from ttbundle.runtime.base.safe_fork import ForkUnsafe, fork, gc_paused, kill_child
from ttbundle.runtime.engine import NO_COMPILER

_SPAWNED = "--multiprocessing-fork"
_HARMLESS = (
    "LOCAL_WORLD_SIZE",
    "NUMEXPR_MAX_THREADS",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM",
    "VLLM_SSM_CONV_STATE_LAYOUT",
    "VLLM_USE_V2_MODEL_RUNNER",
)
"""Variables that vLLM or the plugin sets after the fork, and that no import reads.

If any other variable changes, the fork is discarded and the engine is spawned as usual.
"""
_HARMLESS_WITHOUT_COMPILER = ("TORCHINDUCTOR_CPP_DYNAMIC_THREADS",)
_MOST_DESCRIPTORS = 253


def prefork_engine(
    modules: Iterable[str], inherited: Collection[int], listener: socket.socket | None
) -> None:
    """Fork the engine's process if that is safe. The child imports `modules` meanwhile, and never returns."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        try:
            pid = fork([*inherited, ours.fileno(), theirs.fileno()])
        except ForkUnsafe as reason:
            ours.close()
            say(f"The engine will import vLLM again: {reason}.")
            return
        if pid == 0:
            ours.close()
            if listener:
                listener.close()
            _wait_for_work(theirs, modules)
    _divert_spawn(pid, ours)


def _changes_since(before: Mapping[str, str]) -> dict[str, str | None]:
    return {name: os.getenv(name) for name in {*before, *os.environ} if os.getenv(name) != before.get(name)}


def _divert_spawn(pid: int, channel: socket.socket) -> None:
    """Patch multiprocessing to hand its first "spawn" to the waiting child. The patch then undoes itself."""
    spawn, at_fork, taken = util.spawnv_passfds, dict(os.environ), open_files()
    harmless = {*_HARMLESS, *(_HARMLESS_WITHOUT_COMPILER if at_fork.get(NO_COMPILER) == "1" else ())}

    def spawn_or_hand_over(path: bytes, args: Sequence[str], passfds: Sequence[int]) -> int:
        if args[-1] != _SPAWNED:
            return spawn(path, args, passfds)
        util.spawnv_passfds = spawn
        changes = _changes_since(at_fork)
        unknown = sorted(name for name, value in changes.items() if name not in harmless or value is None)
        with channel, suppress(OSError):
            if not unknown and os.fsdecode(path) == sys.executable and not taken.keys() & passfds:
                work = {"code": args[-2], "descriptors": list(passfds), "environ": changes}
                socket.send_fds(channel, [json.dumps(work).encode()], passfds)
                if channel.recv(1):
                    Thread(target=_log_fatal_signal, args=(pid,), daemon=True).start()
                    return pid
        reason = (
            f"{', '.join(unknown)} changed after the fork" if unknown else "the fork cannot take its work"
        )
        say(f"The engine will import vLLM again: {reason}.")
        kill_child(pid)
        return spawn(path, args, passfds)

    util.spawnv_passfds = spawn_or_hand_over  # type: ignore[assignment]


def _log_fatal_signal(pid: int) -> None:
    """Log the signal that kills the engine, as vLLM seldom does. If vLLM reaps it first, log nothing."""
    with suppress(ChildProcessError):
        ending = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        if ending and ending.si_code != os.CLD_EXITED:
            say(f"The engine was ended by signal {ending.si_status}")


def _wait_for_work(channel: socket.socket, modules: Iterable[str]) -> NoReturn:
    signal_on_parent_death(signal.SIGTERM)
    for module in filter(None, modules):
        # If the engine needs it, the engine will meet this error again, and report it.
        with suppress(Exception), gc_paused():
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
    if open_files().keys() & wanted:
        os._exit(0)
    for source, target in zip(moved, wanted, strict=True):
        os.dup2(source, target)
        os.close(source)
    os.write(reply, b"y")
    os.close(reply)
    os.environ.update(work["environ"])
    # Reinstall faulthandler: one of vLLM's imports replaced it with a handler that shows no Python frames.
    faulthandler.disable()
    faulthandler.enable()
    sys.argv = ["-c", _SPAWNED]
    exec(work["code"], {})
    sys.exit()
