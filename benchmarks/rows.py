"""The table: what each row compares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

OURS, BASELINE = "ttbundle", "baseline"
SECONDS, RATE, GIGABYTES, MEGABYTES = "s", "tokens/s", "GB", "MB"
PLUGIN, RELEASED = "TTBUNDLE_TEST_PLUGIN_WHEEL", "TTBUNDLE_TEST_RELEASED"
USUAL = {"wheels": 150, "shards": 15, "adapter-files": 100, "profiles": 3}


@dataclass(frozen=True)
class Row:
    """One comparison."""

    name: str
    work: str
    against: str
    cost: bool = False
    """The ratio is then ours over theirs. Otherwise it says how many times better ours is."""
    unit: str = SECONDS
    needs: Sequence[str] = ()
    """The variables without which it is skipped."""

    def ratio(self, ours: float, theirs: float) -> float:
        """Compare two figures in the direction that this row reads."""
        return ours / theirs if self.cost or self.unit == RATE else theirs / ours


_VENV, _PLAIN, _PASS, _WARM = "the venv", "`vllm serve`", "`python -c pass`", "our warm install"
_MESH = (PLUGIN,)
ROWS = (
    Row("fresh-host", "fresh host to first answer (mock mesh)", _VENV, needs=_MESH),
    Row("install-cold", "install, cold cache", _VENV),
    Row("install-warm", "install, warm cache", _VENV),
    Row("start-first", "first start (mock mesh)", _VENV, needs=_MESH),
    Row("start-later", "later start (mock mesh)", _VENV, needs=_MESH),
    Row("size", "Tenstorrent `venv/`", _VENV, unit=GIGABYTES, needs=_MESH),
    Row("package-add", "add one package", _WARM),
    Row("package-change", "change one package", _WARM),
    Row("rebuild-setting", "rebuild and reinstall, a setting changed", _WARM),
    Row("rebuild-adapter", "rebuild and reinstall, the adapter changed", _WARM, needs=_MESH),
    Row("reload", "adapter edit to first answer (mock mesh)", "the venv's stop and start", needs=_MESH),
    Row(
        "restart",
        "longest wait in a `restart` with new weights (mock mesh)",
        "the venv's stop, download and start",
        needs=_MESH,
    ),
    Row("stop-venv", "stop an idle server (mock mesh)", _VENV, needs=_MESH),
    Row("stop-released", "stop an idle server (mock mesh)", "ttbundle 0.1.0", needs=(PLUGIN, RELEASED)),
    Row("weights-1", "2 GB of weights in one shard", "`hf download`"),
    Row("weights-16", "2 GB of weights in 16 shards", "`hf download`"),
    *(
        Row(f"{command.split()[0]}-{count}", f"`{command}`, {servers}", _PASS, cost=True)
        for command in ("ps", "status", "exec true")
        for count, servers in ((1, "1 bundle serving"), (50, "50 bundles serving"))
    ),
    Row("build", "`build qwen36`", _PASS, cost=True),
    Row("help", "`--help`", _PASS, cost=True),
    Row("cpu-start", "later start (CPU)", _PLAIN),
    Row("cpu-tokens", "one request at a time (CPU)", _PLAIN, unit=RATE),
    Row("load-plain", "48 requests, 16 at once (CPU)", _PLAIN, unit=RATE),
    Row("load-streamed", "48 streamed requests, 16 at once (CPU)", _PLAIN, unit=RATE),
    Row("launcher-cpu", "`run.sh` to vLLM's process (CPU)", _PASS, cost=True),
    Row("launcher-mesh", "`run.sh` to vLLM's process (mock mesh)", _PASS, cost=True, needs=_MESH),
    Row("verify", "`verify`", "`sha256sum`"),
    Row("pack", "`pack`", "conda-pack"),
    Row("unpack", "`unpack`", "`tar -xzf`"),
    *(
        Row(f"scale-{what}-{measure}", f"{10 * count} {label}, {measure}", f"{count} {label}", True, unit)
        for what, count in USUAL.items()
        for label in [what.replace("-", " ")]
        for measure, unit in (("time", SECONDS), ("memory", MEGABYTES))
    ),
)


def select(words: Sequence[str]) -> list[Row]:
    """Return the rows that these words name. A word is a row's name, or its start up to a hyphen."""
    return [row for row in ROWS if any(f"{row.name}-".startswith(f"{word}-") for word in words)]
