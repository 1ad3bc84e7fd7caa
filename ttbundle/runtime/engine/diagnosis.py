"""Why a server died, from the end of its log."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence

from ttbundle.runtime.base.errors import BadUsage, Failure

_KNOWN = (
    (
        r"\bMemoryError|(Cannot|can't) allocate memory|std::bad_alloc|less than desired CPU memory",
        Failure(
            "the host ran out of memory", "Free some memory, or lower --max-model-len or --max-num-seqs."
        ),
    ),
    (
        r"No space left on device",
        Failure("a disk is full", "Free some space, or move the state with TTBUNDLE_STATE_DIR."),
    ),
)
_KILLED = "If nobody killed it, the host ran out of memory: `dmesg` would say so. Then start it again."
# These only say that something else failed first.
_CONSEQUENCES = (
    r"EngineDeadError|Engine core initialization failed|WorkerProc initialization failed|CancelledError"
)


def diagnose(lines: Sequence[str], code: int | None, known: Sequence[tuple[str, Failure]]) -> Failure:
    """`code` is the API server's exit code, or None if it outlived its engine."""
    text = "\n".join(lines)
    if code == 2 and (usage := re.search(r"^vllm[ \w]*: error: (.*)", text, re.MULTILINE)):
        return BadUsage(f"vLLM refused its arguments: {usage[1]}", "./run.sh --help=all lists them.")
    for pattern, failure in (*known, *_KNOWN):
        if re.search(pattern, text):
            return Failure(failure.message, failure.hint)
    if code is not None and code < 0:
        hint = _KILLED if code == -signal.SIGKILL else ""
        return Failure(f"vLLM was ended by signal {-code} ({signal.strsignal(-code)})", hint)
    errors = re.findall(
        r"(?:^|[\])] )((?:\w+\.)*\w*(?:Error|Exception): .*(?:\n  Value error, .*)?)", text, re.M
    )
    if causes := [error for error in errors if not re.search(_CONSEQUENCES, error)]:
        return Failure(f"vLLM failed: {' '.join(causes[-1].split())[:500]}")
    if code is None or errors:
        return Failure("vLLM's engine died with no error of its own, so it was probably killed", _KILLED)
    return Failure(f"vLLM exited with code {code}")
