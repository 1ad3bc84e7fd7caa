"""Downloads from the Hub. Each file is checked against its digest, which huggingface_hub does not do."""

import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, BinaryIO

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import start_flush
from ttbundle.runtime.base.hub import HubFile, HubRef
from ttbundle.runtime.base.hub.client import library, retried, watched
from ttbundle.runtime.base.ownership import SCRATCH
from ttbundle.runtime.base.progress import BYTES, Progress

_AT_ONCE = 16


def fetch_all(wanted: Mapping[Path, tuple[HubRef, HubFile]]) -> dict[Path, str]:
    """Fetch files in parallel to these paths, showing the progress, and return each one's sha256."""

    arrived, progress, stop = dict.fromkeys(wanted, 0), Progress(), Event()
    total = sum(file.size for _, file in wanted.values())

    def fetch_one(target: Path) -> tuple[Path, str]:
        def advance(count: int) -> None:
            if stop.is_set():
                raise CancelledError
            arrived[target] = count
            progress.count("Downloading", sum(arrived.values()), total, BYTES)

        advance(0)
        return target, fetch(*wanted[target], target, advance)

    with progress, ThreadPoolExecutor(_AT_ONCE) as pool:
        try:
            largest_first = sorted(wanted, key=lambda target: -wanted[target][1].size)
            tasks = [pool.submit(fetch_one, target) for target in largest_first]
            return dict(task.result() for task in as_completed(tasks))
        finally:
            stop.set()


def fetch(ref: HubRef, file: HubFile, target: Path, progress: Callable[[int], object] = int) -> str:
    """Download a file, check its digest, rename it to `target`, and return its sha256.

    `progress` is told often how many bytes have arrived, and may raise to cancel the download.
    """

    from tempfile import (
        TemporaryDirectory,  # It is slow to import, and a start with local weights needs none.
    )

    def attempt() -> str | None:
        with TemporaryDirectory(prefix=SCRATCH, dir=target.parent, ignore_cleanup_errors=True) as scratch:
            if sha256 := _Transfer(Path(scratch), progress).run(ref, file):
                Path(scratch, file.path).replace(target)
            return sha256

    target.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(2):
        if sha256 := retried(ref, attempt):
            return sha256
    raise Failure(
        f"{file.path} from {ref} does not match its digest",
        "It arrived damaged twice. Check your proxy or mirror, and retry.",
    )


class _Transfer:
    """One attempt at a download. The file is hashed and flushed as it arrives, not afterwards."""

    def __init__(self, scratch: Path, progress: Callable[[int], object]) -> None:
        self._scratch, self._progress, self._digest = scratch, progress, hashlib.sha256()
        self._reader: BinaryIO | None = None
        self._counts: dict[str, int] = {}
        """The bytes that each progress bar has reported. Xet has two bars: received and written."""
        self._over = False

    def run(self, ref: HubRef, file: HubFile) -> str | None:
        """Download the file into the scratch folder, and return its sha256 if it is the right one."""
        # With an empty cache_dir, the library copies nothing unchecked from the user's cache.
        options = {"local_dir": self._scratch, "cache_dir": self._scratch, "tqdm_class": self._bar()}
        call = partial(library().hf_hub_download, ref.repo, file.path, revision=ref.revision, **options)
        try:
            watched(call, arrived=self._follow)
            self._follow()
            # If more bytes were written than the file has, the download restarted and our digest is invalid.
            written = min(self._counts.values(), default=0)
            if written <= file.size and self._digest.hexdigest() == file.sha256:
                return file.sha256
            return file.check(self._scratch / file.path)
        finally:
            self._over = True
            if self._reader:
                self._reader.close()

    def _follow(self) -> int:
        """Hash what has been written since the last call, and return how many bytes have come."""
        for path in () if self._reader else self._scratch.rglob("*.incomplete"):
            with suppress(FileNotFoundError):
                self._reader = path.open("rb", buffering=0)
        while True:
            self._progress(count := max(self._counts.values(), default=0))
            if not (self._reader and (chunk := self._reader.read(4 << 20))):
                return count
            start_flush(self._reader.fileno())
            self._digest.update(chunk)

    def _bar(self) -> type:
        """Make a silent tqdm class that counts the bytes that huggingface_hub reports."""
        transfer, counts = self, self._counts

        class Bar(library().utils.tqdm):  # type: ignore[misc]
            def __init__(self, total: int | None = None, desc: str = "", **_: Any) -> None:
                super().__init__(total=total, disable=True)
                self.label = desc

            def update(self, count: int) -> None:
                if transfer._over:
                    raise TimeoutError
                counts[self.label] = counts.get(self.label, 0) + max(count, 0)

        return Bar
