"""How a running server passes from one version of its bundle to another, seen from the incoming version.

The outer launcher keeps the code that it started with, so what it and an inner one tell each other is a
format: a Handover, and the signals in watchdog.py.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.processes import descendants
from ttbundle.runtime.base.tree import walk

FORMAT = 1
_MEMORY_MARGIN = 1.25


class Handover(NamedTuple):
    """What the outer launcher gives an inner one that is to take over. The key stays in the environment."""

    root: str
    words: Sequence[str]
    """The server's own command line."""
    listener: int
    log: int
    """These two are inherited descriptors."""
    generation: int = 0
    """How many inner launchers came before this one."""
    earlier: Sequence[str] = ()
    """The snapshot, venv and `rolled_back_from` of a version to go back to, in place of the bundle's."""
    standby: bool = False
    """Whether to import vLLM, and then wait for a restart."""

    def to_word(self) -> str:
        """Write it as one argument."""
        return json.dumps({"format": FORMAT, **self._asdict()})

    @classmethod
    def from_word(cls, word: str) -> Handover:
        """Read what `to_word` wrote."""
        fields = json.loads(word)
        if fields.pop("format") != FORMAT:
            raise Failure("another version of ttbundle started this server", "Stop it, and start it again.")
        return cls(**fields)


def has_memory(weights: Sequence[Path], host: Path) -> bool:
    """Guess whether there is memory for another version like those that run, and for these weights."""
    stored = sum(entry.stat().st_size for folder in weights for _, entry in walk(folder)) // 1024
    others = set(descendants(os.getppid())).difference(descendants())
    used = sum(_kilobytes(Path(f"/proc/{pid}/status"), "VmRSS") for pid in others)
    available = _kilobytes(host / "proc/meminfo", "MemAvailable") or float("inf")
    return max(used, stored) * _MEMORY_MARGIN <= min(available, *_cgroup_room())


def _kilobytes(file: Path, field: str) -> int:
    with suppress(OSError):
        if found := re.search(rf"^{field}:\s+(\d+)", file.read_text(errors="replace"), re.MULTILINE):
            return int(found[1])
    return 0


def _cgroup_room() -> list[float]:
    """List the kilobytes that each limit on this process leaves, as in a container or a systemd unit."""
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    room = [float("inf")]
    for group in (Path(own), *Path(own).parents):
        with suppress(OSError, ValueError, KeyError):  # With no limit, the file says "max".
            folder = "/sys/fs/cgroup" / group
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used = int(counts["anon"]) + int(counts["shmem"])
            room.append((int((folder / "memory.max").read_text()) - used) / 1024)
    return room
