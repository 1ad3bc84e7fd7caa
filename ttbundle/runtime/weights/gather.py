"""Getting files into a staging folder, checked: from this host where it has them, or else from the Hub."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from ttbundle.runtime.base import hub
from ttbundle.runtime.base.console import Progress, say, size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hashes import copy_hashed
from ttbundle.runtime.base.hub import HubFile, HubRef
from ttbundle.runtime.weights.hub_cache import HubCaches, readable
from ttbundle.runtime.weights.landing import link, require_space
from ttbundle.runtime.weights.marker import Entry, Marker
from ttbundle.runtime.weights.selection import is_shard

_AT_ONCE = 4


class NeedsClient(Exception):
    """The work needs huggingface_hub, which this interpreter may not have."""


@dataclass(frozen=True)
class Wanted:
    file: HubFile
    ref: HubRef | None
    """None: a file of the bundle's local weights."""


@dataclass(frozen=True)
class Suppliers:
    caches: HubCaches
    folders: Mapping[Path, Marker | None]
    """The bundle's other folders of weights. Two revisions often share most of their files."""
    has_client: bool

    def require_client(self) -> None:
        if not self.has_client:
            raise NeedsClient

    def copies(self, wanted: Wanted) -> list[Path]:
        """Files on this host that may have the wanted content."""
        file = wanted.file
        paths = [
            folder / file.path
            for folder, marker in self.folders.items()
            if not (marker and file.sha256) or marker.digests.get(file.path) == file.sha256
        ]
        paths += self.caches.copies(wanted.ref, file) if wanted.ref else []
        return [path for path in paths if readable(path) and path.stat().st_size == file.size]


def gather(files: Sequence[Wanted], staging: Path, suppliers: Suppliers) -> dict[str, Entry]:
    staging.mkdir(parents=True, exist_ok=True)
    copies = {wanted: suppliers.copies(wanted) for wanted in files}
    absent = [wanted for wanted in files if not (staging / wanted.file.path).exists()]
    downloads = {wanted.file.path: wanted.file.size for wanted in absent if wanted.ref and not copies[wanted]}
    if downloads:
        suppliers.require_client()
    require_space(staging, sum(_space(wanted.file, copies[wanted], staging) for wanted in absent))
    total = size(sum(downloads.values()))
    if any(map(is_shard, downloads)):
        say(f"Downloading {total} from {next(each.ref for each in absent if each.file.path in downloads)}")

    arrived, progress, stop = dict.fromkeys(downloads, 0), Progress(), threading.Event()

    def obtain(wanted: Wanted) -> tuple[str, Entry]:
        name = wanted.file.path

        def advance(count: int) -> None:
            if stop.is_set():
                raise CancelledError
            if name in arrived:
                arrived[name] = count
                progress.show(f"Downloading the weights: {size(sum(arrived.values()))} of {total}")

        advance(0)
        sha256 = _from_host(wanted.file, copies[wanted], staging / name)
        if sha256 is None:
            if wanted.ref is None:
                raise Failure(
                    f"weights/{name} is missing or has changed, and this bundle has no other copy",
                    "Run `ttbundle build` again, to copy it from the spec's weights.path.",
                )
            suppliers.require_client()
            sha256 = hub.fetch(wanted.ref, wanted.file, staging / name, advance)
        return name, Entry(sha256, wanted.file.size, wanted.ref)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        try:
            return dict(done.result() for done in as_completed([pool.submit(obtain, each) for each in files]))
        finally:
            stop.set()


def _space(file: HubFile, copies: Sequence[Path], staging: Path) -> int:
    if is_shard(file.path) and copies and copies[0].stat().st_dev == staging.stat().st_dev:
        return 0
    partial = hub.partial_of(staging / file.path)
    return file.size - (partial.stat().st_size if partial.exists() else 0)


def _from_host(file: HubFile, copies: Sequence[Path], target: Path) -> str | None:
    if sha256 := file.check(target):
        return sha256
    target.parent.mkdir(parents=True, exist_ok=True)
    for copy in copies:
        target.unlink(missing_ok=True)
        # People edit configs and templates in place, so only shards may share their blocks.
        linked = is_shard(file.path) and link(copy, target)
        copied = None if linked else copy_hashed(copy, target)
        if sha256 := copied if copied and copied == file.sha256 else file.check(target):
            return sha256
    target.unlink(missing_ok=True)
    return None
