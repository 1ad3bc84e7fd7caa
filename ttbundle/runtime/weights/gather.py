"""Getting files into a staging folder, checked: from this host where it has them, or else from the Hub."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import remove_tree, require_space, stays_inside
from ttbundle.runtime.base.hashes import copy_hashed, sha256_file
from ttbundle.runtime.base.host import cache_home
from ttbundle.runtime.base.hub import HubFile, HubRef, is_commit
from ttbundle.runtime.base.hub.client import list_files, repo_info
from ttbundle.runtime.base.hub.transfers import fetch_all
from ttbundle.runtime.base.ownership import SCRATCH
from ttbundle.runtime.base.progress import track
from ttbundle.runtime.base.tree import hard_link, make_parents
from ttbundle.runtime.bundle import LOCAL_LORA, LOCAL_WEIGHTS, Bundle
from ttbundle.runtime.weights.folders import LORA_DIR, MODEL_DIR, prepared_folders
from ttbundle.runtime.weights.marker import MarkedFile, files_in, read_marker
from ttbundle.runtime.weights.selection import is_shard, is_unneeded

LINK = "TTBUNDLE_LINK_WEIGHTS"


class NeedsClient(Exception):
    """The work needs huggingface_hub, which this interpreter may not have."""


class Wanted(NamedTuple):
    """A file to get, and its repo. A file of the bundle's local weights has none."""

    file: HubFile
    ref: HubRef | None


class FileSources:
    """Where a bundle's weights can come from: its own folders, huggingface_hub's caches, and the Hub."""

    def __init__(self, bundle: Bundle, environ: Mapping[str, str], *, has_client: bool) -> None:
        home = environ.get("HF_HOME") or f"{cache_home(environ)}/huggingface"
        users = environ.get("HF_HUB_CACHE") or environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
        expanded = Path(os.path.expanduser(users))  # noqa: PTH111 - Path's own raises for a user with no home
        # `tt-model pull` fills the bundle's own cache, or in some versions its weights/.
        self._caches = dict.fromkeys((bundle.state / ".hf/hub", bundle.root / ".hf/hub", expanded))
        self._plain = bundle.root / LOCAL_WEIGHTS
        adapters = (bundle.root / LOCAL_LORA / name for name in bundle.plan.lora)
        folders = (bundle.state / MODEL_DIR, self._plain, *adapters, *prepared_folders(bundle))
        self._folders = {folder: read_marker(folder) for folder in folders}
        self._has_client = has_client
        self._listings: dict[HubRef, list[HubFile]] = {}
        self.retry = True
        """Whether to wait for a Hub that is out of reach."""
        self.may_link = environ.get(LINK) == "1"

    def require_client(self) -> None:
        """Raise NeedsClient unless this interpreter can talk to the Hub."""
        if not self._has_client:
            raise NeedsClient

    def _repos(self, ref: HubRef) -> list[Path]:
        return [cache / f"models--{ref.repo.replace('/', '--')}" for cache in self._caches]

    def cached_commit(self, ref: HubRef) -> str | None:
        """Return the commit that a branch named when a cache was last filled."""
        for path in (repo / "refs" / ref.revision for repo in self._repos(ref)):
            if _readable(path) and is_commit(commit := path.read_text(errors="replace").strip()):
                return commit
        return None

    def listing(self, ref: HubRef) -> list[HubFile]:
        """Return the Hub's own list of a commit's files."""
        if (files := self.cached_listing(ref)) is None:
            self.require_client()
            files = self._listings[ref] = list_files(ref, retry=self.retry)
        return files

    def cached_listing(self, ref: HubRef) -> list[HubFile] | None:
        """Return `listing` if it is cached, or None. Newer versions of huggingface_hub cache it on disk."""
        for repo in (*self._repos(ref), self._plain / ".cache/huggingface"):
            with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
                tree = json.loads((repo / f"trees/{ref.revision}.json").read_bytes())
                if tree["format_version"] == 1:
                    return [
                        HubFile(name, row["size"], row.get("lfs_sha256"), row["blob_id"])
                        for name, row in tree["files"].items()
                        if stays_inside(name)
                    ]
        return self._listings.get(ref)

    def cached_files(self, ref: HubRef) -> Iterator[HubFile]:
        """List the files of a commit that are in a cache. They are not verified, and some may be missing."""
        for snapshot in (repo / "snapshots" / ref.revision for repo in self._repos(ref)):
            if not os.access(snapshot, os.R_OK):
                continue
            for name in files_in(snapshot):
                if _readable(path := snapshot / name) and not is_unneeded(name):
                    # A blob is named by its digest, but a cache that was copied has lost those names.
                    blob = path.readlink().name if path.is_symlink() else ""
                    if is_commit(blob):
                        yield HubFile(name, path.stat().st_size, None, blob)
                    else:
                        sha256 = blob if re.fullmatch("[0-9a-f]{64}", blob) else sha256_file(path)
                        yield HubFile(name, path.stat().st_size, sha256)

    def known_absent(self, ref: HubRef, name: str) -> bool:
        """Tell whether a cache has noted that the commit has no such file."""
        return any(_readable(repo / ".no_exist" / ref.revision / name) for repo in self._repos(ref))

    def copies(self, wanted: Wanted) -> list[Path]:
        """List the files on this host that may have the wanted content."""
        file, ref = wanted
        paths = [
            folder / file.path
            for folder, marker in self._folders.items()
            if not (marker and file.sha256) or marker.digests.get(file.path) == file.sha256
        ]
        if ref:  # A blob serves every revision that has the same content.
            cached = (f"blobs/{file.sha256 or file.blob_id}", f"snapshots/{ref.revision}/{file.path}")
            paths += [repo / name for repo in self._repos(ref) for name in cached]
        return [path for path in paths if _readable(path) and path.stat().st_size == file.size]


def _readable(path: Path) -> bool:
    """Tell whether a file can be read. Other users' files in a shared cache are no reason to fail."""
    return os.access(path, os.R_OK) and path.is_file()


def gather(files: Sequence[Wanted], staging: Path, sources: FileSources) -> dict[str, MarkedFile]:
    """Put each file into `staging`, checked against its digest, and return the entries for a marker."""
    for half_downloaded in list(staging.rglob(f"{SCRATCH}*")):
        remove_tree(half_downloaded)
    copies = {each: sources.copies(each) for each in files}
    absent = [each for each in files if not (staging / each.file.path).exists()]
    if any(each.ref and not copies[each] for each in absent):
        sources.require_client()

    def links(each: Wanted) -> bool:
        # People edit configs and templates in place, so only shards are ever linked.
        on_this_disk = copies[each] and copies[each][0].stat().st_dev == staging.stat().st_dev
        return bool(sources.may_link and is_shard(each.file.path) and on_this_disk)

    require_space(
        staging,
        sum(each.file.size for each in absent if not links(each)),
        "the weights",
        f"Free some space, or set TTBUNDLE_STATE_DIR to a larger disk. {LINK}=1 hard-links the shards "
        "that this disk already has.",
    )
    make_parents(staging, [each.file.path for each in files])
    found = {}
    with ThreadPoolExecutor(4) as pool:
        taken = pool.map(lambda each: _from_host(each.file, copies[each], staging, links(each)), files)
        for each, sha256 in track("Copying the weights", zip(files, taken, strict=True), len(files), "files"):
            if sha256:
                found[staging / each.file.path] = sha256
            elif each.ref is None:
                lora = LORA_DIR in staging.name
                folder, key = (LOCAL_LORA + "/*", "[lora]") if lora else (LOCAL_WEIGHTS, "weights.path")
                raise Failure(
                    f"{folder}/{each.file.path} is missing or has changed, and this bundle has no other copy",
                    f"Move that file away and run `ttbundle build SPEC` again, to copy it from {key}.",
                )
    rest = {
        staging / file.path: (ref, file) for file, ref in files if ref and staging / file.path not in found
    }
    if rest:
        sources.require_client()
        ref, largest = max(rest.values(), key=lambda each: each[1].size)
        repo_info(ref, retry=sources.retry)  # Fail fast: a download is slow to give up on an unreachable Hub.
        if is_shard(largest.path):
            say(f"Downloading {size(sum(file.size for _, file in rest.values()))} from {ref}")
        found |= fetch_all(rest)
    return {file.path: MarkedFile(found[staging / file.path], file.size, ref) for file, ref in files}


def _from_host(file: HubFile, copies: Sequence[Path], staging: Path, link: bool) -> str | None:
    target = staging / file.path
    if sha256 := file.check(target):
        return sha256
    for original in copies:
        target.unlink(missing_ok=True)
        copied = None if link and hard_link(original.resolve(), target) else copy_file(original, target)
        sha256 = copied if copied and file.sha256 else file.check(target)
        if sha256 and file.sha256 in (None, sha256):
            return sha256
    target.unlink(missing_ok=True)
    return None


def copy_file(original: Path, target: Path, allowed: int = 0o666) -> str:
    """Make an independent copy with no wider permissions than the original, and return its sha256."""
    return copy_hashed(original, target, original.stat().st_mode & allowed | 0o600)
