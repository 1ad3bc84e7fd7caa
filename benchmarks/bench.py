"""What every stage works with."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.bundles import Ours
from benchmarks.results import Results
from ttbundle.runtime.packages.store import open_store

T = TypeVar("T")


@dataclass
class Bench:
    work: Path
    plugin: Path | None
    results: Results
    round: int = 0

    @property
    def scratch(self) -> Path:
        return self.work / "scratch"

    @property
    def tenstorrent(self) -> Ours:
        return Ours(self.work, "smollm2-tt", self.work / "store", mock_mesh=True, plugin=self.plugin)

    @property
    def cpu(self) -> Ours:
        """Its install is not timed, so it comes from the user's own store."""
        return Ours(self.work, "smollm2", open_store(os.environ).root)

    def in_turn(self, *sides: T) -> Sequence[T]:
        """Whoever went first in one round goes last in the next."""
        return sides[:: -1 if self.round % 2 else 1]
