"""An entry that is a program."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from threading import Thread

from ttbundle.smoke.client import Model
from ttbundle.smoke.results import Outcome
from ttbundle.spec.schema import Smoke

_KEPT_BYTES = 256 << 10
_GRACE_SECONDS = 2


def run_command(entry: Smoke, model: Model, root: Path, environ: Mapping[str, str]) -> Outcome:
    assert entry.command
    env = {
        **environ,
        "OPENAI_BASE_URL": f"{model.client.url}/v1",
        # Clients insist on one, and the user's own key for OpenAI is not this server's to see.
        "OPENAI_API_KEY": model.client.key or "none",
        "TTBUNDLE_SMOKE_MODEL": model.name,
        "TTBUNDLE_SMOKE_BUNDLE": str(root),
    }
    try:
        process = subprocess.Popen(
            entry.command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        return Outcome(False, f"cannot run {entry.command[0]}: {getattr(error, 'strerror', error)}")
    output = bytearray()
    reader = Thread(target=_keep_tail, args=(process, output), daemon=True)
    try:
        reader.start()
        code = process.wait(entry.timeout)
        problem = f"it was ended by signal {-code}" if code < 0 else f"it exited with {code}" if code else ""
    except subprocess.TimeoutExpired:
        problem = f"it timed out after {entry.timeout:g} s"
    finally:
        _end_group(process)
    # What it started in a session of its own may hold the pipe for ever.
    reader.join(_GRACE_SECONDS)
    return Outcome(not problem, problem, output.decode(errors="replace"))


def _keep_tail(process: subprocess.Popen[bytes], output: bytearray) -> None:
    assert process.stdout
    with process.stdout as pipe:
        while chunk := pipe.read(_KEPT_BYTES):
            output += chunk
            del output[:-_KEPT_BYTES]


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """Also after a clean exit: what it left running would meet the next test."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        try:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_GRACE_SECONDS)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
