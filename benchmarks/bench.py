"""What every stage works with."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from benchmarks.baseline import Baseline
from benchmarks.bundles import Ours
from benchmarks.results import Results
from ttbundle.runtime.packages.store import open_store

T = TypeVar("T")


@dataclass
class Bench:
    """The work folder, the sides that are installed in it, and the results so far."""

    work: Path
    plugin: Path | None
    released_program: Path | None
    results: Results
    round: int = 0

    @property
    def scratch(self) -> Path:
        return self.work / "scratch"

    @property
    def tenstorrent(self) -> Ours:
        return Ours(self.work, "smollm2-tt", self.work / "store", mock_mesh=True, plugin=self.plugin)

    @property
    def venv(self) -> Baseline:
        return Baseline(self.tenstorrent, self.work / "downloads")

    @property
    def released(self) -> Ours:
        assert self.released_program
        work = self.work / "released"
        return replace(self.tenstorrent, work=work, store=work / "store", program=self.released_program)

    @property
    def cpu(self) -> Ours:
        """Its install is not timed, so it comes from the user's own store."""
        return Ours(self.work, "smollm2", open_store(os.environ).root)

    def in_turn(self, *sides: T) -> Sequence[T]:
        """Order the sides, so that whichever went first in one run goes last in the next."""
        return sides[:: -1 if self.round % 2 else 1]
