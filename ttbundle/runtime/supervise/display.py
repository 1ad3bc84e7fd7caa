"""A server's status, for people."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Sequence
from shlex import quote

from ttbundle.runtime.engine.exposure import KEY
from ttbundle.runtime.supervise.status import READY, Status

_LOG_PREFIX = r"^(\(\w+ pid=\d+\) )?([A-Z]+ [\d-]+ [\d:]+ \[[^]]*\] )?"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return (
        f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
    )


def progress_line(status: Status, last_lines: Sequence[str]) -> str:
    doing = status.detail or re.sub(_LOG_PREFIX, "", "".join(last_lines)).strip()
    return f"{status.state}, {_duration(time.time() - status.started_at)}{': ' if doing else ''}{doing}"


def welcome(status: Status) -> str:
    body = {
        "model": status.model,
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
    }
    key = f' -H "Authorization: Bearer ${KEY}"' if status.needs_key else ""
    return (
        f"{status.model} is ready at {status.url}/v1 after {status.seconds_to_ready:.1f} s. Try it:\n"
        f"  curl {quote(status.url + '/v1/chat/completions')} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {quote(json.dumps(body))}\n"
        f"Its log is {status.log}"
    )


def describe(status: Status) -> str:
    since = _duration(time.time() - status.changed_at)
    rows = {
        "cause" if status.exit_code else "detail": status.detail,
        "url": f"{status.url}/v1" if status.state == READY else "",
        "listens": f"{status.host}, {'with a' if status.needs_key else 'no'} key" if status.running else "",
        "profile": status.profile,
        "chips": ", ".join(status.chips),
        "pid": str(status.pid) if status.running else "",
        "started": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(status.started_at)),
        "ready in": "" if status.seconds_to_ready is None else f"{status.seconds_to_ready:.1f} s",
        "log": status.log,
    }
    lines = [
        f"{status.model} on port {status.port}: {status.state} ({since}{'' if status.running else ' ago'})"
    ]
    lines += [f"  {name:<9}{value}" for name, value in rows.items() if value]
    return "\n".join([*lines, *(line for line in status.hint.splitlines() if status.log not in line)])
