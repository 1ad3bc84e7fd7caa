"""The samples so far, kept on disk as JSON and as the Markdown table."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.processes import Sample
from benchmarks.rows import BASELINE, OURS, SECONDS, Row, select
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.records import write_record

_HEAD = ("Work", "ttbundle", "Against", "Takes", "Ratio", "Runs")


@dataclass
class Results:
    """The samples of the chosen rows."""

    rows: Sequence[Row]
    folder: Path
    samples: dict[str, dict[str, list[Sample]]] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    """Why a row was skipped, or how it failed."""
    failed: bool = False

    def wants(self, *words: str) -> bool:
        """Return whether any row that these words name is still to be measured."""
        return any(row in self.rows and row.name not in self.notes for row in select(words))

    def add(self, name: str, side: str, sample: Sample) -> None:
        """Record a sample, if its row is wanted."""
        if not self.wants(name):
            return
        self.samples.setdefault(name, {}).setdefault(side, []).append(sample)
        cpu = f" ({sample.cpu_seconds:.3g} CPU seconds)" if sample.cpu_seconds else ""
        if len(self.samples[name][side]) <= 3:
            say(f"  {name}, {side}: {sample.value:.4g}{cpu}")
        self.save()

    def medians(self, row: Row) -> dict[str, float]:
        """Return each side's median."""
        sides = self.samples.get(row.name, {})
        return {side: median(each.value for each in samples) for side, samples in sides.items()}

    def ratios(self, row: Row) -> dict[str, float]:
        """Return the row's ratio, once both sides have a sample."""
        theirs = self.medians(row)
        ours = theirs.pop(OURS, None)
        return {side: row.ratio(ours, value) for side, value in theirs.items()} if ours else {}

    def save(self) -> None:
        """Write results.json and results.md."""
        rows = [
            {
                **vars(row),
                "note": self.notes.get(row.name),
                "medians": self.medians(row),
                "ratios": self.ratios(row),
                "samples": {
                    side: list(map(vars, samples)) for side, samples in self.samples.get(row.name, {}).items()
                },
            }
            for row in self.rows
        ]
        write_record(self.folder / "results.json", 1, host=host(), rows=rows)
        write_atomic(self.folder / "results.md", self.markdown().encode())

    def markdown(self) -> str:
        """Return the table, and why any row was skipped or has failed."""
        table = [_HEAD, ["---"] * len(_HEAD), *(list(self._cells(row)) for row in self.rows)]
        lines = [f"| {' | '.join(cells)} |" for cells in table]
        notes = [f"- `{name}` {note}" for name, note in self.notes.items()]
        return "\n".join([host(), "", *lines, "", *notes]).rstrip() + "\n"

    def _cells(self, row: Row) -> Iterator[str]:
        shown = {side: _amount(value, row.unit) for side, value in self.medians(row).items()}
        ratios = self.ratios(row)
        yield from (row.work, shown.get(OURS, ""), row.against, shown.get(BASELINE, ""))
        ratio = ratios.get(BASELINE)
        yield f"{ratio:.2f}x{' as much' * row.cost}" if ratio else ""
        yield str(min(map(len, self.samples.get(row.name, {}).values()), default=0))


def _amount(value: float, unit: str) -> str:
    if unit == SECONDS and value < 1:
        value, unit = value * 1000, "ms"
    return f"{value:.{0 if value >= 100 else 1}f} {unit}"


def host() -> str:
    """Describe this machine in one line."""
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB of memory, "
        f"Linux {platform.release()}, glibc {platform.libc_ver()[1]}, Python {platform.python_version()}"
    )
