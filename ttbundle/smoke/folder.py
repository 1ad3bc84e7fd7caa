"""The folder of results. Its marker goes before all else, and comes back after all else."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import read_versioned
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.supervise.status import RUN

MARKERS = {"passed": "PASSED", "failed": "FAILED"}
REPORT, JUNIT, SUMMARY, ENTRIES = "run.json", "junit.xml", "SUMMARY.md", "entries"
_OURS = (*MARKERS.values(), REPORT, JUNIT, SUMMARY, ENTRIES)
_LOCK = ".ttbundle-smoke"
"""It also shows that the files beside it are ours to replace."""


def folder_for(bundle: Path, output: Path | None, environ: Mapping[str, str]) -> Path:
    if output:
        return output.absolute()
    folder = Path(environ.get("TTBUNDLE_STATE_DIR") or bundle).resolve() / RUN / "smoke"
    if not folder.is_dir():
        open_bundle(bundle, environ)  # Nothing is written into a folder that is not a bundle.
    return folder


@contextmanager
def emptied(folder: Path) -> Iterator[None]:
    """Hold the folder for one run, with nothing left in it of the last."""
    if not (folder / _LOCK).exists() and (theirs := [n for n in _OURS if os.path.lexists(folder / n)]):
        raise BadUsage(
            f"{folder / theirs[0]} is not from a smoke run", "Choose another folder with --output."
        )
    folder.mkdir(parents=True, exist_ok=True)
    busy = Failure(
        f"another smoke run is writing to {folder}", "Wait for it, or choose a folder with --output."
    )
    with locked(folder / _LOCK, busy):
        for name in (*MARKERS.values(), REPORT, JUNIT, SUMMARY):
            (folder / name).unlink(missing_ok=True)
        for path in (folder / ENTRIES).glob("*.json"):
            with suppress(Failure, IsADirectoryError):  # Whatever is not a result of ours stays.
                if read_versioned(path, sys.maxsize, "").get("name") == path.stem:
                    path.unlink()
        with suppress(OSError):
            (folder / ENTRIES).rmdir()
        yield


def forget_verdict(bundle: Path, output: Path | None, environ: Mapping[str, str]) -> None:
    """For a run that cannot even begin: the last one's marker must not be taken for its own."""
    with suppress(Failure, OSError):
        folder = folder_for(bundle, output, environ)
        if (folder / _LOCK).exists():
            with emptied(folder):
                pass
