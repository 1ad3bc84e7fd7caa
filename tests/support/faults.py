"""Killing a command in the middle of its writes, filling its disk, and finding what it left running."""

import ctypes
import os
import select
import signal
import struct
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from support.bundles import run

_LIBC = ctypes.CDLL(None)
_CLOSE_WRITE, _MOVED_TO, _CREATE, _DELETE = 0x8, 0x80, 0x100, 0x200
_DEPTH = 2
"""Deeper down lies the bulk of the files. Counting those would draw kills away from the renames."""


@contextmanager
def started(command, env, stderr=subprocess.PIPE):
    """In a process group of its own, as at a terminal, and with SIGINT as a terminal leaves it."""
    process = subprocess.Popen(
        list(map(str, command)),
        env=env,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def writes(folder, command, env):
    """Runs the command, and yields its process at each change near the top of `folder`, and at its end."""
    inotify, watched = _LIBC.inotify_init1(os.O_CLOEXEC), {}

    def watch(path):
        if len(path.relative_to(folder).parts) <= _DEPTH and path.is_dir() and not path.is_symlink():
            mask = _CLOSE_WRITE | _MOVED_TO | _CREATE | _DELETE
            watched[_LIBC.inotify_add_watch(inotify, bytes(path), mask)] = path
            with suppress(OSError):
                for child in path.iterdir():
                    watch(child)

    watch(folder)
    with os.fdopen(inotify, "rb", buffering=0) as events, started(command, env) as process:
        while process.poll() is None:
            data = events.read(1 << 16) if select.select([events], [], [], 0.01)[0] else b""
            while data:
                number, mask, _, length = struct.unpack_from("iIII", data)
                name, data = data[16 : 16 + length].rstrip(b"\0"), data[16 + length :]
                if mask & _CREATE:
                    watch(watched[number] / os.fsdecode(name))
                yield process
        yield process


def left_running(folder):
    """Ends and names the processes that still work in a test's own `folder` after a few seconds."""
    for _ in range(100):
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                command = (process / "cmdline").read_bytes()
                if bytes(folder) + b"/" in command + (process / "environ").read_bytes():
                    found[int(process.name)] = command
        if not found:
            return []
        time.sleep(0.05)
    for pid in found:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return list(found.values())


def can_mount(folder):
    return run("sh", "-c", 'unshare -rm mount -t tmpfs none "$0"', folder).returncode == 0


_SMALL_DISK = """
set -e; folder=$1 room=$2; shift 2
mv "$folder" "$folder.outside"; mkdir "$folder"; mount -t tmpfs none "$folder"
cp -a "$folder.outside/." "$folder"; rm -r "$folder.outside"
mount -t tmpfs -o remount,size=$(($(df -B1 --output=used "$folder" | tail -1) + room)) none "$folder"
"$@" && code=0 || code=$?
cp -a "$folder" "$folder.outside"; umount -l "$folder"; mv -T "$folder.outside" "$folder"
exit $code
"""


def on_small_disk(folder, room, command, env):
    """Runs the command while `folder` is a disk with `room` bytes free, in a mount namespace of its own."""
    return run("unshare", "-rm", "sh", "-c", _SMALL_DISK, "sh", folder, room, *command, env=env)
