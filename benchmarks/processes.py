"""Run and time commands, in one environment for both sides."""

from __future__ import annotations

import os
import resource
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.errors import Failure

REPOSITORY = Path(__file__).parents[1]
TTBUNDLE = Path(sys.executable).with_name("ttbundle")
# What finds programs and the network. PYTHONDONTWRITEBYTECODE is not among them: users write bytecode.
_KEPT = (
    *("HOME", "LANG", "HF_HUB_", "HF_ENDPOINT", "CONDA_CHANNEL_ALIAS", "UV_DEFAULT_INDEX", "PIP_INDEX_URL"),
    *("SSL_CERT_", "REQUESTS_CA_", "CURL_CA_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
)
_SHOWN_LINES = 25


@dataclass(frozen=True)
class Sample:
    """One measurement, in its row's unit."""

    value: float
    cpu_seconds: float | None = None

    def __add__(self, other: Sample) -> Sample:
        return Sample(self.value + other.value, (self.cpu_seconds or 0) + (other.cpu_seconds or 0))


def environment(extra: Mapping[str, object]) -> dict[str, str]:
    """Return the variables that both sides run with, and these."""
    env = {name: value for name, value in os.environ.items() if name.upper().startswith(_KEPT)}
    env.pop("HF_HUB_CACHE", None)  # It would spare a side its download.
    env["PATH"] = f"{TTBUNDLE.parent}:{os.environ['PATH']}"
    return env | {name: str(value) for name, value in extra.items()}


def run(*command: object, env: Mapping[str, object] | None = None, cwd: Path = Path("/")) -> Sample:
    """Return the seconds that a command takes, and fail with its output if it does."""
    words, full = list(map(str, command)), environment(env or {})
    spent, started = _children_cpu(), time.perf_counter()
    done = subprocess.run(
        words, env=full, cwd=cwd, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    sample = Sample(time.perf_counter() - started, _children_cpu() - spent)
    if done.returncode:
        raise Failure(f"exit {done.returncode} from {shlex.join(words)}", tail(done.stdout))
    return sample


def tail(output: bytes) -> str:
    """Return the last lines of a program's output."""
    return "\n".join(output.decode(errors="replace").splitlines()[-_SHOWN_LINES:])


def warm_page_cache(*folders: Path) -> None:
    """Read these folders into the page cache, and let no side pay for what the other wrote."""
    os.sync()
    for folder in folders:
        reading = ["find", "-H", str(folder), "-type", "f", "-exec", "cat", "{}", "+"]
        subprocess.run(reading, stdout=subprocess.DEVNULL, check=True)


def free_port() -> int:
    """Return a loopback port that nothing listens on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def family(pid: int) -> Iterator[Path]:
    """Yield the /proc folders of a process and its descendants."""
    folder = Path(f"/proc/{pid}")
    yield folder
    with suppress(OSError):
        for task in (folder / "task").iterdir():
            for child in (task / "children").read_text().split():
                yield from family(int(child))


def family_cpu(pid: int) -> float:
    """Return the CPU seconds of a process and its descendants."""
    ticks = 0
    for folder in family(pid):
        with suppress(OSError):
            ticks += sum(map(int, (folder / "stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def support(module: str) -> Any:
    """Import a module of tests/support."""
    if (tests := str(REPOSITORY / "tests")) not in sys.path:
        sys.path.append(tests)
    return import_module(f"support.{module}")


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
