"""Reading the host: the kernel's files, the memory, and the user's folders."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_FIRST_NAMESPACES = {"pid": "pid:[4026531836]", "ipc": "ipc:[4026531839]"}
"""Linux gives the host's own namespaces these fixed numbers."""


def host_root(environ: Mapping[str, str]) -> Path:
    """Return the folder that contains the host's /sys, /proc and /dev. Tests lay out one of their own."""
    return Path(environ.get("TTBUNDLE_HOST_ROOT") or "/").absolute()


def read_attribute(path: Path) -> str:
    """Return the text of a kernel's file, or "" if it is missing or fails, as it may during a reset."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def in_container(root: Path, namespace: str) -> bool | None:
    """Tell whether this process's "pid" or "ipc" namespace differs from the host's, or None if unknown."""
    link = root / "proc/self/ns" / namespace
    return str(link.readlink()) != _FIRST_NAMESPACES[namespace] if link.is_symlink() else None


def memory_in(file: Path, *fields: str) -> int | None:
    """Sum these fields of /proc/meminfo or /proc/PID/status, in bytes, or return None if all are absent."""
    rows = re.findall(rf"^(?:{'|'.join(fields)}):\s+(\d+)", read_attribute(file), re.MULTILINE)
    return 1024 * sum(map(int, rows)) if rows else None


def available_memory(root: Path) -> float:
    """Return how many bytes this process could still allocate, within any cgroup's memory limit."""
    own = Path(read_attribute(Path("/proc/self/cgroup")).rpartition("0::/")[2])
    room = [memory_in(root / "proc/meminfo", "MemAvailable") or float("inf")]
    for folder in ("/sys/fs/cgroup" / group for group in (own, *own.parents)):
        with suppress(ValueError, KeyError):  # With no limit, the file is missing or says "max".
            used = dict(map(str.split, read_attribute(folder / "memory.stat").splitlines()))
            room.append(int(read_attribute(folder / "memory.max")) - int(used["anon"]) - int(used["shmem"]))
    return min(room)


def home(environ: Mapping[str, str]) -> Path:
    """Return the user's home. Unlike Path.home(), this does not raise for a container's user with none."""
    return Path("/", environ.get("HOME") or os.path.expanduser("~"))  # noqa: PTH111


def cache_home(environ: Mapping[str, str]) -> Path:
    """Return the folder in which programs keep this user's caches."""
    return Path(environ.get("XDG_CACHE_HOME") or home(environ) / ".cache")
