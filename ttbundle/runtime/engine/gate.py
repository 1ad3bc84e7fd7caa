"""The gate, at which vLLM's process waits for its launcher, so that it can be started ahead of time.

A standby waits after its imports, and is then sent its final arguments and variables. Every process also
waits before it starts its engine, since that opens the devices. Both ends of the exchange are here.
"""

import importlib
import json
import os
import socket
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

_GATE = "TTBUNDLE_GATE"
_STANDBY = "TTBUNDLE_STANDBY"
_LONGEST_MESSAGE = 1 << 20


class GateControl:
    """The launcher's end. vLLM's process must get `variables`, and inherit the socket `theirs`."""

    def __init__(self, *, standby: bool) -> None:
        self._socket, self.theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.standby = standby
        self.variables = {_GATE: str(self.theirs.fileno())} | ({_STANDBY: "1"} if standby else {})

    def instruct(
        self, arguments: Sequence[str], changes: Mapping[str, str], readers: Mapping[str, str]
    ) -> bool:
        """Send a standby its final arguments and variables, and return False if it exits instead of going on.

        `readers` is the target's `late_variables`.
        """
        self.standby = False
        self._send(json.dumps([arguments, changes, readers]).encode())
        return self._receive(0)

    def is_reached(self, *, wait: bool = False) -> bool:
        """Return whether the process has reached the gate. With `wait`, block until it does or dies."""
        return self._receive(socket.MSG_PEEK | (0 if wait else socket.MSG_DONTWAIT))

    def open(self) -> None:
        """Let the process start its engine, now or whenever it gets that far."""
        self._send(b".")

    def close(self) -> None:
        """Close the socket."""
        self._socket.close()

    def _receive(self, flags: int) -> bool:
        with suppress(ConnectionError, BlockingIOError):
            return bool(self._socket.recv(1, flags))
        return False

    def _send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # vLLM has exited, which the launcher detects elsewhere.
            self._socket.send(message)


class Gate:
    """vLLM's end. With no launcher, as in the command that `--print` shows, it never blocks."""

    def __init__(self) -> None:
        descriptor = os.environ.pop(_GATE, None)
        self._socket = socket.socket(fileno=int(descriptor)) if descriptor else None
        if self._socket:
            self._socket.set_inheritable(False)
        self._standby, self._began = bool(os.environ.pop(_STANDBY, None)), time.time()

    def stand_by(self, modules: Iterable[str] = ()) -> None:
        """In a standby, import `modules`, and wait for the final arguments and variables.

        The process exits if an imported file has changed meanwhile, since its imports are then stale.
        """
        if not (self._socket and self._standby):
            return
        for module in filter(None, modules):
            with suppress(Exception):  # If the engine needs it, the engine will report the error.
                importlib.import_module(module)
        imported = _change_times()
        changed_during_imports = any(self._began <= changed <= time.time() for changed in imported.values())
        message = self._socket.recv(_LONGEST_MESSAGE)
        if not message or changed_during_imports or _change_times() != imported:
            os._exit(0)
        sys.argv[1:], changes, readers = json.loads(message)
        os.environ.update(changes)
        for name, value in changes.items():
            module, _, function = readers[name].partition(":")
            if module in sys.modules:
                getattr(sys.modules[module], function)(json.loads(value))
        importlib.invalidate_caches()  # The adapter may have new files.
        self._socket.send(b".")

    def wait(self) -> None:
        """Block until the launcher has claimed the devices. Exit if it closes the gate instead."""
        if self._socket:
            # Never close this socket. The early fork has it open too, so if its number were reused here,
            # the new descriptor could not be passed to the fork under that number.
            self._socket.send(b".")
            if not self._socket.recv(1, socket.MSG_PEEK):
                sys.exit(1)

    def wait_before_engine(self) -> None:
        """Make vLLM `wait` just before its first subprocess, so it reads the config and tokenizer first."""
        from multiprocessing.process import BaseProcess

        start, pid = BaseProcess.start, os.getpid()

        def wait_and_start(process: Any) -> None:
            BaseProcess.start = start  # type: ignore[method-assign]
            if os.getpid() == pid:
                self.wait()
            start(process)

        BaseProcess.start = wait_and_start  # type: ignore[method-assign, assignment]


def _change_times() -> dict[str, float]:
    """Return the ctime of each imported file and of site-packages. Unlike mtime, `cp -p` cannot keep it."""
    # getattr would make a lazy module load itself.
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    folders = [folder for folder in sys.path if folder.endswith("site-packages")]
    times = {}
    for path in (*files, *folders):
        with suppress(OSError):
            if isinstance(path, str):
                times[path] = os.stat(path).st_ctime  # noqa: PTH116 - thousands, at every reload
    return times
