"""The table: what each row compares, and the ratio that it should reach."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

OURS, BASELINE, CPU_TORCH = "ttbundle", "baseline", "cpu-torch"
SECONDS, RATE, GIGABYTES, MEGABYTES = "s", "tokens/s", "GB", "MB"
USUAL = {"wheels": 150, "shards": 15, "adapter-files": 100, "profiles": 3}


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    against: str
    goal: float
    at_most: bool = False
    """The ratio is then ours over theirs. Otherwise it says how many times better ours is."""
    unit: str = SECONDS
    needs_plugin: bool = False

    def ratio(self, ours: float, theirs: float) -> float:
        return ours / theirs if self.at_most or self.unit == RATE else theirs / ours

    def met(self, ratio: float) -> bool:
        return ratio <= self.goal if self.at_most else ratio >= self.goal


_UV, _PLAIN, _PASS = "uv venv", "`vllm serve`", "`python -c pass`"
ROWS = (
    Row("install-cold", "install, cold cache", _UV, 2),
    Row("install-warm", "install, warm cache", _UV, 3),
    Row("start-first", "first start (mock mesh)", _UV, 3, needs_plugin=True),
    Row("start-later", "later start (mock mesh)", _UV, 2.2, needs_plugin=True),
    Row("size", "Tenstorrent `venv/`", _UV, 3, unit=GIGABYTES, needs_plugin=True),
    Row("cpu-start", "later start (CPU)", _PLAIN, 2),
    Row("cpu-tokens", "one request at a time (CPU)", _PLAIN, 1, unit=RATE),
    Row("load-plain", "200 requests, 16 at once (CPU)", _PLAIN, 0.97, unit=RATE),
    Row("load-streamed", "the same, streamed", _PLAIN, 0.97, unit=RATE),
    Row("pack", "`pack`", "conda-pack", 3),
    Row("unpack", "`unpack`", "`tar -xzf`", 2),
    Row("verify", "`verify`", "`sha256sum`", 2),
    Row("rebuild-setting", "rebuild and reinstall, a setting changed", "our warm install", 10),
    Row("rebuild-adapter", "the same, the adapter changed", "our warm install", 10, needs_plugin=True),
    Row("build", "`build qwen36`", _PASS, 25, at_most=True),
    Row("help", "`--help`", _PASS, 8, at_most=True),
    Row("launcher-cpu", "`run.sh` to vLLM's process (CPU)", _PASS, 8, at_most=True),
    Row("launcher-mesh", "the same (mock mesh)", _PASS, 8, at_most=True, needs_plugin=True),
    *(
        Row(f"scale-{what}-{measure}", f"{10 * count} {label}, {measure}", f"{count} {label}", 10, True, unit)
        for what, count in USUAL.items()
        for label in [what.replace("-", " ")]
        for measure, unit in (("time", SECONDS), ("memory", MEGABYTES))
    ),
)


def select(words: Sequence[str]) -> list[Row]:
    """Each word is a row's name, or its start up to a hyphen."""
    return [row for row in ROWS if any(f"{row.name}-".startswith(f"{word}-") for word in words)]
