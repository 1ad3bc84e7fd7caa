"""The table: what each row compares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

OURS, BASELINE = "ttbundle", "baseline"
SECONDS, RATE, GIGABYTES, MEGABYTES = "s", "tokens/s", "GB", "MB"
USUAL = {"wheels": 150, "shards": 15, "adapter-files": 100, "profiles": 3}


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    against: str
    cost: bool = False
    """The ratio is then ours over theirs. Otherwise it says how many times better ours is."""
    unit: str = SECONDS
    needs_plugin: bool = False

    def ratio(self, ours: float, theirs: float) -> float:
        return ours / theirs if self.cost or self.unit == RATE else theirs / ours


_VENV, _PLAIN, _PASS = "the venv", "`vllm serve`", "`python -c pass`"
ROWS = (
    Row("fresh-host", "fresh host to first answer (mock mesh)", _VENV, needs_plugin=True),
    Row("install-cold", "install, cold cache", _VENV),
    Row("install-warm", "install, warm cache", _VENV),
    Row("start-first", "first start (mock mesh)", _VENV, needs_plugin=True),
    Row("start-later", "later start (mock mesh)", _VENV, needs_plugin=True),
    Row("size", "Tenstorrent `venv/`", _VENV, unit=GIGABYTES, needs_plugin=True),
    Row("cpu-start", "later start (CPU)", _PLAIN),
    Row("cpu-tokens", "one request at a time (CPU)", _PLAIN, unit=RATE),
    Row("load-plain", "200 requests, 16 at once (CPU)", _PLAIN, unit=RATE),
    Row("load-streamed", "200 streamed requests, 16 at once (CPU)", _PLAIN, unit=RATE),
    Row("pack", "`pack`", "conda-pack"),
    Row("unpack", "`unpack`", "`tar -xzf`"),
    Row("verify", "`verify`", "`sha256sum`"),
    Row("rebuild-setting", "rebuild and reinstall, a setting changed", "our warm install"),
    Row(
        "rebuild-adapter", "rebuild and reinstall, the adapter changed", "our warm install", needs_plugin=True
    ),
    Row("build", "`build qwen36`", _PASS, cost=True),
    Row("help", "`--help`", _PASS, cost=True),
    Row("launcher-cpu", "`run.sh` to vLLM's process (CPU)", _PASS, cost=True),
    Row("launcher-mesh", "`run.sh` to vLLM's process (mock mesh)", _PASS, cost=True, needs_plugin=True),
    *(
        Row(f"scale-{what}-{measure}", f"{10 * count} {label}, {measure}", f"{count} {label}", True, unit)
        for what, count in USUAL.items()
        for label in [what.replace("-", " ")]
        for measure, unit in (("time", SECONDS), ("memory", MEGABYTES))
    ),
)


def select(words: Sequence[str]) -> list[Row]:
    """Each word is a row's name, or its start up to a hyphen."""
    return [row for row in ROWS if any(f"{row.name}-".startswith(f"{word}-") for word in words)]
